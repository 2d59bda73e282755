"""The short causal convolution before the delta rule. W is its width."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fn_parallel.core import fast


def convolve(x_BSD: Tensor, weight_DW: Tensor, positions_BS: Tensor) -> Tensor:
    """Each feature's own filter, which reads nothing from before a document."""
    if fast.applies(x_BSD):
        return _Fused.apply(x_BSD, weight_DW, positions_BS).float()
    return plain(x_BSD, weight_DW, positions_BS)


def plain(x_BSD: Tensor, weight_DW: Tensor, positions_BS: Tensor) -> Tensor:
    x_BSD, (_, width) = x_BSD.to(fast.accumulation_dtype(x_BSD.dtype)), weight_DW.shape
    y_BSD, inside_BS = x_BSD * weight_DW[:, -1], torch.ones_like(positions_BS, dtype=torch.bool)
    for back in range(1, width):
        inside_BS = inside_BS & _later(positions_BS != 0, back - 1)
        earlier_BSD = torch.where(inside_BS[..., None], _later(x_BSD, back), 0)
        y_BSD = y_BSD + earlier_BSD * weight_DW[:, -1 - back]
    return y_BSD


def _later(x_BS: Tensor, by: int) -> Tensor:
    return F.pad(x_BS, (0, 0) * (x_BS.ndim - 2) + (by, 0))[:, : x_BS.shape[1]]


@torch.library.custom_op("fn_parallel::convolution", mutates_args=())
def _filter(source: Tensor, weight: Tensor, positions: Tensor, x: Tensor | None) -> list[Tensor]:
    from fn_parallel.ops.kernels import convolution

    positions, x = (
        positions.expand(source.shape[:2]).contiguous(),
        x if x is None else x.contiguous(),
    )
    return convolution.apply(source.contiguous(), weight.contiguous(), positions, x)


@_filter.register_fake
def _(source: Tensor, weight: Tensor, _: Tensor, x: Tensor | None) -> list[Tensor]:
    return [t.new_empty(t.shape) for t in ([source] if x is None else [source, weight])]


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, positions: Tensor) -> Tensor:
        ctx.save_for_backward(weight, positions, x)
        return _filter(x, weight, positions, None)[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        fast.refuse_second_order()
        dx, dweight = _filter(dy, *ctx.saved_tensors)
        return dx, dweight, None
