"""Matmuls whose factors are rounded to fp8 (e4m3). Autograd sees only `matmul`.

Each factor has a scale for every run of values that the product sums over: for each token and each
output in the forward pass, for example. A scale is the least power of two that brings its run
within fp8's range. Such a scale changes no mantissa, so a rank's slice rounds as the whole tensor
does, short of underflow. That needs no state and no collective.

The casts along rows are plain operations, which a compiled block fuses with those that make their
inputs. A weight's gradient sums over tokens, so its factors are cast again, along columns and from
their fp8 values. That reads a byte for each value, and loses only what underflowed in its row.
A weight is cast inside its product's operator, which may keep the cast for later micro-batches.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from fn_parallel import _torch
from fn_parallel.core import fast
from fn_parallel.core.collectives import Encoding
from fn_parallel.core.sums import Write, once_a_step, token, writer
from fn_parallel.ops import ragged
from fn_parallel.ops.products import write_product

T = TypeVar("T")
# fp8 values, a scale for each row, and perhaps the `largest` that `casts.by_column` takes
Cast = Sequence[Tensor]
Sinks = Sequence[Tensor | None]

E4M3 = torch.float8_e4m3fn
LEAST_SCALE = 2.0**-60  # so that the product of two is still a normal float32
ALIGN = 16  # cuBLAS needs this of the summed size, and of the second factor's other one


def cast(x: Tensor, dim: int = -1) -> tuple[Tensor, Tensor]:
    """Contiguous fp8 values, and a float32 scale to multiply each run along `dim` by."""
    wide = x.float()
    largest = wide.abs().amax(dim, keepdim=True) if x.shape[dim] else wide.sum(dim, keepdim=True)
    # fp8 ends at 1.75 * 2**8, so a mantissa above 1.75 carries into the exponent.
    power = ((largest.view(torch.int32) + 0x1FFFFF) & 0x7F800000).view(torch.float32)
    scale = (power * 2.0**-8).clamp(min=LEAST_SCALE)
    return (wide / scale).to(E4M3).contiguous(), scale.contiguous()


def _cast_twice(x_TN: Tensor) -> tuple[Tensor, Tensor]:
    return cast(_widened(*cast(x_TN)), 0)


def _alone(fn: Callable[..., T], x: Tensor, *more: Any) -> T:
    """For work around the experts that is in no block's compiled graph."""
    compiles = fast.has_kernels(x) and not (x.is_meta or torch.compiler.is_compiling())
    return fast.compiled(fn, None)(x.detach(), *more) if compiles else fn(x, *more)


def _encode(x_TD: Tensor) -> tuple[Tensor, Tensor]:
    values, scales = _alone(cast, x_TD)
    return values.view(torch.uint8), scales  # Gloo knows no fp8


def _decode(x_TD: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return _alone(_narrowed, x_TD.view(E4M3), scales, dtype)


# For rows that only these products read: to round them a second time changes nothing.
ROWS = Encoding(_encode, _decode)


def products(
    x_TI: Tensor, w_OI: Tensor, bounds: Tensor | None, sink: Tensor | None = None
) -> Tensor:
    """`x @ w.mT`, or with `bounds` as in `ragged.products`."""
    if bounds is not None:
        return _ragged(*_alone(cast, x_TI), *_alone(cast, w_OI), bounds, x_TI.dtype)
    return forward(cast_rows(x_TI), w_OI, sink, x_TI.dtype)


def cast_rows(x_TI: Tensor) -> Cast:
    return cast(_padded(x_TI))


def forward(x_TI: Cast, w_OI: Tensor, sink: Tensor | None, dtype: torch.dtype) -> Tensor:
    return _dense(x_TI[0], x_TI[1], [w_OI], [sink], False, dtype)


def input_gradient(
    dy_TO: Cast, ws_OI: Sequence[Tensor], sinks: Sinks, dtype: torch.dtype
) -> Tensor:
    """For weights that read one input, and whose outputs' gradients lie side by side."""
    return _dense(dy_TO[0], dy_TO[1], [*ws_OI], [*sinks], True, dtype)


def write_outer_products(write: Write, a_TO: Tensor, b_TI: Tensor, bounds: Tensor | None) -> None:
    """Give `write` the product `a.mT @ b`, or with `bounds` each run's."""
    if bounds is None:
        return write(_write_dense, *_by_column(*cast_rows(a_TO)), *_by_column(*cast_rows(b_TI)))
    used_T1 = torch.arange(len(a_TO), device=a_TO.device)[:, None] < bounds[-1]
    a, b = (torch.where(used_T1, x, 0) for x in (a_TO, b_TI))  # spare rows must set no scale
    write(_write_ragged, *_alone(_cast_twice, a), *_alone(_cast_twice, b), bounds)


def outer_products(
    out: Tensor, a_TO: Tensor, b_TI: Tensor, bounds: Tensor | None, add: bool
) -> None:
    write_outer_products(lambda write, *factors: write(out, *factors, add), a_TO, b_TI, bounds)


def add_weight_gradients(
    dy_TO: Cast, x_TI: Cast, ws_OI: Sequence[Tensor], sinks: Sequence[Tensor]
) -> list[Tensor]:
    """Add each weight's part of `dy.mT @ x` to its sum, in operators that a graph can hold."""
    sizes = [len(w) + -len(w) % ALIGN for w in ws_OI]
    (dys, scales), x = (each.split(sizes) for each in _by_column(*dy_TO)), _by_column(*x_TI)
    return [_add_to_sum(*each, *x) for each in zip(sinks, dys, scales, strict=True)]


class Linears(torch.autograd.Function):
    """Of `x`, and then each matrix with its sink. One matmul gives the input's whole gradient."""

    @staticmethod
    def forward(ctx: Any, x_TI: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        x, weights = cast_rows(x_TI), zip(tensors[::2], tensors[1::2], strict=True)
        ctx.save_for_backward(*x, *tensors)
        return tuple(forward(x, w, sink, x_TI.dtype) for w, sink in weights)

    @staticmethod
    def backward(ctx: Any, *dys: Tensor) -> Any:
        fast.refuse_second_order()
        saved, dy = ctx.saved_tensors, _by_row([*dys])
        done = add_weight_gradients(dy, saved[:2], saved[2::2], saved[3::2])
        dx_TI = input_gradient(dy, saved[2::2], saved[3::2], dys[0].dtype)
        return dx_TI, *(each for token in done for each in (None, token))


def matmul(x_TI: Tensor, w_OI: Tensor, bounds: Tensor | None) -> Tensor:
    """`products`, with every derivative. Each of those rounds its own factors."""
    return ragged.Bilinear.apply(x_TI, w_OI, bounds, False, products, outer_products)


def _padded(x: Tensor, rows: bool = False) -> Tensor:
    more = 0, -x.shape[1] % ALIGN, 0, -x.shape[0] % ALIGN if rows else 0
    return F.pad(x, more) if any(more) else x


def _uses_kernels(a: Tensor, b: Tensor) -> bool:
    """Otherwise the same rounded values are multiplied in a wider type."""
    return fast.on_gpu(a) and a.numel() > 0 and b.numel() > 0


def _widened(x: Tensor, scale: Tensor) -> Tensor:
    return x.float() * scale


def _narrowed(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype) * scale.to(dtype)  # exact in bfloat16, which has float32's exponents


@torch.library.custom_op("fn_parallel::fp8_by_row", mutates_args=())
def _by_row(xs_TN: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The padded `cast` of matrices side by side."""
    if not all(_uses_kernels(x, x) for x in xs_TN):
        return _plain_by_row(xs_TN)
    from fn_parallel.ops.kernels import casts

    return casts.by_row([_padded(x).contiguous() for x in xs_TN])


@_by_row.register_fake
def _plain_by_row(xs_TN: list[Tensor]) -> tuple[Tensor, Tensor]:
    return cast(torch.cat([*map(_padded, xs_TN)], 1))


@torch.library.custom_op("fn_parallel::fp8_by_column", mutates_args=())
def _by_column(x_TN: Tensor, scale: Tensor, largest: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The padded `cast` of the transpose of a `Cast`."""
    if not _uses_kernels(x_TN, x_TN):
        return cast(_padded(_widened(x_TN, scale).mT))
    from fn_parallel.ops.kernels import casts

    if largest is not None:  # which the matrices that lie side by side share
        largest = largest.repeat(x_TN.shape[1] // len(largest))
    values, scales = casts.by_column([x_TN.contiguous()[None]], scale, largest_EN=largest)
    return values[0], scales.view(-1, 1)


@_by_column.register_fake
def _(x_TN: Tensor, *_: Tensor | None) -> tuple[Tensor, Tensor]:
    rows, columns = x_TN.shape
    scale_N1 = x_TN.new_empty(columns, 1, dtype=torch.float32)
    return x_TN.new_empty(columns, rows + -rows % ALIGN, dtype=E4M3), scale_N1


def _cast_weights(ws_OI: list[Tensor]) -> tuple[Tensor, Tensor]:
    """`_by_row`, with the rows padded too. Transposed matrices are read as they lie."""
    if not all(_uses_kernels(w, w) and w.mT.is_contiguous() for w in ws_OI):
        return _by_row([_padded(w, rows=True) for w in ws_OI])
    from fn_parallel.ops.kernels import casts

    values, scales = casts.by_column([_padded(w.mT)[None] for w in ws_OI])
    return values[0], scales.view(-1, 1)


@torch.library.custom_op("fn_parallel::fp8_product", mutates_args=())
def _dense(
    x: Tensor,
    x_scale: Tensor,
    ws: list[Tensor],
    sinks: list[Tensor | None],
    backward: bool,
    dtype: torch.dtype,
) -> Tensor:
    ws = [w.mT if backward else w for w in ws]
    w, w_scale = once_a_step(sinks, backward, lambda: _cast_weights(ws))
    if _uses_kernels(x, w):
        # Fast sums keep some 14 bits. Over 14,336 terms that costs 0.3%, and fp8's rounding 4%.
        scales = x_scale, w_scale.view(1, -1)
        y = _torch.scaled_mm(x, w.mT, *scales, out_dtype=dtype, use_fast_accum=True)
    else:
        y = (_widened(x, x_scale) @ _widened(w, w_scale).mT).to(dtype)
    if len(w) == len(ws[0]):
        return y
    # Never a view, which autograd would not let a module change in place.
    return y[:, : len(ws[0])].clone(memory_format=torch.contiguous_format)


@torch.library.custom_op("fn_parallel::fp8_ragged", mutates_args=())
def _ragged(
    x: Tensor, x_scale: Tensor, w: Tensor, w_scale: Tensor, bounds: Tensor, dtype: torch.dtype
) -> Tensor:
    if not _uses_kernels(x, w):
        return ragged.products(_widened(x, x_scale), _widened(w, w_scale), bounds).to(dtype)
    from fn_parallel.ops.kernels import ragged as kernels

    y = x.new_zeros(len(x), w.shape[1], dtype=dtype)
    kernels.products(y, x, w, bounds, (x_scale, w_scale))
    return y


@torch.library.custom_op("fn_parallel::add_fp8_gradient", mutates_args=())
def _add_to_sum(sink: Tensor, dy: Tensor, dy_scale: Tensor, x: Tensor, x_scale: Tensor) -> Tensor:
    writer(sink)(_write_dense, dy, dy_scale, x, x_scale)
    return token()


def _write_dense(
    out_OI: Tensor, a_OT: Tensor, a_scale: Tensor, b_IT: Tensor, b_scale: Tensor, add: bool
) -> None:
    outputs, inputs = out_OI.shape
    if not _uses_kernels(a_OT, b_IT):
        a, b = _widened(a_OT, a_scale)[:outputs], _widened(b_IT, b_scale)[:inputs]
        return write_product(out_OI, a, b.mT, add)
    from fn_parallel.ops.kernels import casts, dense_fp8

    if dense_fp8.suits(out_OI):
        return _scaled_product(out_OI, a_OT, a_scale, b_IT, b_scale, add)
    one = a_scale.new_ones(())  # given a scale for each row, torch may round the sum to 16 bits
    sums = _torch.scaled_mm(a_OT, b_IT.mT, one, one, out_dtype=torch.float32)
    casts.write_rescaled(out_OI, sums, a_scale, b_scale, add)


@torch.library.custom_op("fn_parallel::fp8_outer_", mutates_args=["out"])
def _scaled_product(
    out: Tensor, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, add: bool
) -> None:
    """An operator, so that a plan counts its arithmetic."""
    from fn_parallel.ops.kernels import dense_fp8

    dense_fp8.product(out, a, a_scale, b, b_scale, add)


def _write_ragged(
    out: Tensor, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bounds: Tensor, add: bool
) -> None:
    if not _uses_kernels(a, b):
        return ragged.outer_products(out, _widened(a, a_scale), _widened(b, b_scale), bounds, add)
    from fn_parallel.ops.kernels import ragged as kernels

    kernels.outer_products(out, a, b, bounds, add, (a_scale, b_scale))


_dense.register_fake(
    lambda x, _, ws, __, backward, dtype: x.new_empty(len(x), ws[0].shape[backward], dtype=dtype)
)
_ragged.register_fake(lambda x, _, w, __, ___, dtype: x.new_empty(len(x), w.shape[1], dtype=dtype))
_add_to_sum.register_fake(lambda *_: token())
