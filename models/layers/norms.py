"""Norms."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from fn_parallel import Param, Sharded
from fn_parallel.core import fast
from fn_parallel.core.trees import Biased
from fn_parallel.models.layers.context import Context
from fn_parallel.models.layers.leaves import ones, zeros


@dataclass(frozen=True)
class RMSNorm:
    """`x / sqrt(mean(x^2) + eps)` over `width` features, times a weight, which is its one leaf."""

    width: int
    eps: float = 1e-6

    @property
    def params(self) -> Param:
        return ones(self.width)

    def __call__(self, p: Sharded, x_TD: Tensor, at: Context) -> tuple[Tensor, None]:
        return rms_norm(x_TD, p, self.eps), None


@dataclass(frozen=True)
class OffsetNorm:
    """`RMSNorm` times 1 plus its weight, which starts at 0. The sum is in float32 at least."""

    width: int
    eps: float = 1e-6

    @property
    def params(self) -> Param:
        return zeros(self.width)

    def __call__(self, p: Sharded, x_TD: Tensor, at: Context) -> tuple[Tensor, None]:
        return wide_norm(x_TD, plus_one(p), self.eps).to(x_TD.dtype), None


@dataclass(frozen=True)
class LayerNorm:
    """`RMSNorm` of the centred input, plus a bias. Its weights are `p.weight` and `p.bias`."""

    width: int
    eps: float = 1e-5

    @property
    def params(self) -> Biased:
        return Biased(ones(self.width), zeros(self.width))

    def __call__(self, p: Biased, x_TD: Tensor, at: Context) -> tuple[Tensor, None]:
        # On a rank with no rows, torch's gradient is a constant, so a second derivative would skip
        # collectives that the other ranks join.
        if fast.transformed():
            centred_TD = x_TD - x_TD.mean(-1, keepdim=True)
            return rms_norm(centred_TD, p.weight, self.eps) + p.bias.local, None
        return F.layer_norm(x_TD, x_TD.shape[-1:], p.weight.local, p.bias.local, self.eps), None


def rms_norm(x: Tensor, weight: Sharded, eps: float) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], weight.local, eps)


def wide_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    """In float32 or wider, whatever the types of the two."""
    y = F.rms_norm(x.to(fast.accumulation_dtype(x.dtype)), x.shape[-1:], None, eps)
    return y if weight is None else y * weight


def plus_one(weight: Sharded) -> Tensor:
    return weight.local.to(fast.accumulation_dtype(weight.local.dtype)) + 1
