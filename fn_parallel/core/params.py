"""A parameter described once, with no memory, and its initial values on any mesh."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from fn_parallel.core import fast, host, keys
from fn_parallel.core.layout import Dim, Layout, Sharded
from fn_parallel.core.mesh import Mesh
from fn_parallel.core.nodes import map_trees
from fn_parallel.core.trees import Tree, leaves, map_leaves, with_leaves

DRAW = 2**22  # elements drawn at a time, since a draw takes several int64 temporaries


Reader = Callable[[dict[str, Sharded], Mesh], None]  # overwrites leaves, given by their paths
Dtypes = Callable[[Mesh], Mapping[str, torch.dtype]]  # that hold them exactly; all ranks call it


class Stored(NamedTuple):
    """Where a leaf's values are."""

    read: Reader
    path: str
    dtypes: Dtypes | None = None


@dataclass(frozen=True)
class Param:
    """A shape of sizes and `Dim` objects, an initialiser, and whether weight decay applies.

    `init` is a constant, or maps a key and positions in the flattened leaf to their values.
    A `tied` leaf is read both before and after the blocks, so both ends of a pipeline hold it. A
    `buffer` is state that no optimizer updates, and is never cast below float32. A `frozen` leaf
    is a weight that is not trained.
    """

    shape: tuple[Dim | int, ...]
    init: float | Callable[[Tensor, Tensor], Tensor]
    decay: bool = True
    tied: bool = False
    buffer: bool = False
    frozen: bool = False
    # A model reads such a leaf in place of drawing it, wherever in its tree the `Param` is put.
    stored: Stored | None = field(default=None, compare=False, repr=False)

    @property
    def dims(self) -> tuple[Dim, ...]:
        return tuple(dim if isinstance(dim, Dim) else Dim(None, dim) for dim in self.shape)

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(dim.size * dim.unit for dim in self.dims)


def initialize(params: Tree, layouts: Tree, key: Tensor) -> Tree:
    """Fresh master weights. Each rank draws only its parts, and every mesh gets the same ones.

    `params` is a tree of `Param` objects, and `layouts` what `Spec.resolve` made of it.

    >>> described = {"w": fp.Param((4, 8), fp.normal)}
    >>> fp.initialize(described, spec.resolve(described, mesh), fp.key(0))["w"].local.shape
    torch.Size([4, 8])
    """
    where = leaves(layouts)
    fresh = {
        path: _draw(param, where[path], keys.fold_in(key, path))
        for path, param in leaves(params).items()
    }
    return with_leaves(params, fresh)


def empty(layout: Layout) -> Sharded:
    """An uninitialised master weight."""
    shape, dtype, device = (
        layout.local_shape,
        layout.kept_as or fast.accumulation_dtype(layout.dtype),
        layout.mesh.device,
    )
    if layout.offload != "none":
        return Sharded(host.pinned(shape, dtype, device), layout)
    return Sharded(torch.empty(shape, dtype=dtype, device=device), layout)


def zeros_like(tree: Tree) -> Tree:
    """Fresh optimizer state for some master weights, pinned if they are."""

    def zeros(leaf: Sharded | Tensor) -> Tree:
        if isinstance(leaf, Sharded) and leaf.layout.offload != "none" and not fast.transformed():
            return map_trees(Tensor.zero_, empty(leaf.layout))
        return map_trees(torch.zeros_like, leaf)

    return map_leaves(zeros, tree)


def _draw(param: Param, layout: Layout, key: Tensor) -> Sharded:
    leaf = empty(layout)
    if not callable(param.init):
        leaf.local.fill_(param.init)
        return leaf
    out, box = torch.atleast_1d(leaf.local), layout.box or (slice(0, 1),)
    first, *rest = [torch.arange(cut.start, cut.stop, device=layout.mesh.device) for cut in box]
    rows = max(1, DRAW // max(1, math.prod(out.shape[1:])))
    for chunk, positions in zip(out.split(rows), first.split(rows), strict=True):
        for size, index in zip(layout.shape[1:], rest, strict=True):
            positions = positions[..., None] * size + index
        chunk.copy_(param.init(key, positions))
    return leaf
