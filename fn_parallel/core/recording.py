"""How code within a step works with `fp.jit`, whose replays run none of its Python.

Each function here also works outside `jit`, where it does the plain thing at once.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from fn_parallel import _torch
from fn_parallel.core.errors import InputError
from fn_parallel.core.room import Room
from fn_parallel.core.scope import set_to

T = TypeVar("T")


@dataclass(eq=False)
class Run:
    """One pass of Python through a step under `jit`."""

    room: Room
    # What the first run found, for the later runs of the same shapes: see `once` and `to_device`.
    remembered: list[Any] = field(default_factory=list)
    constants: dict[Hashable, Tensor] = field(default_factory=dict)
    capturing: bool = False  # kernels are being recorded, and no value exists
    watch: Any = None  # logs the operations: see `engine/jit/watch.py`
    inputs: set[int] = field(default_factory=set)  # the addresses of its arguments' storages

    obstacle: str | None = None  # why no such step can be recorded
    checks: list[tuple[Callable[..., None], list[Tensor]]] = field(default_factory=list)
    needs: dict[str, Tensor] = field(default_factory=dict)
    meshes: dict[Any, None] = field(default_factory=dict)  # that it communicates on, in order
    shared: dict[Hashable, Any] = field(default_factory=dict)
    asked: int = 0  # calls of `once`

    may_loop: bool = False  # see `engine/repeat.py`
    looped: bool = False
    cut: Callable[[int], None] = lambda times: None  # what comes next is to be replayed so often

    def logged(self) -> int:
        return len(self.watch.log) if self.watch else 0


# Not an argument, since it must reach into compiled graphs and through users' layers.
_CURRENT: ContextVar[Run | None] = ContextVar("run", default=None)


def current() -> Run | None:
    return _CURRENT.get()


def running(run: Run | None) -> AbstractContextManager[None]:
    return set_to(_CURRENT, run)


def capturing() -> bool:
    return (run := current()) is not None and run.capturing


def unrecordable(why: str) -> None:
    """Have the step run without recording, with a note that says why."""
    if run := current():
        run.obstacle = run.obstacle or why


def note(*values: Any) -> None:
    """Python values that reach a kernel out of the watch's sight. They must never change."""
    if (run := current()) and run.watch:
        run.watch.note(*values)


@contextmanager
def unwatched() -> Iterator[None]:
    """For work that need not be replayed, or whose operations are right by construction."""
    if not (run := current()) or not (watch := run.watch):
        yield
        return
    run.watch = None
    try:
        # The compiler would trace into a mode that is on the stack.
        with _torch.without_function_mode() if _torch.function_mode() is watch else nullcontext():
            yield
    finally:
        run.watch = watch


@contextmanager
def outside() -> Iterator[None]:
    """For work that is done in one run only, and leaves no tensor to the step: a trial."""
    with unwatched(), running(None):
        yield


def once(find: Callable[[], T]) -> T:
    """`find()`, which only the shapes decide, such as a peer's. Later runs reuse the first's."""
    if (run := current()) is None:
        return find()
    if run.asked == len(run.remembered):
        with unwatched():
            run.remembered.append(find())
    run.asked += 1
    return run.remembered[run.asked - 1]


def derived(name: Hashable, x: Tensor, make: Callable[[], T]) -> T:
    """`make()`, a function of `x` alone. All layers share it, if `x` is part of an argument."""
    if (run := current()) is None or _torch.transforms_active():
        return make()
    if x.untyped_storage().data_ptr() not in run.inputs:
        return make()
    if (key := (name, x.data_ptr(), x.shape, x.stride())) not in run.shared:
        run.shared[key] = make()
    return run.shared[key]


def as_input(x: Tensor) -> Tensor:
    """Let `derived` share what is made of a copy from an argument, while the caller keeps it."""
    if run := current():
        run.inputs.add(x.untyped_storage().data_ptr())
    return x


def need(name: str, amount: Tensor) -> None:
    """Tell `Room.fits` how much of something this step needed, at the most."""
    if run := current():
        amount = _unwrapped(amount).amax().double()
        run.needs.setdefault(name, amount).clamp_(min=amount)


def check(judge: Callable[..., None], *values: Any) -> None:
    """Call `judge` on the values as NumPy arrays, for it to raise an InputError.

    Under `jit` that comes after the step has run, and before it changes any state. So the step
    must survive bad values. Under `vmap` an array has the values of all examples.
    """
    tensors = [_unwrapped(torch.as_tensor(x)).as_subclass(Tensor) for x in values]
    if any(x.is_meta for x in tensors):
        return
    if run := current():
        run.checks.append((judge, tensors))
        return
    with _torch.without_transforms():
        arrays = [_unwrapped(x).cpu().numpy() for x in tensors]
    judge(*arrays)


def refuse(is_bad: Any, message: str) -> None:
    """A `check` that raises an InputError if any of `is_bad` is true."""

    def judge(found: Any) -> None:
        if found.any():
            raise InputError(message)

    check(judge, is_bad)


def to_device(x: Tensor, device: torch.device) -> Tensor:
    """Copy without making the host wait for the GPU. Under `jit`, host memory holds constants."""
    if device.type != "cuda" or not x.is_cpu:
        return x.to(device)
    if not is_constant(x):
        return x.to(device)
    with unwatched(), _torch.without_transforms():
        x = _unwrapped(x).contiguous()
        if (run := current()) is None:
            return x.pin_memory().to(device, non_blocking=True)
        key = x.shape, x.dtype, x.view(-1).view(torch.uint8).numpy().tobytes()
    note("a constant", x.shape, hash(key))
    if run.capturing and run.watch and run.watch.fault:  # a copy would fail, and hide the cause
        return torch.empty_like(x, device=device)
    with unwatched(), _torch.without_transforms():
        if key not in run.constants:
            run.constants[key] = x.to(device)
        return run.constants[key].clone()


def is_constant(x: Tensor) -> bool:
    """Whether its values are all there is to `x`: no transform maps or differentiates it."""
    if current() is None and _torch.is_wrapped(x):
        return False  # it may have a tangent
    while not (_torch.is_batched(x) or x.requires_grad):
        if not _torch.is_wrapped(x):
            return True
        x = _torch.unwrap(x)
    return False


def _unwrapped(x: Tensor) -> Tensor:
    """The tensor within the wrappers of `torch.func`."""
    while _torch.is_wrapped(x):
        x = _torch.unwrap(x)
    return x
