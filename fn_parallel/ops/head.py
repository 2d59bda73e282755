"""Each target's log-probability from hidden states, over a vocabulary that may be split.

Only one chunk of logits is held at a time, so a chunk's gradient is taken while it is there: in
the forward pass if the result is their sum, and else in the backward pass. That begins with the
chunk that the forward pass ended with, and makes the others again.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from fn_parallel.core import fast, recording
from fn_parallel.core.batch import IGNORE
from fn_parallel.core.collectives import all_gather, psum
from fn_parallel.core.layout import Sharded
from fn_parallel.core.mesh import Axes, Mesh
from fn_parallel.core.sums import GradientSum, sink_of, token
from fn_parallel.ops import fused_head
from fn_parallel.ops.fused_head import FusedHead
from fn_parallel.ops.weights import Weight, linear, weight_of

CHUNK = 2**29  # logits held at a time, 1 GiB in 16 bits; or half of all, up to 4 times this
CPU_ROWS = 256  # enough for a matmul to run at speed
Rows = slice | Tensor  # of a chunk


def log_probs(
    x_TD: Tensor,
    head_VD: Sharded,
    targets_T: Tensor,
    token_axes: Axes | None = None,
    cap: float | None = None,
) -> Tensor:
    """[T]: each target's log-probability under the logits `x @ head.mT`, and 0 where it is -100.

    `x` is [T, D], the head [V, D] and `targets` [T].

    The result is in float32 or wider. `token_axes` are the axes that split the tokens. With a
    `cap`, a logit z becomes `cap * tanh(z / cap)`.

    >>> fp.ops.log_probs(torch.zeros(2, 8), params["embed"], torch.tensor([3, -100]))
    tensor([-2.7726,  0.0000])
    """
    return _log_probs(x_TD, head_VD, targets_T, token_axes, cap, summed=False)


def cross_entropy(
    x_TD: Tensor,
    head_VD: Sharded,
    targets_T: Tensor,
    token_axes: Axes | None = None,
    cap: float | None = None,
) -> Tensor:
    """`-log_probs(...).sum()`, with one matmul less in the backward pass.

    Ranks that split both the vocabulary and the tokens pool those, and the first reports the sum.

    >>> fp.ops.cross_entropy(torch.zeros(2, 8), params["embed"], torch.tensor([3, -100]))
    tensor(2.7726)
    """
    return -_log_probs(x_TD, head_VD, targets_T, token_axes, cap, summed=True)


@torch.compiler.disable
def _log_probs(
    x_TD: Tensor,
    head_VD: Sharded,
    targets_T: Tensor,
    token_axes: Axes | None,
    cap: float | None,
    summed: bool,
) -> Tensor:
    if token_axes and (pool := head_VD.axes("vocab") & token_axes).size > 1:
        x_TD, targets_T = all_gather(x_TD, pool), all_gather(targets_T, pool)
        found = _log_probs(x_TD, head_VD, targets_T, None, cap, summed)
        return found * (pool.index == 0) if summed else found.tensor_split(pool.size)[pool.index]
    if fast.transformed():
        found = plain(x_TD, head_VD, targets_T, cap)
        return found.sum() if summed else found
    fused = not cap and fused_head.serves(x_TD, head_VD)
    whole = summed and fused and _better_kept(x_TD, head_VD)
    job = _Job(head_VD, targets_T, cap, summed and not whole, torch.is_grad_enabled(), fused, whole)
    found = _Chunked.apply(x_TD, head_VD.local, sink_of(head_VD), job)
    return found.sum() if whole else found


def _better_kept(x_TD: Tensor, head_VD: Sharded) -> bool:
    """Whether all the logits take no more memory than a second sum for the head's gradient would.

    The backward pass can then add straight to the first sum, which spares a pass over both. The
    answer holds for the whole step, so a recomputation gets the same.
    """
    sink, is_small = sink_of(head_VD), len(x_TD) <= 2 * x_TD.shape[1]
    if sink is None or head_VD.layout.pipeline or not (is_small and torch.is_grad_enabled()):
        return False
    with recording.unwatched():
        return GradientSum.of(sink).lasts


def capped(logits: Tensor, cap: float | None) -> Tensor:
    return (logits / cap).tanh() * cap if cap else logits


def plain(x_TD: Tensor, head_VD: Sharded, targets_T: Tensor, cap: float | None = None) -> Tensor:
    logits_TV = capped(linear(x_TD, head_VD), cap)
    here_T2 = statistics(logits_TV, targets_T - head_VD.span("vocab").start)
    lse_T, picked_T = over_ranks(here_T2, head_VD.axes("vocab"))
    return torch.where(targets_T == IGNORE, 0, picked_T - lse_T)


def statistics(logits_TV: Tensor, columns_T: Tensor) -> Tensor:
    """Each row's logsumexp, and its logit in the given column or 0 if that is out of range."""
    logits_TV = logits_TV.to(fast.accumulation_dtype(logits_TV.dtype))
    if not logits_TV.shape[1]:
        return torch.stack([logits_TV.logsumexp(1), logits_TV.sum(1)], 1)
    inside_T1 = columns_T.clamp(0, logits_TV.shape[1] - 1)[:, None]
    picked_T = torch.where(inside_T1[:, 0] == columns_T, logits_TV.gather(1, inside_T1)[:, 0], 0)
    return torch.stack([logits_TV.logsumexp(1), picked_T], 1)


def gradient(logits_TV: Tensor, columns_T: Tensor, counted_T: Tensor, lse_T: Tensor) -> Tensor:
    """The softmax less the target's one-hot, in the rows that count. It may reuse the logits."""
    softmax_TV = logits_TV.to(lse_T.dtype)
    softmax_TV.sub_(torch.where(counted_T, lse_T, torch.inf)[:, None]).exp_()
    if width := logits_TV.shape[1]:
        inside_T = columns_T.clamp(0, width - 1)
        hit_T = (counted_T & (inside_T == columns_T)).to(softmax_TV.dtype)
        softmax_TV.scatter_add_(1, inside_T[:, None], -hit_T[:, None])
    return softmax_TV.to(logits_TV.dtype)


def over_ranks(here_T2: Tensor, axes: Axes) -> tuple[Tensor, Tensor]:
    if axes.size == 1:
        return here_T2[:, 0], here_T2[:, 1]
    all_NT2 = all_gather(here_T2[None], axes)
    return all_NT2[..., 0].logsumexp(0), all_NT2[..., 1].sum(0)


def _from_logits(
    logits: Tensor, targets: Tensor, head: Sharded, wanted: bool
) -> tuple[Tensor, Tensor]:
    """Each row's cross-entropy and, if wanted, its gradient, which may overwrite the logits."""
    axes, columns, counted = (
        head.axes("vocab"),
        targets - head.span("vocab").start,
        targets != IGNORE,
    )
    if not fast.applies(logits):
        lse, picked = over_ranks(statistics(logits, columns), axes)
        dlogits = gradient(logits, columns, counted, lse) if wanted else logits
        return torch.where(counted, lse - picked, 0), dlogits
    from fn_parallel.ops.kernels import loss

    at_once = wanted and axes.size == 1
    lse, picked = over_ranks(loss.statistics(logits, columns, counted, overwrite=at_once), axes)
    if wanted and not at_once:
        loss.overwrite_with_gradient(logits, columns, counted, lse)
    return torch.where(counted, lse - picked, 0), logits


def _fused_chunk(x: Tensor, w: FusedHead, targets: Tensor, head: Sharded) -> tuple[Tensor, ...]:
    """`_from_logits`, from the hidden states, with a factor for each row of the gradient."""
    columns, counted = targets - head.span("vocab").start, targets != IGNORE
    inside = columns.clamp(0, len(w.matrix) - 1)
    terms, reference, lse, logit = w.exponentials(x, inside)
    here = inside == columns
    lse, picked = over_ranks(torch.stack([lse, logit * here], 1), head.axes("vocab"))
    # The cap binds only if another rank has a logit far above all of the row's here.
    total = (lse - reference).clamp(max=75).exp()
    terms.scatter_(
        1, inside[:, None], ((logit - reference).exp() - total * here)[:, None].to(x.dtype)
    )
    return torch.where(counted, lse - picked, 0), terms, torch.where(counted, 1 / total, 0)[:, None]


def _gpu_rows(tokens: int, width: int) -> int:
    """Each chunk adds to the head's whole gradient, so fewer are faster."""
    logits = min(max(CHUNK, tokens * width // 2), 4 * CHUNK)
    return 1 << max(1, logits // width).bit_length() - 1


class _Job(NamedTuple):
    head: Sharded
    targets_T: Tensor
    cap: float | None
    summed: bool
    differentiated: bool
    fused: bool
    whole: bool  # one chunk, which no later call may drop


class _Chunk(NamedTuple):
    """Some rows' cross-entropy. Any gradient is `dlogits`, times the `factor` of each row."""

    weight: Weight | FusedHead
    loss: Tensor
    dlogits: Tensor
    factor: Tensor | None = None


class _Kept(list[_Chunk]):
    """A call's first chunk, until its backward pass or the next call, whichever comes first."""


_LATEST: WeakValueDictionary[Mesh, _Kept] = WeakValueDictionary()


def _chunk_rows(x_TD: Tensor, job: _Job) -> Sequence[Rows]:
    # From the widest slice, so that all ranks take as many chunks.
    widest = -(-job.head.layout.shape[0] // job.head.axes("vocab").size)
    rows = _gpu_rows(len(x_TD), widest) if fast.on_gpu(x_TD) else CPU_ROWS
    if job.fused:  # the rows that have a target come first
        order_T = (job.targets_T == IGNORE).to(torch.uint8).argsort(stable=True)
        return [order_T] if job.whole else order_T.split(rows)
    return [slice(start, start + rows) for start in range(0, max(1, len(x_TD)), rows)]


def _chunk_of(x: Tensor, targets: Tensor, job: _Job, wanted: bool) -> _Chunk:
    """Its loss is the same whether or not a gradient is `wanted`: a policy's is its reference's."""
    if job.fused:
        fused = FusedHead.of(job.head.local, targets)
        return _Chunk(fused, *_fused_chunk(x, fused, targets, job.head))
    weight = weight_of(job.head)
    if not job.cap:
        return _Chunk(weight, *_from_logits(weight.forward(x), targets, job.head, wanted))
    unit = weight.forward(x).div_(job.cap).tanh_()
    loss, dlogits = _from_logits(unit * job.cap, targets, job.head, wanted)
    return _Chunk(weight, loss, dlogits.addcmul_(dlogits, unit.square_(), value=-1))


def _own_sum(job: _Job, dtype: torch.dtype) -> GradientSum:
    head = job.head
    return GradientSum(head.local.shape, fast.accumulation_dtype(dtype), head.layout.mesh)


def _sweep(
    x_TD: Tensor,
    job: _Job,
    wants_dx: bool,
    dw: GradientSum | None,
    kept: list[_Chunk],
    weights_T: Any = None,
) -> tuple[Tensor, list[tuple[Rows, Tensor, Any]]]:
    """The summed cross-entropy, in whose gradients the rows may have weights.

    The head's is added to any `dw`. That of `x` is returned by chunk, as a matrix and a factor for
    each of its rows. The first chunk is taken from `kept`, if it is there.
    """
    losses, dx = [], []
    for rows in _chunk_rows(x_TD, job):
        x = x_TD[rows]
        weight, loss, dlogits, factor = (
            kept.pop()
            if kept
            else _chunk_of(x, job.targets_T[rows], job, wants_dx or dw is not None)
        )
        if weights_T is not None:
            factor = weights_T[rows, None] * (1 if factor is None else factor)
        losses.append(loss)
        if wants_dx:
            dx.append((rows, weight.input_gradient(dlogits), 1 if factor is None else factor))
        if dw is not None:
            x = x if factor is None else torch.mul(x, factor, out=torch.empty_like(x))
            weight._replace(sink=dw.sink).own_gradient(dlogits, x)
        del dlogits
    return torch.cat(losses).sum(), dx


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, sink: Tensor | None, job: _Job) -> Tensor:
        ctx.job, ctx.sink, ctx.shape = job, sink, x.shape
        _LATEST.pop(mesh := job.head.layout.mesh, _Kept()).clear()
        wants = [job.differentiated and wanted for wanted in ctx.needs_input_grad[:2]]
        if job.summed:
            # The head's gradient has a sum of its own, until it is known what to multiply it by.
            ctx.dw = _own_sum(job, x.dtype) if wants[1] else None
            total, ctx.dx = _sweep(x, job, wants[0], ctx.dw, [])
            return -total
        first, *later = _chunk_rows(x, job)
        losses = x.new_empty(len(x), dtype=fast.accumulation_dtype(x.dtype))
        for rows in later:
            losses[rows] = _chunk_of(x[rows], job.targets_T[rows], job, False).loss
        ctx.kept = _Kept([_chunk_of(x[first], job.targets_T[first], job, any(wants))])
        losses[first] = ctx.kept[0].loss
        if not job.whole:
            _LATEST[mesh] = ctx.kept
        ctx.save_for_backward(x, w)
        return 0 - losses  # which leaves no -0.0

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        fast.refuse_second_order()
        job, (wants_dx, wants_dw) = ctx.job, ctx.needs_input_grad[:2]
        into = None if ctx.sink is None else GradientSum.of(ctx.sink)
        # Each rank's logits feed the result of every rank that shares its rows.
        scale: Tensor | None = -psum(cotangent, job.head.axes("vocab"))
        if job.summed:
            parts, dw = ctx.dx, ctx.dw
        else:
            x = ctx.saved_tensors[0]
            dw = _own_sum(job, x.dtype) if wants_dw else None
            # A write that is put off would keep its chunk of logits.
            dw = into if dw and into and into.dtype == dw.dtype and into.deferred is None else dw
            parts, scale = _sweep(x, job, wants_dx, dw, ctx.kept, scale)[1], None
        dx = parts[0][1].new_empty(ctx.shape) if parts else None
        for rows, part, factor in parts:
            factor = factor if scale is None else scale * factor
            dx[rows] = torch.mul(part, factor, out=torch.empty_like(part))  # type: ignore[index]
        if dw is None:
            return dx, None, None, None
        if into is None:
            total = dw.so_far() if scale is None else dw.so_far() * scale
            return dx, total.to(job.head.local.dtype), None, None
        if dw is not into:
            into.add(dw.take(), scale)
        parts.clear()
        return dx, None, token(), None
