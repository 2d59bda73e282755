"""Matmuls over runs of rows whose ends are on the device, in any float type and on any card.

They are simple, and serve where the fused experts do not.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fn_parallel.ops.kernels.tiles import launch

Scales = tuple[Tensor | None, Tensor | None]


@triton.jit
def _add_product(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    if a.dtype == tl.float64:  # not every card multiplies matrices of these
        total += tl.sum(a[:, :, None] * b[None, :, :], 1)
    elif a.dtype == tl.float8e4nv:  # Hopper's own sums of these keep only some 14 bits
        total = tl.dot(a, b, total, max_num_imprecise_acc=a.shape[1])
    else:
        total = tl.dot(a, b, total, input_precision="ieee")
    return total


@triton.jit(do_not_specialize=["count"])
def _products(
    x: tl.tensor,
    w: tl.tensor,
    out: tl.tensor,
    bounds: tl.tensor,
    x_scales: tl.tensor,
    w_scales: tl.tensor,
    count: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    by_matrix: tl.tensor,
    by_output: tl.tensor,
    by_input: tl.tensor,
    LANES: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    e = tl.arange(0, LANES)
    first, last = tl.load(bounds + e, e < count, 0), tl.load(bounds + e + 1, e < count, 0)
    tiles = tl.cdiv(last - first, TILE)
    tile = tl.program_id(0) - (tl.cumsum(tiles, 0) - tiles)  # within each run
    mine = (tile >= 0) & (tile < tiles)
    end = tl.sum(tl.where(mine, last, 0))
    if end == 0:
        return
    p = tl.sum(tl.where(mine, first + tile * TILE, 0)) + tl.arange(0, TILE)[:, None]
    o = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    run = tl.sum(tl.where(mine, e, 0)).to(tl.int64)
    w += run * by_matrix
    total = tl.zeros([TILE, TILE], tl.float64 if x.dtype.element_ty == tl.float64 else tl.float32)
    for start in range(0, inputs, DEPTH):
        i = start + tl.arange(0, DEPTH)
        a = tl.load(x + p * inputs + i[None, :], (p < end) & (i[None, :] < inputs), 0.0)
        at = w + i[:, None] * by_input + o * by_output
        total = _add_product(a, tl.load(at, (i[:, None] < inputs) & (o < outputs), 0.0), total)
    if x_scales is not None:
        total *= tl.load(x_scales + p, p < end) * tl.load(w_scales + run * outputs + o, o < outputs)
    tl.store(out + p * outputs + o, total, (p < end) & (o < outputs))


@triton.jit(do_not_specialize=["add"])
def _outer_products(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    bounds: tl.tensor,
    a_scales: tl.tensor,
    b_scales: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    add: tl.tensor,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    e = tl.program_id(2).to(tl.int64)
    o = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    i = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    end = tl.load(bounds + e + 1)
    total = tl.zeros([TILE, TILE], tl.float64 if a.dtype.element_ty == tl.float64 else tl.float32)
    for start in range(tl.load(bounds + e), end, DEPTH):
        p = start + tl.arange(0, DEPTH)
        left = tl.load(a + p[None, :] * outputs + o, (p[None, :] < end) & (o < outputs), 0.0)
        right = tl.load(b + p[:, None] * inputs + i, (p[:, None] < end) & (i < inputs), 0.0)
        total = _add_product(left, right, total)
    if a_scales is not None:
        total *= tl.load(a_scales + o, o < outputs) * tl.load(b_scales + i, i < inputs)
    at, inside = out + (e * outputs + o) * inputs + i, (o < outputs) & (i < inputs)
    if add:
        total += tl.load(at, inside, 0.0)
    tl.store(at, total, inside)


def products(
    out_PO: Tensor, x_PI: Tensor, w_EOI: Tensor, bounds: Tensor, scales: Scales = (None, None)
) -> None:
    """Write each run of `x` times its matrix to `out`. Both are contiguous.

    In fp8 there is a scale for each row of `x`, and for each row of each matrix.
    """
    (count, outputs, inputs), (tile, depth, warps) = w_EOI.shape, _tiling(x_PI.dtype)
    launch(_products, len(x_PI) // tile + count, triton.cdiv(outputs, tile))(
        *(x_PI, w_EOI, out_PO, bounds, *scales, count, inputs, outputs, *w_EOI.stride()),
        *(triton.next_power_of_2(count), tile, depth),
        num_warps=warps,
    )


def outer_products(
    out_EOI: Tensor,
    a_PO: Tensor,
    b_PI: Tensor,
    bounds: Tensor,
    add: bool,
    scales: Scales = (None, None),
) -> None:
    """Write or add each run's `a.mT @ b` to `out`. All are contiguous. Scales are by column."""
    (count, outputs, inputs), (tile, depth, warps) = out_EOI.shape, _tiling(a_PO.dtype)
    launch(_outer_products, triton.cdiv(outputs, tile), triton.cdiv(inputs, tile), count)(
        a_PO,
        b_PI,
        out_EOI,
        bounds,
        *scales,
        outputs,
        inputs,
        int(add),
        tile,
        depth,
        num_warps=warps,
    )


def _tiling(dtype: torch.dtype) -> tuple[int, int, int]:
    """A tile's side, the terms of each sum taken at a time, and the warps."""
    return {1: (128, 64, 8), 2: (128, 32, 8), 4: (64, 32, 4), 8: (32, 8, 4)}[dtype.itemsize]
