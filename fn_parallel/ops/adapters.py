"""Frozen matrices with adapters, on one input, whose matmuls add up their own results.

Left to autograd, each sum of a matrix's product and its adapter's would be a pass of its own.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fn_parallel.core import fast
from fn_parallel.ops.products import add_weight_gradient, sum_of_products

RANK_STEP = 16  # `tiles.RANK_STEP`, which cannot be imported where there is no Triton


class LowRank(NamedTuple):
    """`matrix + scale * b @ a`. Its *thin* product is `scale * x @ a.mT`."""

    scale: float
    matrix: Tensor
    a_RI: Tensor
    a_sink: Tensor
    b_OR: Tensor
    b_sink: Tensor

    def forward(self, x_TI: Tensor, thin_TR: Tensor) -> Tensor:
        return sum_of_products([thin_TR, x_TI], [self.b_OR.mT, self.matrix.mT])

    def thin_gradient(self, dy_TO: Tensor) -> Tensor:
        """Of `x @ a.mT`."""
        return dy_TO @ self.b_OR * self.scale

    def own_gradients(self, dy_TO: Tensor, dthin_TR: Tensor, x_TI: Tensor, thin_TR: Tensor) -> Any:
        """Add them to their sums, and return what a Function gives for this weight's tensors."""
        a_done = add_weight_gradient(self.a_sink, dthin_TR, x_TI)
        return None, None, a_done, None, add_weight_gradient(self.b_sink, dy_TO, thin_TR)


def flattened(weights: Sequence[LowRank]) -> tuple[Any, ...]:
    """As a Function's arguments: all the scales, and then each tensor."""
    return tuple(w.scale for w in weights), *(x for w in weights for x in w[1:])


def grouped(scales: Sequence[float], tensors: Sequence[Tensor]) -> list[LowRank]:
    each = len(tensors) // len(scales)
    return [LowRank(x, *tensors[i * each : (i + 1) * each]) for i, x in enumerate(scales)]


def thin_products(x_TI: Tensor, weights: Sequence[LowRank]) -> list[Tensor]:
    joined = x_TI @ torch.cat([w.a_RI for w in weights]).mT
    thins = joined.split([len(w.a_RI) for w in weights], 1)
    return [(thin * w.scale).contiguous() for thin, w in zip(thins, weights, strict=True)]


def gradients(
    dys: Sequence[Tensor],
    x_TI: Tensor,
    thins: Sequence[Tensor],
    weights: Sequence[LowRank],
    wants_dx: bool,
) -> tuple[Tensor | None, list[Any]]:
    """The input's, and each weight's `own_gradients`."""
    dthins, done = [], []
    for w, dy_TO, thin_TR in zip(weights, dys, thins, strict=True):
        dthins.append(w.thin_gradient(dy_TO))
        done += w.own_gradients(dy_TO, dthins[-1], x_TI, thin_TR)
    if not wants_dx:
        return None, done
    factors = [torch.cat([w.a_RI for w in weights]), *(w.matrix for w in weights)]
    return sum_of_products([torch.cat(dthins, 1), *dys], factors), done


def side_by_side(gate_FR: Tensor, up_FR: Tensor) -> Tensor:
    """[2, ..., F, both ranks]: two adapters' second factors, for their thin products joined."""
    return torch.stack([F.pad(gate_FR, (0, up_FR.shape[-1])), F.pad(up_FR, (gate_FR.shape[-1], 0))])


class AdaptedLinears(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x_TI: Tensor, scales: tuple[float, ...], *tensors: Tensor) -> Any:
        weights = grouped(scales, tensors)
        thins = thin_products(x_TI, weights)
        ctx.save_for_backward(x_TI, *thins, *tensors)
        ctx.scales = scales
        return tuple(w.forward(x_TI, thin) for w, thin in zip(weights, thins, strict=True))

    @staticmethod
    def backward(ctx: Any, *dys: Tensor) -> Any:
        fast.refuse_second_order()
        x_TI, *saved = ctx.saved_tensors
        thins, weights = saved[: len(dys)], grouped(ctx.scales, saved[len(dys) :])
        dx_TI, done = gradients(dys, x_TI, thins, weights, ctx.needs_input_grad[0])
        return dx_TI, None, *done
