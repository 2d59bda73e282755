"""A weight's gradient from contiguous fp8 factors, for Hopper."""

import triton
import triton.language as tl
from torch import Tensor

from fn_parallel.core import fast
from fn_parallel.ops.kernels.tiles import (
    Tiling,
    blocks,
    fills,
    halves,
    launch,
    place,
    processors,
    write,
)

TILE, BAND = 128, 16
TILING = Tiling(width=256, depth=128, stages=4, warps=8)
FAST_TERMS = 2**14  # that the tensor cores' fast sums, which keep some 14 bits, take at a time


@triton.jit
def _product(
    a: tl.tensor_descriptor,
    b: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    a_scales: tl.tensor,
    b_scales: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    BAND: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    TILE: tl.constexpr = a.block_shape[0]
    WIDTH: tl.constexpr = b.block_shape[0]
    DEPTH: tl.constexpr = b.block_shape[1]
    PART: tl.constexpr = WIDTH // 4
    down, across = tl.cdiv(M, TILE), tl.cdiv(N, WIDTH)
    for index in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
        m, n = place(index, down, across, BAND)
        total = tl.zeros([TILE, WIDTH], tl.float32)
        for k in range(0, K, DEPTH):
            total = tl.dot(a.load([m * TILE, k]), b.load([n * WIDTH, k]).T, total)
        i = m * TILE + tl.arange(0, TILE)
        left, right = halves(total * tl.load(a_scales + i, i < M)[:, None])
        parts = halves(left) + halves(right)  # a quarter at a time, to fit in shared memory
        for part in tl.static_range(4):
            first = n * WIDTH + part * PART
            j = first + tl.arange(0, PART)
            write(out, [m * TILE, first], parts[part] * tl.load(b_scales + j, j < N)[None, :], ADD)


def suits(out_MN: Tensor) -> bool:
    """Whether `product` can write it, and has tiles enough to keep the processors busy."""
    M, N = out_MN.shape
    tiles = triton.cdiv(M, TILE) * triton.cdiv(N, TILING.width)
    is_aligned = N % 8 == 0 and out_MN.is_contiguous() and out_MN.data_ptr() % 16 == 0
    return fast.beats_cublas(out_MN.device) and is_aligned and fills(tiles, out_MN.device)


def product(
    out_MN: Tensor, a_MK: Tensor, a_scales: Tensor, b_NK: Tensor, b_scales: Tensor, add: bool
) -> None:
    """Write or add `a @ b.mT`, times the scales of its rows and columns."""
    (M, N), (width, depth, stages, warps) = out_MN.shape, TILING
    for a, b in zip(a_MK.split(FAST_TERMS, 1), b_NK.split(FAST_TERMS, 1), strict=True):
        launch(_product, processors(out_MN.device))(
            *(blocks(a, TILE, depth), blocks(b, width, depth), blocks(out_MN, TILE, width // 4)),
            *(a_scales, b_scales, M, N, a.shape[1], BAND, add),
            num_stages=stages,
            num_warps=warps,
        )
        add = True
