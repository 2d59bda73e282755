"""Cross-entropy from hidden states, over a vocabulary that may be split."""

from typing import Any

import torch
from torch import Tensor

from fn_parallel.core import fast
from fn_parallel.core.batch import IGNORE
from fn_parallel.core.collectives import all_gather, psum
from fn_parallel.core.layout import Sharded
from fn_parallel.core.mesh import Axes
from fn_parallel.core.sums import GradientSum, token
from fn_parallel.ops.weights import linear, write_product

CHUNK = 2**29  # logits held at a time, 1 GiB in 16 bits; or half of all, up to 4 times this
CPU_ROWS = 256  # enough for a matmul to run at speed


def cross_entropy(
    x_TD: Tensor, head_VD: Sharded, targets_T: Tensor, token_axes: Axes | None = None
) -> Tensor:
    """The summed cross-entropy of `x @ head.mT` where a target is not -100, in float32 or wider.

    It holds one chunk of logits at a time, and takes the chunk's gradient while it has them.
    Ranks that split both the vocabulary and the tokens pool those, and the first reports the sum.
    """
    if token_axes and (pool := head_VD.axes("vocab") & token_axes).size > 1:
        total = cross_entropy(all_gather(x_TD, pool), head_VD, all_gather(targets_T, pool))
        return total * (pool.index == 0)
    if fast.transformed():
        return plain(x_TD, head_VD, targets_T)
    wanted = torch.is_grad_enabled()
    return _Chunked.apply(x_TD, head_VD.local, head_VD.sink, head_VD, targets_T, wanted)


def plain(x_TD: Tensor, head_VD: Sharded, targets_T: Tensor) -> Tensor:
    logits_TV = linear(x_TD, head_VD)
    here_T2 = statistics(logits_TV, targets_T - head_VD.span("vocab").start)
    lse_T, picked_T = _over_ranks(here_T2, head_VD.axes("vocab"))
    return torch.where(targets_T == IGNORE, 0, lse_T - picked_T).sum()


def statistics(logits_TV: Tensor, columns_T: Tensor) -> Tensor:
    """Each row's logsumexp, and its logit in the given column or 0 if that is out of range."""
    logits_TV = logits_TV.to(fast.wide(logits_TV.dtype))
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


def _over_ranks(here_T2: Tensor, axes: Axes) -> tuple[Tensor, Tensor]:
    if axes.size == 1:
        return here_T2[:, 0], here_T2[:, 1]
    all_NT2 = all_gather(here_T2[None], axes)
    return all_NT2[..., 0].logsumexp(0), all_NT2[..., 1].sum(0)


def _chunk(logits: Tensor, targets: Tensor, head: Sharded, wanted: bool) -> tuple[Tensor, Tensor]:
    """Each row's loss and, if wanted, the logits' gradient, which may overwrite them."""
    axes, columns, counted = (
        head.axes("vocab"),
        targets - head.span("vocab").start,
        targets != IGNORE,
    )
    if not fast.applies(logits):
        lse, picked = _over_ranks(statistics(logits, columns), axes)
        dlogits = gradient(logits, columns, counted, lse) if wanted else logits
        return torch.where(counted, lse - picked, 0), dlogits
    from fn_parallel.ops.kernels import loss

    at_once = wanted and axes.size == 1
    lse, picked = _over_ranks(loss.statistics(logits, columns, counted, overwrite=at_once), axes)
    if wanted and not at_once:
        loss.overwrite_with_gradient(logits, columns, counted, lse)
    return torch.where(counted, lse - picked, 0), logits


def _head_serves(x_TD: Tensor, w_VD: Tensor) -> bool:
    suits = x_TD.dtype != torch.float16 and x_TD.shape[1] % 8 == 0 and len(w_VD) > 0
    return suits and fast.applies(x_TD) and fast.beats_cublas(x_TD.device)


def _fused_chunk(x: Tensor, w: Tensor, targets: Tensor, head: Sharded) -> tuple[Tensor, ...]:
    """`_chunk` from the hidden states, with the gradient as a matrix and a factor for each row."""
    columns, counted = targets - head.span("vocab").start, targets != IGNORE
    inside = columns.clamp(0, len(w) - 1)
    terms, reference, lse, logit = _exponentials(x, w, inside)
    here = inside == columns
    lse, picked = _over_ranks(torch.stack([lse, logit * here], 1), head.axes("vocab"))
    # The cap binds only if another rank has a logit far above all of the row's here.
    total = (lse - reference).clamp(max=75).exp()
    terms.scatter_(
        1, inside[:, None], ((logit - reference).exp() - total * here)[:, None].to(x.dtype)
    )
    return torch.where(counted, lse - picked, 0), terms, torch.where(counted, 1 / total, 0)[:, None]


@torch.library.custom_op("fn_parallel::head", mutates_args=())
def _exponentials(x: Tensor, w: Tensor, columns: Tensor) -> list[Tensor]:
    from fn_parallel.ops.kernels import head

    return head.forward(x.contiguous(), w.contiguous(), columns)


@_exponentials.register_fake
def _(x: Tensor, w: Tensor, columns: Tensor) -> list[Tensor]:
    terms = x.new_empty(len(x), -(-len(w) // 8) * 8)[:, : len(w)]
    return [terms, *(x.new_empty(len(x), dtype=torch.float32) for _ in range(3))]


def _times(x: Tensor, factor: Tensor) -> Tensor:
    """In the type of `x`, with no wider copy on the way."""
    return torch.mul(x, factor, out=torch.empty_like(x))


def _gpu_rows(tokens: int, width: int) -> int:
    """Each chunk adds to the head's whole gradient, so fewer are faster."""
    logits = min(max(CHUNK, tokens * width // 2), 4 * CHUNK)
    return 1 << max(1, logits // width).bit_length() - 1


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        w: Tensor,
        sink: Tensor | None,
        head: Sharded,
        targets: Tensor,
        wanted: bool,
    ) -> Tensor:
        ctx.axes, ctx.sink, wide = head.axes("vocab"), sink, fast.wide(x.dtype)
        dx = x.new_empty(x.shape) if wanted and ctx.needs_input_grad[0] else None
        dw = w.new_empty(w.shape, dtype=wide) if wanted and ctx.needs_input_grad[1] else None
        # From the widest slice, so that all ranks take as many chunks.
        widest = -(-head.layout.shape[0] // ctx.axes.size)
        rows = _gpu_rows(len(x), widest) if fast.on_gpu(x) else CPU_ROWS
        losses, factors, fused = [], [], wanted and _head_serves(x, w)
        for start in range(0, max(1, len(x)), rows):
            cut = slice(start, start + rows)
            if fused:
                loss, dlogits, factor = _fused_chunk(x[cut], w, targets[cut], head)
                factors.append(factor)
            else:
                loss, dlogits = _chunk(x[cut] @ w.mT, targets[cut], head, wanted)
            losses.append(loss)
            if dx is not None:
                torch.mm(dlogits, w, out=dx[cut])
            if dw is not None:
                part = _times(x[cut], factors[-1]) if fused else x[cut]
                write_product(dw, dlogits.mT, part, add=start > 0)
            del dlogits
        ctx.dx, ctx.dw, ctx.dtype = dx, dw, w.dtype
        ctx.factors = torch.cat(factors) if fused else 1
        return torch.cat(losses).sum()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        fast.refuse_second_order()
        # Each rank's logits feed the loss of every rank that shares its rows.
        scale, dx, dw, done = psum(cotangent, ctx.axes), ctx.dx, ctx.dw, None
        if dw is not None and ctx.sink is not None:
            GradientSum.of(ctx.sink).add(dw, scale)
            dw, done = None, token()
            del ctx.dx, ctx.dw
        dx = None if dx is None else _times(dx, scale * ctx.factors)
        dw = None if dw is None else (dw * scale).to(ctx.dtype)
        return dx, dw, done, None, None, None
