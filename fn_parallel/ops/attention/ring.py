"""Ring attention: keys and values go round the ranks, each hop hidden under the work before it."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor

from fn_parallel.core import fast, recording, tape, transfers
from fn_parallel.core.collectives import only
from fn_parallel.core.mesh import Axes
from fn_parallel.ops.attention import causal as fused
from fn_parallel.ops.attention import masked
from fn_parallel.ops.attention.causal import Mask

TILE = 2048  # queries, and keys, whose scores are held at a time without the fused kernel
ALL = slice(None)


def attention(
    q_BSHK: Tensor,
    k_BSGK: Tensor,
    v_BSGK: Tensor,
    mask: Mask,
    axes: Axes,
    sinks_H: Tensor | None = None,
) -> Tensor:
    """`mask` has this rank's queries, and the keys of all ranks in their order."""
    return _Ring.apply(q_BSHK, torch.cat([k_BSGK, v_BSGK], -1), sinks_H, mask, axes)


def _pass_on(x: Tensor, axes: Axes) -> transfers.Transfer:
    return transfers.all_to_all(x[None], axes, only(axes, 1), only(axes, -1))


def _visits(kv: Tensor, size: int, mask: Mask, axes: Axes) -> Iterator[tuple[Tensor, Tensor, Mask]]:
    """Each rank's keys and values in turn, with the next already on their way."""
    assert mask.keys_S is not None
    for hop in range(axes.size):
        arriving = _pass_on(kv, axes) if hop + 1 < axes.size else None
        keys_S = mask.keys_S.view(axes.size, -1)[axes.index - hop]
        yield kv[..., :size], kv[..., size:], mask._replace(keys_S=keys_S)
        kv = arriving.wait()[0] if arriving else kv


def _tiles(q: Tensor, mask: Mask) -> Iterator[tuple[slice, slice, masked.Sight]]:
    """The pieces of the scores that have work. A rank's two runs of columns are cut apart."""

    def cuts(size: int) -> list[slice]:
        halves = (0, size // 2), (size // 2, size)
        return [slice(i, min(i + TILE, end)) for at, end in halves for i in range(at, end, TILE)]

    assert mask.queries_S is not None and mask.keys_S is not None
    sight = mask.sight(mask.positions_BS.device)
    with recording.unwatched():  # columns depend on the shapes alone
        query_columns, key_columns = mask.queries_S.tolist(), mask.keys_S.tolist()
    for queries, keys in product(cuts(q.shape[1]), cuts(len(key_columns))) if q.numel() else ():
        if max(query_columns[queries]) >= min(key_columns[keys]):
            yield queries, keys, sight.part(queries, keys)


def _outputs(q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """For some queries at a time, their output and logsumexp over some of the keys."""
    if fused.fuses(q, v):
        out, lse_BHS = fused.forward(q, k, v, torch.float32, *mask)
        yield ALL, out, lse_BHS.mT[..., None]
        return
    for i, j, tile in _tiles(q, mask):
        yield i, *masked.partial(q[:, i], k[:, j], v[:, j], tile)


def _gradients(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, mask: Mask
) -> Iterator[tuple[slice, slice, Any]]:
    """For some queries and some keys at a time, their terms of the three gradients."""
    if fused.fuses(q, v):
        yield ALL, ALL, fused.backward(dout, q, k, v, out, lse[..., 0].mT, *mask)
        return
    for i, j, tile in _tiles(q, mask):
        inputs = [x.to(out.dtype).requires_grad_() for x in (q[:, i], k[:, j], v[:, j])]
        with torch.enable_grad():
            part, part_lse = masked.partial(inputs[0], inputs[1], inputs[2], tile)
        dpart = dout[:, i] * (part_lse - lse[:, i]).exp()
        dlse = (dpart * (part - out[:, i])).sum(-1, keepdim=True)
        yield i, j, torch.autograd.grad((part, part_lse), inputs, (dpart, dlse))


def _forward(q: Tensor, kv: Tensor, mask: Mask, axes: Axes) -> tuple[Tensor, Tensor]:
    out = q.new_zeros(
        *q.shape[:3], kv.shape[3] - q.shape[3], dtype=fast.accumulation_dtype(q.dtype)
    )
    lse = out.new_full((*q.shape[:3], 1), -torch.inf)
    for k, v, seen in _visits(kv, q.shape[3], mask, axes):
        for i, part, part_lse in _outputs(q, k, v, seen):
            out[:, i].lerp_(part, (part_lse - lse[:, i]).sigmoid())
            lse[:, i] = lse[:, i].logaddexp(part_lse)
    return out, lse


class _Ring(torch.autograd.Function):
    """It keeps only its own keys and values. They go round again, with their gradient behind."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, kv: Tensor, sinks: Tensor | None, mask: Mask, axes: Axes
    ) -> Tensor:
        out, lse = tape.keep(lambda: _forward(q.detach(), kv.detach(), mask, axes))
        if sinks is not None:
            out, lse = masked.with_sinks(out, lse, sinks)
        ctx.save_for_backward(q, kv, out, lse, sinks)
        ctx.mask, ctx.axes = mask, axes
        return out.to(q.dtype)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> Any:
        fast.refuse_second_order()
        *tensors, sinks = ctx.saved_tensors
        q, kv, out, lse = (x.detach() for x in tensors)
        dsinks = None if sinks is None else masked.sinks_gradient(dout, out, lse, sinks)
        dq, behind, size = torch.zeros_like(q, dtype=out.dtype), None, q.shape[3]
        for k, v, seen in _visits(kv, size, ctx.mask, ctx.axes):
            dkv = torch.zeros_like(kv, dtype=out.dtype)
            for i, j, grads in _gradients(dout, q, k, v, out, lse, seen):
                dq[:, i] += grads[0]
                dkv[:, j, :, :size] += grads[1]
                dkv[:, j, :, size:] += grads[2]
            behind = _pass_on(dkv.add_(behind.wait()[0]) if behind else dkv, ctx.axes)
        assert behind is not None
        return dq.to(q.dtype), behind.wait()[0].to(kv.dtype), dsinks, None, None
