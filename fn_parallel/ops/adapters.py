"""Frozen matrices with adapters, on one input, whose matmuls add up their own results.

Left to autograd, each sum of a matrix's product and its adapter's would be a pass of its own.
"""

from typing import Any

import torch
from torch import Tensor

from fn_parallel.core import fast
from fn_parallel.ops.products import add_weight_gradient, sum_of_products

EACH = 5  # tensors of a weight: the matrix, `a` and its sink, `b` and its sink


class AdaptedLinears(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x_TI: Tensor, scales: tuple[float, ...], *tensors: Tensor) -> Any:
        ws, as_RI, _, bs_OR, _ = (tensors[i::EACH] for i in range(EACH))
        thins = (x_TI @ torch.cat(as_RI).mT).split([len(a) for a in as_RI], 1)
        thins = [(thin * scale).contiguous() for thin, scale in zip(thins, scales, strict=True)]
        ctx.save_for_backward(x_TI, *thins, *tensors)
        ctx.scales = scales
        each = zip(thins, bs_OR, ws, strict=True)
        return tuple(sum_of_products([thin, x_TI], [b.mT, w.mT]) for thin, b, w in each)

    @staticmethod
    def backward(ctx: Any, *dys: Tensor) -> Any:
        fast.refuse_second_order()
        x_TI, *saved = ctx.saved_tensors
        thins, tensors, dthins, done = saved[: len(dys)], saved[len(dys) :], [], []
        for i, dy_TO in enumerate(dys):
            _, _, a_sink, b_OR, b_sink = tensors[i * EACH : (i + 1) * EACH]
            dthins.append(dy_TO @ b_OR * ctx.scales[i])
            done += [None, None, add_weight_gradient(a_sink, dthins[i], x_TI)]
            done += [None, add_weight_gradient(b_sink, dy_TO, thins[i])]
        if not ctx.needs_input_grad[0]:
            return None, None, *done
        dthin_TR, a_RI = torch.cat(dthins, 1), torch.cat(tensors[1::EACH])
        return sum_of_products([dthin_TR, *dys], [a_RI, *tensors[::EACH]]), None, *done
