"""Kinds of weight, and `linear`, which is written once for all of them."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import torch
from torch import Tensor

from fn_parallel.core import fast
from fn_parallel.core.layout import Layout, Sharded
from fn_parallel.core.mesh import Axes
from fn_parallel.core.sums import sink_of, token, writer
from fn_parallel.core.trees import node
from fn_parallel.ops import fp8, ragged
from fn_parallel.ops.adapters import AdaptedLinears, LowRank, flattened
from fn_parallel.ops.products import add_weight_gradient, sum_of_products, wide_product

Kind = TypeVar("Kind")


class Weight(Protocol):
    """A matrix [O, I] as the three products that training needs.

    A kind of weight is a NamedTuple of tensors, of which the last is the sink of its gradient's
    sum (see `core/sums.py`). With `bounds`, it is a stack of matrices [E, O, I], and matrix e
    serves the rows from `bounds[e]` to `bounds[e + 1]`.
    """

    def forward(self, x_TI: Tensor, bounds: Tensor | None = None, wide: bool = False) -> Tensor:
        """[T, O]. With `wide`, it is never rounded below float32."""

    def input_gradient(self, dy_TO: Tensor, bounds: Tensor | None = None) -> Tensor:
        """[T, I]."""

    def own_gradient(self, dy_TO: Tensor, x_TI: Tensor, bounds: Tensor | None = None) -> Tensor:
        """Add [O, I] to the sink's sum, and return the sink's token."""

    def __iter__(self) -> Iterator[Any]: ...

    def _replace(self, *, sink: Any) -> Self: ...


class Dense(NamedTuple):
    """A weight as it is. Kernels that fuse several products take only this kind."""

    matrix: Tensor
    sink: Any

    def forward(self, x_TI: Tensor, bounds: Tensor | None = None, wide: bool = False) -> Tensor:
        if bounds is not None:
            return ragged.products(x_TI, self.matrix, bounds)
        return wide_product(x_TI, self.matrix.mT) if wide else x_TI @ self.matrix.mT

    def input_gradient(self, dy_TO: Tensor, bounds: Tensor | None = None) -> Tensor:
        if bounds is not None:
            return ragged.products(dy_TO, self.matrix.mT, bounds)
        return dy_TO @ self.matrix

    def own_gradient(self, dy_TO: Tensor, x_TI: Tensor, bounds: Tensor | None = None) -> Tensor:
        if bounds is None:
            return add_weight_gradient(self.sink, dy_TO, x_TI)
        writer(self.sink)(ragged.outer_products, dy_TO, x_TI, bounds)
        return token()


class Fp8(NamedTuple):
    """A weight whose three products round their factors to fp8."""

    matrix: Tensor
    sink: Any

    def forward(self, x_TI: Tensor, bounds: Tensor | None = None, wide: bool = False) -> Tensor:
        return fp8.products(x_TI, self.matrix, bounds, self.sink)

    def input_gradient(self, dy_TO: Tensor, bounds: Tensor | None = None) -> Tensor:
        if bounds is not None:
            return fp8.products(dy_TO, self.matrix.mT, bounds)
        return fp8.input_gradient(fp8.cast_rows(dy_TO), [self.matrix], [self.sink], dy_TO.dtype)

    def own_gradient(self, dy_TO: Tensor, x_TI: Tensor, bounds: Tensor | None = None) -> Tensor:
        if bounds is None:
            casts = fp8.cast_rows(dy_TO), fp8.cast_rows(x_TI)
            return fp8.add_weight_gradients(*casts, [self.matrix], [self.sink])[0]
        fp8.write_outer_products(writer(self.sink), dy_TO, x_TI, bounds)
        return token()


@node
class Adapted:
    """A frozen matrix plus `scale * b @ a`, which reads as a `Sharded` does.

    `linear` takes it as three weights, of any kind. Any other reader gets their sum.
    """

    base: Sharded
    a: Sharded
    b: Sharded
    scale: float

    @property
    def local(self) -> Tensor:
        return self.base.local + (self.b.local * self.scale) @ self.a.local

    @property
    def layout(self) -> Layout:
        return self.base.layout

    def axes(self, name: str) -> Axes:
        return self.base.axes(name)

    def span(self, name: str) -> range:
        return self.base.span(name)


def transposed(weight: Any) -> Any:
    """For `linear`, from a weight that has its inputs first. Its layout is left as it was."""
    if isinstance(weight, Adapted):
        return Adapted(*map(transposed, (weight.base, weight.b, weight.a)), weight.scale)  # type: ignore[call-arg]
    return Sharded(weight.local.mT, weight.layout)


def weight_of(leaf: Sharded, wide: bool = False) -> Weight:
    """The one place that picks a leaf's kind. A `wide` product, as a router's is, has no fp8."""
    return (Fp8 if leaf.layout.fp8 and not wide else Dense)(leaf.local, sink_of(leaf))


def in_training(kind: type[Kind], *leaves: Sharded) -> list[Kind] | None:
    """The weights, if all are of one kind and have sinks: what a fused kernel needs."""
    if any(sink_of(leaf) is None for leaf in leaves):
        return None
    found: list[Any] = [w for w in map(weight_of, leaves) if isinstance(w, kind)]
    return found if len(found) == len(leaves) else None


def linear(
    x_TI: Tensor, weight_OI: Sharded, wide: bool = False, *, bounds: Tensor | None = None
) -> Tensor:
    """`x @ weight.local.mT`. With `wide`, the result is never rounded below float32.

    `x` is [..., I] and the weight [O, I], which gives [..., O]. A split weight gives this rank's
    share, with no collective.

    With `bounds`, the weight is [E, O, I], and matrix e serves the rows from `bounds[e]` to
    `bounds[e + 1]`. Any later rows give zeros.

    >>> fp.ops.linear(torch.ones(3, 8), params["layers"][0]["mlp"]["up"]).shape
    torch.Size([3, 12])
    """
    if x_TI.ndim != 2:
        if bounds is not None:
            raise ValueError("with `bounds`, `x` must be [T, I].")
        rows = linear(x_TI.reshape(math.prod(x_TI.shape[:-1]), x_TI.shape[-1]), weight_OI, wide)
        return rows.view(*x_TI.shape[:-1], rows.shape[-1])
    if isinstance(w := weight_OI, Adapted):
        if bounds is None and not wide and (found := _adapted_linears(x_TI, w)):
            return found[0]
        thin_TR = linear(x_TI, w.a, bounds=bounds) * w.scale
        return linear(x_TI, w.base, wide, bounds=bounds) + linear(thin_TR, w.b, wide, bounds=bounds)
    weight = weight_of(weight_OI, wide)
    if sink_of(weight_OI) is None:
        if isinstance(weight, Dense):
            return _plain(x_TI, weight_OI.local, bounds, wide)
        x_TI = x_TI.to(weight_OI.local.dtype)
        if weight_OI.local.requires_grad or fast.transformed():
            return fp8.matmul(x_TI, weight_OI.local, bounds)
    if not (torch.is_grad_enabled() and (x_TI.requires_grad or sink_of(weight_OI) is not None)):
        return weight.forward(x_TI, bounds, wide)
    return _Linear.apply(x_TI, bounds, wide, type(weight), *weight)


def linears(x_TI: Tensor, *weights_OI: Sharded) -> tuple[Tensor, ...]:
    """Several `linear`s of one input, whose gradient the matmuls themselves add up."""
    if x_TI.ndim != 2:
        return tuple(linear(x_TI, w) for w in weights_OI)
    for kind, together in (Dense, _Linears), (Fp8, fp8.Linears):
        if fast.applies(x_TI) and (found := in_training(kind, *weights_OI)):
            return together.apply(x_TI, *[tensor for weight in found for tensor in weight])
    return _adapted_linears(x_TI, *weights_OI) or tuple(linear(x_TI, w) for w in weights_OI)


def low_rank_with_sinks(x_TI: Tensor, *weights: Any) -> list[LowRank] | None:
    """The weights, if each is a frozen dense matrix with adapters in training."""
    found = []
    for w in weights:
        if not (isinstance(w, Adapted) and fast.applies(x_TI) and x_TI.dtype == w.layout.dtype):
            return None
        if w.layout.fp8 or w.layout.trainable or not (thin := in_training(Dense, w.a, w.b)):
            return None
        found.append(LowRank(w.scale, w.base.local, *thin[0], *thin[1]))
    return found


def _adapted_linears(x_TI: Tensor, *weights: Any) -> tuple[Tensor, ...]:
    found = low_rank_with_sinks(x_TI, *weights)
    return AdaptedLinears.apply(x_TI, *flattened(found)) if found else ()


def _plain(x_TI: Tensor, w_OI: Tensor, bounds: Tensor | None, wide: bool) -> Tensor:
    """With every derivative."""
    dtype = fast.accumulation_dtype(w_OI.dtype) if wide else w_OI.dtype
    x_TI, w_OI = x_TI.to(dtype), w_OI.to(dtype)
    return x_TI @ w_OI.mT if bounds is None else ragged.matmul(x_TI, w_OI, bounds)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bounds: Tensor | None, wide: bool, kind: Any, *tensors: Tensor
    ) -> Tensor:
        is_frozen = tensors[-1] is None
        ctx.save_for_backward(None if is_frozen else x, bounds, *tensors)
        ctx.kind, ctx.dtype = kind, x.dtype
        return kind(*tensors).forward(x, bounds, wide)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        fast.refuse_second_order()
        x, bounds, *tensors = ctx.saved_tensors
        weight, dy = ctx.kind(*tensors), dy.to(ctx.dtype)
        done = None if x is None else weight.own_gradient(dy, x, bounds)
        dx = weight.input_gradient(dy, bounds) if ctx.needs_input_grad[0] else None
        return dx, *[None] * (2 + len(tensors)), done


class _Linears(torch.autograd.Function):
    """Of `x`, and then each matrix with its sink."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(x, *tensors)
        return tuple(x @ w.mT for w in tensors[::2])

    @staticmethod
    def backward(ctx: Any, *dys: Tensor) -> Any:
        fast.refuse_second_order()
        x, *tensors = ctx.saved_tensors
        done: list[Tensor | None] = []
        for sink, dy in zip(tensors[1::2], dys, strict=True):
            done += [None, add_weight_gradient(sink, dy, x)]
        return sum_of_products([*dys[::-1]], tensors[-2::-2]), *done
