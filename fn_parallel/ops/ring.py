"""Ring attention: keys and values go round the ranks, each hop hidden under the work before it."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor

from fn_parallel.core import fast, tape, transfers
from fn_parallel.core.collectives import only
from fn_parallel.core.mesh import Axes
from fn_parallel.ops import masked
from fn_parallel.ops.masked import Sight

TILE = 2048  # queries, and keys, whose scores are held at a time


def attention(q_BSHK: Tensor, k_BSGK: Tensor, v_BSGK: Tensor, sight: Sight, axes: Axes) -> Tensor:
    """`sight` has this rank's queries, and the keys of all ranks in their order."""
    return _Ring.apply(q_BSHK, torch.cat([k_BSGK, v_BSGK], -1), sight, axes)


def _pass_on(x: Tensor, axes: Axes) -> transfers.Transfer:
    return transfers.all_to_all(x[None], axes, only(axes, 1), only(axes, -1))


def _visits(kv: Tensor, sight: Sight, axes: Axes) -> Iterator[tuple[Tensor, Sight]]:
    """Each rank's keys and values in turn, with the next already on their way."""
    for hop in range(axes.size):
        arriving = _pass_on(kv, axes) if hop + 1 < axes.size else None
        start = (axes.index - hop) % axes.size * kv.shape[1]
        yield kv, sight.part(slice(None), slice(start, start + kv.shape[1]))
        kv = arriving.wait()[0] if arriving else kv


def _tiles(q: Tensor, sight: Sight) -> Iterator[tuple[slice, slice, Sight]]:
    """The pieces of the scores that have work. A rank's two runs of columns are cut apart."""

    def cuts(size: int) -> list[slice]:
        halves = (0, size // 2), (size // 2, size)
        return [slice(i, min(i + TILE, end)) for at, end in halves for i in range(at, end, TILE)]

    for queries, keys in product(cuts(q.shape[1]), cuts(len(sight.keys_S))) if q.numel() else ():
        if not (tile := sight.part(queries, keys)).blind():
            yield queries, keys, tile


def _partial(q: Tensor, kv: Tensor, sight: Sight) -> tuple[Tensor, Tensor]:
    return masked.partial(q, kv[..., : q.shape[3]], kv[..., q.shape[3] :], sight)


def _forward(q: Tensor, kv: Tensor, sight: Sight, axes: Axes) -> tuple[Tensor, Tensor]:
    out = q.new_zeros(*q.shape[:3], kv.shape[3] - q.shape[3], dtype=fast.wide(q.dtype))
    lse = out.new_full((*q.shape[:3], 1), -torch.inf)
    for visitor, seen in _visits(kv, sight, axes):
        for i, j, tile in _tiles(q, seen):
            part, part_lse = _partial(q[:, i], visitor[:, j], tile)
            out[:, i].lerp_(part, (part_lse - lse[:, i]).sigmoid())
            lse[:, i] = lse[:, i].logaddexp(part_lse)
    return out, lse


class _Ring(torch.autograd.Function):
    """It keeps only its own keys and values. They go round again, with their gradient behind."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, kv: Tensor, sight: Sight, axes: Axes) -> Tensor:
        out, lse = tape.keep(lambda: _forward(q.detach(), kv.detach(), sight, axes))
        ctx.save_for_backward(q, kv, out, lse)
        ctx.sight, ctx.axes = sight, axes
        return out.to(q.dtype)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> Any:
        fast.refuse_second_order()
        q, kv, out, lse = (x.detach() for x in ctx.saved_tensors)
        dq, behind = torch.zeros_like(q, dtype=out.dtype), None
        for visitor, seen in _visits(kv, ctx.sight, ctx.axes):
            dkv = torch.zeros_like(visitor, dtype=out.dtype)
            for i, j, tile in _tiles(q, seen):
                inputs = [x.to(out.dtype).requires_grad_() for x in (q[:, i], visitor[:, j])]
                with torch.enable_grad():
                    part, part_lse = _partial(inputs[0], inputs[1], tile)
                dpart = dout[:, i] * (part_lse - lse[:, i]).exp()
                dlse = (dpart * (part - out[:, i])).sum(-1, keepdim=True)
                grads = torch.autograd.grad((part, part_lse), inputs, (dpart, dlse))
                dq[:, i] += grads[0]
                dkv[:, j] += grads[1]
            behind = _pass_on(dkv.add_(behind.wait()[0]) if behind else dkv, ctx.axes)
        assert behind is not None
        return dq.to(q.dtype), behind.wait()[0].to(kv.dtype), None, None
