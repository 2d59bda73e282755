"""A run's model and its step, made through the public API as a user would."""

import importlib.util
import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import asdict
from torch import Tensor

import fn_parallel as fp
from fn_parallel import InputError, models, optim, tools
from fn_parallel.cli.run import Optimizer, Run
from fn_parallel.core.settings import blame
from fn_parallel.tools.job import skipped


def model_of(run: Run, saved: Path | None = None) -> models.Model:
    """The run's model, or the one in its checkpoint. Code never comes from a checkpoint."""
    if run.model.endswith(".py"):
        model = _imported(Path(run.model).expanduser(), run.seed)
    elif saved:
        return models.from_pretrained(saved)
    else:
        model = models.from_pretrained(run.model)
    with blame("lora"):
        return models.lora(model, **asdict(run.lora)) if run.lora else model


def _imported(file: Path, seed: int) -> models.Model:
    """The file is imported as Python would run it, but under a name other than "__main__"."""
    found = importlib.util.spec_from_file_location("fn_parallel_model", file)
    if not (file.is_file() and found and found.loader):
        raise InputError(f"{file}: no such file.")
    sys.path.insert(0, str(file.resolve().parent))
    sys.modules[found.name] = module = importlib.util.module_from_spec(found)
    torch.manual_seed(seed)  # so that every rank builds the same nn.Module
    try:
        found.loader.exec_module(module)
    except SyntaxError as error:
        raise InputError(f"{error.filename}: line {error.lineno}: {error.msg}.") from None
    model = getattr(module, "model", None)
    if not isinstance(model, models.Model | torch.nn.Module):
        raise InputError(
            f'{file} must set "model" to an nn.Module, or to the result of models.from_function.'
        )
    return model if isinstance(model, models.Model) else models.from_module(model)


def job_of(run: Run, model: models.Model) -> tools.Job:
    """With the learning rate at its height."""
    with blame("moe"):
        model = model.balanced(**asdict(run.moe))
    optimizer = _optimizer(run.optimizer, run.optimizer.lr)
    return tools.Job(model, optimizer, run.precision, run.micro_batches, run.trainable, run.seed)


def _optimizer(o: Optimizer, lr: float) -> optim.Transformation:
    """Clipping comes first even with no limit, since its state reports the norm."""
    clip = optim.clip_by_global_norm(o.clip or math.inf, float(o.norm))
    if o.name == "sgd":
        return optim.chain(clip, optim.sgd(lr, o.momentum, o.weight_decay))
    descend = optim.muon if o.name == "muon" else optim.adamw
    return optim.chain(clip, descend(lr, o.betas, o.eps, o.weight_decay))


@dataclass(frozen=True)
class Trainer:
    run: Run  # as resolved
    model: models.Model

    def start(self, spec: fp.Spec, mesh: fp.Mesh, blank: bool = False) -> fp.State:
        """The state before step 1. If `blank`, its weights are left for a checkpoint to fill."""
        job = job_of(self.run, self.model)
        return job._blank(spec, mesh) if blank else job.start(spec, mesh)

    def step(self, state: fp.State, batch: fp.Batch) -> tuple[fp.State, dict[str, Any]]:
        """The next state, over the old one's memory, and metrics: numbers, or tensors to read."""
        return fp.donate(self._step)(state, batch)

    def _step(self, state: fp.State, batch: fp.Batch) -> tuple[fp.State, dict[str, Any]]:
        # The rate follows the run's steps, which count those that fp16 skipped.
        run, lr = self.run, self.run.optimizer.rate()(state.step + 1)
        job = replace(job_of(run, self.model), optimizer=_optimizer(run.optimizer, lr))
        after, outcome = job.step(state, batch)
        aux = outcome.aux if isinstance(outcome.aux, Mapping) else {}
        metrics = {
            "loss": aux.get("cross_entropy", outcome.loss),
            "grad_norm": math.inf if skipped(after.opt_state) else outcome.norm,
            "lr": lr,
            "tokens": batch.targets,
        }
        metrics |= {name: aux[name] for name in ("balance_loss", "z_loss") if name in aux}
        if (load_LE := aux.get("expert_load")) is not None:
            metrics["expert_load"] = load_LE.amax(-1) / load_LE.double().mean(-1)
        if run.precision == "fp16":
            metrics |= {"loss_scale": state.opt_state.scale, "skipped": skipped(after.opt_state)}
        return after, metrics

    def evaluate(self, params: Any, batch: fp.Batch) -> Tensor:
        """The mean cross-entropy of a batch that has targets, with no dropout."""
        return fp.evaluate(self.model.loss, self.run.micro_batches)(params, batch)[0]
