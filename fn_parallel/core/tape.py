"""What a block's recomputation need not do: remake what its first run kept, or its own output.

torch's selective checkpoint cannot serve: its policy sees only operators, and our collectives go
straight to their groups.
"""

from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import NamedTuple, TypeVar

from torch import Tensor

from fn_parallel.core import nodes
from fn_parallel.core.scope import set_to

T = TypeVar("T")


class Tape(NamedTuple):
    kept: deque | None = None  # None if everything is recomputed
    second: bool = False  # whether this run is the recomputation
    unread: bool = False  # within `only_for_the_output`


# Not an argument, since it must reach into compiled graphs and through users' layers.
_ACTIVE: ContextVar[Tape] = ContextVar("tape", default=Tape())  # noqa: B039


def both_runs(selective: bool) -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    """A context for the first run, and one for the second."""
    kept: deque | None = deque() if selective else None
    return _using(Tape(kept)), _using(Tape(kept, second=True))


def recomputing() -> bool:
    return _ACTIVE.get().second


def skips() -> bool:
    """Whether the work for a `keep` may be left out."""
    tape = _ACTIVE.get()
    return tape.second and (tape.unread or tape.kept is not None)


def unread() -> bool:
    """Whether nothing will read what is being computed."""
    return (tape := _ACTIVE.get()).second and tape.unread


def only_for_the_output(applies: bool) -> AbstractContextManager[None]:
    """For work whose results no backward pass reads. It is neither kept nor redone."""
    return _using(Tape(None, recomputing(), unread=True)) if applies else nullcontext()


def keep(compute: Callable[[], T]) -> T:
    """`compute()`, a tree of tensors that autograd does not see; in a replay, as it was before."""
    if (tape := _ACTIVE.get()).kept is None:
        return compute()
    if tape.second:
        return tape.kept.popleft()
    with _using(Tape()):
        result = compute()
    tape.kept.append(nodes.map_trees(Tensor.clone, result))  # the caller may overwrite its own
    return result


def _using(tape: Tape) -> AbstractContextManager[None]:
    return set_to(_ACTIVE, tape)
