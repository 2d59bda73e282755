"""An elementwise rule as a list of torch's operators, found by running it on small tensors.

The list is what the fused pass runs, later, so it holds the rule's closure as it was when traced.
Work on scalars alone is done at once, and its results are inputs to the pass. Operators also show
whether a rule is elementwise, which values would not: a clip by the leaf's norm seldom acts.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, resolve_name

from fn_parallel import _torch
from fn_parallel.core import nodes, numbers, recording
from fn_parallel.core.errors import InputError

SHAPE = 3, 7  # of the tensors that a rule is traced on
# Elementwise, though torch does not tag them so.
UNTAGGED = {"_to_copy", "copy", "fill", "floor_divide", "masked_fill", "zero"}
UNTAGGED |= {"empty_like", "full_like", "ones_like", "zeros_like"}
ALIASES = {"alias", "detach"}
# What would make a rule's Python depend on a rank's part of the leaf.
SIZES = {"shape", "size", "ndim", "dim", "ndimension", "numel", "nelement", "nbytes", "__len__"}
VALUES = {"numpy", "tolist", "__array__", "__dlpack__"}

Argument = tuple[str, Any]  # "tensor" or "scalar" with its number, or a constant's type with it
Operation = tuple[Any, tuple[Argument, ...], tuple[tuple[str, Argument], ...]]


class Tracer(_torch.DispatchMode):
    """Lists the operators on its `inputs`, and refuses any that is not elementwise."""

    def __init__(self, inputs: Sequence[Tensor], scalars: Sequence[Tensor]) -> None:
        super().__init__()
        self.given = {_torch.storage_id(x) for x in (*inputs, *scalars)}
        self.tensors, self.count = list(inputs), len(inputs)  # the inputs, then each result
        self.scalars, self.first_derived = list(scalars), len(scalars)
        self.operations: list[Operation] = []

    @contextmanager
    def tracing(self) -> Iterator[None]:
        with self, _Readings():
            yield

    def as_rule(self, results: Sequence[Tensor]) -> tuple[Callable[..., Any], list[Tensor]]:
        """A function for `elementwise`, and the scalars that it takes after those given."""
        wanted = tuple(self._argument(x)[1] for x in results)
        derived, device = self.scalars[self.first_derived :], self.tensors[0].device
        scalars = [numbers.scalar(x, x.dtype, device) for x in derived]
        recording.note(repr((self.operations, wanted)))
        return _as_function(tuple(self.operations), self.count, wanted), scalars

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        if name == "_local_scalar_dense":
            raise InputError("the rule reads a tensor's value. Use torch.where for a choice.")
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise InputError("the rule draws from torch's generator, which differs between ranks.")
        if any(_torch.storage_id(x) in self.given for x in _written(op, args, kwargs)):
            raise InputError(f"the rule changes an input with {name}. Return a new tensor.")
        result = op(*args, **kwargs)
        shapes = {tuple(x.shape) for x in nodes.tensors((args, kwargs, result))} - {()}
        if not shapes or name in ALIASES:
            return result
        if not (_is_elementwise(op) and shapes == {SHAPE} and isinstance(result, Tensor)):
            _refuse(name)
        named = tuple((key, self._argument(x)) for key, x in kwargs.items())
        self.operations.append((op, tuple(map(self._argument, args)), named))
        self.tensors.append(result)
        return result

    def _argument(self, x: Any) -> Argument:
        if not isinstance(x, Tensor):
            return type(x).__name__, x  # so that 1 and 1.0 differ
        if given := [i for i in range(self.first_derived) if self.scalars[i] is x]:
            return "scalar", given[0]
        if not x.ndim:
            self.scalars.append(numbers.plain(x).clone())
            return "scalar", len(self.scalars) - 1
        places = [
            i for i, y in enumerate(self.tensors) if _torch.storage_id(y) == _torch.storage_id(x)
        ]
        return "tensor", places[0] if places else _refuse("a tensor that it was not given")


class _Readings(TorchFunctionMode):
    def __torch_function__(self, fn: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        for name in (SIZES | VALUES).intersection((resolve_name(fn) or "").split(".")):
            _refuse(name)
        return fn(*args, **kwargs or {})


@lru_cache(maxsize=32)  # the same function for the same work, so that it is compiled once
def _as_function(
    operations: tuple[Operation, ...], count: int, wanted: tuple[int, ...]
) -> Callable[..., tuple[Tensor, ...]]:
    # A result that is an input is copied, since the same pass may overwrite that.
    results = [(i, i < count or wanted.count(i) > 1) for i in wanted]

    def traced_rule(*given: Tensor) -> tuple[Tensor, ...]:
        known = {"tensor": list(given[:count]), "scalar": list(given[count:])}

        def value(kind: str, x: Any) -> Any:
            return known[kind][x] if kind in known else x

        for op, args, kwargs in operations:
            result = op(*[value(*x) for x in args], **{key: value(*x) for key, x in kwargs})
            known["tensor"].append(result)
        return tuple(
            known["tensor"][i].to(given[count - 1].dtype, copy=copy) for i, copy in results
        )

    return traced_rule


def _written(op: Any, args: Any, kwargs: Any) -> list[Tensor]:
    names = [x.name for x in _torch.schema(op).arguments]
    given = dict(zip(names, args, strict=False)) | kwargs
    writes = [x.name for x in _torch.schema(op).arguments if x.alias_info and x.alias_info.is_write]
    return nodes.tensors([given[name] for name in writes])


def _is_elementwise(op: Any) -> bool:
    """An operator that works in place is as its pure twin, which may alone have the tag."""
    name = op.overloadpacket.__name__.removesuffix("_")
    twin = getattr(
        getattr(torch.ops.aten, name, None), _torch.schema(op).overload_name or "default", op
    )
    return name in UNTAGGED or torch.Tag.pointwise in (*op.tags, *twin.tags)


def _refuse(name: str) -> NoReturn:
    raise InputError(
        f"the rule uses {name}, and a rank has only a part of each leaf. Write it with elementwise "
        "functions such as torch.where, or give leafwise whole=True."
    )
