"""The loss with no pass over the logits: their matmul writes exponentials, for Hopper in bf16.

A row's are taken against one of its logits, and are not normalised. bf16 has the range for that,
and the row's divisor can go on the thin operand of each matmul that follows. If a row comes near
to overflow, the matmul runs again against the true maxima; else that launch has nothing to do.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fn_parallel.ops.kernels.tiles import Tiling, blocks, halves, launch, place, processors

TILE, BAND = tl.constexpr(128), 16
LOG2_E = tl.constexpr(1.4426950408889634)
TILING = Tiling(width=256, depth=64, stages=3, warps=8)
LIMIT = 50.0  # of a logit over its row's reference


@triton.jit
def _picked(
    x: tl.tensor, w: tl.tensor, columns: tl.tensor, out: tl.tensor, D: tl.constexpr
) -> None:
    row, d = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(D))
    a = tl.load(x + row * D + d, d < D, 0.0).to(tl.float32)
    b = tl.load(w + tl.load(columns + row) * D + d, d < D, 0.0).to(tl.float32)
    tl.store(out + row, tl.sum(a * b))


@triton.jit(do_not_specialize=["tokens"])
def _exponentials(
    x: tl.tensor_descriptor,
    w: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    references: tl.tensor,
    tops: tl.tensor,
    sums: tl.tensor,
    wanted: tl.tensor,
    tokens: tl.tensor,
    D: tl.constexpr,
    V: tl.constexpr,
    BAND: tl.constexpr,
) -> None:
    """`tops` and `sums` have a row for each tile of the vocabulary."""
    WIDTH: tl.constexpr = w.block_shape[0]
    DEPTH: tl.constexpr = w.block_shape[1]
    across: tl.constexpr = (V + WIDTH - 1) // WIDTH
    down = tl.cdiv(tokens, TILE)
    count = tl.where(tl.load(wanted) != 0, down * across, 0)
    for index in tl.range(tl.program_id(0), count, tl.num_programs(0), flatten=True):
        m, n = place(index, down, across, BAND)
        logits = tl.zeros([TILE, WIDTH], tl.float32)
        for d in range(0, D, DEPTH):
            logits = tl.dot(x.load([m * TILE, d]), w.load([n * WIDTH, d]).T, logits)
        t = m * TILE + tl.arange(0, TILE)
        reference = tl.load(references + t, t < tokens, 0.0) * LOG2_E
        parts, top, total = halves(logits), float("-inf"), 0.0
        for i in tl.static_range(2):
            part, left = parts[i], n * WIDTH + i * (WIDTH // 2)
            if V % WIDTH:
                part = tl.where(tl.arange(0, WIDTH // 2)[None, :] < V - left, part, float("-inf"))
            terms = tl.exp2(part * LOG2_E - reference[:, None])
            out.store([m * TILE, left], terms.to(out.dtype))
            top, total = tl.maximum(top, tl.max(part, 1)), total + tl.sum(terms, 1)
        tl.store(tops + n * tokens + t, top, t < tokens)
        tl.store(sums + n * tokens + t, total, t < tokens)


def forward(x_TD: Tensor, head_VD: Tensor, columns_T: Tensor) -> list[Tensor]:
    """`exp(logits - reference)`; then each row's reference, logsumexp and logit in its column."""
    (T, D), V, (width, depth, stages, warps) = x_TD.shape, len(head_VD), TILING
    picked_T = x_TD.new_empty(T, dtype=torch.float32)
    launch(_picked, T)(x_TD, head_VD, columns_T, picked_T, D)
    out_TV = x_TD.new_empty(T, triton.cdiv(V, 8) * 8)[:, :V]
    tops, sums = picked_T.new_empty(2, triton.cdiv(V, width), T)
    matrices = blocks(x_TD, TILE.value, depth), blocks(head_VD, width, depth)

    def exponentiate(references_T: Tensor, wanted: Tensor) -> None:
        launch(_exponentials, processors(x_TD.device))(
            *(*matrices, blocks(out_TV, TILE.value, width // 2)),
            *(references_T, tops, sums, wanted, T, D, V, BAND),
            num_stages=stages,
            num_warps=warps,
        )

    exponentiate(picked_T, picked_T.new_ones((), dtype=torch.bool))
    top_T = tops.amax(0)
    again = (top_T - picked_T > LIMIT).any()
    reference_T = torch.where(again, top_T, picked_T)
    exponentiate(reference_T, again)
    return [out_TV, reference_T, reference_T + sums.sum(0).log(), picked_T]
