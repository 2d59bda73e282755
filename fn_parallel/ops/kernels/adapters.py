"""An adapter's products with a wide tensor, which are bound by memory and so read it once.

Each program takes a block of that tensor, and writes its share of each product in float32. A second
kernel adds the shares in a fixed order. Tensors are contiguous.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fn_parallel.ops.kernels.tiles import RANK_STEP, launch, processors

HEIGHT, WIDTH, STAGES = 64, 256, 4  # of a tile of the wide tensor, and the tiles in flight
AT_ONCE, STEP = 8, 256  # shares that are added at a time, and the elements of each


@triton.jit(do_not_specialize=["tokens", "span"])
def _shares(
    wide: tl.tensor,
    thin: tl.tensor,
    factor: tl.tensor,  # or None
    outer: tl.tensor,
    inner: tl.tensor,
    tokens: tl.tensor,
    span: tl.tensor,
    N: tl.constexpr,
    RANK: tl.constexpr,
    LANES: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    across, down = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    n, r = across * WIDTH + tl.arange(0, WIDTH), tl.arange(0, LANES)[None, :]
    inside = (n[:, None] < N) & (r < RANK)
    if factor is not None:
        b = tl.load(factor + n[:, None] * RANK + r, inside, 0.0)
    total = tl.zeros([WIDTH, LANES], tl.float32)
    for tile in range(span):
        t = (down * span + tile) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
        x = tl.load(wide + t * N + n[None, :], (t < tokens) & (n[None, :] < N), 0.0)
        present = (t < tokens) & (r < RANK)
        total = tl.dot(x.T, tl.load(thin + t * RANK + r, present, 0.0), total)
        if factor is not None:
            tl.store(inner + (across * tokens + t) * RANK + r, tl.dot(x, b), present)
    at = n[:, None] + r * N if factor is None else n[:, None] * RANK + r
    tl.store(outer + down * N * RANK + at, total, inside)


def _launch(wide_TN: Tensor, thin_TR: Tensor, factor_NR: Tensor | None) -> tuple[Tensor, Tensor]:
    (T, N), rank = wide_TN.shape, thin_TR.shape[1]
    lanes = max(RANK_STEP.value, triton.next_power_of_2(rank))
    width = WIDTH if lanes <= 32 else WIDTH // 2
    across, tiles = triton.cdiv(N, width), triton.cdiv(T, HEIGHT)
    span = triton.cdiv(tiles, max(1, processors(wide_TN.device) // across))
    outer = thin_TR.new_empty(triton.cdiv(tiles, span), N * rank, dtype=torch.float32)
    inner = outer.new_empty(0 if factor_NR is None else across, T, rank)
    launch(_shares, across, len(outer))(
        *(wide_TN, thin_TR, factor_NR, outer, inner, T, span, N, rank, lanes, HEIGHT, width),
        num_stages=STAGES,
    )
    return outer, inner


def of_output(dy_TO: Tensor, thin_TR: Tensor, b_OR: Tensor) -> tuple[Tensor, Tensor]:
    """The shares of `dy.mT @ thin`, and those of `dy @ b`."""
    return _launch(dy_TO, thin_TR, b_OR)


def of_input(x_TI: Tensor, dthin_TR: Tensor) -> Tensor:
    """The shares of `dthin.mT @ x`, as [P, R, I]."""
    return _launch(x_TI, dthin_TR, None)[0].unflatten(1, (dthin_TR.shape[1], -1))


@triton.jit(do_not_specialize=["count", "add"])
def _summed(
    out: tl.tensor,
    shares: tl.tensor,
    count: tl.tensor,
    stride: tl.tensor,
    size: tl.tensor,
    scale: tl.tensor,
    add: tl.tensor,
    AT_ONCE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    n = tl.program_id(0) * STEP + tl.arange(0, STEP)
    total = tl.zeros([AT_ONCE, STEP], tl.float32)
    for first in range(0, count, AT_ONCE):
        p = first + tl.arange(0, AT_ONCE)[:, None].to(tl.int64)
        total += tl.load(shares + p * stride + n[None, :], (p < count) & (n[None, :] < size), 0.0)
    before = tl.load(out + n, (n < size) & (add != 0), 0.0)
    tl.store(out + n, before + tl.sum(total, 0) * scale, n < size)


def write_sum(out: Tensor, shares: Tensor, add: bool, scale: float = 1.0) -> None:
    """Write or add the sum along their first dimension. Each share is contiguous."""
    launch(_summed, triton.cdiv(out.numel(), STEP))(
        out, shares, len(shares), shares.stride(0), out.numel(), scale, int(add), AT_ONCE, STEP
    )
