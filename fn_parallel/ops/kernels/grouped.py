"""Matmuls over rows sorted by expert, each tile of rows against its own expert's weights.

R is the rows of a `rows.Layout`. An operand indexed by token is gathered as it is loaded, so it
is never copied for each of its experts. Padding rows read as zeros and so stay zeros throughout.

Before Hopper there is no copy engine, and Triton lowers each descriptor to unpipelined loads of
single elements. Those cards take the plain twin.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fn_parallel.core import fast
from fn_parallel.ops.kernels import rows
from fn_parallel.ops.kernels.swiglu import activated
from fn_parallel.ops.kernels.tiles import (
    RANK_STEP,
    Tiling,
    blocks,
    halves,
    launch,
    place,
    processors,
    stacked,
    write,
)

TILE, BAND = tl.constexpr(rows.TILE), tl.constexpr(8)
HOPPER = Tiling(width=256, depth=64, stages=4, warps=8)  # up to 225 KiB of shared memory
PORTABLE = Tiling(width=128, depth=32, stages=4, warps=8)  # under 99 KiB

# A matmul has two options, each a pair of tensors. `adapter` is [R, rank] and [..., E, N, rank],
# whose product it adds to its own. `scales` are fp8's: for each row, and as [..., E, N].
Pair = tuple[Tensor, Tensor] | tuple[None, None]
NEITHER: Pair = None, None


def _tiling(device: torch.device) -> Tiling:
    return HOPPER if fast.hopper(device) else PORTABLE


def _tiling_for(outputs: int, device: torch.device) -> Tiling:
    tiling = _tiling(device)
    return tiling._replace(width=min(tiling.width, max(32, triton.next_power_of_2(outputs))))


def _with_rank(adapter: Pair) -> tuple[Tensor | None, Tensor | None, int]:
    """The `thin`, `factor` and `RANK` of `_thin_product`."""
    if adapter[0] is None:
        return None, None, 0
    return adapter[0].contiguous(), adapter[1].contiguous(), adapter[0].shape[1]


@triton.jit
def _thin_product(
    thin: tl.tensor,
    factor: tl.tensor,
    row: tl.tensor,
    at: tl.tensor,
    inside: tl.tensor,
    RANK: tl.constexpr,
) -> tl.tensor:
    """Some rows of `thin` times the rows `at` of `factor`. With no adapter, zeros."""
    total = tl.zeros([row.shape[0], at.shape[0]], tl.float32)
    if thin is not None:
        for start in range(0, RANK, RANK_STEP):
            r = start + tl.arange(0, RANK_STEP)
            rhs = tl.load(factor + at.to(tl.int64)[:, None] * RANK + r, inside[:, None], 0.0)
            total = tl.dot(tl.load(thin + row.to(tl.int64)[:, None] * RANK + r), rhs.T, total)
    return total


@triton.jit
def _gather(
    x: tl.tensor, token: tl.tensor, left: tl.tensor, D: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """`x[token, left : left + WIDTH]`, with zeros for padding."""
    d = left + tl.arange(0, WIDTH)
    inside = (token >= 0)[:, None] & ((d < D) | (D // WIDTH * WIDTH == D))[None, :]
    return tl.load(x + token.to(tl.int64)[:, None] * D + d[None, :], inside, 0.0)


@triton.jit(do_not_specialize=["swapped", "experts"])
def _gate_and_up(
    x: tl.tensor,
    w: tl.tensor_descriptor,
    weights: tl.tensor,
    gate_up: tl.tensor_descriptor,
    hidden: tl.tensor_descriptor,
    owners: tl.tensor,
    tokens: tl.tensor,
    pairs: tl.tensor,
    swapped: tl.tensor,
    bias: tl.tensor,
    experts: tl.tensor,
    thin: tl.tensor,
    factor: tl.tensor,
    RANK: tl.constexpr,
    x_scales: tl.tensor,
    w_scales: tl.tensor,
    D: tl.constexpr,
    F: tl.constexpr,
    KIND: tl.constexpr,
) -> None:
    HALF: tl.constexpr = w.block_shape[2]
    DEPTH: tl.constexpr = w.block_shape[3]
    across: tl.constexpr = (F + HALF - 1) // HALF
    m, n = place(tl.program_id(0), tl.num_programs(0) // across, across, BAND)
    expert = tl.load(owners + m)
    token = tl.load(tokens + m * TILE + tl.arange(0, TILE))
    pair = tl.load(pairs + m * TILE + tl.arange(0, TILE))
    if expert < 0:
        return
    weight = tl.load(weights + pair, pair >= 0, 0.0)

    column = tl.arange(0, 2 * HALF)
    matrix, output = (column // HALF ^ swapped) * experts + expert, n * HALF + column % HALF
    total = _thin_product(
        thin, factor, m * TILE + tl.arange(0, TILE), matrix * F + output, output < F, RANK
    )
    for d in range(0, D, DEPTH):
        both = w.load([0, expert, n * HALF, d]).reshape(2 * HALF, DEPTH)
        total = tl.dot(_gather(x, token, d, D, DEPTH), both.T, total)
    if x_scales is not None:
        total *= tl.load(x_scales + token, token >= 0, 0.0)[:, None]
        total *= tl.load(w_scales + matrix * F + output, output < F, 0.0)[None, :]

    first, second = halves(total)
    if bias is not None:
        f = n * HALF + tl.arange(0, HALF)[None, :]
        first += tl.load(bias + (swapped * experts + expert) * F + f, f < F, 0.0)
        second += tl.load(bias + ((1 - swapped) * experts + expert) * F + f, f < F, 0.0)
    gate_up.store([swapped, m * TILE, n * HALF], first.to(hidden.dtype).reshape(1, TILE, HALF))
    gate_up.store([1 - swapped, m * TILE, n * HALF], second.to(hidden.dtype).reshape(1, TILE, HALF))
    if KIND == "swiglu":
        sigmoid = tl.sigmoid(tl.where(swapped == 0, first, second))
        product = first * second * sigmoid * weight[:, None]
    else:
        gate, up = tl.where(swapped == 0, first, second), tl.where(swapped == 0, second, first)
        gate, _, up, _ = activated(gate, up, KIND)
        product = gate * up * weight[:, None]
    hidden.store([m * TILE, n * HALF], product.to(hidden.dtype))


def gate_and_up(
    x_TD: Tensor,
    weights_TK: Tensor,
    gate_EFD: Tensor,
    up_EFD: Tensor,
    layout: rows.Layout,
    gate_up_2RF: Tensor,
    bias_2EF: Tensor | None = None,
    kind: str = "swiglu",
    adapter: Pair = NEITHER,
    scales: Pair = NEITHER,
) -> Tensor:
    """Fill `gate_up_2RF` with both projections, and return `weight` times their activation."""
    E, F, D = gate_EFD.shape
    width, depth, stages, warps = _tiling(x_TD.device)
    half, depth = width // 2, depth * 2 // x_TD.itemsize
    w, swapped = stacked(gate_EFD, up_EFD, [2, 1, half, depth])
    hidden_RF = gate_up_2RF.new_empty(gate_up_2RF.shape[1:])
    launch(_gate_and_up, len(layout.owners) * triton.cdiv(F, half))(
        x_TD,
        w,
        weights_TK,
        blocks(gate_up_2RF, rows.TILE, half),
        blocks(hidden_RF, rows.TILE, half),
        layout.owners,
        layout.tokens_R,
        layout.pairs_R,
        swapped,
        bias_2EF,
        E,
        *_with_rank(adapter),
        *scales,
        D,
        F,
        kind,
        num_stages=stages,
        num_warps=warps,
    )
    return hidden_RF


@triton.jit(do_not_specialize=["experts", "swapped"])
def _matmul(
    a: tl.tensor_descriptor,  # a pointer with GATHER
    w: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    starts: tl.tensor,
    owners: tl.tensor,
    tokens: tl.tensor,
    experts: tl.tensor,
    swapped: tl.tensor,
    thin: tl.tensor,
    factor: tl.tensor,
    RANK: tl.constexpr,
    a_scales: tl.tensor,
    w_scales: tl.tensor,
    N: tl.constexpr,
    INNER: tl.constexpr,
    TERMS: tl.constexpr,
    GATHER: tl.constexpr,
    TRANSPOSE: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = w.block_shape[2 if TRANSPOSE else 3]
    DEPTH: tl.constexpr = w.block_shape[3 if TRANSPOSE else 2]
    across: tl.constexpr = (N + WIDTH - 1) // WIDTH
    down = tl.load(starts + experts) // TILE
    # One program for each processor, flattened: a tile's loads start under the last one's stores.
    # An adapter's product is a second inner loop, with which Triton cannot do that.
    for index in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=RANK == 0):
        m, n = place(index, down, across, BAND)
        expert = tl.load(owners + m)
        if GATHER:
            token = tl.load(tokens + m * TILE + tl.arange(0, TILE))
        output = n * WIDTH + tl.arange(0, WIDTH)
        total = _thin_product(
            thin, factor, m * TILE + tl.arange(0, TILE), expert * N + output, output < N, RANK
        )
        for step in range((INNER + DEPTH - 1) // DEPTH * TERMS):
            term, k = step % TERMS, step // TERMS * DEPTH
            if GATHER:
                lhs = _gather(a, token, k, INNER, DEPTH)
            else:
                lhs = a.load([term, m * TILE, k]).reshape(TILE, DEPTH)
            if TRANSPOSE:
                rhs = w.load([term ^ swapped, expert, n * WIDTH, k]).reshape(WIDTH, DEPTH).T
            else:
                rhs = w.load([term ^ swapped, expert, k, n * WIDTH]).reshape(DEPTH, WIDTH)
            total = tl.dot(lhs, rhs, total)
        if a_scales is not None:
            row = token if GATHER else m * TILE + tl.arange(0, TILE)
            total *= tl.load(a_scales + row, row >= 0, 0.0)[:, None]
            total *= tl.load(w_scales + expert * N + output, output < N, 0.0)[None, :]
        # Half at a time: a whole tile would not fit in shared memory beside the pipeline.
        left, right = halves(total)
        out.store([m * TILE, n * WIDTH], left.to(out.dtype))
        out.store([m * TILE, n * WIDTH + WIDTH // 2], right.to(out.dtype))


def matmul(
    a: Tensor,
    ws: tuple[Tensor, ...],
    layout: rows.Layout,
    *,
    gather: bool = False,
    transpose: bool = False,
    adapter: Pair = NEITHER,
    scales: Pair = NEITHER,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Row r is the sum over i of `a[i, r] @ ws[i][expert of r]`.

    With `gather`, `a` is one matrix with a row for each token. With `transpose`, each expert's
    matrix is transposed.
    """
    E, inner, N = (ws[0].mT if transpose else ws[0]).shape
    width, depth, stages, warps = _tiling_for(N, a.device)
    depth = depth * 2 // a.itemsize
    stages -= adapter[0] is not None or scales[0] is not None  # they need shared memory too
    block = [1, 1, width, depth] if transpose else [1, 1, depth, width]
    w, swapped = stacked(ws[0], ws[1], block) if len(ws) == 2 else (blocks(ws[0][None], *block), 0)
    out_RN = a.new_empty(len(layout.tokens_R), N, dtype=dtype)
    launch(_matmul, processors(a.device))(
        a if gather else blocks(a, rows.TILE, depth),
        w,
        blocks(out_RN, rows.TILE, width // 2),
        layout.starts,
        layout.owners,
        layout.tokens_R,
        E,
        swapped,
        *_with_rank(adapter),
        *scales,
        N,
        inner,
        len(ws),
        gather,
        transpose,
        num_stages=stages,
        num_warps=warps,
    )
    return out_RN


@triton.jit(do_not_specialize=["add"])
def _weight_gradient(
    x: tl.tensor,
    h: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    starts: tl.tensor,
    tokens: tl.tensor,
    add: tl.tensor,
    D: tl.constexpr,
    F: tl.constexpr,
    TRANSPOSE: tl.constexpr,
) -> None:
    DEPTH: tl.constexpr = h.block_shape[0]
    WIDTH: tl.constexpr = h.block_shape[1]
    across: tl.constexpr = (F + WIDTH - 1) // WIDTH
    m, n = place(tl.program_id(0), tl.num_programs(0) // across, across, BAND)
    expert = tl.program_id(1)

    total = tl.zeros([TILE, WIDTH], tl.float32)
    for row in range(tl.load(starts + expert), tl.load(starts + expert + 1), DEPTH):
        token = tl.load(tokens + row + tl.arange(0, DEPTH))
        total = tl.dot(_gather(x, token, m * TILE, D, TILE).T, h.load([row, n * WIDTH]), total)

    parts = halves(total)
    for i in tl.static_range(2):
        d, f = m * TILE, n * WIDTH + i * (WIDTH // 2)
        corner = [expert, f, d] if TRANSPOSE else [expert, d, f]
        write(out, corner, (parts[i].T if TRANSPOSE else parts[i]).reshape(out.block_shape), add)


def weight_gradient(
    h_RF: Tensor,
    transpose: bool,
    out: Tensor,
    x_TD: Tensor,
    starts: Tensor,
    tokens_R: Tensor,
    add: bool,
) -> None:
    """Write or add `x[tokens].T @ h` over each expert's rows to `out`: EDF, or EFD transposed."""
    D, F = x_TD.shape[1], h_RF.shape[1]
    width, depth, stages, warps = _tiling_for(F, x_TD.device)
    block = (width // 2, rows.TILE) if transpose else (rows.TILE, width // 2)
    launch(_weight_gradient, triton.cdiv(D, rows.TILE) * triton.cdiv(F, width), len(out))(
        x_TD,
        blocks(h_RF, depth, width),
        blocks(out, *block),
        starts,
        tokens_R,
        int(add),
        D,
        F,
        transpose,
        # Triton shares the stages between loading the tokens and loading the rows they name.
        num_stages=2 * stages - 1,
        num_warps=warps,
    )
