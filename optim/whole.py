"""Work on whole matrices. Ranks trade their parts of many for the whole of a few, and back."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from fn_parallel.core.collectives import all_gather, all_to_all
from fn_parallel.core.layout import Layout
from fn_parallel.core.mesh import Axes

Work = Callable[[Tensor], Tensor]


def rounds(paths: list[str], layout: Layout, stacked: bool) -> list[list[str]]:
    """Leaves that lie alike, in groups that are just large enough to give every rank a matrix."""
    count = -(-(layout.mesh.all - layout.stages).size // (layout.shape[0] if stacked else 1))
    return [paths[i : i + count] for i in range(0, len(paths), count)]


def on_whole(work: Work, x: Tensor, layout: Layout, stacked: bool) -> Tensor:
    """`work` on each whole matrix, done on one rank, given and returning this rank's parts.

    `x` lists matrices along its first dimension, and ends in the layout's dimensions. If the leaf
    is `stacked`, as experts are, the layout's first dimension has been folded into that list.
    """
    at, ndim = layout.stored_dim, len(layout.dims)
    cuts = [(layout.stored, at, layout.gathered.local_shape[at], 1)] if ndim else []
    cuts += [(layout.split[i], i, dim.size, dim.unit) for i, dim in enumerate(layout.dims)]
    work = partial(_once, work, layout.copies)
    for axes, dim, size, unit in reversed(cuts):
        if axes.size > 1 and dim >= stacked:
            widths = [len(axes.span(size, i)) * unit for i in range(axes.size)]
            work = partial(_joined, work, axes, dim - ndim, widths)
    return work(x)


def _joined(work: Work, axes: Axes, dim: int, widths: list[int], x: Tensor) -> Tensor:
    """`work` on this rank's share of the matrices, put together along a dimension."""
    x = x.movedim(dim, 1)
    counts, mine = [len(axes.span(len(x), i)) for i in range(axes.size)], len(axes.span(len(x)))
    send, receive = [n * x.shape[1] for n in counts], [mine * width for width in widths]
    pieces = all_to_all(x.flatten(0, 1), axes, send, receive).split(receive)
    y = torch.cat([p.unflatten(0, (mine, n)) for p, n in zip(pieces, widths, strict=True)], 1)
    y = work(y.movedim(1, dim)).movedim(dim, 1)
    back = torch.cat([piece.flatten(0, 1) for piece in y.split(widths, 1)])
    return all_to_all(back, axes, receive, send).view(*x.shape[:2], *y.shape[2:]).movedim(1, dim)


def _once(work: Work, copies: Axes, x: Tensor) -> Tensor:
    """Ranks that have the same matrices share them out."""
    mine = copies.span(len(x))
    return all_gather(work(x[mine.start : mine.stop]), copies, 0, len(x))
