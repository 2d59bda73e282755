"""`fp8.cast` of a matrix's rows, and of its columns. Hopper sums fp8 only along contiguous runs.

Inputs are contiguous. The casts of several lie side by side, and share their scales.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor

from fn_parallel.ops.kernels.tiles import launch, processors

E4M3 = torch.float8_e4m3fn
HEIGHT, BYTES = 64, 128  # of a tile that is transposed, and of each of its rows
STRIP_HEIGHT, STRIP_BYTES = 32, 256  # of one that is read for its columns' largest values
PROGRAMS, STAGES = 2, 5  # on each processor, for that; and the strips that each has in flight
MOST_DOWN = 2**15  # programs in a grid's second dimension
AT_ONCE = 8192  # elements of whole rows that a program loads at a time


@triton.jit
def magnitude(x: tl.tensor) -> tl.tensor:
    """Integers in the order of the sizes, with NaN as the largest."""
    return x.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def scale_for(largest: tl.tensor) -> tl.tensor:
    power = (tl.minimum(largest, 0x7F800000) + 0x1FFFFF) & 0x7F800000
    return tl.maximum(power.to(tl.float32, bitcast=True) * 2.0**-8, 2.0**-60)


@triton.jit(do_not_specialize=["count"])
def _by_row(
    xs: tl.tuple,
    out: tl.tensor,
    scales: tl.tensor,
    count: tl.tensor,
    STARTS: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    largest = tl.zeros([ROWS, STEP], tl.int32)
    for i in tl.static_range(len(xs)):
        for left in range(0, STARTS[i + 1] - STARTS[i], STEP):
            part, _ = _part(xs[i], row, count, left, STARTS[i + 1] - STARTS[i], STEP)
            largest = tl.maximum(largest, magnitude(part))
    scale = scale_for(tl.max(largest, 1, keep_dims=True))
    for i in tl.static_range(len(xs)):
        for left in range(0, STARTS[i + 1] - STARTS[i], STEP):
            part, inside = _part(xs[i], row, count, left, STARTS[i + 1] - STARTS[i], STEP)
            at = row * STARTS[len(xs)] + STARTS[i] + left + tl.arange(0, STEP)[None, :]
            tl.store(out + at, part * (1 / scale), inside)
    tl.store(scales + row, scale, row < count)


@triton.jit
def _part(
    x: tl.tensor,
    row: tl.tensor,
    count: tl.tensor,
    left: tl.tensor,
    N: tl.constexpr,
    STEP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    n = left + tl.arange(0, STEP)[None, :]
    inside = (row < count) & (n < N)
    return tl.load(x + row * N + n, inside, 0.0).to(tl.float32), inside


def by_row(xs_RN: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The values, and a scale for each row as [R, 1]."""
    first, widths = xs_RN[0], [x.shape[1] for x in xs_RN]
    count, starts = len(first), tuple(accumulate(widths, initial=0))
    out = first.new_empty(count, starts[-1], dtype=E4M3)
    scales_R1 = first.new_empty(count, 1, dtype=torch.float32)
    step = min(triton.next_power_of_2(max(widths)), AT_ONCE)
    rows = AT_ONCE // step
    launch(_by_row, triton.cdiv(count, rows))(
        tuple(xs_RN), out, scales_R1, count, starts, rows, step
    )
    return out, scales_R1


@triton.jit(do_not_specialize=["count"])
def _largest(
    x: tl.tensor,
    row_scales: tl.tensor,
    found: tl.tensor,
    used: tl.tensor,
    count: tl.tensor,
    N: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    end, step = count if used is None else tl.load(used), tl.num_programs(1) * HEIGHT
    n, matrix = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH), tl.program_id(2).to(tl.int64)
    largest = tl.zeros([HEIGHT, WIDTH], tl.float32)
    for top in tl.range(tl.program_id(1) * HEIGHT, end, step, num_stages=STAGES):
        row = tl.minimum(top + tl.arange(0, HEIGHT), end - 1)  # to read one twice does no harm
        tile = tl.load(x + (matrix * count + row[:, None]) * N + n, (n < N)[None, :]).to(tl.float32)
        if row_scales is not None:
            tile *= tl.load(row_scales + row)[:, None]
        largest = tl.maximum(largest, tl.abs(tile), tl.PropagateNan.ALL)
    tl.atomic_max(found + matrix * N + n, tl.max(magnitude(largest), 0), n < N, sem="relaxed")


@triton.jit
def _tile(
    x: tl.tensor,
    row_scales: tl.tensor,
    picks: tl.tensor,
    row: tl.tensor,
    end: tl.tensor,
    count: tl.tensor,
    N: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Some rows of this program's matrix and columns, in float32. Those from `end` on are zeros."""
    n = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)[None, :]
    row = tl.where(row < end, row, -1) if picks is None else tl.load(picks + row, row < end, -1)
    at = (tl.program_id(2).to(tl.int64) * count + row[:, None]) * N + n
    tile = tl.load(x + at, (row[:, None] >= 0) & (n < N), 0.0).to(tl.float32)
    if row_scales is not None:
        tile *= tl.load(row_scales + row, row >= 0, 0.0)[:, None]
    return tile


@triton.jit(do_not_specialize=["count", "sixteens", "stride"])
def _transposed(
    x: tl.tensor,
    row_scales: tl.tensor,
    largest: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    picks: tl.tensor,
    used: tl.tensor,
    count: tl.tensor,
    sixteens: tl.tensor,
    stride: tl.tensor,
    N: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    length, stride = sixteens * 16, stride * 16  # which shows Triton that `out` is aligned
    n = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    end, column = count if used is None else tl.load(used), tl.program_id(2).to(tl.int64) * N + n
    scale = scale_for(tl.load(largest + column, n < N, 0))
    if tl.program_id(1) == 0:
        tl.store(scales + column, scale, n < N)
    for top in range(tl.program_id(1) * HEIGHT, end, tl.num_programs(1) * HEIGHT):
        # A thread takes four rows in turn, and so moves a column by words and not by bytes.
        fours = top + 4 * tl.arange(0, HEIGHT // 4)
        each = [_tile(x, row_scales, picks, fours + i, end, count, N, WIDTH) for i in (0, 1, 2, 3)]
        tile = tl.join(tl.join(each[0], each[2]), tl.join(each[1], each[3]))
        tile = (tile * (1 / scale)[None, :, None, None]).to(tl.float8e4nv).permute(1, 0, 2, 3)
        row = tl.multiple_of(top, 16) + tl.arange(0, HEIGHT)[None, :]
        inside = (n < N)[:, None] & (row < length)
        tl.store(out + column[:, None] * stride + row, tile.reshape(WIDTH, HEIGHT), inside)


def by_column(
    xs_ERN: Sequence[Tensor],
    row_scales: Tensor | None = None,
    used: Tensor | None = None,
    picks: Tensor | None = None,
    largest_EN: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """[E, N, all the R] for some stacks of matrices, each R padded to 16; and the scales [E, N].

    Each row of `x` may have a scale already. No row from `used` on is read or written. With
    `picks`, row r is `x[picks[r]]`, or zeros for -1. A caller may know the `magnitude` of each
    column's `largest` value, or a bound on it.
    """
    (E, _, N), first = xs_ERN[0].shape, xs_ERN[0]
    if largest_EN is None:
        largest_EN = _largest_of(xs_ERN, row_scales, used if picks is None else None)
    lengths = [triton.cdiv(x.shape[1] if picks is None else len(picks), 16) * 16 for x in xs_ERN]
    out = first.new_empty(E, N, sum(lengths), dtype=E4M3)
    scales_EN, width = first.new_empty(E, N, dtype=torch.float32), BYTES // first.itemsize
    for x, y in zip(xs_ERN, out.split(lengths, 2), strict=True):
        down = min(triton.cdiv(y.shape[2], HEIGHT), MOST_DOWN)
        launch(_transposed, triton.cdiv(N, width), down, E)(
            *(x, row_scales, largest_EN, y, scales_EN, picks, used, x.shape[1]),
            *(y.shape[2] // 16, out.shape[2] // 16, N, HEIGHT, width),
        )
    return out, scales_EN


def _largest_of(xs_ERN: Sequence[Tensor], row_scales: Tensor | None, used: Tensor | None) -> Tensor:
    (E, _, N), first = xs_ERN[0].shape, xs_ERN[0]
    found_EN, width = first.new_zeros(E, N, dtype=torch.int32), STRIP_BYTES // first.itemsize
    across = triton.cdiv(N, width)
    down = max(1, PROGRAMS * processors(first.device) // max(1, across * E))
    for x in xs_ERN:
        launch(_largest, across, min(triton.cdiv(x.shape[1], STRIP_HEIGHT), down), E)(
            x, row_scales, found_EN, used, x.shape[1], N, STRIP_HEIGHT, width, STAGES
        )
    return found_EN


@triton.jit(do_not_specialize=["add"])
def _rescaled(
    out: tl.tensor,
    sums: tl.tensor,
    row_scales: tl.tensor,
    column_scales: tl.tensor,
    add: tl.tensor,
    N: tl.constexpr,
    STRIDE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    across: tl.constexpr = (N + STEP - 1) // STEP
    row, left = tl.program_id(0).to(tl.int64) // across, tl.program_id(0) % across * STEP
    n = left + tl.arange(0, STEP)
    total = tl.load(sums + row * STRIDE + n, n < N) * tl.load(row_scales + row)
    total *= tl.load(column_scales + n, n < N)
    tl.store(
        out + row * N + n, total + tl.load(out + row * N + n, (n < N) & (add != 0), 0.0), n < N
    )


def write_rescaled(
    out_MN: Tensor, sums: Tensor, scales_M: Tensor, scales_N: Tensor, add: bool
) -> None:
    """Write or add the first N columns of `sums`, times the scales of their rows and columns."""
    (M, N), step = out_MN.shape, min(triton.next_power_of_2(out_MN.shape[1]), 2048)
    launch(_rescaled, M * triton.cdiv(N, step))(
        out_MN, sums, scales_M, scales_N, int(add), N, sums.stride(0), step
    )
