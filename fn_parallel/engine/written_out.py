"""Norms written out. torch's own give wrong higher derivatives: they take a mean for a constant."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fn_parallel import _torch
from fn_parallel.core import fast
from fn_parallel.core.scope import set_to

Theirs = Callable[..., Any]  # torch's own kernel
_WANTED = ContextVar("written out", default=False)


def written_out() -> AbstractContextManager[None]:
    """Under any transform, around this or within it, torch's norms give way to these."""
    is_plain_graph = torch.compiler.is_compiling() and not fast.transformed()
    return nullcontext() if is_plain_graph else set_to(_WANTED, True)  # which would break the graph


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
    _: Theirs,
    x: Tensor,
    shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: Any = 1e-5,
    *__: Any,
) -> Tensor:
    return torch.native_layer_norm(x, shape, weight, bias, eps)[0]


def _native_layer(theirs: Theirs, x: Tensor, shape: Sequence[int], *rest: Any) -> Any:
    if x.shape[-len(shape) :] != tuple(shape):
        return theirs(x, shape, *rest)  # for its error
    return _standard(x, range(-len(shape), 0), *rest)


def _by_channel(across: tuple[int, ...], theirs: Theirs, x: Tensor, *args: Any) -> Any:
    """An instance norm, or `across` the rows a batch norm."""
    weight, bias, running_mean, _, training, _, eps, _ = args
    if not training:
        return theirs(x, *args)  # its statistics are constants
    if running_mean is not None:
        theirs(x, *args)  # which updates them, or refuses to
    shape = -1, *[1] * (x.ndim - 2)
    weight, bias = (w if w is None else w.view(shape) for w in (weight, bias))
    return _standard(x, (*across, *range(2, x.ndim)), weight, bias, eps)[0]


def _weight(_: Theirs, v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    return v * (g / torch.norm_except_dim(v, 2, dim))


TWINS: dict[str, Callable[..., Any]] = {
    "layer_norm": _layer,
    "native_layer_norm": _native_layer,
    "instance_norm": partial(_by_channel, ()),
    "batch_norm": partial(_by_channel, (0,)),
    "_weight_norm": _weight,
}


def _kernel(twin: Callable[..., Any], own: Any, keys: Any, *args: Any) -> Any:
    theirs = partial(own.call_boxed, keys)
    return twin(theirs, *args) if _WANTED.get() else theirs(*args)


# Only a call under a transform passes this dispatch key, so a plain step pays nothing.
_LIBRARY = torch.library.Library("aten", "IMPL", _torch.TRANSFORMS_KEY)
for _name, _twin in TWINS.items():
    _own = torch.library.get_kernel(f"aten::{_name}", _torch.TRANSFORMS_KEY)
    _LIBRARY.impl(_name, partial(_kernel, _twin, _own), with_keyset=True)
