"""Matmuls and lookups with a weight, whose gradient goes straight into its wide sum."""

import math
from typing import Any

import torch
from torch import Tensor

from fn_parallel.core import fast
from fn_parallel.core.collectives import collect, spread
from fn_parallel.core.layout import Layout, Sharded
from fn_parallel.core.mesh import Axes
from fn_parallel.core.sums import GradientSum, token
from fn_parallel.core.trees import node


@node
class Adapted:
    """A frozen matrix plus `scale * b @ a`, which reads as a `Sharded` does.

    The matmuls here go through the two thin factors. Any other reader gets the sum.
    """

    base: Sharded
    a: Sharded
    b: Sharded
    scale: float
    sink = None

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


def linear(x_TI: Tensor, weight_OI: Sharded, wide: bool = False) -> Tensor:
    """`x @ weight.local.mT`. With `wide`, the result is never rounded below float32."""
    if isinstance(w := weight_OI, Adapted):
        return linear(x_TI, w.base, wide) + linear(linear(x_TI, w.a) * w.scale, w.b, wide)
    if x_TI.ndim != 2:
        rows = linear(x_TI.reshape(math.prod(x_TI.shape[:-1]), x_TI.shape[-1]), weight_OI, wide)
        return rows.view(*x_TI.shape[:-1], rows.shape[-1])
    w_OI = weight_OI.local
    if weight_OI.sink is None or fast.transformed():
        dtype = fast.wide(w_OI.dtype) if wide else w_OI.dtype
        return x_TI.to(dtype) @ w_OI.to(dtype).mT
    return _Linear.apply(x_TI, w_OI, weight_OI.sink, wide)


def linears(x_TI: Tensor, a_OI: Sharded, b_OI: Sharded, c_OI: Sharded) -> tuple[Tensor, ...]:
    """Three `linear`s of one input, whose gradient the matmuls themselves add up."""
    if a_OI.sink is None or b_OI.sink is None or c_OI.sink is None or not fast.applies(x_TI):
        return linear(x_TI, a_OI), linear(x_TI, b_OI), linear(x_TI, c_OI)
    return _Linears.apply(x_TI, a_OI.local, b_OI.local, c_OI.local, a_OI.sink, b_OI.sink, c_OI.sink)


def embedding(
    tokens: Tensor, table_VD: Sharded, padding: int | None = None, token_axes: Axes | None = None
) -> Tensor:
    """Look up tokens in a table whose rows may be split. Row `padding` gets no gradient."""
    w, axes = table_VD.local, table_VD.layout.split[0]
    token_axes = token_axes or axes.mesh.axes()
    tokens, span = spread(tokens, axes, token_axes), axes.span(table_VD.layout.shape[0])
    rows = tokens - span.start
    if not span:
        found = w.sum(0).expand(*tokens.shape, -1)  # zeros that autograd still has to visit
    elif table_VD.sink is None or fast.transformed():
        found = w[rows.clamp(0, len(w) - 1)]  # torch's embedding has no second derivative if empty
    else:
        found = _Lookup.apply(rows.clamp(0, len(w) - 1), w, table_VD.sink)
    if padding is not None:
        found = torch.where((tokens == padding)[..., None], found.detach(), found)
    if axes.size > 1:
        found = torch.where(((rows >= 0) & (rows < len(w)))[..., None], found, 0)
    return collect(found, axes, token_axes)


def write_product(out: Tensor, a: Tensor, b: Tensor, add: bool) -> None:
    """Write `a @ b` to `out`, or add it, with no rounding to the type of `a` and `b`."""
    if not a.is_cpu and a.dtype != out.dtype and a.numel() and b.numel():
        torch.addmm(out, a, b, out.dtype, beta=int(add), out=out)
    else:
        out.addmm_(a.to(out.dtype), b.to(out.dtype), beta=int(add))


@torch.library.custom_op("fn_parallel::add_weight_gradient", mutates_args=())
def add_weight_gradient(sink: Tensor, dy_TO: Tensor, x_TI: Tensor) -> Tensor:
    GradientSum.of(sink).write(write_product, dy_TO.mT, x_TI)
    return token()


add_weight_gradient.register_fake(lambda *_: token())


@torch.library.custom_op("fn_parallel::wide_product", mutates_args=())
def _wide_product(a: Tensor, b: Tensor) -> Tensor:
    out = a.new_empty(len(a), b.shape[1], dtype=fast.wide(a.dtype))
    write_product(out, a, b, add=False)
    return out


_wide_product.register_fake(lambda a, b: a.new_empty(len(a), b.shape[1], dtype=fast.wide(a.dtype)))


@torch.library.custom_op("fn_parallel::input_gradient", mutates_args=())
def input_gradient(dys: list[Tensor], ws: list[Tensor]) -> Tensor:
    """The sum of each `dy @ w`. The first is best the thinnest: it alone reads no sum."""
    dx_TI = dys[0] @ ws[0]
    for dy_TO, w_OI in zip(dys[1:], ws[1:], strict=True):
        dx_TI.addmm_(dy_TO, w_OI)
    return dx_TI


input_gradient.register_fake(lambda dys, ws: dys[0] @ ws[0])


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, sink: Tensor, wide: bool) -> Tensor:
        ctx.save_for_backward(x, w, sink)
        return _wide_product(x, w.mT) if wide else x @ w.mT

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        fast.refuse_second_order()
        x, w, sink = ctx.saved_tensors
        dy = dy.to(w.dtype)
        done = add_weight_gradient(sink, dy, x) if ctx.needs_input_grad[2] else None
        return dy @ w if ctx.needs_input_grad[0] else None, None, done, None


class _Linears(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        a: Tensor,
        b: Tensor,
        c: Tensor,
        a_sink: Tensor,
        b_sink: Tensor,
        c_sink: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(x, a, b, c, a_sink, b_sink, c_sink)
        return x @ a.mT, x @ b.mT, x @ c.mT

    @staticmethod
    def backward(ctx: Any, da: Tensor, db: Tensor, dc: Tensor) -> Any:
        fast.refuse_second_order()
        x, a, b, c, *sinks = ctx.saved_tensors
        done = [add_weight_gradient(s, dy, x) for s, dy in zip(sinks, (da, db, dc), strict=True)]
        return input_gradient([dc, db, da], [c, b, a]), None, None, None, *done


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, w: Tensor, sink: Tensor) -> Tensor:
        ctx.save_for_backward(rows, sink)
        return torch.nn.functional.embedding(rows, w)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        fast.refuse_second_order()
        rows, sink = ctx.saved_tensors
        total = GradientSum.of(sink).so_far()
        total.index_add_(0, rows.flatten(), dy.flatten(0, -2).to(total.dtype))
        return None, None, token()
