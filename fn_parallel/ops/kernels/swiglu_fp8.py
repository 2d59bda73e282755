"""A gated activation and its gradients, which leave their kernels cast to fp8.

A program holds a whole row, to find its scale. It also keeps each column's largest value, which
spares `casts.by_column` a pass. Tensors are contiguous.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from fn_parallel.ops.kernels.casts import E4M3, magnitude, scale_for
from fn_parallel.ops.kernels.swiglu import activated
from fn_parallel.ops.kernels.tiles import launch, processors

PER_WARP, PER_PROCESSOR, STAGES = 1024, 16384, tl.constexpr(3)  # elements of rows; rows in flight


@triton.jit
def _load(x: tl.tensor, row: tl.tensor, F: tl.constexpr) -> tl.tensor:
    f = tl.arange(0, triton.next_power_of_2(F))
    return tl.load(x + tl.cast(row, tl.int64) * F + f, f < F, 0.0).to(tl.float32)


@triton.jit
def _store(out: tl.tensor, row: tl.tensor, x: tl.tensor, F: tl.constexpr) -> None:
    f = tl.arange(0, triton.next_power_of_2(F))
    tl.store(out + tl.cast(row, tl.int64) * F + f, x, f < F)


@triton.jit
def _report(out: tl.tensor, largest: tl.tensor, F: tl.constexpr) -> None:
    """A bound on each column after the cast, which may round a subnormal up to twice its size."""
    f = tl.arange(0, triton.next_power_of_2(F))
    tl.atomic_max(out + f, magnitude(2 * largest.to(tl.float32, bitcast=True)), f < F, "relaxed")


def _launch(kernel: triton.JITFunction, gate_TF: Tensor) -> Callable[..., None]:
    T, F = gate_TF.shape
    lanes = max(PER_WARP, triton.next_power_of_2(F))
    run = launch(kernel, min(T, max(1, PER_PROCESSOR // lanes) * processors(gate_TF.device)))
    return lambda *args: run(*args, T, F, num_warps=lanes // PER_WARP)


@triton.jit(do_not_specialize=["count"])
def _hidden(
    gates: tl.tensor,
    ups: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,  # or None
    columns: tl.tensor,
    count: tl.tensor,
    F: tl.constexpr,
) -> None:
    largest = tl.zeros([triton.next_power_of_2(F)], tl.int32)
    for t in tl.range(tl.program_id(0), count, tl.num_programs(0), num_stages=STAGES):
        gate, _, up, _ = activated(_load(gates, t, F), _load(ups, t, F), "swiglu")
        hidden = (gate * up).to(gates.dtype.element_ty).to(tl.float32)
        if scales is not None:
            sizes = magnitude(hidden)
            largest, scale = tl.maximum(largest, sizes), scale_for(tl.max(sizes))
            hidden *= 1 / scale
            tl.store(scales + t, scale)
        _store(out, t, hidden, F)
    if scales is not None:
        _report(columns, largest, F)


def hidden(gate_TF: Tensor, up_TF: Tensor) -> Tensor:
    """`silu(gate) * up`, in their type."""
    _launch(_hidden, gate_TF)(gate_TF, up_TF, out_TF := torch.empty_like(gate_TF), None, None)
    return out_TF


def empty_cast(like_TF: Tensor, parts: int) -> list[Tensor]:
    """For some matrices side by side: values, the rows' scales, and the columns' `largest`."""
    (T, F), new = like_TF.shape, like_TF.new_empty
    columns = like_TF.new_zeros(F, dtype=torch.int32)
    return [new(T, parts * F, dtype=E4M3), new(T, 1, dtype=torch.float32), columns]


def cast_hidden(gate_TF: Tensor, up_TF: Tensor) -> list[Tensor]:
    """The cast of `hidden`, bit for bit."""
    _launch(_hidden, gate_TF)(gate_TF, up_TF, *(out := empty_cast(gate_TF, 1)))
    return out


@triton.jit(do_not_specialize=["count"])
def _gradients(
    dhidden: tl.tensor,
    gates: tl.tensor,
    ups: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    columns: tl.tensor,
    used: tl.tensor,  # this and the next five are None for a dense MLP
    weights: tl.tensor,
    dweights: tl.tensor,
    hiddens: tl.tensor,
    hidden_scales: tl.tensor,
    uncast: tl.tensor,
    KIND: tl.constexpr,
    count: tl.tensor,
    F: tl.constexpr,
) -> None:
    largest, end = tl.zeros([triton.next_power_of_2(F)], tl.int32), count
    if used is not None:
        end = tl.load(used)
    for t in tl.range(tl.program_id(0), end, tl.num_programs(0), num_stages=STAGES):
        gate, dgate, up, dup = activated(_load(gates, t, F), _load(ups, t, F), KIND)
        d = _load(dhidden, t, F)
        if weights is not None:
            weight = tl.load(weights + t)
            terms, d, hidden = d * gate * up, d * weight, weight * gate * up
        dgate, dup = d * up * dgate, d * gate * dup
        if weights is not None:  # only now, so that few values wait in registers
            tl.store(dweights + t, tl.sum(terms))
        if uncast is not None:
            _store(uncast, t, dgate, F)
            _store(uncast, count + t, dup, F)
        sizes = tl.maximum(magnitude(dgate), magnitude(dup))
        largest, scale = tl.maximum(largest, sizes), scale_for(tl.max(sizes))
        _store(out, 2 * t, dgate * (1 / scale), F)
        _store(out, 2 * t + 1, dup * (1 / scale), F)
        tl.store(scales + t, scale)
        if weights is not None:
            scale = scale_for(tl.max(magnitude(hidden)))
            _store(hiddens, t, hidden * (1 / scale), F)
            tl.store(hidden_scales + t, scale)
    _report(columns, largest, F)


def gradients(dhidden_TF: Tensor, gate_TF: Tensor, up_TF: Tensor) -> list[Tensor]:
    """The cast of gate's and up's, side by side. The two share their columns' `largest`."""
    out = empty_cast(gate_TF, 2)
    _launch(_gradients, gate_TF)(dhidden_TF, gate_TF, up_TF, *out, *[None] * 6, "swiglu")
    return out


def weighted_gradients(
    dhidden_RF: Tensor,
    gate_up_2RF: Tensor,
    weights_R: Tensor,
    used: Tensor,
    kind: str,
    uncast_2RF: Tensor | None,
) -> tuple[list[Tensor], list[Tensor], Tensor]:
    """For experts, over the `used` rows of `weight * activation(gate, up)`.

    Returns `gradients`, the cast of that product, and the weights' gradient. The first are also
    written to any `uncast`.
    """
    out, dweights_R = empty_cast(dhidden_RF, 2), torch.empty_like(weights_R)
    again = [torch.empty_like(dhidden_RF, dtype=E4M3), torch.empty_like(out[1])]
    _launch(_gradients, dhidden_RF)(
        dhidden_RF, *gate_up_2RF, *out, used, weights_R, dweights_R, *again, uncast_2RF, kind
    )
    return out, again, dweights_R
