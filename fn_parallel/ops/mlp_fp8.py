"""The SwiGLU MLP in fp8, whose widest gradients leave their kernel already cast.

Its forward pass is the plain one, bit for bit, so that a policy's result is its reference's.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fn_parallel.core import fast
from fn_parallel.ops import fp8

WIDEST = 2**14  # row that the kernel holds whole


def suits(gate_FD: Tensor) -> bool:
    return 0 < len(gate_FD) <= WIDEST and len(gate_FD) % fp8.ALIGN == 0


@torch.library.custom_op("fn_parallel::fp8_swiglu_backward", mutates_args=())
def _gradients(dhidden: Tensor, gate: Tensor, up: Tensor) -> list[Tensor]:
    from fn_parallel.ops.kernels import dense_fp8

    dense_fp8.swiglu_gradients(dhidden, gate, up, out := _two_casts(gate))
    return out


@_gradients.register_fake
def _two_casts(like: Tensor, *_: Tensor) -> list[Tensor]:
    each = (like.shape, fp8.E4M3), ((len(like), 1), torch.float32)
    return [like.new_empty(shape, dtype=dtype) for shape, dtype in 2 * each]


class Fused(torch.autograd.Function):
    """Of `x`, and then the gate, up and down matrices, each with its sink."""

    @staticmethod
    def forward(ctx: Any, x_TD: Tensor, *tensors: Tensor) -> Tensor:
        (gate, up, down), x = tensors[::2], fp8.cast_rows(x_TD)
        gate_TF, up_TF = fp8.times(x, gate, x_TD.dtype), fp8.times(x, up, x_TD.dtype)
        hidden = fp8.cast_rows(F.silu(gate_TF) * up_TF)
        ctx.save_for_backward(*x, *hidden, gate_TF, up_TF, *tensors)
        return fp8.times(hidden, down, x_TD.dtype)

    @staticmethod
    def backward(ctx: Any, dy_TD: Tensor) -> Any:
        fast.refuse_second_order()
        saved, dy, dtype = ctx.saved_tensors, fp8.cast_rows(dy_TD), dy_TD.dtype
        x, hidden, gate_up, (gate, up, down) = saved[:2], saved[2:4], saved[4:6], saved[6::2]
        gate_sink, up_sink, down_sink = saved[7::2]
        down_done = fp8.add_weight_gradient(down_sink, dy, hidden)
        both = _gradients(fp8.times(dy, down.mT, dtype), *gate_up)
        dgate, dup = both[:2], both[2:]
        gate_done = fp8.add_weight_gradient(gate_sink, dgate, x)
        up_done = fp8.add_weight_gradient(up_sink, dup, x)
        dx_TD = fp8.times(dgate, gate.mT, dtype) + fp8.times(dup, up.mT, dtype)
        return dx_TD, None, gate_done, None, up_done, None, down_done
