"""What to compute: the run file's step, as a value that `train`, `plan` and `verify` all take."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

import fn_parallel as fp
from fn_parallel import models, optim
from fn_parallel.core.trees import Tree
from fn_parallel.engine.fusion import chosen
from fn_parallel.optim.clipping import ClipState


class Outcome(NamedTuple):
    """What a step found on its way to the next state."""

    loss: Tensor
    norm: Tensor  # of the gradient, before clipping
    grads: Tree
    aux: Tree


@dataclass(frozen=True)
class Job:
    """A model, an optimizer and a precision recipe. In fp16 the optimizer gets a loss scale.

    `trainable` has patterns for `optim.train_only`, and `seed` gives fresh weights and the key.

    >>> job = tools.Job(model, optim.adamw(1e-3), micro_batches=2)
    >>> state, outcome = job.step(job.start(spec, mesh), batch)
    >>> f"{outcome.loss:.1f}"
    '2.8'
    """

    model: models.Model
    optimizer: optim.Transformation
    precision: str | None = None
    micro_batches: int = 1
    trainable: str | Sequence[str] = "*"
    seed: int = 0

    def start(self, spec: fp.Spec, mesh: fp.Mesh) -> fp.State:
        """The state before the first step."""
        return self._state(self._model().load(spec, mesh, self.precision, self.seed))

    def step(self, state: fp.State, batch: fp.Batch) -> tuple[fp.State, Outcome]:
        """One pure step, through the public functions alone."""
        key = fp.fold_in(state.key, state.step)
        scale = state.opt_state.scale if self.precision == "fp16" else None
        gradient = fp.value_and_grad(self.model.loss, self.micro_batches)
        (loss, aux), grads = gradient(state.params, batch, key, loss_scale=scale)
        return self.apply(state, loss, grads, aux)

    def apply(
        self, state: fp.State, loss: Tensor, grads: Tree, aux: Tree
    ) -> tuple[fp.State, Outcome]:
        """The second half of `step`, for one of your own that finds the gradient another way."""
        updates, opt_state = self._optimizer().update(grads, state.opt_state, state.params)
        params = optim.apply_updates(state.params, updates)
        params = chosen(skipped(opt_state), params, self.model.update_biases(params, aux))
        clipping = _clipping(opt_state)
        norm = clipping.norm if clipping else fp.global_norm(grads)
        outcome = Outcome(loss, norm, grads, aux)
        return fp.State(params, opt_state, state.step + 1, state.key), outcome

    def _blank(self, spec: fp.Spec, mesh: fp.Mesh, dtypes: Any = None) -> fp.State:
        """A state whose weights are left for a checkpoint to fill, which has these `dtypes`."""
        return self._state(self._model()._blank(spec, mesh, self.precision, dtypes))

    def _model(self) -> models.Model:
        return self.model._training_only(self.trainable)

    def _state(self, params: Tree) -> fp.State:
        params = optim.train_only(params, self.trainable)
        return fp.State(params, self._optimizer().init(params), step=0, key=fp.key(self.seed))

    def _optimizer(self) -> optim.Transformation:
        scaled = self.precision == "fp16"
        return optim.with_loss_scale(self.optimizer) if scaled else self.optimizer


def skipped(opt_state: Any) -> Any:
    """Whether the latest step overflowed in fp16."""
    return getattr(opt_state, "skipped", False)


def _clipping(state: Any) -> ClipState | None:
    if isinstance(state, ClipState):
        return state
    return next(filter(None, map(_clipping, state)), None) if isinstance(state, tuple) else None
