"""The loss with no pass over the logits: their matmul writes exponentials, for Hopper in bf16.

A row's are taken against one of its logits, and are not normalised. bf16 has the range for that,
and the row's divisor can go on the thin operand of each matmul that follows. If a row comes near
to overflow, the matmul runs again against the true maxima; else that launch has nothing to do.

Each matmul takes only the first `used` rows. That number is on the device, and is a multiple of
TILE unless it is all the rows.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fn_parallel.ops.kernels.rows import sum_rows
from fn_parallel.ops.kernels.tiles import Tiling, blocks, halves, launch, place, processors, write

TILE, BAND = tl.constexpr(128), 16
LOG2_E = tl.constexpr(1.4426950408889634)
TILING = Tiling(width=256, depth=64, stages=3, warps=8)
BACKWARD = TILING._replace(stages=4)
LIMIT = 50.0  # of a logit over its row's reference
ROUNDS, MOST_PARTS = 8, 16  # of tiles for each processor, and of a sum over the vocabulary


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
    used: tl.tensor,
    tokens: tl.tensor,
    D: tl.constexpr,
    V: tl.constexpr,
    BAND: tl.constexpr,
) -> None:
    """`tops` and `sums` have a row for each tile of the vocabulary."""
    WIDTH: tl.constexpr = w.block_shape[0]
    DEPTH: tl.constexpr = w.block_shape[1]
    across: tl.constexpr = (V + WIDTH - 1) // WIDTH
    down = tl.cdiv(tl.load(used), TILE)
    for index in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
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


def forward(x_TD: Tensor, head_VD: Tensor, columns_T: Tensor, used: Tensor) -> list[Tensor]:
    """`exp(logits - reference)`; then each row's reference, logsumexp and logit in its column.

    The rows that are not used may hold anything.
    """
    (T, D), V, (width, depth, stages, warps) = x_TD.shape, len(head_VD), TILING
    picked_T = x_TD.new_empty(T, dtype=torch.float32)
    launch(_picked, T)(x_TD, head_VD, columns_T, picked_T, D)
    out_TV = x_TD.new_empty(T, triton.cdiv(V, 8) * 8)[:, :V]
    tops, sums = picked_T.new_empty(2, triton.cdiv(V, width), T)
    matrices = blocks(x_TD, TILE.value, depth), blocks(head_VD, width, depth)

    def exponentiate(references_T: Tensor, used: Tensor) -> None:
        launch(_exponentials, processors(x_TD.device))(
            *(*matrices, blocks(out_TV, TILE.value, width // 2)),
            *(references_T, tops, sums, used, T, D, V, BAND),
            num_stages=stages,
            num_warps=warps,
        )

    exponentiate(picked_T, used)
    top_T = tops.amax(0)
    again = ((top_T - picked_T > LIMIT) & (torch.arange(T, device=used.device) < used)).any()
    reference_T = torch.where(again, top_T, picked_T)
    exponentiate(reference_T, used * again)
    return [out_TV, reference_T, reference_T + sums.sum(0).log(), picked_T]


@triton.jit(do_not_specialize=["parts", "steps"])
def _input_gradient(
    dy: tl.tensor_descriptor,
    w: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    used: tl.tensor,
    parts: tl.tensor,
    steps: tl.tensor,
    D: tl.constexpr,
    BAND: tl.constexpr,
) -> None:
    DEPTH: tl.constexpr = w.block_shape[0]
    WIDTH: tl.constexpr = w.block_shape[1]
    across: tl.constexpr = (D + WIDTH - 1) // WIDTH
    down = tl.cdiv(tl.load(used), TILE)
    for index in range(tl.program_id(0), parts * down * across, tl.num_programs(0)):
        part = index // (down * across)
        m, n = place(index % (down * across), down, across, BAND)
        total = tl.zeros([TILE, WIDTH], tl.float32)
        for v in range(part * steps * DEPTH, (part + 1) * steps * DEPTH, DEPTH):
            total = tl.dot(dy.load([m * TILE, v]), w.load([v, n * WIDTH]), total)
        sides = halves(total.to(out.dtype))
        for i in tl.static_range(2):
            out.store([part, m * TILE, n * WIDTH + i * (WIDTH // 2)], sides[i][None])


def input_gradient(dy_TV: Tensor, head_VD: Tensor, used: Tensor) -> Tensor:
    """`dy @ head`, with zeros in the rows that are not used.

    The result has few tiles and long sums. So that no processor is idle, they are taken in parts.
    """
    T, (V, D), (width, depth, stages, warps) = len(dy_TV), head_VD.shape, BACKWARD
    tiles, programs = triton.cdiv(T, TILE.value) * triton.cdiv(D, width), processors(used.device)
    parts = max(1, min(ROUNDS * programs // tiles, MOST_PARTS, V // depth))
    out_PTD = dy_TV.new_empty(parts, T, D)
    launch(_input_gradient, programs)(
        *(blocks(dy_TV, TILE.value, depth), blocks(head_VD, depth, width)),
        *(blocks(out_PTD, TILE.value, width // 2), used),
        *(parts, triton.cdiv(V, parts * depth), D, BAND),
        num_stages=stages,
        num_warps=warps,
    )
    slots_TP = torch.arange(parts * T, device=used.device).view(parts, T).mT
    return sum_rows(out_PTD.flatten(0, 1), slots_TP.where(slots_TP[:, :1] < used, parts * T))


@triton.jit(do_not_specialize=["vocab"])
def _own_gradient(
    dy: tl.tensor_descriptor,
    x: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    used: tl.tensor,
    vocab: tl.tensor,
    D: tl.constexpr,
    BAND: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    DEPTH: tl.constexpr = x.block_shape[0]
    WIDTH: tl.constexpr = x.block_shape[1]
    across: tl.constexpr = (D + WIDTH - 1) // WIDTH
    down, end = tl.cdiv(vocab, TILE), tl.load(used)
    count = tl.where(end == 0, 0, down * across) if ADD else down * across
    for index in range(tl.program_id(0), count, tl.num_programs(0)):
        m, n = place(index, down, across, BAND)
        total = tl.zeros([TILE, WIDTH], tl.float32)
        for t in range(0, end, DEPTH):
            total = tl.dot(dy.load([t, m * TILE]).T, x.load([t, n * WIDTH]), total)
        # A quarter at a time, to fit in shared memory.
        left, right = halves(total)
        parts = halves(left) + halves(right)
        for i in tl.static_range(4):
            write(out, [m * TILE, n * WIDTH + i * (WIDTH // 4)], parts[i], ADD)


def own_gradient(out_VD: Tensor, dy_TV: Tensor, x_TD: Tensor, used: Tensor, add: bool) -> None:
    """Write or add `dy.mT @ x` to `out`, which is in float32."""
    (V, D), (width, depth, stages, warps) = out_VD.shape, BACKWARD
    launch(_own_gradient, processors(used.device))(
        *(blocks(dy_TV, depth, TILE.value), blocks(x_TD, depth, width)),
        *(blocks(out_VD, TILE.value, width // 4), used, V, D, BAND, add),
        num_stages=stages,
        num_warps=warps,
    )
