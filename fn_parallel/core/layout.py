"""Where each slice of a leaf lives, and the tensors that carry that with them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, reduce
from typing import Any

import torch
from torch import Tensor

from fn_parallel.core import donated, nodes, transfers
from fn_parallel.core.collectives import all_gather
from fn_parallel.core.mesh import Axes, Mesh

Box = tuple[slice, ...]
Source = Callable[[], Tensor]  # stands for a tensor that is made when it is first read


@dataclass(frozen=True)
class Dim:
    """A dimension of `size` items that a spec can split by `name`.

    Each item is `unit` elements that stay together, as a head's do. An `even` dimension is kept
    whole where the ranks do not divide it.
    """

    name: str | None
    size: int
    unit: int = 1
    even: bool = False


@dataclass(frozen=True)
class Pipeline:
    """A model cut into `chunks` runs of blocks, which are dealt round the stages along `axes`."""

    axes: Axes
    schedule: str
    chunks: int


@dataclass(frozen=True, repr=False)
class Layout:
    """How one leaf lies on a mesh.

    A rank computes with its *slice*, cut by `split`. The ranks that share a slice are its
    `replicas`. Between steps those along `stored` each hold one *part* of it, so that each part
    exists once for every rank along `copies`. All that is within a stage: under a `pipeline`, the
    part is empty on the stages that are not its `holders`.

    Layouts compare by that alone, so trees that differ only in their `settings` map together.
    """

    dims: tuple[Dim, ...]
    split: tuple[Axes, ...]
    stored: Axes
    stored_dim: int
    zero: int = field(compare=False)
    dtype: torch.dtype = field(compare=False)  # to compute in
    decay: bool = field(default=True, compare=False)
    trainable: bool = field(default=True, compare=False)
    buffer: bool = field(default=False, compare=False)  # never trainable
    pipeline: Pipeline | None = None
    chunks: tuple[int, ...] = (0,)  # of the pipeline, that read the leaf
    remat: str = field(default="none", compare=False)
    offload: str = field(default="none", compare=False)
    kept_as: torch.dtype | None = field(default=None, compare=False)  # if frozen, and so no master
    fp8: bool = field(default=False, compare=False)  # whether its matmuls round to that

    @cached_property
    def settings(self) -> tuple[Any, ...]:
        """What is done with the leaf, as opposed to where it lies."""
        return tuple(getattr(self, each.name) for each in fields(self) if not each.compare)

    @property
    def mesh(self) -> Mesh:
        return self.stored.mesh

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(dim.size * dim.unit for dim in self.dims)

    @property
    def device(self) -> torch.device:
        """Where the leaf is kept between steps."""
        return self.mesh.device if self.offload == "none" else torch.device("cpu")

    @property
    def stages(self) -> Axes:
        return self.pipeline.axes if self.pipeline else self.mesh.axes()

    @cached_property
    def holders(self) -> list[int]:
        return sorted({chunk % self.stages.size for chunk in self.chunks})

    @property
    def held(self) -> bool:
        return self.stages.index in self.holders

    @cached_property
    def replicas(self) -> Axes:
        return reduce(Axes.__sub__, self.split, self.mesh.all - self.stages)

    @cached_property
    def copies(self) -> Axes:
        return self.replicas - self.stored

    @property
    def first(self) -> bool:
        """Whether this rank has the first copy of its part."""
        return self.copies.index == 0 and self.stages.index == self.holders[0]

    @cached_property
    def gathered(self) -> Layout:
        """The layout of the slice once its parts are joined."""
        return replace(self, stored=self.mesh.axes())

    @cached_property
    def box(self) -> Box:
        """This rank's part of the whole leaf."""
        if not self.held:
            return (slice(0, 0),) * max(1, len(self.dims))
        box = []
        for i, (dim, axes) in enumerate(zip(self.dims, self.split, strict=True)):
            items = axes.span(dim.size)
            start, size = items.start * dim.unit, len(items) * dim.unit
            part = self.stored.span(size) if i == self.stored_dim else range(size)
            box.append(slice(start + part.start, start + part.stop))
        return tuple(box)

    @cached_property
    def local_shape(self) -> tuple[int, ...]:
        return tuple(cut.stop - cut.start for cut in self.box)

    def __repr__(self) -> str:
        split = {d.name: axes for d, axes in zip(self.dims, self.split, strict=True) if axes.names}
        where = f"split={split}, stored={self.stored}, copies={self.copies}"
        return f"Layout({self.shape}, {where}{f', stages={self.holders}' if self.pipeline else ''})"


@dataclass(frozen=True, eq=False, repr=False)
class Sharded:
    """A pytree node whose one child is this rank's tensor, `local`, and which knows its `layout`.

    The engine may give a `Source` in place of the tensor. That does not survive a `tree_map`, and
    changes no value.
    """

    value: Tensor | Source
    layout: Layout
    # See `core/donated.py`. As a field it would be guarded at a graph break, and compile anew.
    made_at = donated.UNKNOWN

    def __post_init__(self) -> None:
        if not torch.compiler.is_compiling():
            object.__setattr__(self, "made_at", donated.now())

    @property
    def local(self) -> Tensor:
        """This rank's part of the leaf."""
        # torch builds trees with other things for their tensors, such as `vmap`'s dimensions.
        given: Any = self.value
        if isinstance(given, Tensor):
            if not torch.compiler.is_compiling():
                donated.check(given, self.made_at)
            return given
        return given() if callable(given) else given

    def axes(self, name: str) -> Axes:
        """The axes that split a named dimension."""
        return self.layout.split[self._find(name)]

    def span(self, name: str) -> range:
        """The items of a named dimension that are in this rank's slice."""
        return self.axes(name).span(self.layout.dims[self._find(name)].size)

    def joined(self) -> Tensor:
        """This rank's slice, from its parts. The transpose is the gradient's reduce-scatter."""
        layout = self.layout
        x = self.local if layout.offload == "none" else self.local.to(layout.mesh.device)
        if layout.stored.size == 1:
            return x
        size = layout.gathered.local_shape[layout.stored_dim]
        return all_gather(x, layout.stored, layout.stored_dim, size).contiguous()

    def whole(self) -> Tensor:
        """A copy of the whole leaf, on every rank. All ranks must call it."""
        layout = self.layout
        if self.local.shape != layout.local_shape:
            raise ValueError(f"{self} has the wrong shape. After `vmap`, pick or sum its examples.")
        x = (
            self._on_stage()
            if layout.held
            else self.local.new_empty(layout.shape, device=layout.mesh.device)
        )
        if layout.pipeline:
            x = x.detach().clone(memory_format=torch.contiguous_format)
            return transfers.broadcast(x, layout.stages, layout.holders[0]).wait()
        # With nothing to gather it is the leaf's own memory, which a later step may overwrite.
        return x.clone() if layout.copies == layout.mesh.all else x

    def _on_stage(self) -> Tensor:
        x = self.joined()
        for i, (dim, axes) in enumerate(zip(self.layout.dims, self.layout.split, strict=True)):
            items = x.unflatten(i, (x.shape[i] // dim.unit, dim.unit))
            x = all_gather(items, axes, i, dim.size).flatten(i, i + 1)
        return x

    def _find(self, name: str) -> int:
        return [dim.name for dim in self.layout.dims].index(name)

    def __repr__(self) -> str:
        return f"Sharded({self.layout})"


def as_sharded(leaf: Sharded | Tensor, mesh: Mesh) -> Sharded:
    """A plain tensor is a leaf that every rank holds whole."""
    if isinstance(leaf, Sharded):
        return leaf
    dims, none = tuple(Dim(None, size) for size in leaf.shape), mesh.axes()
    return Sharded(leaf, Layout(dims, (none,) * leaf.ndim, none, 0, 0, leaf.dtype))


def mesh_of(leaves: Mapping[Any, object]) -> Mesh:
    """The mesh of some leaves. Plain tensors alone are on a single process."""
    meshes = (x.layout.mesh for x in leaves.values() if isinstance(x, Sharded))
    alone = (Mesh(device=x.device) for x in leaves.values() if isinstance(x, Tensor))
    return next(meshes, None) or next(alone, None) or Mesh()


nodes.register(
    Sharded,
    lambda leaf: ([leaf.local], leaf.layout, ["local"]),
    lambda layout, children: Sharded(children[0], layout),
)
