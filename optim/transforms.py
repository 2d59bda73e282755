"""What a transformation is, and how to combine and apply them. Frozen leaves pass through."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from fn_parallel.core.errors import InputError
from fn_parallel.core.layout import Sharded
from fn_parallel.core.trees import Tree, first_matches, leaves, select, with_leaves
from fn_parallel.engine.fusion import added


class Transformation(NamedTuple):
    """`init(params) -> state` and `update(grads, state, params) -> (updates, state)`."""

    init: Callable[[Tree], Any]
    update: Callable[[Tree, Any, Tree], tuple[Tree, Any]]


def chain(*transformations: Transformation) -> Transformation:
    """Each in turn, with a tuple of their states.

    >>> tx = optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(3e-4))
    >>> updates, (clipping, adam) = tx.update(params, tx.init(params), params)
    >>> adam.step
    1
    """

    def update(grads: Tree, states: Sequence[Any], params: Tree) -> tuple[Tree, Any]:
        new_states = []
        for transformation, state in zip(transformations, states, strict=True):
            grads, state = transformation.update(grads, state, params)
            new_states.append(state)
        return grads, tuple(new_states)

    return Transformation(lambda params: tuple(t.init(params) for t in transformations), update)


def by_leaf(by_pattern: Mapping[str, Transformation]) -> Transformation:
    """Each leaf goes to the transformation of the first fnmatch pattern that its path matches.

    Every trainable leaf needs one. The state is a list of their states. Each transformation sees
    only its own leaves, so to clip by the norm of all, chain that ahead of this.

    >>> tx = optim.by_leaf({"embed": optim.sgd(0.1, momentum=0.9), "*": optim.adamw(1e-3)})
    >>> list(tx.init(params)[0].velocity)
    ['embed']
    """
    patterns, transformations = list(by_pattern), list(by_pattern.values())

    def shares(params: Tree) -> list[dict[str, Any]]:
        left = dict(leaves(params))
        found = [
            {path: left.pop(path) for path in list(left) if path in matched}
            for matched in first_matches(patterns, left, "by_leaf")
        ]
        for path in trainable(left):
            raise InputError(f'by_leaf: no pattern matches the trainable leaf "{path}". Add "*".')
        return found

    def init(params: Tree) -> list[Any]:
        return [t.init(own) for t, own in zip(transformations, shares(params), strict=True)]

    def update(grads: Tree, states: Sequence[Any], params: Tree) -> tuple[Tree, list[Any]]:
        named, updates, new_states = leaves(grads), dict[str, Any](), []
        for transformation, own, state in zip(transformations, shares(params), states, strict=True):
            some, state = transformation.update({path: named[path] for path in own}, state, own)
            updates |= some
            new_states.append(state)
        return with_leaves(grads, updates), new_states

    return Transformation(init, update)


def apply_updates(params: Tree, updates: Tree) -> Tree:
    """`params + updates`. The whole chain runs here as one pass, or as a donating step returns.

    `updates` is a tree like `params`. A frozen leaf stays as it is.

    >>> optim.apply_updates({"w": torch.ones(2)}, {"w": torch.tensor([1.0, -1.0])})
    {'w': tensor([2., 0.])}
    """
    named = leaves(updates)
    new = {path: added(weight, named[path]) for path, weight in trainable(params).items()}
    return with_leaves(params, new)


def train_only(params: Tree, patterns: str | Sequence[str]) -> Tree:
    """Freeze the leaves that no fnmatch pattern selects, and those that a "!pattern" excludes.

    A frozen leaf stays so. It costs no gradient, no communication for one, and no optimizer state.
    The result shares its memory with `params`, so donating either gives up both.

    >>> list(optim.adamw(1e-3).init(optim.train_only(params, ["*norm", "!layers.*"])).mu)
    ['norm']
    """
    named = leaves(params)
    if not all(isinstance(leaf, Sharded) for leaf in named.values()):
        raise InputError("only Sharded leaves can be frozen: make them with `initialize`.")
    chosen = select(patterns, named, "trainable") & set(trainable(named))
    if not chosen:
        raise InputError(f"trainable: {patterns} leaves nothing to train.")
    marked = {
        path: Sharded(leaf.local, replace(leaf.layout, trainable=path in chosen))
        for path, leaf in named.items()
    }
    return with_leaves(params, marked)


def trainable(tree: Tree) -> dict[str, Any]:
    named = leaves(tree).items()
    return {path: x for path, x in named if not isinstance(x, Sharded) or x.layout.trainable}


def decays(leaf: Sharded | Tensor) -> bool:
    return leaf.layout.decay if isinstance(leaf, Sharded) else leaf.ndim > 1
