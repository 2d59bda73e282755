"""A matmul in which each row picks its matrix, with shapes that do not depend on the picks.

`vmap` needs that. The product and its gradient for the matrices are each linear in both factors,
and each is the other's transpose, so the two give every derivative. A pick of E gives zeros.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad


def ragged_linear(x_PI: Tensor, w_EOI: Tensor, picks_P: Tensor) -> Tensor:
    """`w[picks[p]] @ x[p]` for each row p."""
    return _Ragged.apply(x_PI, w_EOI, picks_P, None)


def _groups(picks_P: Tensor, count: int) -> tuple[Tensor, ...]:
    sizes = picks_P.bincount(minlength=count + 1).tolist()
    return picks_P.argsort(stable=True).split(sizes)[:count]


class _Ragged(torch.autograd.Function):
    """Rows times matrices; or, given the `count` of matrices, their sums of outer products."""

    @staticmethod
    def forward(a: Tensor, b: Tensor, picks: Tensor, count: int | None) -> Tensor:
        if count is None:
            y = a.new_zeros(len(a), b.shape[1])
            for rows, matrix in zip(_groups(picks, len(b)), b, strict=True):
                y[rows] = a[rows] @ matrix.mT
            return y
        sums = a.new_empty(count, a.shape[1], b.shape[1])
        for rows, matrix in zip(_groups(picks, count), sums, strict=True):
            matrix.copy_(a[rows].mT @ b[rows])
        return sums

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:3])
        ctx.save_for_forward(*inputs[:3])
        ctx.count = inputs[3]

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        a, b, picks = ctx.saved_tensors
        if ctx.count is not None:
            da, db = ragged_linear(b, cotangent, picks), ragged_linear(a, cotangent.mT, picks)
            return da, db, None, None
        sums = _Ragged.apply(cotangent, a, picks, len(b)) if ctx.needs_input_grad[1] else None
        return ragged_linear(cotangent, b.mT, picks), sums, None, None

    @staticmethod
    def jvp(ctx: Any, da: Tensor, db: Tensor, *_: Any) -> Tensor:
        a, b, picks = ctx.saved_tensors
        terms = _Ragged.apply(da, b, picks, ctx.count), _Ragged.apply(a, db, picks, ctx.count)
        with forward_ad._set_fwd_grad_enabled(True):  # or an outer jvp's tangents would be dropped
            return terms[0] + terms[1]

    @staticmethod
    def vmap(info: Any, dims: Any, *inputs: Any) -> Any:
        def example(i: int) -> list[Any]:
            return [x if d is None else x.select(d, i) for x, d in zip(inputs, dims, strict=True)]

        return torch.stack([_Ragged.apply(*example(i)) for i in range(info.batch_size)]), 0
