"""An RMS norm's backward pass, with the gradient of the residual stream added in."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fn_parallel.core import fast
from fn_parallel.ops.kernels.tiles import launch, processors

PROGRAMS, PER_WARP, STAGES = 2, 256, 4  # on each processor; elements of a row; rows in flight


@triton.jit(do_not_specialize=["tokens"])
def _norm_gradients(
    dskip: tl.tensor,
    dy: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    dx: tl.tensor,
    dweights: tl.tensor,
    tokens: tl.tensor,
    eps: tl.tensor,
    D: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    d = tl.arange(0, triton.next_power_of_2(D))
    w, total = tl.load(weight + d, d < D, 0.0).to(tl.float32), tl.zeros(d.shape, tl.float32)
    for t in tl.range(tl.program_id(0), tokens, tl.num_programs(0), num_stages=STAGES):
        row = tl.cast(t, tl.int64) * D
        a = tl.load(x + row + d, d < D, 0.0).to(tl.float32)
        g = tl.load(dy + row + d, d < D, 0.0).to(tl.float32)
        skip = tl.load(dskip + row + d, d < D, 0.0).to(tl.float32)
        scale, along = tl.rsqrt(tl.sum(a * a) / D + eps), tl.sum(g * w * a) / D
        tl.store(dx + row + d, skip + (g * w - a * (along * scale * scale)) * scale, d < D)
        total += g * a * scale
    tl.store(dweights + tl.program_id(0) * D + d, total, d < D)


def programs(x_TD: Tensor) -> int:
    return min(len(x_TD), PROGRAMS * processors(x_TD.device))


def backward(
    dskip_TD: Tensor, dy_TD: Tensor, x_TD: Tensor, w_D: Tensor, eps: float
) -> list[Tensor]:
    """The gradient of `x`, and each program's share of the weight's."""
    (T, D), dx_TD = x_TD.shape, torch.empty_like(x_TD)
    dweights = x_TD.new_empty(programs(x_TD), D, dtype=torch.float32)
    warps = min(16, max(1, triton.next_power_of_2(D) // PER_WARP))
    # A row that waits takes 6 bytes of shared memory an element, and some cards have 99 KiB.
    stages = STAGES if D <= 4096 or fast.hopper(x_TD.device) else STAGES - 1
    tensors = dskip_TD, dy_TD, x_TD, w_D, dx_TD, dweights
    launch(_norm_gradients, len(dweights))(*tensors, T, eps, D, stages, num_warps=warps)
    return [dx_TD, dweights]
