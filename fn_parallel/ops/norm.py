"""The RMS norm at the start of a residual branch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fn_parallel.core import fast

WIDEST = 8192  # row that the kernel holds


def norm_with_residual(x_TD: Tensor, weight_D: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """`x` to go on in the residual stream, and its norm. One kernel adds their gradients."""
    if fast.applies(x_TD) and x_TD.shape[1] <= WIDEST and torch.is_grad_enabled():
        return _Fused.apply(x_TD, weight_D, eps)
    return plain(x_TD, weight_D, eps)


def plain(x_TD: Tensor, weight_D: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return x_TD, F.rms_norm(x_TD, x_TD.shape[1:], weight_D, eps)


@torch.library.custom_op("fn_parallel::norm_backward", mutates_args=())
def _backward(dskip: Tensor, dy: Tensor, x: Tensor, weight: Tensor, eps: float) -> list[Tensor]:
    from fn_parallel.ops.kernels import norm

    dskip, dy, x, weight = (each.contiguous() for each in (dskip, dy, x, weight))
    return norm.backward(dskip, dy, x, weight, eps)


@_backward.register_fake
def _(dskip: Tensor, dy: Tensor, x: Tensor, *_: Any) -> list[Tensor]:
    from fn_parallel.ops.kernels.norm import programs

    return [x.new_empty(x.shape), x.new_empty(programs(x), x.shape[1], dtype=torch.float32)]


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        # The compiler refuses an output that is an input, and then drops the copy.
        return x.clone(), plain(x, weight, eps)[1]

    @staticmethod
    def backward(ctx: Any, dskip: Tensor, dy: Tensor) -> Any:
        fast.refuse_second_order()
        x, weight = ctx.saved_tensors
        dx, shares = _backward(dskip, dy, x, weight, ctx.eps)
        # Summed here, where the compiler fuses the cast, or drops both for a frozen weight.
        return dx, shares.sum(0).to(weight.dtype), None
