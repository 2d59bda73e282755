"""A run's state and its step, written through the public API as a user would."""

import math
from dataclasses import dataclass
from typing import Any

import msgspec
from torch import Tensor

import fn_parallel as fp
from fn_parallel import models, optim
from fn_parallel.cli.run import Run
from fn_parallel.core.settings import blame


@dataclass(frozen=True)
class Trainer:
    run: Run  # as resolved
    model: models.Model

    def start(self, spec: fp.Spec, mesh: fp.Mesh, blank: bool = False) -> fp.State:
        """The state before step 1. If `blank`, its weights are left for a checkpoint to fill."""
        run = self.run
        with blame("moe"):
            self._balanced()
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
        run = self.run
        model, lr = self._balanced(), run.optimizer.rate()(state.step + 1)
        key = fp.fold_in(state.key, state.step)
        scale = state.opt_state.scale if run.precision == "fp16" else None
        gradient = fp.value_and_grad(model.loss, run.micro_batches)
        (loss, aux), grads = gradient(state.params, batch, key, loss_scale=scale)
        updates, opt_state = self._optimizer(lr).update(grads, state.opt_state, state.params)
        params = optim.apply_updates(state.params, updates)
        skipped = scale is not None and opt_state.skipped
        params = params if skipped else model.update_biases(params, aux)
        clipping = (opt_state if scale is None else opt_state.inner)[0]
        metrics = {
            "loss": aux.get("cross_entropy", loss),
            "grad_norm": math.inf if skipped else clipping.norm,
            "lr": lr,
            "tokens": batch.targets,
        }
        metrics |= {name: aux[name] for name in ("balance_loss", "z_loss") if name in aux}
        if (load_LE := aux.get("expert_load")) is not None:
            metrics["expert_load"] = load_LE.amax(1) / load_LE.double().mean(1)
        if scale is not None:
            metrics |= {"loss_scale": scale, "skipped": skipped}
        return fp.State(params, opt_state, state.step + 1, state.key), metrics

    def evaluate(self, params: Any, batch: fp.Batch) -> Tensor:
        """The mean cross-entropy of a batch that has targets, with no dropout."""
        return fp.evaluate(self.model.loss, self.run.micro_batches)(params, batch)[0]

    def _optimizer(self, lr: float) -> optim.Transformation:
        """Clipping comes first even with no limit, since its state reports the norm."""
        o = self.run.optimizer
        clip = optim.clip_by_global_norm(o.clip or math.inf, float(o.norm))
        if o.name == "sgd":
            tx = optim.chain(clip, optim.sgd(lr, o.momentum, o.weight_decay))
        else:
            tx = optim.chain(clip, optim.adamw(lr, o.betas, o.eps, o.weight_decay))
        return optim.with_loss_scale(tx) if self.run.precision == "fp16" else tx

    def _balanced(self) -> models.Model:
        return self.model.balanced(**msgspec.structs.asdict(self.run.moe))
