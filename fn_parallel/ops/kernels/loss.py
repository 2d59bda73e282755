"""A chunk of logits reduced to its loss, and overwritten with its gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 16384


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
        top, total = float("-inf"), 0.0
        for start in range(0, width, BLOCK):
            at = start + tl.arange(0, BLOCK)
            x = tl.load(logits + at, at < width, float("-inf"), eviction_policy="evict_last")
            x = x.to(tl.float32)
            new_top = tl.maximum(top, tl.max(x))
            total = total * tl.exp(top - new_top) + tl.sum(tl.exp(x - new_top))
            top = new_top
        lse = top + tl.log(total)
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
            at = (blocks - 1 - block) * BLOCK + tl.arange(0, BLOCK)
            x = tl.load(logits + at, at < width, 0, eviction_policy="evict_first").to(tl.float32)
            dx = tl.exp(x - lse) - tl.where(at == column.to(tl.int32), 1.0, 0.0)
            tl.store(logits + at, tl.where(keep, dx, 0.0), at < width)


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
    block = min(BLOCK, triton.next_power_of_2(width))
    warps = max(1, block // 512)  # a long row fills its multiprocessor, so few rows share the L2
    arguments = logits, columns, counted, stats, width, block, measure, overwrite
    _softmax_rows[(rows,)](*arguments, num_warps=warps)
