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


_backward.register_fake(lambda _, __, x, w, eps: [x.new_empty(x.shape), w.new_empty(w.shape)])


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
        dx, dweight = _backward(dskip, dy, *ctx.saved_tensors, ctx.eps)
        return dx, dweight, None
