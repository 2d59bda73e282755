"""Adapters' products with a wide tensor, which are bound by memory and so read it once.

Each program takes a strip of that tensor, and adds its share of each product to a float32 sum. They
do so in no fixed order. Tensors are contiguous.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor

from fn_parallel.ops.kernels.tiles import (
    INTERPRETED,
    RANK_STEP,
    Tiling,
    blocks,
    launch,
    processors,
    sigmoid,
    write,
)

HEIGHT, WIDTH, STAGES = 64, 256, 4  # of a tile of the wide tensor, and the tiles in flight
SWIGLU = Tiling(width=128, depth=HEIGHT, stages=3, warps=8)  # which holds three such tensors


@triton.jit
def _rows(
    x: tl.tensor, row: tl.tensor, count: tl.tensor, RANK: tl.constexpr, LANES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The places of some rows of a [count, RANK] matrix, widened to LANES, and which exist."""
    r = tl.arange(0, LANES)[None, :]
    return x + row[:, None] * RANK + r, (row[:, None] < count) & (r < RANK)


@triton.jit
def _add_transposed(
    out: tl.tensor, total: tl.tensor, n: tl.tensor, N: tl.tensor, first: tl.tensor, rank: tl.tensor
) -> None:
    """Add `rank` columns of `total`, from `first` on, to the columns `n` of a [rank, N] sum."""
    r = tl.arange(0, total.shape[1])[None, :] - first
    inside = (n[:, None] < N) & (r >= 0) & (r < rank)
    tl.atomic_add(out + r * N + n[:, None], total, inside, sem="relaxed")


@triton.jit(do_not_specialize=["tokens", "span"])
def _products(
    wide: tl.tensor,
    thin: tl.tensor,
    sums: tl.tuple,
    factor: tl.tensor,  # or None
    dthin: tl.tensor_descriptor,
    tokens: tl.tensor,
    span: tl.tensor,
    N: tl.constexpr,
    STARTS: tl.constexpr,
    LANES: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    RANK: tl.constexpr = STARTS[len(sums)]
    n, total = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH), tl.zeros([WIDTH, LANES], tl.float32)
    if factor is not None:
        b = tl.load(*_rows(factor, n, N, RANK, LANES), 0.0)
    first = tl.program_id(1) * span
    for top in range(first, tl.minimum(first + span, tokens), HEIGHT):
        t = top + tl.arange(0, HEIGHT).to(tl.int64)
        x = tl.load(wide + t[:, None] * N + n, (t[:, None] < tokens) & (n < N), 0.0)
        total = tl.dot(x.T, tl.load(*_rows(thin, t, tokens, RANK, LANES), 0.0), total)
        if factor is not None:
            write(dthin, [top, 0], tl.dot(x, b), True)
    if factor is not None:
        at, inside = _rows(sums[0], n, N, RANK, LANES)
        tl.atomic_add(at, total, inside, sem="relaxed")
    else:
        for i in tl.static_range(len(sums)):
            _add_transposed(sums[i], total, n, N, STARTS[i], STARTS[i + 1] - STARTS[i])


def _lanes(rank: int) -> int:
    return max(RANK_STEP.value, triton.next_power_of_2(rank))


def _launch(
    wide_TN: Tensor, thin_TR: Tensor, sums: Sequence[Tensor], b: Tensor | None, dthin: Tensor | None
) -> None:
    lanes = _lanes(thin_TR.shape[1]) if dthin is None else dthin.shape[1]
    width = WIDTH if lanes <= 32 else WIDTH // 2
    T, across = len(wide_TN), triton.cdiv(wide_TN.shape[1], width)
    span = triton.cdiv(T, max(1, processors(wide_TN.device) // across) * HEIGHT) * HEIGHT
    starts = tuple(accumulate((x.numel() // wide_TN.shape[1] for x in sums), initial=0))
    described = None if dthin is None else blocks(dthin, HEIGHT, lanes)
    launch(_products, across, triton.cdiv(T, span))(
        *(wide_TN, thin_TR, tuple(sums), b, described),
        *(T, span, wide_TN.shape[1], starts, lanes, HEIGHT, width),
        num_stages=STAGES,
    )


def thin_sums(thins: Sequence[Tensor]) -> Tensor:
    """Zeros [len(thins), T, lanes], for their gradients."""
    lanes = _lanes(max(x.shape[1] for x in thins))
    return thins[0].new_zeros(len(thins), len(thins[0]), lanes, dtype=torch.float32)


def of_output(dy_TO: Tensor, thin_TR: Tensor, b_OR: Tensor, db_OR: Tensor, dthin: Tensor) -> None:
    """Add `dy.mT @ thin` to `db`, and `dy @ b` to one of `thin_sums`."""
    _launch(dy_TO, thin_TR, [db_OR], b_OR, dthin)


def of_input(x_TI: Tensor, dthins_TR: Tensor, das_RI: Sequence[Tensor]) -> None:
    """Add the rows of `dthins.mT @ x` to the sums, in turn."""
    _launch(x_TI, dthins_TR, das_RI, None, None)


@triton.jit
def _once(x: tl.tensor) -> tl.tensor:
    """`x`, in 16 bits. Triton would compute it anew in the layout of each reader, and spill."""
    if INTERPRETED:
        return x
    else:
        return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, False, 2)


@triton.jit(do_not_specialize=["tokens", "share"])
def _through_swiglu(
    dhidden: tl.tensor_descriptor,
    gate_up: tl.tensor_descriptor,
    dgate_up: tl.tensor_descriptor,
    dthins: tl.tensor_descriptor,
    thins: tl.tuple,
    factors: tl.tuple,
    sums: tl.tuple,
    tokens: tl.tensor,
    share: tl.tensor,
    F: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    HEIGHT: tl.constexpr = dhidden.block_shape[0]
    WIDTH: tl.constexpr = dhidden.block_shape[1]
    LANES: tl.constexpr = dthins.block_shape[2]
    # The tiles are counted down each strip in turn, and the programs take equal runs of them.
    down = tl.cdiv(tokens, HEIGHT)
    first = tl.program_id(0) * share
    last = tl.minimum(first + share, down * ((F + WIDTH - 1) // WIDTH))
    for strip in range(first // down, tl.cdiv(last, down)):
        start, stop = tl.maximum(first - strip * down, 0), tl.minimum(last - strip * down, down)
        left = strip * WIDTH
        f = left + tl.arange(0, WIDTH)
        bs = [tl.load(*_rows(factors[i], f, F, RANKS[i], LANES), 0.0) for i in (0, 1)]
        gate_total = tl.zeros([WIDTH, LANES], tl.float32)
        up_total, down_total = gate_total, gate_total
        for top in range(start * HEIGHT, stop * HEIGHT, HEIGHT):
            t, d = top + tl.arange(0, HEIGHT), dhidden.load([top, left]).to(tl.float32)
            gate = gate_up.load([0, top, left]).reshape(HEIGHT, WIDTH).to(tl.float32)
            up = gate_up.load([1, top, left]).reshape(HEIGHT, WIDTH).to(tl.float32)
            thin = [tl.load(*_rows(thins[i], t, tokens, RANKS[i], LANES), 0.0) for i in (0, 1, 2)]
            s = sigmoid(gate)
            down_total = tl.dot(_once((gate * s * up).to(dhidden.dtype)).T, thin[2], down_total)
            dgate = _once((d * up * (s + gate * s * (1 - s))).to(dhidden.dtype))
            dup = _once((d * (gate * s)).to(dhidden.dtype))
            dgate_up.store([0, top, left], dgate.reshape(1, HEIGHT, WIDTH))
            dgate_up.store([1, top, left], dup.reshape(1, HEIGHT, WIDTH))
            gate_total = tl.dot(dgate.T, thin[0], gate_total)
            up_total = tl.dot(dup.T, thin[1], up_total)
            write(dthins, [0, top, 0], tl.dot(dgate, bs[0]).reshape(1, HEIGHT, LANES), True)
            write(dthins, [1, top, 0], tl.dot(dup, bs[1]).reshape(1, HEIGHT, LANES), True)
        for i in tl.static_range(2):
            at, inside = _rows(sums[i], f, F, RANKS[i], LANES)
            tl.atomic_add(at, up_total if i else gate_total, inside, sem="relaxed")
        _add_transposed(sums[2], down_total, f, F, 0, RANKS[2])


def through_swiglu(
    dhidden_TF: Tensor,
    gate_up_2TF: Tensor,
    thins: Sequence[Tensor],
    bs_FR: Sequence[Tensor],
    sums: Sequence[Tensor],
) -> tuple[Tensor, Tensor]:
    """The gradients of the two projections, and their `of_output`; and `of_input` for down.

    The activation is made again, and never written. Its `thins` and `sums` come last. Returns the
    two gradients, and the sums for their thin products. F is a multiple of 8.
    """
    (T, F), (width, height, stages, warps) = dhidden_TF.shape, SWIGLU
    dgate_up_2TF, dthins = torch.empty_like(gate_up_2TF), thin_sums(thins)
    tiles = triton.cdiv(T, height) * triton.cdiv(F, width)
    share = triton.cdiv(tiles, processors(dhidden_TF.device))
    launch(_through_swiglu, triton.cdiv(tiles, share))(
        *(blocks(x, height, width) for x in (dhidden_TF, gate_up_2TF, dgate_up_2TF)),
        *(blocks(dthins, height, dthins.shape[2]), tuple(thins), tuple(bs_FR), tuple(sums)),
        *(T, share, F, tuple(x.shape[1] for x in thins)),
        num_stages=stages,
        num_warps=warps,
    )
    return dgate_up_2TF, dthins
