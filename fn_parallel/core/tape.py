"""Results that a block's first run keeps, so that its recomputation need not make them again."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import TypeVar

from torch import Tensor
from torch.utils import _pytree as pytree

T = TypeVar("T")
Tape = tuple[deque, bool]  # the results, and whether they are being replayed

# Not an argument, since it must reach into compiled graphs and through users' layers.
_ACTIVE: ContextVar[Tape | None] = ContextVar("tape", default=None)


def record_and_replay() -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    """A context for the first run, and one for the second."""
    kept: deque = deque()
    return _using((kept, False)), _using((kept, True))


def replaying() -> bool:
    return (tape := _ACTIVE.get()) is not None and tape[1]


def keep(compute: Callable[[], T]) -> T:
    """`compute()`, a tree of tensors that autograd does not see; in a replay, as it was before."""
    if (tape := _ACTIVE.get()) is None:
        return compute()
    if replaying():
        return tape[0].popleft()
    with _using(None):
        result = compute()
    tape[0].append(pytree.tree_map(Tensor.clone, result))  # the caller may overwrite its own
    return result


@contextmanager
def _using(tape: Tape | None) -> Iterator[None]:
    token = _ACTIVE.set(tape)
    try:
        yield
    finally:
        _ACTIVE.reset(token)
