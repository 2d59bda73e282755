"""What the kernels share."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
RANK_STEP = tl.constexpr(16)  # an adapter's rank is a multiple of this, a dot product's least


class Tiling(NamedTuple):
    """A program's share of a matmul: 128 x width outputs, `depth` terms of each sum at a time."""

    width: int
    depth: int
    stages: int
    warps: int


def launch(kernel: Any, *grid: int) -> Callable[..., None]:
    """`kernel[grid]`. On a plan's meta tensors it does nothing."""

    def run(*args: Any, **options: Any) -> None:
        tensors = (x.base if isinstance(x, TensorDescriptor) else x for x in args)
        if not next(x for x in tensors if isinstance(x, Tensor)).is_meta:
            kernel[grid](*args, **options)

    return run


def processors(device: torch.device) -> int:
    if device.type != "cuda":
        return 3  # the interpreter
    return torch.cuda.get_device_properties(device).multi_processor_count


def fills(tiles: int, device: torch.device) -> bool:
    """Whether so many tiles keep the processors busy. With fewer, cuBLAS chooses smaller ones."""
    return tiles >= 0.8 * processors(device) * triton.cdiv(tiles, processors(device))


def blocks(x: Tensor, *block: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(x, [1] * (x.ndim - len(block)) + list(block))


def stacked(a: Tensor, b: Tensor, block: list[int]) -> tuple[TensorDescriptor, int]:
    """Describe two tensors as one, without a copy, and say whether `b` comes first in it.

    The new leading dimension's stride is the distance between them, which cannot be negative.
    """
    swapped = b.data_ptr() < a.data_ptr()
    distance = abs(b.data_ptr() - a.data_ptr())
    if not (a.is_meta or 0 < distance < 2**40):  # the strides that the copy engine accepts
        return blocks(torch.stack([a, b]), *block), 0
    strides = [distance // a.element_size(), *a.stride()]
    return TensorDescriptor(b if swapped else a, [2, *a.shape], strides, block), int(swapped)


@triton.jit
def place(
    index: tl.tensor, down: tl.tensor, across: tl.tensor, BAND: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's row and column. Programs walk BAND rows together, and so share weights in L2."""
    top = index // (across * BAND) * BAND
    height = tl.minimum(down - top, BAND)
    within = index - top * across
    return top + within % height, within // height


def ends(lefts: Sequence[Tensor], depth: int) -> tuple[int, ...]:
    """The ENDS of `term`. The copy engine fills each product's last step with zeros."""
    return tuple(accumulate(triton.cdiv(x.shape[1], depth) * depth for x in lefts))


@triton.jit
def term(
    lefts: tl.tuple,
    rights: tl.tuple,
    step: tl.tensor,
    ENDS: tl.constexpr,
) -> tuple[tl.tensor_descriptor, tl.tensor_descriptor, tl.tensor]:
    """The two factors that a step of a sum of products is in, and how far into them it is.

    With all the products in one inner loop, Triton can start a tile's loads under the last one.
    """
    left, right, k = lefts[0], rights[0], step
    for i in tl.static_range(1, len(ENDS)):
        if step >= ENDS[i - 1]:
            left, right, k = lefts[i], rights[i], step - ENDS[i - 1]
    return left, right, k


@triton.jit
def halves(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The left and right half of an accumulator. No value leaves its register."""
    return tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    """From the card's own tanh: the exact one would hold up a kernel's matmul or its loads."""
    if INTERPRETED:
        return tl.sigmoid(x)
    else:
        asm: tl.constexpr = "tanh.approx.f32 $0, $1;"
        return 0.5 + 0.5 * tl.inline_asm_elementwise(asm, "=r,r", [0.5 * x], tl.float32, True, 1)


@triton.jit
def write(
    out: tl.tensor_descriptor, corner: list[tl.tensor], tile: tl.tensor, add: tl.tensor
) -> None:
    """The copy engine adds, so no program waits to read. No two tiles meet, so none race."""
    if add == 0:
        out.store(corner, tile.to(out.dtype))
    elif INTERPRETED:
        out.store(corner, (tile + out.load(corner)).to(out.dtype))
    else:
        out.atomic_add(corner, tile.to(out.dtype))
