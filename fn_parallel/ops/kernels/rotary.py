"""A head's RMS norm and its rotation in one pass, in each direction."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fn_parallel.ops.kernels.tiles import launch

TILE = 2048  # elements of each half that a program holds at once
ROUNDS = 8  # tiles for each program in a norm's backward, which keeps its partial sums few


@triton.jit(do_not_specialize=["rows", "heads"])
def _rotate(
    source: tl.tensor,
    x: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    norm: tl.tensor,
    out: tl.tensor,
    dnorm: tl.tensor,
    rows: tl.tensor,
    heads: tl.tensor,
    eps: tl.tensor,
    HALF: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    ROUNDS: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    """`source` is the input, or with BACKWARD the output's gradient. A row is one head."""
    program = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, WIDTH)[None, :]
    if norm is not None:
        norm_a = tl.load(norm + column, column < HALF, 0).to(tl.float32)
        norm_b = tl.load(norm + HALF + column, column < HALF, 0).to(tl.float32)
    sum_a, sum_b = tl.zeros((ROWS, WIDTH), tl.float32), tl.zeros((ROWS, WIDTH), tl.float32)
    for turn in range(ROUNDS):
        row = ((program * ROUNDS + turn) * ROWS + tl.arange(0, ROWS))[:, None]
        mask = (row < rows) & (column < HALF)
        at, angle = row * (2 * HALF) + column, (row.to(tl.int32) // heads).to(tl.int64) * HALF
        a = tl.load(source + at, mask, 0).to(tl.float32)
        b = tl.load(source + at + HALF, mask, 0).to(tl.float32)
        cos = tl.load(cosines + angle + column, mask, 0)
        sin = tl.load(sines + angle + column, mask, 0)
        if BACKWARD:
            a, b = a * cos + b * sin, b * cos - a * sin
            if norm is not None:
                x_a = tl.load(x + at, mask, 0).to(tl.float32)
                x_b = tl.load(x + at + HALF, mask, 0).to(tl.float32)
                scale = tl.rsqrt(tl.sum(x_a * x_a + x_b * x_b, 1)[:, None] / (2 * HALF) + eps)
                x_a, x_b = x_a * scale, x_b * scale
                sum_a, sum_b = sum_a + a * x_a, sum_b + b * x_b
                a, b = a * norm_a, b * norm_b
                along = tl.sum(a * x_a + b * x_b, 1)[:, None] / (2 * HALF)
                a, b = (a - x_a * along) * scale, (b - x_b * along) * scale
        else:
            if norm is not None:
                scale = tl.rsqrt(tl.sum(a * a + b * b, 1)[:, None] / (2 * HALF) + eps)
                a, b = a * scale * norm_a, b * scale * norm_b
            a, b = a * cos - b * sin, b * cos + a * sin
        tl.store(out + at, a, mask)
        tl.store(out + at + HALF, b, mask)
    if dnorm is not None:
        mine = dnorm + program * (2 * HALF) + column
        tl.store(mine, tl.sum(sum_a, 0)[None, :], column < HALF)
        tl.store(mine + HALF, tl.sum(sum_b, 0)[None, :], column < HALF)


def forward(x_BSHK: Tensor, cos: Tensor, sin: Tensor, norm_K: Tensor | None, eps: float) -> Tensor:
    return _launch(x_BSHK, None, cos, sin, norm_K, eps, backward=False)[0]


def backward(
    dy_BSHK: Tensor, x: Tensor | None, cos: Tensor, sin: Tensor, norm_K: Tensor | None, eps: float
) -> list[Tensor]:
    """The gradient of `x`, then if there is a norm each program's share of its weight's."""
    return _launch(dy_BSHK, x, cos, sin, norm_K, eps, backward=True)


def tiling(x_BSHK: Tensor, summing: bool) -> tuple[int, int, int, int]:
    """The programs; and for each, a tile's width and rows, and the number of tiles."""
    width, rounds = triton.next_power_of_2(x_BSHK.shape[-1] // 2), ROUNDS if summing else 1
    rows = max(1, TILE // width)
    return triton.cdiv(x_BSHK.numel() // x_BSHK.shape[-1], rows * rounds), width, rows, rounds


def _launch(
    source: Tensor,
    x: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    norm: Tensor | None,
    eps: float,
    backward: bool,
) -> list[Tensor]:
    (heads, size), summing = source.shape[-2:], backward and norm is not None
    programs, *tile = tiling(source, summing)
    out = torch.empty_like(source)
    partial = source.new_empty(programs, size, dtype=torch.float32) if summing else None
    arguments = source, x, cos, sin, norm, out, partial, source.numel() // size, heads, eps
    launch(_rotate, programs)(*arguments, size // 2, *tile, backward, num_warps=8)
    return [out] if partial is None else [out, partial]
