"""What the kernels share."""

from collections.abc import Callable, Sequence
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


def with_rank(adapter: Sequence[Any]) -> tuple[Tensor | None, Tensor | None, int]:
    """The `thin`, `factor` and `RANK` of `thin_product`, from a pair of tensors or from none."""
    if not adapter or adapter[0] is None:
        return None, None, 0
    return adapter[0].contiguous(), adapter[1].contiguous(), adapter[0].shape[1]


@triton.jit
def thin_product(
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
