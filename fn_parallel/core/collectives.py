"""Collectives as linear maps, each differentiated by its exact transpose.

They run eagerly: a compiled block is cut at each one that has ranks to talk to. Inductor would
drop a collective whose result is empty on one rank, and the other ranks would hang.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fn_parallel import _torch
from fn_parallel.core import fast, transfers
from fn_parallel.core.mesh import Axes

Map = Callable[[Tensor], Tensor]


class Encoding(NamedTuple):
    """The form in which rows travel. `decode(*encode(x), x.dtype)` must serve as `x` does."""

    encode: Callable[[Tensor], Sequence[Tensor]]
    decode: Callable[..., Tensor]


AS_IT_IS = Encoding(lambda x: [x], lambda x, dtype: x)


def psum(x: Tensor, axes: Axes) -> Tensor:
    """The sum of `x` over the ranks along `axes`, on each of them. Its transpose is itself.

    >>> fp.psum(torch.tensor([1 + mesh.rank]), mesh.axes("dp"))
    tensor([3])
    """
    return x if axes.size == 1 else _psum(x, axes)


def all_gather(x: Tensor, axes: Axes, dim: int = 0, size: int | None = None) -> Tensor:
    """The ranks' slices joined along `dim`. Its transpose is `reduce_scatter`.

    Give the joined `size` if the slices are uneven; they must then be those of `axes.span`.

    >>> fp.all_gather(torch.tensor([mesh.rank]), mesh.axes("dp"))
    tensor([0, 1])
    """
    return x if axes.size == 1 else _all_gather(x, axes, dim, size)


def reduce_scatter(x: Tensor, axes: Axes, dim: int = 0) -> Tensor:
    """This rank's `axes.span` along `dim` of the sum over ranks. Its transpose is `all_gather`.

    >>> fp.reduce_scatter(torch.ones(6, 5), mesh.axes("dp")).shape
    torch.Size([3, 5])
    """
    return x if axes.size == 1 else _reduce_scatter(x, axes, dim)


def all_to_all(x: Tensor, axes: Axes, send: Sequence[int], receive: Sequence[int]) -> Tensor:
    """Send the next `send[i]` rows to rank i, and get `receive[i]` rows from it.

    `x` is [sum(send), ...], and the result [sum(receive), ...].

    Its transpose is the same with `send` and `receive` swapped.

    >>> fp.all_to_all(torch.full([2], mesh.rank), mesh.axes("dp"), [1, 1], [1, 1])
    tensor([0, 1])
    """
    return x if axes.size == 1 else _all_to_all(x, axes, send, receive)


def permute(x: Tensor, axes: Axes, shift: int = 1) -> Tensor:
    """Pass `x` to the rank `shift` places on, in a ring. Its transpose shifts back.

    `x` must have the same shape on all ranks along `axes`.

    >>> int(fp.permute(torch.tensor(mesh.rank), mesh.axes("dp"))) == 1 - mesh.rank
    True
    """
    return all_to_all(x[None], axes, only(axes, shift), only(axes, -shift))[0]


def only(axes: Axes, shift: int) -> list[int]:
    """Counts for `all_to_all`: one row for the rank `shift` places on, and none for the others."""
    return [int(i == (axes.index + shift) % axes.size) for i in range(axes.size)]


def gather_tokens(x_TD: Tensor, axes: Axes, token_axes: Axes) -> Tensor:
    """The input of a layer whose weights `axes` split: all those ranks need the same tokens."""
    return all_gather(x_TD, axes & token_axes)


def scatter_tokens(y_TD: Tensor, axes: Axes, token_axes: Axes) -> Tensor:
    """That layer's output from the ranks' shares of it, for this rank's own tokens."""
    return psum(reduce_scatter(y_TD, axes & token_axes), axes - token_axes)


def start_all_to_all(
    x: Tensor,
    axes: Axes,
    send: Sequence[int],
    receive: Sequence[int],
    values: Encoding = AS_IT_IS,
    cotangents: Encoding = AS_IT_IS,
) -> Callable[[], Tensor]:
    """Start `all_to_all`, and return the function that waits for it.

    The transpose of the start is a wait and that of the wait is a start, so whatever runs between
    the two hides the transfer in the backward pass as well.
    """
    if fast.transformed():
        result = all_to_all(x, axes, send, receive)
        return lambda: result
    exchange = _Exchange(axes, send, receive, values, cotangents)
    placeholder = _Start.apply(x, exchange)
    return lambda: _Wait.apply(placeholder, exchange)


def pad(x: Tensor, dim: int, size: int) -> Tensor:
    """`x` with zeros at the end of `dim`, up to `size`."""
    if x.shape[dim] == size:
        return x
    missing = (*x.shape[:dim], size - x.shape[dim], *x.shape[dim + 1 :])
    # With a dimension more, since `cat` drops an empty vector from its derivatives' graphs.
    return torch.cat([x[None], x.new_zeros(1, *missing)], dim + 1)[0]


class _LinearMap(torch.autograd.Function):
    """A map that acts on dimension 0 alone, and its transpose: all that any transform needs."""

    @staticmethod
    def forward(x: Tensor, run: Map, transpose: Map) -> Tensor:
        # Forward mode has zeros with no memory, which a backend would read.
        return run(torch.zeros_like(x) if _torch.is_zero_tensor(x) else x.detach())

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        _, ctx.run, ctx.transpose = inputs

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        return _LinearMap.apply(cotangent, ctx.transpose, ctx.run), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Any:
        return _LinearMap.apply(tangent, ctx.run, ctx.transpose)

    @staticmethod
    def vmap(info: Any, dims: Any, x: Tensor, run: Map, transpose: Map) -> Any:
        return _LinearMap.apply(x.movedim(dims[0], -1), run, transpose), x.ndim - 1


@torch.compiler.disable
def _psum(x: Tensor, axes: Axes) -> Tensor:
    def run(x: Tensor) -> Tensor:
        copy = x.clone(memory_format=torch.contiguous_format)
        return transfers.all_reduce(copy, axes, "model").wait()

    return _LinearMap.apply(x, run, run)


def _gather_and_scatter(axes: Axes) -> tuple[Map, Map]:
    return (
        lambda x: transfers.all_gather(x, axes, "model").wait(),
        lambda x: transfers.reduce_scatter(x, axes, "model").wait(),
    )


@torch.compiler.disable
def _all_gather(x: Tensor, axes: Axes, dim: int, size: int | None) -> Tensor:
    size = x.shape[dim] * axes.size if size is None else size
    if x.shape[dim] != len(axes.span(size)):
        raise ValueError(f"a slice of {x.shape[dim]} is not this rank's share of {size} on {axes}.")
    gather, scatter = _gather_and_scatter(axes)
    padded = pad(x.movedim(dim, 0), 0, -(-size // axes.size))
    return _LinearMap.apply(padded, gather, scatter)[:size].movedim(0, dim)


@torch.compiler.disable
def _reduce_scatter(x: Tensor, axes: Axes, dim: int) -> Tensor:
    size = x.shape[dim]
    gather, scatter = _gather_and_scatter(axes)
    padded = pad(x.movedim(dim, 0), 0, -(-size // axes.size) * axes.size)
    return _LinearMap.apply(padded, scatter, gather)[: len(axes.span(size))].movedim(0, dim)


@torch.compiler.disable
def _all_to_all(x: Tensor, axes: Axes, send: Sequence[int], receive: Sequence[int]) -> Tensor:
    return _LinearMap.apply(
        x,
        lambda x: transfers.all_to_all(x, axes, send, receive).wait(),
        lambda x: transfers.all_to_all(x, axes, receive, send).wait(),
    )


@dataclass
class _Exchange:
    """The rows in flight. Autograd sees only a placeholder of the shape of those first sent."""

    axes: Axes
    send: Sequence[int]
    receive: Sequence[int]
    values: Encoding
    cotangents: Encoding
    in_flight: list[Callable[[], Tensor]] = field(default_factory=list)

    def start(
        self, x: Tensor, send: Sequence[int], receive: Sequence[int], form: Encoding
    ) -> Tensor:
        parts = [transfers.all_to_all(y, self.axes, send, receive) for y in form.encode(x.detach())]
        dtype = x.dtype
        self.in_flight.append(lambda: form.decode(*[part.wait() for part in parts], dtype))
        return x.new_empty(()).expand(sum(self.send), *x.shape[1:])

    def wait(self) -> Tensor:
        return self.in_flight.pop()()


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, exchange: _Exchange) -> Tensor:
        ctx.exchange = exchange
        return exchange.start(x, exchange.send, exchange.receive, exchange.values)

    @staticmethod
    def backward(ctx: Any, placeholder: Tensor) -> Any:
        return ctx.exchange.wait(), None


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, placeholder: Tensor, exchange: _Exchange) -> Tensor:
        ctx.exchange = exchange
        return exchange.wait()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        fast.refuse_second_order()
        exchange = ctx.exchange
        return exchange.start(cotangent, exchange.receive, exchange.send, exchange.cotangents), None
