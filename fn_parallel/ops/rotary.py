"""Rotary positions, with the RMS norm of each head that may come before them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fn_parallel.core import fast


def rotate(
    x_BSHK: Tensor,
    cos_BSR: Tensor,
    sin_BSR: Tensor,
    norm_K: Tensor | None = None,
    eps: float = 1e-6,
) -> Tensor:
    """Turn each pair (i, i + R) of a head by its angle, where K = 2R.

    `x` is [B, S, H, K], and the cosines and sines [B, S, R]. With `norm_K`, each head first gets an
    RMS norm with that weight and `eps`.

    >>> cos, sin = layers.Rotary.plain(4).angles(torch.arange(5)[None], torch.float32)
    >>> fp.ops.rotate(torch.ones(1, 5, 2, 4), cos, sin).shape
    torch.Size([1, 5, 2, 4])
    """
    if fast.applies(x_BSHK):
        return _Fused.apply(x_BSHK, cos_BSR, sin_BSR, norm_K, eps)
    return plain(x_BSHK, cos_BSR, sin_BSR, norm_K, eps)


def plain(
    x_BSHK: Tensor, cos_BSR: Tensor, sin_BSR: Tensor, norm_K: Tensor | None, eps: float
) -> Tensor:
    x = x_BSHK.to(cos_BSR.dtype)
    if norm_K is not None:
        x = F.rms_norm(x, norm_K.shape, norm_K.to(x.dtype), eps)
    (a, b), cos, sin = x.chunk(2, -1), cos_BSR[:, :, None], sin_BSR[:, :, None]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x_BSHK.dtype)


@torch.library.custom_op("fn_parallel::rotate", mutates_args=())
def _forward(x: Tensor, cos: Tensor, sin: Tensor, norm: Tensor | None, eps: float) -> Tensor:
    from fn_parallel.ops.kernels import rotary

    return rotary.forward(x.contiguous(), cos.contiguous(), sin.contiguous(), norm, eps)


@torch.library.custom_op("fn_parallel::rotate_backward", mutates_args=())
def _backward(
    dy: Tensor, x: Tensor | None, cos: Tensor, sin: Tensor, norm: Tensor | None, eps: float
) -> list[Tensor]:
    from fn_parallel.ops.kernels import rotary

    x = None if x is None else x.contiguous()
    return rotary.backward(dy.contiguous(), x, cos.contiguous(), sin.contiguous(), norm, eps)


_forward.register_fake(lambda x, *_: x.new_empty(x.shape))


@_backward.register_fake
def _(dy: Tensor, x: Tensor | None, *_: Any) -> list[Tensor]:
    from fn_parallel.ops.kernels.rotary import tiling

    shares = dy.new_empty(tiling(dy, True)[0], dy.shape[-1], dtype=torch.float32)
    return [dy.new_empty(dy.shape), *([] if x is None else [shares])]


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, norm: Tensor | None, eps: float
    ) -> Tensor:
        ctx.save_for_backward(None if norm is None else x, cos, sin, norm)  # only a norm needs x
        ctx.eps = eps
        return _forward(x, cos, sin, norm, eps)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        fast.refuse_second_order()
        *given, norm = ctx.saved_tensors
        dx, *shares = _backward(dy, *given, norm, ctx.eps)
        return dx, None, None, shares[0].sum(0).to(norm.dtype) if shares else None, None
