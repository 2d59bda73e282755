"""What a step does in Python that a replay would get wrong."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fn_parallel.core import nodes, recording
from fn_parallel.core.numbers import Number

READS = {
    *("item", "tolist", "numpy", "equal", "allclose", "is_nonzero"),
    *("__bool__", "__int__", "__float__", "__complex__", "__index__", "__contains__"),
    *("__array__", "__format__", "__repr__"),
}
SIZED_BY_VALUES = {
    "nonzero",
    "argwhere",
    "masked_select",
    "bincount",
    "unique",
    "unique_consecutive",
}
FROM_PYTHON = {"tensor", "as_tensor", "asarray", "new_tensor"}
LITERALS = (type(None), int, str, torch.dtype, torch.device, torch.memory_format)
TENSORS = (Tensor, Number, torch.nn.Parameter)  # another subclass may do work when it is looked at

READ_ADVICE = "Return the tensor and read it outside, or choose with torch.where."
CHANGE_ADVICE = "Pass what changes, such as a counter or a random number, as an argument."


class Watch(TorchFunctionMode):
    """Logs each operation with its Python arguments, and compares them with an `earlier` log.

    A fault is only noted, so that all ranks get through their collectives and then raise together.
    On a GPU it also brings the host's constants to the device in a way that can be replayed.
    """

    def __init__(self, device: torch.device, known: Sequence[Tensor], earlier: Any) -> None:
        super().__init__()
        self.device, self.earlier = device, earlier
        self.known = {id(x): i for i, x in enumerate(known)}  # tensors from outside the step
        self.log: list[Any] = []
        self.fault: str | None = None

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if torch.compiler.is_compiling() or name == "__get__":
            return func(*args, **kwargs)
        if (run := recording.current()) is None or run.watch is None:
            return func(*args, **kwargs)
        if name in READS or _sized_by_values(name, args, kwargs):
            self.found(f"reads a tensor's value ({name}) at {_caller()}. {READ_ADVICE}")
            args = (args[0].cpu(), *args[1:]) if name in ("numpy", "__array__") else args
            return func(*args, **kwargs)
        is_ours = getattr(func, "namespace", None) == "fn_parallel"  # and knows where its data is
        if self.device.type == "cuda" and not is_ours:
            result = self._on_gpu(name, func, args, kwargs)
        else:
            result = func(*args, **kwargs)
        if result is None or nodes.tensors(result):
            self.note(name, args, tuple(kwargs.items()))
        return result

    def note(self, name: str, *values: Any) -> None:
        self.log.append(entry := (name, self._described(values)))
        if self.earlier is None or self.fault:
            return
        before = self.earlier[len(self.log) - 1 : len(self.log)]
        if [entry] != before:
            other = "other arguments" if before and before[0][0] == name else "another operation"
            self.found(
                f"is not the same at each call: its second came to {name} at {_caller()}, where "
                f"its first had {other}. {CHANGE_ADVICE}"
            )

    @contextmanager
    def again(self, start: int) -> Iterator[None]:
        """For a loop's next turn, which must repeat what was logged from `start` on."""
        earlier, self.earlier, self.log = self.earlier, self.log, self.log[:start]
        yield
        if len(self.log) != len(self.earlier):
            self.found("is not the same for each micro-batch.")
        self.earlier = earlier

    def found(self, fault: str) -> None:
        self.fault = self.fault or fault

    def _described(self, x: Any) -> Any:
        if type(x) in TENSORS:
            return x.shape, x.dtype, self.known.get(id(x))
        if isinstance(x, LITERALS):
            return x
        if isinstance(x, list | tuple):
            return tuple(map(self._described, x))
        if isinstance(x, slice):
            return self._described((x.start, x.stop, x.step))
        if isinstance(x, float | complex | range | np.generic):
            return repr(x)
        return hash(x.tobytes()) if isinstance(x, np.ndarray) else type(x)

    def _on_gpu(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        first: Any = args[0] if args else None
        if name in FROM_PYTHON:
            device = kwargs.get("device") or (first.device if name == "new_tensor" else "cpu")
            if torch.device(device).type == "cuda" and not _any_on_gpu(args[-1:]):
                return recording.to_device(func(*args, **kwargs | {"device": "cpu"}), self.device)
        if name in ("to", "cuda") and _is_constant(first) and _goes_to_gpu(name, args, kwargs):
            return func(recording.to_device(first, self.device), *args[1:], **kwargs)
        if not _any_on_gpu(args) or name in ("to", "type_as", "backward"):
            result = func(*args, **kwargs)
        elif _is_constant(first) and (name == "__setitem__" or name[-1:] == "_" != name[0]):
            self.found(f"writes a GPU's values to the host at {_caller()}. {READ_ADVICE}")
            return func(first, *(x.cpu() if _any_on_gpu([x]) else x for x in args[1:]), **kwargs)
        else:
            indexes = name in ("__getitem__", "__setitem__")
            result = func(*(self._brought(x, indexes) for x in args), **kwargs)
        if name in ("to", "cpu") and first.is_cuda and result.is_cpu:
            self.found(f"copies a tensor to the host at {_caller()}. {READ_ADVICE}")
        return result

    def _brought(self, x: Any, is_index: bool) -> Any:
        """An operand of a GPU's operation, with none of it left on the host."""
        if is_index and isinstance(x, list) and all(type(i) is int for i in x):
            x = torch.tensor(x, dtype=torch.int64)
        if type(x) in (list, tuple):
            return type(x)(self._brought(each, is_index) for each in x)
        if not _is_constant(x):
            return x
        if x.ndim:
            return recording.to_device(x, self.device)
        self.note("a constant", x.item())  # a kernel takes it as it would a Python number
        return x


def _is_constant(x: Any) -> bool:
    return type(x) is Tensor and x.is_cpu and not x.requires_grad


def _any_on_gpu(values: Any) -> bool:
    return any(
        _any_on_gpu(x) if isinstance(x, list | tuple) else type(x) in TENSORS and x.is_cuda
        for x in values
    )


def _goes_to_gpu(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    given = [*args[1:], *kwargs.values()]
    places = [torch.device(x) for x in given if isinstance(x, str | torch.device)]
    return name == "cuda" or _any_on_gpu(given) or any(x.type == "cuda" for x in places)


def _sized_by_values(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the shape of an operation's result depends on a tensor's values."""
    if name in ("__getitem__", "__setitem__"):
        index = args[1] if isinstance(args[1], tuple) else (args[1],)
        bounds = [x for cut in index if isinstance(cut, slice) for x in (cut.start, cut.stop)]
        masks = [x for x in index if isinstance(x, Tensor) and x.dtype == torch.bool]
        fills = name == "__setitem__" and len(index) == 1 and not isinstance(args[2], Tensor)
        return any(isinstance(x, Tensor) for x in bounds) or bool(masks and not fills)
    if name == "repeat_interleave":
        repeats = kwargs.get("repeats", args[min(1, len(args) - 1)])
        return isinstance(repeats, Tensor) and kwargs.get("output_size") is None
    if name == "one_hot":
        return len(args) == 1 and kwargs.get("num_classes", -1) == -1
    if name in ("arange", "full", "full_like"):
        return any(isinstance(x, Tensor) for x in args[name == "full_like" :])
    return name in SIZED_BY_VALUES or (name == "where" and len(args) + len(kwargs) == 1)


def _caller() -> str:
    """The innermost line that is not torch's or ours; or ours, if the step is ours too."""
    frame: Any = sys._getframe(1)
    lines: list[tuple[bool, int, str]] = []
    while frame and frame.f_code.co_name != "begin":  # `donation.begin` calls the step
        module = frame.f_globals.get("__name__", "")
        if not module.startswith(("torch.", "optree.", __package__, "fn_parallel.core.")):
            is_ours = module.startswith("fn_parallel.")
            lines.append((is_ours, len(lines), f"{frame.f_code.co_filename}:{frame.f_lineno}"))
        frame = frame.f_back
    return min(lines)[2] if lines else "its end"
