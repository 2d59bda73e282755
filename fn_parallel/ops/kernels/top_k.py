"""The columns of each row's largest values, for rows short enough to hold in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fn_parallel.ops.kernels.tiles import launch


@triton.jit(do_not_specialize=["tokens"])
def _top_k(
    scores: tl.tensor,
    chosen: tl.tensor,
    tokens: tl.tensor,
    E: tl.constexpr,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = tl.arange(0, WIDTH)[None, :]
    x = tl.load(scores + row[:, None] * E + column, (row < tokens)[:, None] & (column < E), 0.0)
    # With NaN as the lowest number, even a diverged row chooses K real and distinct experts.
    x = tl.where(column < E, tl.where(x > -3e38, x, -3e38), float("-inf"))
    for k in range(K):
        best = tl.min(tl.where(x == tl.max(x, 1)[:, None], column, WIDTH), 1)
        tl.store(chosen + row * K + k, best, row < tokens)
        x = tl.where(column == best[:, None], float("-inf"), x)


def top_k(scores_TE: Tensor, k: int) -> Tensor:
    """Largest first; of equal values, the lowest column first."""
    tokens, experts = scores_TE.shape
    chosen_TK = scores_TE.new_empty(tokens, k, dtype=torch.int64)
    width = triton.next_power_of_2(experts)
    rows = max(1, 2048 // width)
    launch(_top_k, triton.cdiv(tokens, rows))(scores_TE, chosen_TK, tokens, experts, k, width, rows)
    return chosen_TK
