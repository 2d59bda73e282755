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
# The largest ranks that the kernels take: of all the adapters on one input, whose gradients must
# fit in registers; and of one adapter on its output, beyond which the atomic sums cost too much.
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
        return _summed([thin_TR, x_TI], [self.b_OR, self.matrix], True)


@torch.library.custom_op("fn_parallel::adapted_product", mutates_args=())
def _summed(xs: list[Tensor], ws: list[Tensor], transpose: bool) -> Tensor:
    """`sum_of_products`, of which the first is an adapter's. cuBLAS would write that one out."""
    from fn_parallel.ops.kernels import summed

    if fast.beats_cublas(xs[0].device) and summed.suits(xs, ws, transpose):
        return _one_matmul(xs, ws, transpose)
    return sum_of_products(xs, [w.mT if transpose else w for w in ws])


@torch.library.custom_op("fn_parallel::adapted_product_kernel", mutates_args=())
def _one_matmul(xs: list[Tensor], ws: list[Tensor], transpose: bool) -> Tensor:
    """An operator, so that a plan counts its arithmetic."""
    from fn_parallel.ops.kernels import summed

    return summed.products(xs, ws, transpose)


for _op in _summed, _one_matmul:
    _op.register_fake(lambda xs, ws, transpose: xs[0] @ (ws[0].mT if transpose else ws[0]))


def _has_kernel(wides: Sequence[Tensor], rank: int, most: int) -> bool:
    """The kernels add with atomics, in no fixed order, so `deterministic` rules them out."""
    suits = (
        rank <= most and all(x.numel() > 0 for x in wides) and fast.beats_cublas(wides[0].device)
    )
    return suits and not torch.are_deterministic_algorithms_enabled()


def _sums(sinks: Sequence[Tensor]) -> list[Tensor]:
    return [GradientSum.of(sink).so_far() for sink in sinks]


def _contiguous(xs: Sequence[Tensor]) -> list[Tensor]:
    return [x.contiguous() for x in xs]


@torch.library.custom_op("fn_parallel::adapters_from_outputs", mutates_args=())
def _from_outputs(
    sinks: list[Tensor], dys: list[Tensor], thins: list[Tensor], bs: list[Tensor]
) -> list[Tensor]:
    from fn_parallel.ops.kernels import adapters

    dthins = adapters.thin_sums(thins)
    for each in zip(*map(_contiguous, (dys, thins, bs)), _sums(sinks), dthins, strict=True):
        adapters.of_output(*each)
    return [dthins, *(token() for _ in sinks)]


@torch.library.custom_op("fn_parallel::adapters_from_input", mutates_args=())
def _from_input(sinks: list[Tensor], x: Tensor, dthins: Tensor) -> list[Tensor]:
    from fn_parallel.ops.kernels import adapters

    adapters.of_input(x.contiguous(), dthins.contiguous(), _sums(sinks))
    return [token() for _ in sinks]


@torch.library.custom_op("fn_parallel::adapters_through_swiglu", mutates_args=())
def _through_swiglu(
    sinks: list[Tensor], dhidden: Tensor, gate_up: Tensor, thins: list[Tensor], bs: list[Tensor]
) -> list[Tensor]:
    from fn_parallel.ops.kernels import adapters

    thins, bs = _contiguous(thins), _contiguous(bs)
    found = adapters.through_swiglu(dhidden, gate_up, thins, bs, _sums(sinks))
    return [*found, *(token() for _ in sinks)]


def _like(sinks: list[Tensor], thins: list[Tensor]) -> list[Tensor]:
    from fn_parallel.ops.kernels import adapters

    return [adapters.thin_sums(thins), *(token() for _ in sinks)]


_from_outputs.register_fake(lambda sinks, _, thins, __: _like(sinks, thins))
_from_input.register_fake(lambda sinks, *_: [token() for _ in sinks])
_through_swiglu.register_fake(
    lambda sinks, _, both, thins, __: [both.new_empty(both.shape), *_like(sinks, thins)]
)


def _joined(dthins: Any, weights: Sequence[LowRank]) -> Tensor:
    each = [dthins[i][:, : len(w.a_RI)] * w.scale for i, w in enumerate(weights)]
    return torch.cat(each, 1).to(weights[0].a_RI.dtype)


def from_outputs(
    dys: Sequence[Tensor], thins: Sequence[Tensor], weights: Sequence[LowRank]
) -> tuple[Tensor, list[Tensor]]:
    """The gradients of each `x @ a.mT`, side by side; and the tokens for each `b`'s."""
    sinks, bs = [w.b_sink for w in weights], [w.b_OR for w in weights]
    if _has_kernel(dys, max(x.shape[1] for x in thins), MOST_ON_OUTPUT):
        dthins, *done = _from_outputs(sinks, [*dys], [*thins], bs)
        return _joined(dthins, weights), done
    done = [add_weight_gradient(*each) for each in zip(sinks, dys, thins, strict=True)]
    return _joined([dy @ b for dy, b in zip(dys, bs, strict=True)], weights), done


def from_input(x_TI: Tensor, dthins_TR: Tensor, weights: Sequence[LowRank]) -> list[Tensor]:
    """Add each `a`'s gradient to its sum, and return the tokens."""
    sinks, ranks = [w.a_sink for w in weights], [len(w.a_RI) for w in weights]
    if _has_kernel([x_TI], sum(ranks), MOST_ON_INPUT):
        return _from_input(sinks, x_TI, dthins_TR)
    each = zip(sinks, dthins_TR.split(ranks, 1), strict=True)
    return [add_weight_gradient(sink, dthin, x_TI) for sink, dthin in each]


def swiglu_gradients(dhidden_TF: Tensor, gate_TF: Tensor, up_TF: Tensor) -> tuple[Tensor, Tensor]:
    return torch.ops.aten.silu_backward(dhidden_TF * up_TF, gate_TF), dhidden_TF * F.silu(gate_TF)


def through_swiglu(
    dhidden_TF: Tensor, gate_up_2TF: Tensor, thins: list[Tensor], weights: list[LowRank]
) -> tuple[Tensor, Tensor, Tensor, list[Tensor]]:
    """The projections' gradients, their `from_outputs`, and down's `from_input`, in one pass.

    `thins` are gate's and up's thin products, and the gradient of down's.
    """
    gate, up, down = weights
    if _has_kernel([dhidden_TF], max(x.shape[1] for x in thins), MOST_ON_OUTPUT):
        sinks, bs = [gate.b_sink, up.b_sink, down.a_sink], [gate.b_OR, up.b_OR]
        both, dthins, *done = _through_swiglu(sinks, dhidden_TF, gate_up_2TF, thins, bs)
        return both[0], both[1], _joined(dthins, [gate, up]), done
    gate_TF, up_TF = gate_up_2TF.unbind()
    dys = swiglu_gradients(dhidden_TF, gate_TF, up_TF)
    dthins, done = from_outputs(dys, thins[:2], [gate, up])
    return *dys, dthins, done + from_input(F.silu(gate_TF) * up_TF, thins[2], [down])


def input_gradient(dthins_TR: Tensor, dys: Sequence[Tensor], weights: Sequence[LowRank]) -> Tensor:
    factors = [torch.cat([w.a_RI for w in weights]), *(w.matrix for w in weights)]
    return _summed([dthins_TR, *dys], factors, False)


def as_gradients(a_tokens: Sequence[Tensor], b_tokens: Sequence[Tensor]) -> list[Any]:
    """What a Function gives for the tensors of `flattened`."""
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
        dthins_TR, b_tokens = from_outputs(dys, thins, weights)
        done = as_gradients(from_input(x_TI, dthins_TR, weights), b_tokens)
        dx_TI = input_gradient(dthins_TR, dys, weights) if ctx.needs_input_grad[0] else None
        return dx_TI, None, *done
