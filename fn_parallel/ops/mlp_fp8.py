"""The SwiGLU MLP in fp8, whose widest tensors leave their kernels already cast.

With adapters or frozen weights the activation is the same kernel's, bit for bit, so that a policy's
result is its reference's.
"""

from typing import Any

import torch
from torch import Tensor

from fn_parallel.core import fast
from fn_parallel.ops import fp8
from fn_parallel.ops.adapters import swiglu_gradients

WIDEST = 2**14  # row that the kernels hold whole


def suits(width: int) -> bool:
    return 0 < width <= WIDEST and width % fp8.ALIGN == 0


@torch.library.custom_op("fn_parallel::swiglu_activation", mutates_args=())
def _hidden(gate: Tensor, up: Tensor) -> Tensor:
    from fn_parallel.ops.kernels import swiglu_fp8

    return swiglu_fp8.hidden(gate.contiguous(), up.contiguous())


@torch.library.custom_op("fn_parallel::fp8_swiglu", mutates_args=())
def _cast_hidden(gate: Tensor, up: Tensor) -> list[Tensor]:
    from fn_parallel.ops.kernels import swiglu_fp8

    return swiglu_fp8.cast_hidden(gate, up)


@torch.library.custom_op("fn_parallel::fp8_swiglu_backward", mutates_args=())
def _gradients(dhidden: Tensor, gate: Tensor, up: Tensor) -> list[Tensor]:
    from fn_parallel.ops.kernels import swiglu_fp8

    return swiglu_fp8.gradients(dhidden, gate, up)


def _like(gate: Tensor, parts: int) -> list[Tensor]:
    from fn_parallel.ops.kernels import swiglu_fp8

    return swiglu_fp8.empty_cast(gate, parts)


_hidden.register_fake(lambda gate, _: gate.new_empty(gate.shape))
_cast_hidden.register_fake(lambda gate, _: _like(gate, 1))
_gradients.register_fake(lambda _, gate, __: _like(gate, 2))


class Activation(torch.autograd.Function):
    """`silu(gate) * up`, for a reader that needs it in 16 bits."""

    @staticmethod
    def forward(ctx: Any, gate_TF: Tensor, up_TF: Tensor) -> Tensor:
        ctx.save_for_backward(gate_TF, up_TF)
        return _hidden(gate_TF, up_TF)

    @staticmethod
    def backward(ctx: Any, dy_TF: Tensor) -> Any:
        fast.refuse_second_order()
        return swiglu_gradients(dy_TF, *ctx.saved_tensors)


class Fused(torch.autograd.Function):
    """Of `x`, and then the gate, up and down matrices, each with its sink."""

    @staticmethod
    def forward(ctx: Any, x_TD: Tensor, *tensors: Tensor) -> Tensor:
        gate, up, down = zip(tensors[::2], tensors[1::2], strict=True)
        x, dtype = fp8.cast_rows(x_TD), x_TD.dtype
        gate_TF, up_TF = fp8.forward(x, *gate, dtype), fp8.forward(x, *up, dtype)
        hidden = _cast_hidden(gate_TF, up_TF)
        ctx.save_for_backward(*x, *hidden, gate_TF, up_TF, *tensors)
        return fp8.forward(hidden, *down, dtype)

    @staticmethod
    def backward(ctx: Any, dy_TD: Tensor) -> Any:
        fast.refuse_second_order()
        saved = ctx.saved_tensors  # which a recomputed block gives only once
        (x_TD, x_scales, *hidden, gate_TF, up_TF), weights = saved[:-6], saved[-6:]
        matrices, sinks = weights[::2], weights[1::2]
        dy, dtype = fp8.cast_rows(dy_TD), dy_TD.dtype
        done = fp8.add_weight_gradients(dy, hidden, matrices[2:], sinks[2:])
        both = _gradients(fp8.input_gradient(dy, matrices[2:], sinks[2:], dtype), gate_TF, up_TF)
        done = fp8.add_weight_gradients(both, (x_TD, x_scales), matrices[:2], sinks[:2]) + done
        dx_TD = fp8.input_gradient(both, matrices[:2], sinks[:2], dtype)
        return dx_TD, *(each for token in done for each in (None, token))
