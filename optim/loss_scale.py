"""A dynamic loss scale, for fp16."""

from typing import Any, NamedTuple

from fn_parallel.core.trees import Tree, tree_map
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

    Pass the state's `scale` to `value_and_grad` as `loss_scale`. The test is on the global norm,
    so all ranks skip or none. It makes the host wait for the gradient.
    """

    def update(grads: Tree, state: ScaleState, params: Tree) -> tuple[Tree, ScaleState]:
        if not global_norm(grads).isfinite():
            zeros = tree_map(lambda x: x.new_zeros(()).expand(x.shape), params)
            return zeros, ScaleState(state.scale / 2, 0, True, state.inner)
        updates, kept = inner.update(grads, state.inner, params)
        grow, good_steps = divmod(state.good_steps + 1, interval)
        return updates, ScaleState(min(state.scale * 2**grow, MAX_SCALE), good_steps, False, kept)

    return Transformation(lambda params: ScaleState(initial, 0, False, inner.init(params)), update)
