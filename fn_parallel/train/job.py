"""What to compute: the run file's step, as a value that `train`, `plan` and `verify` all take."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

from torch import Tensor

import fn_parallel as fp
from fn_parallel import models, optim
from fn_parallel.core.trees import Tree
from fn_parallel.engine.fusion import chosen
from fn_parallel.engine.micro_batches import MicroBatches
from fn_parallel.optim.clipping import ClipState
from fn_parallel.train.references import Distill, Dpo


class Outcome(NamedTuple):
    """What a step found on its way to the next state."""

    loss: Tensor
    norm: Tensor  # of the gradient, before clipping
    grads: Tree
    aux: Tree


class Referring(NamedTuple):
    """An `fp.State`, and the weights that its objective compares the model with."""

    params: Tree
    opt_state: Any
    step: int
    key: Tensor
    reference: Tree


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
    reference: Dpo | Distill | None = None

    def start(self, spec: fp.Spec, mesh: fp.Mesh) -> fp.State:
        """The state before the first step."""
        state = self._state(self._model().load(spec, mesh, self.precision, self.seed))
        if not self.reference:
            return state
        return cast(
            fp.State, Referring(*state, self.reference.start(state.params, spec, self.precision))
        )

    def step(self, state: fp.State, batch: fp.Batch) -> tuple[fp.State, Outcome]:
        """One pure step, through the public functions alone."""
        key = fp.fold_in(state.key, state.step)
        scale = state.opt_state.scale if self.precision == "fp16" else None
        of_rows, batch = self._loss(state, batch)
        gradient = fp.value_and_grad(of_rows, self.micro_batches)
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
        return state._replace(params=params, opt_state=opt_state, step=state.step + 1), outcome

    def _blank(self, spec: fp.Spec, mesh: fp.Mesh, dtypes: Any = None) -> fp.State:
        """A state whose weights are left for a checkpoint to fill, which has these `dtypes`."""
        own, other = (
            None if dtypes is None else _under(x, dtypes) for x in ("params.", "reference.")
        )
        state = self._state(self._model()._blank(spec, mesh, self.precision, own))
        if not self.reference:
            return state
        return cast(
            fp.State,
            Referring(*state, self.reference.blank(state.params, spec, self.precision, other)),
        )

    @property
    def _group(self) -> int:
        return self.reference.group if self.reference else 1

    def _loss(self, state: Any, batch: fp.Batch) -> tuple[Callable[..., Any], fp.Batch]:
        """The function to differentiate, and the batch as that must take it."""
        if not self.reference:
            return self.model.loss, batch
        parts = MicroBatches(replace(batch, group=self._group), self.micro_batches)
        objective, batch = self.reference.objectives(
            self.model, state.params, state.reference, parts
        )

        def loss(params: Tree, rows: fp.Batch, key: Tensor | None = None) -> Any:
            # With dropout, DPO's margin would not start at 0.
            return self.model._with(objective(rows)).loss(
                params, rows, None if self._group > 1 else key
            )

        return loss, batch

    def _model(self) -> models.Model:
        return self.model._training_only(self.trainable)

    def _state(self, params: Tree) -> fp.State:
        params = optim.train_only(params, self.trainable)
        return fp.State(params, self._optimizer().init(params), step=0, key=fp.key(self.seed))

    def _optimizer(self) -> optim.Transformation:
        scaled = self.precision == "fp16"
        return optim.with_loss_scale(self.optimizer) if scaled else self.optimizer


def _under(prefix: str, named: Mapping[str, Any]) -> dict[str, Any]:
    return {path.removeprefix(prefix): x for path, x in named.items() if path.startswith(prefix)}


def skipped(opt_state: Any) -> Any:
    """Whether the latest step overflowed in fp16."""
    return getattr(opt_state, "skipped", False)


def _clipping(state: Any) -> ClipState | None:
    if isinstance(state, ClipState):
        return state
    return next(filter(None, map(_clipping, state)), None) if isinstance(state, tuple) else None
