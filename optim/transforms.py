"""Clipping, AdamW and SGD, with the numbers of `torch.optim`. Frozen leaves pass through."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fn_parallel import _torch
from fn_parallel.core import fast
from fn_parallel.core.errors import InputError
from fn_parallel.core.layout import Sharded
from fn_parallel.core.params import zeros_like
from fn_parallel.core.trees import Tree, leaves, match, select, with_leaves
from fn_parallel.engine.fusion import CPU_PIECE, added, elementwise, scaled
from fn_parallel.engine.norm import global_norm
from fn_parallel.optim.schedules import Schedule


class Transformation(NamedTuple):
    """`init(params) -> state` and `update(grads, state, params) -> (updates, state)`."""

    init: Callable[[Tree], Any]
    update: Callable[[Tree, Any, Tree], tuple[Tree, Any]]


class ClipState(NamedTuple):
    norm: Tensor  # of the latest gradient, before clipping


class AdamState(NamedTuple):
    step: int
    mu: dict[str, Any]  # by path, for the trainable leaves
    nu: dict[str, Any]


class SgdState(NamedTuple):
    step: int
    velocity: dict[str, Any]


def chain(*transformations: Transformation) -> Transformation:
    """Each in turn, with a tuple of their states."""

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
    only its own leaves, so to clip by the norm of all, chain that ahead of this:

        optim.by_leaf({"embed": optim.sgd(0.1), "*": optim.adamw(1e-3)})
    """
    patterns, transformations = list(by_pattern), list(by_pattern.values())

    def shares(params: Tree) -> list[dict[str, Any]]:
        named, found = leaves(params), []
        left = dict(named)
        for pattern in patterns:
            matched = match(pattern, named, "by_leaf")
            found.append({path: left.pop(path) for path in list(left) if path in matched})
            if not found[-1]:
                raise InputError(f'by_leaf: "{pattern}" matches only leaves that are taken.')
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


def clip_by_global_norm(limit: float, order: float = 2.0) -> Transformation:
    """Scale the gradient down to a norm of `limit`. The state's `norm` is the one it had."""

    def init(params: Tree) -> ClipState:
        leaf = next(iter(leaves(params).values()))
        x = leaf.local if isinstance(leaf, Sharded) else leaf
        return ClipState(x.new_zeros((), dtype=fast.accumulation_dtype(x.dtype)))

    def update(grads: Tree, state: ClipState, params: Tree) -> tuple[Tree, ClipState]:
        norm = global_norm(grads, order)
        factor = (limit / (norm + 1e-6)).clamp(max=1.0)
        clipped = {path: scaled(grad, factor) for path, grad in trainable(grads).items()}
        return with_leaves(grads, clipped), ClipState(norm)

    return Transformation(init, update)


def adamw(
    lr: float | Schedule,
    betas: tuple[float, float] = (0.9, 0.95),
    eps: float = 1e-8,
    weight_decay: float = 0.1,
) -> Transformation:
    """Adam with decoupled weight decay, on the leaves whose `Param` decays."""

    def update(grads: Tree, state: AdamState, params: Tree) -> tuple[Tree, AdamState]:
        step, weights = state.step + 1, leaves(params)
        rate = lr(step) if callable(lr) else lr
        # 1 - beta is taken here: in float32 it would lose most of its digits.
        debias = (1 - betas[1] ** step) ** 0.5
        numbers = 1 - betas[0], 1 - betas[1], eps * debias
        size = -rate * debias / (1 - betas[0] ** step)
        decay = {flag: -rate * weight_decay * flag for flag in (False, True)}
        updates, mu, nu = {}, {}, {}
        for path, grad in trainable(grads).items():
            operands = grad, state.mu[path], state.nu[path], weights[path]
            scalars = *numbers, size, decay[decays(weights[path])]
            results = elementwise(_adamw, operands, *scalars, results=3)
            updates[path], mu[path], nu[path] = results
        return with_leaves(grads, updates), AdamState(step, mu, nu)

    return Transformation(lambda params: AdamState(0, _zeros(params), _zeros(params)), update)


def _adamw(
    grad: Tensor, mu: Tensor, nu: Tensor, weight: Tensor, *numbers: Any
) -> tuple[Tensor, ...]:
    mu_rate, nu_rate, eps, size, decay = numbers
    mu, nu = mu.lerp(grad, mu_rate), nu.lerp(grad * grad, nu_rate)
    # A root has no derivative at 0, where the moment of a weight that was never used stays.
    root = torch.where(nu > 0, nu, 1).sqrt() * (nu > 0) if fast.transformed() else nu.sqrt()
    return torch.addcdiv(weight * decay, mu * size, root + eps), mu, nu


@torch.library.custom_op("fn_parallel::adamw_", mutates_args=("mu", "nu", "weight"))
def _adamw_in_place(
    grad: Tensor, factors: Tensor, mu: Tensor, nu: Tensor, weight: Tensor, numbers: Tensor
) -> None:
    """`_adamw` of the gradient times its factors, with torch's fused kernel for the host."""
    factor, (mu_rate, nu_rate, eps, size, decay) = math.prod(factors.tolist()), numbers.tolist()
    # `size` and `eps` already include Adam's bias correction. A huge step count turns torch's off.
    late = [torch.tensor(1e30, device=weight.device)]
    pieces = [x.flatten().split(CPU_PIECE) for x in (grad, mu, nu, weight)]
    for g, m, n, w in zip(*pieces, strict=True):
        _torch.fused_adamw(
            *([w], [g.to(w.dtype) * factor], [m], [n], [], late),
            lr=-size,
            beta1=1 - mu_rate,
            beta2=1 - nu_rate,
            weight_decay=size and decay / size,
            eps=eps,
            amsgrad=False,
            maximize=False,
        )


vars(_adamw)["in_place"] = _adamw_in_place


def sgd(lr: float | Schedule, momentum: float = 0.0, weight_decay: float = 0.0) -> Transformation:
    """Gradient descent. As in `torch.optim.SGD`, the decay is added to the gradient."""
    heavy = isinstance(momentum, Tensor) or momentum  # a tensor has a derivative even at 0

    def update(grads: Tree, state: SgdState, params: Tree) -> tuple[Tree, SgdState]:
        step, weights = state.step + 1, leaves(params)
        size = -(lr(step) if callable(lr) else lr)
        decay = {flag: weight_decay * flag for flag in (False, True)}
        updates, velocity = {}, {}
        for path, grad in trainable(grads).items():
            numbers = size, decay[decays(weights[path])]
            if heavy:
                operands = grad, state.velocity[path], weights[path]
                results = elementwise(_momentum, operands, *numbers, momentum, results=2)
                updates[path], velocity[path] = results
            else:
                (updates[path],) = elementwise(_descend, (grad, weights[path]), *numbers)
        return with_leaves(grads, updates), SgdState(step, velocity)

    return Transformation(lambda params: SgdState(0, _zeros(params) if heavy else {}), update)


def _descend(grad: Tensor, weight: Tensor, size: Any, decay: Any) -> tuple[Tensor]:
    return ((grad + weight * decay) * size,)


def _momentum(grad: Tensor, velocity: Tensor, weight: Tensor, *numbers: Any) -> tuple[Tensor, ...]:
    size, decay, momentum = numbers
    velocity = velocity * momentum + (grad + weight * decay)
    return velocity * size, velocity


def apply_updates(params: Tree, updates: Tree) -> Tree:
    """`params + updates`. The whole chain runs here as one pass, or as a donating step returns."""
    named = leaves(updates)
    new = {path: added(weight, named[path]) for path, weight in trainable(params).items()}
    return with_leaves(params, new)


def train_only(params: Tree, patterns: str | Sequence[str]) -> Tree:
    """Freeze the leaves that no fnmatch pattern selects, and those that a "!pattern" excludes.

    A frozen leaf stays so. It costs no gradient, no communication for one, and no optimizer state.
    The result shares its memory with `params`, so donating either gives up both.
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


def _zeros(params: Tree) -> dict[str, Any]:
    return zeros_like(trainable(params))
