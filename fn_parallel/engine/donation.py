"""Steps that may reuse the memory of their arguments."""

from collections import Counter
from collections.abc import Callable
from functools import wraps
from typing import Any, NoReturn, TypeVar, cast

from torch import Tensor
from torch.utils import _pytree as pytree

from fn_parallel.core import fast
from fn_parallel.core.layout import Sharded
from fn_parallel.engine.fusion import Pending, compute, pending, trace

Step = TypeVar("Step", bound=Callable[..., Any])


def donate(step: Step, argnum: int = 0) -> Step:
    """The same step, given leave to overwrite the `Sharded` leaves of one positional argument.

    Inside the step nothing changes: old values can be read to the end, since the optimizer's pass
    runs as it returns. Afterwards, reading a leaf that the step replaced raises an error.
    """

    @wraps(step)
    def run(*args: Any, **kwargs: Any) -> Any:
        if fast.transformed():
            return step(*args, **kwargs)
        if argnum >= len(args):
            raise TypeError(f"the donated argument must be passed by position, as number {argnum}.")
        given = [(leaf, _memory(leaf)) for leaf in _leaves(args[argnum])]
        owners = Counter(map(_memory, _leaves((args[:argnum], args[argnum + 1 :], kwargs))))
        owners.update(memory for _, memory in given)
        donated = {x for x, memory in given if isinstance(x, Sharded) and owners[memory] == 1}
        for leaf in donated:
            leaf.donated = True
        try:
            result = step(*args, **kwargs)
        finally:
            for leaf in donated:
                leaf.donated = False
        _finish(_leaves(result), donated)
        return result

    return cast(Step, run)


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
            leaf.value = _gone


def _leaves(tree: Any) -> list[Any]:
    found = pytree.tree_leaves(tree, is_leaf=lambda leaf: isinstance(leaf, Sharded))
    return [leaf for leaf in found if isinstance(leaf, Sharded | Tensor)]


def _memory(leaf: Sharded | Tensor) -> int:
    x = leaf.local if isinstance(leaf, Sharded) else leaf
    return x.untyped_storage()._cdata


def _gone() -> NoReturn:
    raise RuntimeError("this leaf was donated to a step: use what the step returned.")
