"""The spec file, and the layout that it gives each leaf."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import msgspec
import torch

from fn_parallel.core import settings
from fn_parallel.core.errors import InputError, suggest
from fn_parallel.core.layout import Dim, Layout
from fn_parallel.core.mesh import Axes, Mesh
from fn_parallel.core.settings import Settings
from fn_parallel.core.trees import Tree, leaves, match, with_leaves

DIMENSIONS = ("vocab", "heads", "mlp", "experts", "expert_mlp")
PLANNED: dict[str, Any] = {"sequence": {}, "pipeline": None, "remat": "none", "offload": "none"}
MAX_AXES = 8  # every subset of the axes gets its process groups up front
MAX_RANKS = 2**17

Names = str | list[str]
Split = dict[str, Names]


class Zero(Settings, frozen=True):
    stage: Literal[0, 1, 2, 3] = 0
    over: Names | None = None


class Rule(Settings, frozen=True):
    split: Split | None = None
    replicated: Names | None = None


class Spec(Settings, frozen=True, dict=True):
    """Where and how a job runs. Its numbers never depend on this. See docs/spec.md."""

    mesh: dict[str, Annotated[int, msgspec.Meta(ge=1)] | Literal["auto"]]
    batch: Names = msgspec.field(default_factory=list)
    split: Split = msgspec.field(default_factory=dict)
    zero: Zero = Zero()
    leaves: dict[str, Rule] = msgspec.field(default_factory=dict)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read and validate a YAML file."""
        with settings.blame(path):
            spec = cls.from_dict(settings.read(path))
        vars(spec)["source"] = path
        return spec

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """Validate a mapping with the keys of the YAML file."""
        return settings.convert(settings.without_planned(data, PLANNED), cls)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy sent to another rank still knows its file."""
        return self.from_dict, (msgspec.to_builtins(self),), vars(self)

    def __post_init__(self) -> None:
        if not isinstance(self.zero, Zero) or not all(
            isinstance(r, Rule) for r in self.leaves.values()
        ):
            raise InputError("for a spec with zero or leaves, use Spec.from_dict.")
        sizes = list(self.mesh.values())
        if not 0 < len(sizes) <= MAX_AXES:
            raise InputError(f"mesh must have 1 to {MAX_AXES} axes, as in {{dp: 2}}.")
        if sizes.count("auto") > 1:
            raise InputError('only one size in mesh may be "auto".')
        if self.min_ranks > MAX_RANKS:
            raise InputError(f"mesh has more than {MAX_RANKS} ranks, the limit.")
        self._check_axes("batch", self.batch)
        self._check_axes("zero.over", self.zero.over or [])
        self._check_split("split", self.split)
        for pattern, rule in self.leaves.items():
            self._check_split(f'leaves."{pattern}".split', rule.split or {})
            self._check_axes(f'leaves."{pattern}".replicated', rule.replicated or [])

    def _check_axes(self, where: str, names: Names) -> None:
        for name in _list(names):
            if name not in self.mesh:
                raise InputError(
                    f'{where} names axis "{name}", but the mesh has {", ".join(self.mesh)}.'
                    + suggest(name, self.mesh)
                )
            if _list(names).count(name) > 1:
                raise InputError(f'{where} names axis "{name}" twice.')

    def _check_split(self, where: str, split: Split) -> None:
        for name, axes in split.items():
            if name not in DIMENSIONS:
                raise InputError(
                    f'{where} names dimension "{name}", but models have {", ".join(DIMENSIONS)}.'
                    + suggest(name, DIMENSIONS)
                )
            self._check_axes(f"{where}.{name}", axes)

    @property
    def min_ranks(self) -> int:
        """The ranks in the mesh, counting an "auto" axis as 1."""
        return math.prod(size for size in self.mesh.values() if isinstance(size, int))

    @property
    def source(self) -> str:
        """What messages call this spec."""
        return str(vars(self).get("source", "spec"))

    def row_axes(self, mesh: Mesh) -> Axes:
        """The axes that split a batch's rows."""
        return mesh.axes(*_list(self.batch))

    def resolve(self, params: Tree, mesh: Mesh, dtype: torch.dtype = torch.float32) -> Tree:
        """A `Layout` for each `Param` in the tree, for computing in `dtype`."""
        named = leaves(params)
        with settings.blame(self.source):
            rules: dict[str, tuple[str, Rule]] = {}
            for pattern, rule in reversed(self.leaves.items()):
                rules |= dict.fromkeys(match(pattern, named, "leaves"), (pattern, rule))
            asked: dict[str, list[Axes]] = {}
            # A layer computes with the axes that all its leaves agree on, less those that split
            # rows (only experts have their tokens brought to them). Other axes just store.
            agreed: dict[tuple[str, str | None], Axes] = {}
            for path, param in named.items():
                pattern, rule = rules.get(path, ("", Rule()))
                asked[path] = self._asked(path, param.dims, mesh, pattern, rule)
                for dim, axes in zip(param.dims, asked[path], strict=True):
                    usable = axes if dim.name == "experts" else axes - self.row_axes(mesh)
                    key = _layer(path, dim), dim.name
                    agreed[key] = agreed.get(key, usable) & usable
        layouts = {}
        for path, param in named.items():
            split = [agreed[_layer(path, dim), dim.name] for dim in param.dims]
            split = [_divisible(*pair) for pair in zip(param.dims, split, strict=True)]
            stored = self._stored(param.dims, asked[path], split, mesh)
            stored_dim = _stored_dim(param.dims, split, stored)
            layouts[path] = Layout(
                param.dims, tuple(split), stored, stored_dim, self.zero.stage, dtype, param.decay
            )
        return with_leaves(params, layouts)

    def _asked(
        self, path: str, dims: tuple[Dim, ...], mesh: Mesh, pattern: str, rule: Rule
    ) -> list[Axes]:
        """The axes that the file gives each dimension of a leaf."""
        split = self.split if rule.split is None else rule.split
        names = [_list(split.get(dim.name or "", [])) for dim in dims]
        asked = [mesh.axes(*axes) for axes in names]
        used = [name for axes in names for name in axes]
        for name in used:
            if used.count(name) > 1:
                both = [str(d.name) for d, axes in zip(dims, names, strict=True) if name in axes]
                raise InputError(
                    f'axis "{name}" splits both {" and ".join(both)} of {path}. '
                    "Give each dimension an axis of its own."
                )
        if rule.replicated is not None:
            cutting = [n for d, a in zip(dims, asked, strict=True) for n in _divisible(d, a).names]
            truth = mesh.all - mesh.axes(*cutting)
            if mesh.axes(*_list(rule.replicated)) != truth:
                raise InputError(
                    f'leaves."{pattern}".replicated says [{", ".join(_list(rule.replicated))}], '
                    f"but {path} is split over {mesh.all - truth} and so replicated over {truth}."
                )
        return asked

    def _stored(
        self, dims: tuple[Dim, ...], asked: list[Axes], split: list[Axes], mesh: Mesh
    ) -> Axes:
        stored = mesh.axes()
        if self.zero.stage and dims:
            stored = mesh.all if self.zero.over is None else mesh.axes(*_list(self.zero.over))
        for dim, axes in zip(dims, asked, strict=True):
            stored |= _divisible(dim, axes)
        for axes in split:
            stored -= axes
        return stored


def _list(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _layer(path: str, dim: Dim) -> str:
    """The leaves that must agree on a dimension: siblings, but each embedding is on its own."""
    return path if dim.name == "vocab" else path.rpartition(".")[0]


def _divisible(dim: Dim, axes: Axes) -> Axes:
    return axes.mesh.axes() if dim.even and dim.size % axes.size else axes


def _stored_dim(dims: tuple[Dim, ...], split: list[Axes], stored: Axes) -> int:
    """The first dimension whose parts need the least padding, judged by the largest slice."""
    sizes = [-(-dim.size // axes.size) * dim.unit for dim, axes in zip(dims, split, strict=True)]
    return min(range(len(sizes)), key=lambda i: -sizes[i] % stored.size / sizes[i], default=0)
