"""A matmul in which each run of rows has a matrix of its own, with no size read by the host.

Run e is the rows from `bounds[e]` to `bounds[e + 1]`, and rows after the last run give zeros. The
product and its gradient for the matrices are each linear in both factors, and each is the other's
transpose, so the two give every derivative.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from fn_parallel import _torch
from fn_parallel.core import fast
from fn_parallel.ops.products import write_product


def matmul(x_PI: Tensor, w_EOI: Tensor, bounds: Tensor) -> Tensor:
    """`products`, with every derivative."""
    return Bilinear.apply(x_PI, w_EOI, bounds, False, products, outer_products)


@torch.library.custom_op("fn_parallel::ragged", mutates_args=())
def products(x_PI: Tensor, w_EOI: Tensor, bounds: Tensor) -> Tensor:
    if fast.on_gpu(x_PI):
        from fn_parallel.ops.kernels import ragged

        y_PO = x_PI.new_zeros(len(x_PI), w_EOI.shape[1])
        if x_PI.numel() and w_EOI.numel():
            ragged.products(y_PO, x_PI.contiguous(), w_EOI, bounds)
        return y_PO
    y_PO, ends = x_PI.new_empty(len(x_PI), w_EOI.shape[1]), [*bounds.tolist(), len(x_PI)]
    sizes = [stop - start for start, stop in pairwise(ends)]
    *ys, rest = y_PO.split(sizes)
    for x, w, y in zip(x_PI.split(sizes), w_EOI.mT, ys, strict=False):
        torch.mm(x, w, out=y)
    rest.zero_()
    return y_PO


@torch.library.custom_op("fn_parallel::ragged_outer_", mutates_args=("out_EOI",))
def outer_products(out_EOI: Tensor, a_PO: Tensor, b_PI: Tensor, bounds: Tensor, add: bool) -> None:
    if not (a_PO.numel() and out_EOI.numel()):
        if not add:
            out_EOI.zero_()
    elif fast.on_gpu(a_PO):
        from fn_parallel.ops.kernels import ragged

        ragged.outer_products(out_EOI, a_PO.contiguous(), b_PI.contiguous(), bounds, add)
    else:
        sizes = [stop - start for start, stop in pairwise([*bounds.tolist(), len(a_PO)])]
        for out, a, b in zip(out_EOI, a_PO.mT.split(sizes, 1), b_PI.split(sizes), strict=False):
            write_product(out, a, b, add)


class Bilinear(torch.autograd.Function):
    """Rows times matrices; or, if `outer`, each run's sum of the outer products of two rows.

    The last two arguments are functions that compute those. With no `bounds` there is one matrix.
    """

    @staticmethod
    def forward(
        a: Tensor, b: Tensor, bounds: Tensor | None, outer: bool, times: Any, write_outer: Any
    ) -> Tensor:
        if not outer:
            return times(a, b, bounds)
        runs = () if bounds is None else (len(bounds) - 1,)
        sums = torch.empty(*runs, a.shape[1], b.shape[1], dtype=a.dtype, device=a.device)
        write_outer(sums, a, b, bounds, False)
        return sums

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:3])
        ctx.save_for_forward(*inputs[:3])
        ctx.outer, ctx.functions = inputs[3], inputs[4:]

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        a, b, bounds = ctx.saved_tensors

        def product(a: Tensor, b: Tensor, outer: bool = False) -> Tensor:
            return Bilinear.apply(a, b, bounds, outer, *ctx.functions)

        if ctx.outer:
            return product(b, cotangent), product(a, cotangent.mT), *[None] * 4
        sums = product(cotangent, a, outer=True) if ctx.needs_input_grad[1] else None
        return product(cotangent, b.mT), sums, *[None] * 4

    @staticmethod
    def jvp(ctx: Any, da: Tensor, db: Tensor, *_: Any) -> Tensor:
        a, b, bounds = ctx.saved_tensors
        terms = [Bilinear.apply(*x, bounds, ctx.outer, *ctx.functions) for x in ((da, b), (a, db))]
        with _torch.set_forward_mode(True):  # or an outer jvp's tangents would be dropped
            return terms[0] + terms[1]

    @staticmethod
    def vmap(info: Any, dims: Any, *inputs: Any) -> Any:
        def example(i: int) -> list[Any]:
            return [x if d is None else x.select(d, i) for x, d in zip(inputs, dims, strict=True)]

        return torch.stack([Bilinear.apply(*example(i)) for i in range(info.batch_size)]), 0
