"""Numbers that change from step to step. They are Python's, or under `fp.jit` on the device."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fn_parallel import _torch
from fn_parallel.core import nodes, recording

DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


class Number(Tensor):
    """A scalar on the device that stands for a bool, an int or a float, and leaves `jit` as one.

    Its arithmetic is Python's: in 64 bits among numbers, and in the tensor's type with a tensor.
    """

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _torch.without_subclasses():
            if func is Tensor.__getitem__ and isinstance(args[1], Number):
                return args[0][args[1][None]][0]  # torch would read a scalar index on the host
            result = func(*args, **kwargs or {})
            tensors = nodes.tensors((args, kwargs))
            is_scalar = isinstance(result, Tensor) and not result.ndim
        return Number.of(result) if is_scalar and all(map(is_number, tensors)) else result

    @staticmethod
    def of(x: Tensor) -> "Number":
        return x.as_subclass(Number)


def is_number(x: Any) -> bool:
    return isinstance(x, bool | int | float | Number)


def plain(x: Any) -> Any:
    """A `Number` as an ordinary tensor. Anything else is left as it is."""
    return x.as_subclass(Tensor) if isinstance(x, Number) else x


def scalar(x: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A number or a scalar tensor, as an ordinary tensor with the same bits in and out of `jit`."""
    if isinstance(x, Tensor):
        return recording.to_device(plain(x), device).to(dtype)
    return torch.full((), x, dtype=dtype, device=device)


def read(x: Tensor) -> Any:
    """A scalar tensor as a number. Outside `jit`, the host waits for it."""
    return Number.of(x) if recording.current() else x.item()


def where(condition: Any, yes: Any, no: Any) -> Any:
    """`yes if condition else no`, where any of the three may be on the device."""
    if not isinstance(condition, Tensor):
        return yes if condition else no
    if not (is_number(yes) and is_number(no)):
        return torch.where(plain(condition), plain(yes), plain(no))
    dtype = DTYPES[max(_kind(yes), _kind(no), key=list(DTYPES).index)]
    yes, no = (scalar(x, dtype, condition.device) for x in (yes, no))
    return Number.of(torch.where(plain(condition), yes, no))


def cos(x: Any) -> Any:
    if not isinstance(x, Number):
        return x.cos() if isinstance(x, Tensor) else math.cos(x)
    # `polar` calls the C library's cosine, as Python does. A CPU's `cos` differs in the last bit.
    return torch.polar(torch.ones_like(x), x).real


def _kind(x: Any) -> type:
    if isinstance(x, Tensor):
        return float if x.is_floating_point() else bool if x.dtype == torch.bool else int
    return next(kind for kind in DTYPES if isinstance(x, kind))


def _method(op: Callable[[Any, Any], Tensor], reflected: bool = False) -> Callable[..., Any]:
    def method(self: Number, other: Any) -> Any:
        if not (is_number(other) or isinstance(other, Tensor)):
            return NotImplemented
        pair = (other, self) if reflected else (self, other)
        if is_number(other):
            floats = float in map(_kind, pair) or op in (operator.truediv, operator.pow)
            dtype = DTYPES[float if floats else int]
            return Number.of(op(*(scalar(x, dtype, self.device) for x in pair)))
        dtype = torch.result_type(other, _kind(self)(1))
        exact = torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype
        result = op(*(plain(x).to(exact) for x in pair))
        return result.to(dtype) if result.dtype == exact else result

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(Number, f"__{_name}__", _method(getattr(operator, _name)))
    setattr(Number, f"__i{_name}__", _method(getattr(operator, _name)))  # a number never changes
    setattr(Number, f"__r{_name}__", _method(getattr(operator, _name), reflected=True))
for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Number, f"__{_name}__", _method(getattr(operator, _name)))
