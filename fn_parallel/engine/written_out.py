"""Norms written out. torch's own give wrong higher derivatives: they take a mean for a constant."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fn_parallel import _torch
from fn_parallel.core import fast


def written_out() -> AbstractContextManager[Any]:
    """Under a transform, torch's norms give way to these. A plain step keeps torch's."""
    return _WrittenOut() if fast.transformed() else nullcontext()


class _WrittenOut(TorchFunctionMode):
    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return TWINS.get(func, func)(*args, **kwargs or {})


def _standard(
    x: Tensor, dims: Sequence[int], weight: Any, bias: Any, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, the mean, and the inverse of the deviation."""
    y = x.to(fast.accumulation_dtype(x.dtype))
    y = y - (mean := y.mean(tuple(dims), keepdim=True))
    y = y * (scale := (y.square().mean(tuple(dims), keepdim=True) + eps).rsqrt())
    y = y if weight is None else y * weight
    return (y if bias is None else y + bias).to(x.dtype), mean, scale


def _layer(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    return _native_layer(input, normalized_shape, weight, bias, eps)[0]


def _native_layer(
    input: Tensor, normalized_shape: Sequence[int], weight: Any, bias: Any, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    if input.shape[-len(normalized_shape) :] != tuple(normalized_shape):
        return torch.native_layer_norm(input, normalized_shape, weight, bias, eps)  # for its error
    return _standard(input, range(-len(normalized_shape), 0), weight, bias, eps)


def _by_channel(func: Any, across: tuple[int, ...], input: Tensor, *args: Any, **named: Any) -> Any:
    """An instance norm, or `across` the rows a batch norm."""
    given = dict(zip(CHANNEL_ARGUMENTS[func], args, strict=False)) | named
    if not given.get("training", given.get("use_input_stats")):
        return func(input, *args, **named)  # its statistics are constants
    if given["running_mean"] is not None:
        func(input, *args, **named)  # which updates them, or refuses to
    shape = -1, *[1] * (input.ndim - 2)
    weight, bias = (w if w is None else w.view(shape) for w in (given["weight"], given["bias"]))
    return _standard(input, (*across, *range(2, input.ndim)), weight, bias, given["eps"])[0]


def _weight(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    return v * (g / torch.norm_except_dim(v, 2, dim))


# Those after the input that come by position. torch.nn.functional passes the rest by name.
ATEN = "weight", "bias", "running_mean", "running_var", "training", "momentum", "eps"
CHANNEL_ARGUMENTS: dict[Any, Sequence[str]] = {
    F.instance_norm: (),
    F.batch_norm: ("running_mean", "running_var"),
    torch.instance_norm: ATEN,
    torch.batch_norm: ATEN,
}
TWINS: dict[Any, Any] = {
    F.layer_norm: _layer,
    torch.layer_norm: _layer,
    torch.native_layer_norm: _native_layer,
    **{f: partial(_by_channel, f, ()) for f in (F.instance_norm, torch.instance_norm)},
    **{f: partial(_by_channel, f, (0,)) for f in (F.batch_norm, torch.batch_norm)},
    _torch.weight_norm: _weight,
}
