"""A chunk of logits reduced to its loss, and overwritten with its gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fn_parallel.ops.kernels.tiles import launch

BLOCK = 8192


@triton.jit
def _softmax_rows(
    logits: tl.tensor,
    columns: tl.tensor,
    counted: tl.tensor,
    stats: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
    MEASURE: tl.constexpr,
    OVERWRITE: tl.constexpr,
) -> None:
    """One row for each program. Without MEASURE, `stats` gives the row's logsumexp."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * width
    column = tl.load(columns + row)
    if MEASURE:
        # Each thread keeps its own running maximum and sum, so the loop has no barrier.
        top = tl.full([BLOCK // 8], -3e38, tl.float32)
        total = tl.zeros([BLOCK // 8], tl.float32)
        for start in range(0, width, BLOCK):
            at = start + tl.arange(0, BLOCK // 8)[:, None] * 8 + tl.arange(0, 8)[None, :]
            x = tl.load(logits + at, at < width, float("-inf"), eviction_policy="evict_last")
            new_top = tl.maximum(top, tl.max(x.to(tl.float32), 1))
            terms = tl.exp(x.to(tl.float32) - new_top[:, None])
            total, top = total * tl.exp(top - new_top) + tl.sum(terms, 1), new_top
        highest = tl.max(top)
        lse = highest + tl.log(tl.sum(total * tl.exp(top - highest)))
        picked = tl.load(logits + column, (column >= 0) & (column < width), 0).to(tl.float32)
        tl.store(stats + 2 * row, lse)
        tl.store(stats + 2 * row + 1, picked)
        tl.debug_barrier()  # the target's logit is read before another warp overwrites it
    else:
        lse = tl.load(stats + row)
    if OVERWRITE:
        keep = tl.load(counted + row) != 0
        blocks = tl.cdiv(width, BLOCK)
        for block in range(blocks):  # backwards: the end of the row is the likeliest in cache
            to = (blocks - 1 - block) * BLOCK + tl.arange(0, BLOCK)
            y = tl.load(logits + to, to < width, 0, eviction_policy="evict_first").to(tl.float32)
            dy = tl.exp(y - lse) - tl.where(to == column.to(tl.int32), 1.0, 0.0)
            tl.store(
                logits + to, tl.where(keep, dy, 0.0), to < width, eviction_policy="evict_first"
            )


def statistics(logits_TV: Tensor, columns_T: Tensor, counted_T: Tensor, overwrite: bool) -> Tensor:
    """Each row's logsumexp and picked logit. With `overwrite`, the gradient in the same pass."""
    stats_T2 = logits_TV.new_empty(len(logits_TV), 2, dtype=torch.float32)
    _launch(logits_TV, columns_T, counted_T, stats_T2, True, overwrite)
    return stats_T2


def overwrite_with_gradient(
    logits_TV: Tensor, columns_T: Tensor, counted_T: Tensor, lse_T: Tensor
) -> None:
    _launch(logits_TV, columns_T, counted_T, lse_T.contiguous(), False, True)


def _launch(
    logits: Tensor, columns: Tensor, counted: Tensor, stats: Tensor, measure: bool, overwrite: bool
) -> None:
    rows, width = logits.shape
    block = min(BLOCK, max(256, triton.next_power_of_2(width)))
    warps = block // 256  # long rows fill the multiprocessors, so that few rows share the L2
    arguments = logits, columns, counted, stats, width, block, measure, overwrite
    launch(_softmax_rows, rows)(*arguments, num_warps=warps)
