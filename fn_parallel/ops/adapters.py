"""Frozen matrices with adapters, on one input, whose matmuls add up their own results.

Left to autograd, each sum of a matrix's product and its adapter's would be a pass of its own.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fn_parallel.core import fast
from fn_parallel.core.sums import GradientSum, token
from fn_parallel.ops.products import add_weight_gradient, sum_of_products

RANK_STEP = 16  # `tiles.RANK_STEP`, which cannot be imported where there is no Triton
# The ranks that the kernels take: on one input, where their sums stay in registers; and of one
# adapter on its output, where the shares of a product stay much smaller than that output.
MOST_ON_INPUT, MOST_ON_OUTPUT = 64, 32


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

    def from_output(self, dy_TO: Tensor, thin_TR: Tensor) -> tuple[Tensor, Tensor]:
        """The gradient of `x @ a.mT`; and the token of `b`, whose own is added to its sum."""
        if _has_kernel(dy_TO) and len(self.a_RI) <= MOST_ON_OUTPUT:
            return _from_output(self.b_sink, dy_TO, thin_TR, self.b_OR, self.scale)
        return dy_TO @ self.b_OR * self.scale, add_weight_gradient(self.b_sink, dy_TO, thin_TR)


def _has_kernel(wide_TN: Tensor) -> bool:
    return wide_TN.numel() > 0 and fast.beats_cublas(wide_TN.device)


@torch.library.custom_op("fn_parallel::adapter_from_output", mutates_args=())
def _from_output(
    sink: Tensor, dy: Tensor, thin: Tensor, b: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    from fn_parallel.ops.kernels import adapters

    db, shares = adapters.of_output(dy.contiguous(), thin.contiguous(), b.contiguous())
    GradientSum.of(sink).write(adapters.write_sum, db)
    adapters.write_sum(dthin := thin.new_empty(thin.shape), shares, False, scale)
    return dthin, token()


@torch.library.custom_op("fn_parallel::adapters_from_input", mutates_args=())
def _from_input(sinks: list[Tensor], x: Tensor, dthins: Tensor, ranks: list[int]) -> list[Tensor]:
    from fn_parallel.ops.kernels import adapters

    shares = adapters.of_input(x.contiguous(), dthins.contiguous())
    for sink, da in zip(sinks, shares.split(ranks, 1), strict=True):
        GradientSum.of(sink).write(adapters.write_sum, da)
    return [token() for _ in sinks]


_from_output.register_fake(lambda _, __, thin, *___: (thin.new_empty(thin.shape), token()))
_from_input.register_fake(lambda sinks, *_: [token() for _ in sinks])


def from_input(
    x_TI: Tensor, dthins_TR: Tensor, weights: Sequence[LowRank], b_tokens: Sequence[Tensor]
) -> list[Any]:
    """Add each `a`'s gradient to its sum. Returns what a Function gives for all the tensors."""
    sinks, ranks = [w.a_sink for w in weights], [len(w.a_RI) for w in weights]
    if _has_kernel(x_TI) and sum(ranks) <= MOST_ON_INPUT:
        a_tokens = _from_input(sinks, x_TI, dthins_TR, ranks)
    else:
        each = zip(sinks, dthins_TR.split(ranks, 1), strict=True)
        a_tokens = [add_weight_gradient(sink, dthin, x_TI) for sink, dthin in each]
    return [x for a, b in zip(a_tokens, b_tokens, strict=True) for x in (None, None, a, None, b)]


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
    """The input's, and what `from_input` returns."""
    found = [w.from_output(dy, thin) for w, dy, thin in zip(weights, dys, thins, strict=True)]
    dthins_TR = torch.cat([dthin for dthin, _ in found], 1)
    done = from_input(x_TI, dthins_TR, weights, [b_token for _, b_token in found])
    if not wants_dx:
        return None, done
    factors = [torch.cat([w.a_RI for w in weights]), *(w.matrix for w in weights)]
    return sum_of_products([dthins_TR, *dys], factors), done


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
