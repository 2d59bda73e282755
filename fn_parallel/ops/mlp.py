"""The SwiGLU MLP, with its activation inside the matmuls beside it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fn_parallel.core import fast, tape
from fn_parallel.core.layout import Sharded
from fn_parallel.ops import adapters, mlp_fp8
from fn_parallel.ops.products import add_weight_gradient, sum_of_products
from fn_parallel.ops.weights import (
    Dense,
    Fp8,
    in_training,
    linear,
    linears,
    low_rank_with_sinks,
    weight_of,
)

# Up to this many tokens, as where memory is short, the backward pass makes the activation again.
FEW_TOKENS = 8192


def swiglu(
    x_TD: Tensor, gate_FD: Sharded, up_FD: Sharded, down_DF: Sharded, ends_block: bool = False
) -> Tensor:
    """With `ends_block` the result is only added to a block's output: a recomputation skips it."""
    leaves = gate_FD, up_FD, down_DF
    if not (fast.applies(x_TD) and fast.beats_cublas(x_TD.device)):
        return plain(x_TD, *leaves)
    if gate_FD.layout.fp8 and mlp_fp8.suits(gate_FD.layout.local_shape[0]):
        if rounded := in_training(Fp8, *leaves):
            return mlp_fp8.Fused.apply(x_TD, *[tensor for weight in rounded for tensor in weight])
        return linear(mlp_fp8.Activation.apply(*linears(x_TD, gate_FD, up_FD)), down_DF)
    if (found := in_training(Dense, *leaves)) and _aligned(found[0].matrix):
        (gate, up, down), last = found, ends_block and down_DF.layout.remat != "none"
        sinks = gate.sink, up.sink, down.sink
        return _Fused.apply(x_TD, gate.matrix, up.matrix, down.matrix, *sinks, last)
    if (adapted := low_rank_with_sinks(x_TD, *leaves)) and _aligned(adapted[0].matrix):
        return _Adapted.apply(x_TD, *adapters.flattened(adapted))
    are_dense = all(isinstance(w, Sharded) and isinstance(weight_of(w), Dense) for w in leaves)
    if not torch.is_grad_enabled() and are_dense and _aligned(gate_FD.local):
        return _forward(x_TD, gate_FD.local, up_FD.local, [], False)[0] @ down_DF.local.mT
    return plain(x_TD, *leaves)


def _aligned(matrix: Tensor) -> bool:
    return all(size % 8 == 0 and size > 0 for size in matrix.shape)


def plain(x_TD: Tensor, gate_FD: Sharded, up_FD: Sharded, down_DF: Sharded) -> Tensor:
    gate_TF, up_TF = linears(x_TD, gate_FD, up_FD)
    return linear(F.silu(gate_TF) * up_TF, down_DF)


@torch.library.custom_op("fn_parallel::swiglu", mutates_args=())
def _forward(
    x: Tensor, gate: Tensor, up: Tensor, adapter: list[Tensor], keep: bool
) -> tuple[Tensor, Tensor]:
    from fn_parallel.ops.kernels import mlp

    return mlp.forward(
        x.contiguous(), gate.contiguous(), up.contiguous(), [x.contiguous() for x in adapter], keep
    )


@torch.library.custom_op("fn_parallel::swiglu_backward", mutates_args=())
def _backward(dy: Tensor, down: Tensor, gate_up: Tensor, again: bool) -> Tensor:
    from fn_parallel.ops.kernels import mlp

    return mlp.backward(dy.contiguous(), down.contiguous(), gate_up, again)


@torch.library.custom_op("fn_parallel::last_product", mutates_args=())
def _last_product(hidden: Tensor, down: Tensor) -> Tensor:
    return hidden.new_empty(len(hidden), len(down)) if tape.recomputing() else hidden @ down.mT


_last_product.register_fake(lambda hidden, down: hidden @ down.mT)
_forward.register_fake(
    lambda x, gate, _, __, keep: (
        x.new_empty(len(x), len(gate)),
        x.new_empty(2 * keep, len(x), len(gate)),
    )
)
_backward.register_fake(lambda _, __, both, again: both.new_empty(2 + again, *both.shape[1:]))


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        gate: Tensor,
        up: Tensor,
        down: Tensor,
        gate_sink: Tensor,
        up_sink: Tensor,
        down_sink: Tensor,
        last: bool,
    ) -> Tensor:
        hidden, gate_up = _forward(x, gate, up, [], True)
        kept = hidden if len(x) > FEW_TOKENS else None
        ctx.save_for_backward(x, kept, gate_up, gate, up, down, gate_sink, up_sink, down_sink)
        return _last_product(hidden, down) if last else hidden @ down.mT

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        fast.refuse_second_order()
        x, hidden, gate_up, gate, up, down, gate_sink, up_sink, down_sink = ctx.saved_tensors
        dgate, dup, *again = _backward(dy, down, gate_up, hidden is None).unbind()
        down_done = add_weight_gradient(down_sink, dy, again[0] if again else hidden)
        done = add_weight_gradient(gate_sink, dgate, x), add_weight_gradient(up_sink, dup, x)
        return sum_of_products([dgate, dup], [gate, up]), None, None, None, *done, down_done, None


class _Adapted(torch.autograd.Function):
    """The matmuls start their sums from the adapters' products."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scales: tuple[float, ...], *tensors: Tensor) -> Tensor:
        gate, up, down = adapters.grouped(scales, tensors)
        thins = adapters.thin_products(x, [gate, up])
        joined = torch.cat(thins, 1), adapters.side_by_side(gate.b_OR, up.b_OR)
        adapter = [F.pad(each, (0, -each.shape[-1] % 8)) for each in joined]  # for the copy engine
        hidden, gate_up = _forward(x, gate.matrix, up.matrix, adapter, True)
        (last,) = adapters.thin_products(hidden, [down])
        ctx.save_for_backward(x, gate_up, *thins, last, *tensors)
        ctx.scales = scales
        return down.forward(hidden, last)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        fast.refuse_second_order()
        x, gate_up, gate_thin, up_thin, last, *tensors = ctx.saved_tensors
        gate, up, down = adapters.grouped(ctx.scales, tensors)
        dlast, b_token = adapters.from_outputs([dy], [last], [down])
        dhidden = adapters.input_gradient(dlast, [dy], [down])
        weights, thins = [gate, up, down], [gate_thin, up_thin, dlast]
        dgate, dup, dthins, done = adapters.through_swiglu(dhidden, gate_up, thins, weights)
        a_tokens = [*adapters.from_input(x, dthins, [gate, up]), done[2]]
        dx = adapters.input_gradient(dthins, [dgate, dup], [gate, up])
        return dx, None, *adapters.as_gradients(a_tokens, done[:2] + b_token)
