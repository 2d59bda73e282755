"""A run's state and its step, written through the public API as a user would."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

import fn_parallel as fp
from fn_parallel import models, optim
from fn_parallel.cli.run import Run


@dataclass(frozen=True)
class Trainer:
    run: Run  # as resolved
    model: models.Model

    def start(self, spec: fp.Spec, mesh: fp.Mesh, blank: bool = False) -> fp.State:
        """The state before step 1. If `blank`, its weights are left for a checkpoint to fill."""
        run = self.run
        if blank:
            params = self.model._blank(spec, mesh, run.precision)
        else:
            params = self.model.load(spec, mesh, run.precision, run.seed)
        params = optim.train_only(params, run.trainable)
        return fp.State(params, self._optimizer(0.0).init(params), step=0, key=fp.key(run.seed))

    def step(self, state: fp.State, batch: fp.Batch) -> tuple[fp.State, dict[str, Any]]:
        """The next state, over the old one's memory, and metrics: numbers, or tensors to read."""
        return fp.donate(self._step)(state, batch)

    def _step(self, state: fp.State, batch: fp.Batch) -> tuple[fp.State, dict[str, Any]]:
        lr = self.run.optimizer.rate()(state.step + 1)
        gradient = fp.value_and_grad(self.model.loss, self.run.micro_batches)
        (loss, _), grads = gradient(state.params, batch, fp.fold_in(state.key, state.step))
        updates, opt_state = self._optimizer(lr).update(grads, state.opt_state, state.params)
        params = optim.apply_updates(state.params, updates)
        metrics = {"loss": loss, "grad_norm": opt_state[0].norm, "lr": lr, "tokens": batch.targets}
        return fp.State(params, opt_state, state.step + 1, state.key), metrics

    def evaluate(self, params: Any, batch: fp.Batch) -> Tensor:
        """The mean cross-entropy of a batch that has targets, with no dropout."""
        return fp.evaluate(self.model.loss, self.run.micro_batches)(params, batch)[0]

    def _optimizer(self, lr: float) -> optim.Transformation:
        """Clipping comes first even with no limit, since its state reports the norm."""
        o = self.run.optimizer
        clip = optim.clip_by_global_norm(o.clip or math.inf, float(o.norm))
        if o.name == "sgd":
            return optim.chain(clip, optim.sgd(lr, o.momentum, o.weight_decay))
        return optim.chain(clip, optim.adamw(lr, o.betas, o.eps, o.weight_decay))
