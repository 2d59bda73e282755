"""Matmuls whose results are symmetric, at little more than half the work: Muon's two of three."""

import triton
import triton.language as tl
from torch import Tensor

from fn_parallel.core import fast
from fn_parallel.ops.kernels.tiles import Tiling, blocks, launch

TILING = Tiling(width=128, depth=64, stages=3, warps=4)  # two programs fit on a processor


def serves(x_NOI: Tensor) -> bool:
    """A row must be a multiple of 16 bytes for the copy engine, and tiles must fill the card."""
    (count, *sides), tile = x_NOI.shape, TILING.width
    fills = not x_NOI.is_cuda or (min(sides) > tile and count * (min(sides) // tile) ** 2 > 512)
    return fast.beats_cublas(x_NOI.device) and fills and not any(side % 8 for side in sides)


@triton.jit
def _product(
    x: tl.tensor_descriptor,
    own: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    inner: tl.tensor,
    tiles: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    TALL: tl.constexpr,
    POLYNOMIAL: tl.constexpr,
) -> None:
    TILE: tl.constexpr = out.block_shape[1]
    DEPTH: tl.constexpr = x.block_shape[1 if TALL else 2]
    # Row r of the lower triangle and row `tiles - 1 - r` together have `tiles + 1` tiles.
    r, j, n = tl.program_id(0) // (tiles + 1), tl.program_id(0) % (tiles + 1), tl.program_id(1)
    if j > r and 2 * r + 1 == tiles:
        return
    top = tl.where(j > r, tiles - 1 - r, r) * TILE
    left = tl.where(j > r, j - r - 1, j) * TILE
    total = tl.zeros([TILE, TILE], tl.float32)
    for k in range(0, inner, DEPTH):
        if TALL:
            lhs = x.load([n, k, top]).reshape(DEPTH, TILE).T
            rhs = x.load([n, k, left]).reshape(DEPTH, TILE)
        else:
            lhs = x.load([n, top, k]).reshape(TILE, DEPTH)
            rhs = x.load([n, left, k]).reshape(TILE, DEPTH).T
        total = tl.dot(lhs, rhs, total)
    if POLYNOMIAL:
        diagonal = top + tl.arange(0, TILE)[:, None] == left + tl.arange(0, TILE)[None, :]
        total = c * total + b * own.load([n, top, left]).reshape(TILE, TILE).to(tl.float32)
        total = tl.where(diagonal, total + a, total)
    tile = total.to(out.dtype)
    out.store([n, top, left], tile.reshape(1, TILE, TILE))
    if top != left:
        out.store([n, left, top], tile.T.reshape(1, TILE, TILE))


def gram(x_NOI: Tensor, tall: bool) -> Tensor:
    """`x.mT @ x` if `tall`, and else `x @ x.mT`."""
    return _launch(x_NOI, tall, None)


def quadratic(x_NOO: Tensor, a: float, b: float, c: float) -> Tensor:
    """`a * eye + b * x + c * x @ x`, of symmetric matrices."""
    return _launch(x_NOO, False, (a, b, c))


def _launch(x_NOI: Tensor, tall: bool, polynomial: tuple[float, float, float] | None) -> Tensor:
    x_NOI, (tile, depth, stages, warps) = x_NOI.contiguous(), TILING
    count, side, inner = (x_NOI.mT if tall else x_NOI).shape
    out_NOO, tiles = x_NOI.new_empty(count, side, side), triton.cdiv(side, tile)
    launch(_product, triton.cdiv(tiles, 2) * (tiles + 1), count)(
        blocks(x_NOI, *((depth, tile) if tall else (tile, depth))),
        *(blocks(x_NOI, tile, tile), blocks(out_NOO, tile, tile), inner, tiles),
        *(*(polynomial or (0.0, 0.0, 0.0)), tall, polynomial is not None),
        num_stages=stages,
        num_warps=warps,
    )
    return out_NOO
