"""A dynamic loss scale, for fp16."""

from typing import Any, NamedTuple

from fn_parallel.core import numbers
from fn_parallel.core.trees import Tree
from fn_parallel.engine.fusion import chosen, zeros_unless
from fn_parallel.engine.norm import global_norm
from fn_parallel.optim.transforms import Transformation

MAX_SCALE = 2.0**32


class ScaleState(NamedTuple):
    scale: float
    good_steps: int  # since the scale last changed
    skipped: bool  # the latest step
    inner: Any


def with_loss_scale(
    inner: Transformation, initial: float = 2.0**16, interval: int = 2000
) -> Transformation:
    """Skip a step whose gradient overflowed, and halve the scale; double it every `interval`.

    `inner` is the whole chain, and `initial` the first scale.

    Pass the state's `scale` to `value_and_grad` as `loss_scale`. The test is on the global norm, so
    all ranks skip or none. Outside `fp.jit`, it makes the host wait for the gradient.

    >>> w = {"w": torch.ones(2)}
    >>> tx = optim.with_loss_scale(optim.sgd(0.1), initial=8.0)
    >>> _, state = tx.update({"w": torch.tensor([1.0, torch.inf])}, tx.init(w), w)
    >>> state.skipped, state.scale
    (True, 4.0)
    """

    def update(grads: Tree, state: ScaleState, params: Tree) -> tuple[Tree, ScaleState]:
        norm = global_norm(grads)
        finite, skipped = numbers.read(norm.isfinite()), numbers.read(~norm.isfinite())
        updates, kept = inner.update(grads, state.inner, params)
        good_steps = numbers.where(finite, (state.good_steps + 1) % interval, 0)
        scale = state.scale * numbers.where(finite, numbers.where(good_steps == 0, 2.0, 1.0), 0.5)
        scale = numbers.where(scale > MAX_SCALE, MAX_SCALE, scale)
        after = ScaleState(scale, good_steps, skipped, chosen(finite, kept, state.inner))
        return zeros_unless(finite, updates), after

    return Transformation(
        lambda params: ScaleState(float(initial), 0, False, inner.init(params)), update
    )
