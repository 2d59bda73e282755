"""A sum of matrix products as one matmul, for Hopper. Tensors are contiguous and in 16 bits."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from fn_parallel.ops.kernels.tiles import (
    Tiling,
    blocks,
    ends,
    fills,
    halves,
    launch,
    place,
    processors,
    term,
)

TILE, BAND = 128, 4
MOST = 4  # products: those of q, k and v, and their adapters'
TILING = Tiling(width=256, depth=64, stages=4, warps=8)


@triton.jit(do_not_specialize=["M"])
def _sum_of_products(
    a0: tl.tensor_descriptor,  # Triton 3.6 cannot launch a tuple of descriptors
    a1: tl.tensor_descriptor,
    a2: tl.tensor_descriptor,  # or None, as are all that ENDS does not count
    a3: tl.tensor_descriptor,
    b0: tl.tensor_descriptor,
    b1: tl.tensor_descriptor,
    b2: tl.tensor_descriptor,
    b3: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    M: tl.tensor,
    N: tl.constexpr,
    ENDS: tl.constexpr,
    TRANSPOSE: tl.constexpr,
    BAND: tl.constexpr,
) -> None:
    TILE: tl.constexpr = out.block_shape[0]
    WIDTH: tl.constexpr = 2 * out.block_shape[1]
    DEPTH: tl.constexpr = a0.block_shape[1]
    across: tl.constexpr = (N + WIDTH - 1) // WIDTH
    down = tl.cdiv(M, TILE)
    for index in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
        m, n = place(index, down, across, BAND)
        total = tl.zeros([TILE, WIDTH], tl.float32)
        for step in range(0, ENDS[len(ENDS) - 1], DEPTH):
            a, b, k = term((a0, a1, a2, a3), (b0, b1, b2, b3), step, ENDS)
            rhs = b.load([n * WIDTH, k]).T if TRANSPOSE else b.load([k, n * WIDTH])
            total = tl.dot(a.load([m * TILE, k]), rhs, total)
        sides = halves(total.to(out.dtype))
        for i in tl.static_range(2):
            out.store([m * TILE, n * WIDTH + i * (WIDTH // 2)], sides[i])


def suits(lefts: Sequence[Tensor], rights: Sequence[Tensor], transpose: bool) -> bool:
    """Whether the copy engine can read them, and there are tiles enough for the processors."""
    M, N = len(lefts[0]), rights[0].shape[not transpose]
    tiles = triton.cdiv(M, TILE) * triton.cdiv(N, TILING.width)
    return (
        len(lefts) <= MOST
        and N % 8 == 0
        and fills(tiles, lefts[0].device)
        and all(
            x.numel() and x.is_contiguous() and x.shape[1] % 8 == 0 and x.data_ptr() % 16 == 0
            for x in (*lefts, *rights)
        )
    )


def products(lefts: Sequence[Tensor], rights: Sequence[Tensor], transpose: bool) -> Tensor:
    """The sum of each `left @ right`, or with `transpose` of each `left @ right.mT`."""
    (M, N), (width, depth, stages, warps) = (len(lefts[0]), rights[0].shape[not transpose]), TILING
    out_MN, block = lefts[0].new_empty(M, N), (width, depth) if transpose else (depth, width)
    absent = [None] * (MOST - len(lefts))
    launch(_sum_of_products, processors(out_MN.device))(
        *(*(blocks(x, TILE, depth) for x in lefts), *absent),
        *(*(blocks(x, *block) for x in rights), *absent),
        *(blocks(out_MN, TILE, width // 2), M, N, ends(lefts, depth), transpose, BAND),
        num_stages=stages,
        num_warps=warps,
    )
    return out_MN
