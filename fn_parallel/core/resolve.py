"""From a spec to the layout of each leaf."""

import glob
from collections.abc import Mapping

import torch

from fn_parallel.core import fast
from fn_parallel.core.errors import InputError
from fn_parallel.core.layout import Dim, Layout, Pipeline
from fn_parallel.core.mesh import Axes, Mesh
from fn_parallel.core.params import Param
from fn_parallel.core.spec_keys import Keys, Split, listed
from fn_parallel.core.trees import block_of, match


def layouts(
    spec: Keys, params: Mapping[str, Param], mesh: Mesh, dtype: torch.dtype
) -> dict[str, Layout]:
    patterns = _patterns(spec, params)
    pipeline, chunks = _pipeline(spec, params, mesh)
    stages, sequence = pipeline.axes if pipeline else mesh.axes(), spec._sequence(mesh)
    # A layer computes with the axes that all its leaves agree on, less those whose ranks keep to
    # their own tokens (only experts have tokens brought to them). Other axes just store.
    apart = spec.row_axes(mesh) | sequence.ring | sequence.all_to_all
    asked: dict[str, list[Axes]] = {}
    agreed: dict[tuple[str, str | None], Axes] = {}
    for path, param in params.items():
        rule = spec.leaves.get(patterns.get(path, ""))
        asked[path] = _asked(
            path, param.dims, mesh, spec.split if rule is None or rule.split is None else rule.split
        )
        if rule and rule.replicated is not None:
            tied = stages if param.tied else mesh.axes()
            truth = mesh.all - stages - _cutting(param.dims, asked[path], mesh)
            if mesh.axes(*listed(rule.replicated)) - tied != truth:
                raise InputError(
                    f'leaves."{patterns[path]}".replicated says '
                    f"[{', '.join(listed(rule.replicated))}], but {path} is split over "
                    f"{mesh.all - truth} and so replicated over {truth}."
                )
        for dim, axes in zip(param.dims, asked[path], strict=True):
            usable = axes if dim.name == "experts" else axes - apart
            key = _layer(path, dim), dim.name
            agreed[key] = agreed.get(key, usable) & usable
    zero = mesh.all if spec.zero.over is None else mesh.axes(*listed(spec.zero.over))
    found = {}
    for path, param in params.items():
        dims = param.dims
        split = [_divisible(dim, agreed[_layer(path, dim), dim.name]) for dim in dims]
        stored = zero - stages if spec.zero.stage and dims and not param.buffer else mesh.axes()
        stored = (stored | _cutting(dims, asked[path], mesh)) - _cutting(dims, split, mesh)
        found[path] = Layout(
            dims,
            tuple(split),
            stored,
            _stored_dim(dims, split, stored),
            spec.zero.stage,
            fast.accumulation_dtype(dtype) if param.buffer else dtype,
            param.decay,
            trainable=not (param.buffer or param.frozen),
            buffer=param.buffer,
            pipeline=pipeline,
            chunks=chunks.get(path, (0,)),
            remat=spec.remat,
            offload="none" if param.buffer else spec.offload,
        )
    return found


def declared(
    spec: Keys, params: Mapping[str, Param], mesh: Mesh
) -> dict[str, tuple[Split | None, list[str]]]:
    """Rules that say of every leaf what is true: its own `split` if any, and its `replicated`."""
    patterns, rules = _patterns(spec, params), {}
    stages = mesh.axes(spec.pipeline.axis) if spec.pipeline else mesh.axes()
    for path, param in params.items():
        split = spec.leaves[patterns[path]].split if path in patterns else None
        asked = _asked(path, param.dims, mesh, spec.split if split is None else split)
        truth = mesh.all - _cutting(param.dims, asked, mesh)
        rules[glob.escape(path)] = split, list((truth if param.tied else truth - stages).names)
    return rules


def _patterns(spec: Keys, params: Mapping[str, Param]) -> dict[str, str]:
    """The first rule that matches each leaf."""
    patterns: dict[str, str] = {}
    for pattern in reversed(spec.leaves):
        patterns |= dict.fromkeys(match(pattern, params, "leaves"), pattern)
    return patterns


def _pipeline(
    spec: Keys, params: Mapping[str, Param], mesh: Mesh
) -> tuple[Pipeline | None, dict[str, tuple[int, ...]]]:
    """The chunks that read each leaf: its block's, or else the first or the last."""
    if spec.pipeline is None or mesh.axes(spec.pipeline.axis).size == 1:
        return None, {}
    axes, schedule = mesh.axes(spec.pipeline.axis), spec.pipeline.schedule
    count = axes.size * (spec.pipeline.chunks or (2 if schedule == "interleaved" else 1))
    layered = {p: block for p in params if (block := block_of(p)) and "layers." in block}
    blocks = list(dict.fromkeys(layered.values()))
    if not blocks:
        raise InputError('pipeline needs a model with blocks: leaves under "layers.N".')
    # The first chunks take what is left over, since the last has the head as well.
    even = [(len(blocks) + count - 1 - i) // count for i in range(count)]
    sizes = even if spec.pipeline.layers is None else spec.pipeline.layers
    if len(sizes) != count or sum(sizes) != len(blocks):
        raise InputError(
            f"pipeline.layers must be {count} numbers that add up to the model's {len(blocks)} "
            f"layers, such as {even}."
        )
    owner = dict(zip(blocks, [i for i, n in enumerate(sizes) for _ in range(n)], strict=True))
    chunks: dict[str, tuple[int, ...]] = {}
    outside = 0
    for path, param in params.items():
        block = layered.get(path)
        outside = count - 1 if block else outside
        chunks[path] = (owner[block],) if block else (0, count - 1) if param.tied else (outside,)
    return Pipeline(axes, schedule, count), chunks


def _asked(path: str, dims: tuple[Dim, ...], mesh: Mesh, split: Split) -> list[Axes]:
    """The axes that the file gives each dimension of a leaf."""
    names = [listed(split.get(dim.name or "", [])) for dim in dims]
    used = [name for axes in names for name in axes]
    for name in used:
        if used.count(name) > 1:
            both = [str(d.name) for d, axes in zip(dims, names, strict=True) if name in axes]
            raise InputError(
                f'axis "{name}" splits both {" and ".join(both)} of {path}. '
                "Give each dimension an axis of its own."
            )
    return [mesh.axes(*axes) for axes in names]


def _cutting(dims: tuple[Dim, ...], split: list[Axes], mesh: Mesh) -> Axes:
    return mesh.axes(*[n for d, a in zip(dims, split, strict=True) for n in _divisible(d, a).names])


def _layer(path: str, dim: Dim) -> str:
    """The leaves that must agree on a dimension: siblings, but each embedding is on its own."""
    return path if dim.name == "vocab" else path.rpartition(".")[0]


def _divisible(dim: Dim, axes: Axes) -> Axes:
    return axes.mesh.axes() if dim.even and dim.size % axes.size else axes


def _stored_dim(dims: tuple[Dim, ...], split: list[Axes], stored: Axes) -> int:
    """The first dimension whose parts need the least padding, judged by the largest slice."""
    sizes = [-(-dim.size // axes.size) * dim.unit for dim, axes in zip(dims, split, strict=True)]
    return min(range(len(sizes)), key=lambda i: -sizes[i] % stored.size / sizes[i], default=0)
