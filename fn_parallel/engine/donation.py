"""Steps that may reuse the memory of their arguments."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from fn_parallel import _torch
from fn_parallel.core import donated, fast, recording
from fn_parallel.core.layout import Sharded
from fn_parallel.core.trees import flatten, sharded_leaves
from fn_parallel.engine.fusion import Pending, compute, peek, pending, trace

Step = TypeVar("Step", bound=Callable[..., Any])


def donate(step: Step, argnum: int = 0) -> Step:
    """The same step, given leave to overwrite the `Sharded` leaves of one positional argument.

    `argnum` is the position of that argument.

    Inside the step nothing changes: old values can be read to the end, since the optimizer's pass
    runs as it returns. Afterwards, reading a leaf that the step replaced raises an error.

    >>> step = fp.donate(lambda params, updates: optim.apply_updates(params, updates))
    >>> doubled = step(params, fp.tree_map(torch.clone, params))
    >>> params["norm"].local
    Traceback (most recent call last):
    RuntimeError: this leaf was donated to a step: use what the step returned.
    """

    @wraps(step)
    def run(*args: Any, **kwargs: Any) -> Any:
        if fast.transformed() or recording.current():  # `jit` says what is donated, and when
            return step(*args, **kwargs)
        return _run_donating(step, argnum, args, kwargs)

    return cast(Step, run)


@torch.compiler.disable
def _run_donating(step: Callable[..., Any], argnum: int, args: Any, kwargs: Any) -> Any:
    check_position(argnum, args)
    return begin(step, argnum, args, kwargs).finish()


class Donation(NamedTuple):
    """A step that has returned, and has yet to overwrite any of its donated `leaves`."""

    result: Any
    leaves: set[Sharded]

    def finish(self) -> Any:
        """The step's result, with the leaves that it overwrote given up."""
        when = donated.now()  # before the results are made, so that those can be read
        for x in [peek(leaf) for leaf in self.overwrite()]:
            donated.overwritten(x, when)
        return self.result

    def overwrite(self) -> set[Sharded]:
        """Compute the pending results, and return the leaves whose memory they took."""
        return _compute_over(_leaves(self.result), self.leaves)


def begin(step: Callable[..., Any], argnum: int | None, args: Any, kwargs: Any) -> Donation:
    """Run the step. A leaf is donated if no other argument shares its memory."""
    owners = Counter(map(_memory, _leaves((args, kwargs))))
    given = [] if argnum is None else sharded_leaves(args[argnum])
    leaves = {x for x in given if owners[_memory(x)] == 1 and x.made_at != donated.UNKNOWN}
    with donated.donating([peek(leaf) for leaf in leaves]):
        return Donation(step(*args, **kwargs), leaves)


def check_position(argnum: int | None, args: Sequence[Any]) -> None:
    if argnum is not None and not 0 <= argnum < len(args):
        raise TypeError(f"the donated argument must be passed by position, as number {argnum}.")


def _compute_over(outputs: list[Any], offered: set[Sharded]) -> set[Sharded]:
    returned = {_memory(leaf) for leaf in outputs if not pending(leaf)}
    # Results that read the same leaf are computed together, before it is overwritten.
    groups: dict[frozenset[Sharded], list[Pending]] = {}
    readers: dict[Sharded, frozenset[Sharded]] = {}
    traced: dict[Any, frozenset[Sharded]] = {}  # a call's results all read the same leaves
    for leaf in filter(pending, outputs):
        if (call := pending(leaf)) not in traced:
            traced[call] = frozenset(trace([leaf.value])[1])
        reads, sources = traced[call], [leaf.value]
        for other in {readers[x] for x in reads if x in readers}:
            reads, sources = reads | other, groups.pop(other) + sources
        groups[reads] = sources
        readers |= dict.fromkeys(reads, reads)
    # A view of a donated leaf is another leaf, and must see the old values too.
    uses = Counter(map(_memory, readers))
    overwritten: set[Sharded] = set()
    # Largest first: the compiler tunes its kernel for the first size that it meets.
    for reads in sorted(groups, key=lambda reads: -next(iter(reads)).local.numel()):
        spare = {x for x in reads & offered if _memory(x) not in returned and uses[_memory(x)] == 1}
        compute(groups[reads], spare)
        overwritten |= spare
    return overwritten


def _leaves(tree: Any) -> list[Any]:
    return [leaf for leaf in flatten(tree)[0] if isinstance(leaf, Sharded | Tensor)]


def _memory(leaf: Sharded | Tensor) -> int:
    return _torch.storage_id(peek(leaf) if isinstance(leaf, Sharded) else leaf)
