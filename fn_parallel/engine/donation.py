"""Steps that may reuse the memory of their arguments."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, NamedTuple, TypeVar, cast

from torch import Tensor
from torch.utils import _pytree as pytree

from fn_parallel.core import fast, recording
from fn_parallel.core.layout import Borrowed, Sharded, gone, storage_id
from fn_parallel.engine.fusion import Pending, compute, peek, pending, trace

Step = TypeVar("Step", bound=Callable[..., Any])


def donate(step: Step, argnum: int = 0) -> Step:
    """The same step, given leave to overwrite the `Sharded` leaves of one positional argument.

    Inside the step nothing changes: old values can be read to the end, since the optimizer's pass
    runs as it returns. Afterwards, reading a leaf that the step replaced raises an error.
    """

    @wraps(step)
    def run(*args: Any, **kwargs: Any) -> Any:
        if fast.transformed() or recording.current():  # `jit` says what is donated, and when
            return step(*args, **kwargs)
        check_position(argnum, args)
        return begin(step, argnum, args, kwargs).finish()

    return cast(Step, run)


class Donation(NamedTuple):
    """A step that has returned, and has yet to overwrite any of its donated `leaves`."""

    result: Any
    leaves: set[Sharded]

    def finish(self) -> Any:
        _finish(_leaves(self.result), self.leaves)
        return self.result


def begin(step: Callable[..., Any], argnum: int | None, args: Any, kwargs: Any) -> Donation:
    """Run the step. A leaf is donated if no other argument shares its memory."""
    owners = Counter(map(_memory, _leaves((args, kwargs))))
    given = [] if argnum is None else _leaves(args[argnum])
    donated = {x for x in given if isinstance(x, Sharded) and owners[_memory(x)] == 1}
    for leaf in donated:
        leaf.donated = True
    try:
        return Donation(step(*args, **kwargs), donated)
    finally:
        for leaf in donated:
            leaf.donated = False


def check_position(argnum: int | None, args: Sequence[Any]) -> None:
    if argnum is not None and not 0 <= argnum < len(args):
        raise TypeError(f"the donated argument must be passed by position, as number {argnum}.")


def give_up(leaf: Sharded) -> None:
    """Make reading a leaf an error, since its memory has other values now."""
    if isinstance(leaf.value, Borrowed):
        leaf.value.owner.value = gone
    leaf.value = gone


def is_gone(leaf: Sharded) -> bool:
    return leaf.value is gone


def _finish(outputs: list[Any], donated: set[Sharded]) -> None:
    returned = {_memory(leaf) for leaf in outputs if not pending(leaf)}
    # Results that read the same leaf are computed together, before it is overwritten.
    groups: dict[frozenset[Sharded], list[Pending]] = {}
    readers: dict[Sharded, frozenset[Sharded]] = {}
    for leaf in filter(pending, outputs):
        reads, sources = frozenset(trace([leaf.value])[1]), [leaf.value]
        for other in {readers[x] for x in reads if x in readers}:
            reads, sources = reads | other, groups.pop(other) + sources
        groups[reads] = sources
        readers |= dict.fromkeys(reads, reads)
    # A view of a donated leaf is another leaf, and must see the old values too.
    uses = Counter(map(_memory, readers))
    # Largest first: the compiler tunes its kernel for the first size that it meets.
    for reads in sorted(groups, key=lambda reads: -next(iter(reads)).local.numel()):
        spare = {x for x in reads & donated if _memory(x) not in returned and uses[_memory(x)] == 1}
        compute(groups[reads], spare)
        for leaf in spare:
            give_up(leaf)


def _leaves(tree: Any) -> list[Any]:
    found = pytree.tree_leaves(tree, is_leaf=lambda leaf: isinstance(leaf, Sharded))
    return [leaf for leaf in found if isinstance(leaf, Sharded | Tensor)]


def _memory(leaf: Sharded | Tensor) -> int:
    return storage_id(peek(leaf) if isinstance(leaf, Sharded) else leaf)
