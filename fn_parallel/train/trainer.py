"""A run's model and its step, made through the public API as a user would."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec.structs import asdict
from torch import Tensor

import fn_parallel as fp
from fn_parallel import models, optim
from fn_parallel.core.numbers import where
from fn_parallel.core.settings import blame
from fn_parallel.storage import checkpoint
from fn_parallel.train import defaults, own_model, resume
from fn_parallel.train.job import Job, skipped
from fn_parallel.train.run_file import Optimizer, Run


def model_of(run: Run, saved: Path | None = None, first: Run | None = None) -> models.Model:
    """The run's model: from a checkpoint of the `first` run if that had the same, but for code."""
    same = first and all(
        getattr(run, x) == getattr(first, x) for x in ("model", "revision", "tokenizer", "lora")
    )
    if saved and same and not run.model.endswith(".py"):
        return _with_mtp(models.from_pretrained(saved), run)
    model = _with_mtp(own_model.named(run.model, run.seed, run.revision), run)
    with blame("lora"):
        return models.lora(model, **asdict(run.lora)) if run.lora else model


def _with_mtp(model: models.Model, run: Run) -> models.Model:
    """A Python file's model keeps any weight that it has given itself."""
    with blame("mtp"):
        return model.with_mtp(run.mtp) if run.mtp else model


def resolved(run: Run) -> tuple[Run, models.Model]:
    """The run as a launch would take it, and its model, for the commands that only look."""
    first = saved = None
    own = list(checkpoint.of_run(Path(run.out).expanduser()).values())
    if run.resume_from:
        source = Path(run.resume_from).expanduser()
        saved = [source, *checkpoint.of_run(source).values()][-1]
        saved = own[-1] if own and not source.exists() else saved
        first = resume.stored(saved, run)
    elif own and (own[-1] / "run.yaml").exists():
        first = resume.stored(own[-1], run)
        same = (first.model, first.lora, first.data.path) == (run.model, run.lora, run.data.path)
        first = first if same else None
    model = model_of(run, saved, first)
    run = resume.inherit(run, model, first, is_own=False) if first else run
    run = defaults.for_model(run, model, first)
    defaults.refuse_faults(run, model)
    return run, model


def job_of(run: Run, model: models.Model) -> Job:
    """With the learning rate at its height."""
    with blame("moe"):
        model = model.balanced(**asdict(run.moe))
    optimizer = _optimizer(run.optimizer, run.optimizer.lr or 0.0)
    return Job(model, optimizer, run.precision, run.micro_batches, run.trainable, run.seed)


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

    def start(
        self, spec: fp.Spec, mesh: fp.Mesh, saved: checkpoint.Reader | None = None
    ) -> fp.State:
        """The state before step 1, or else one that is left for a checkpoint to fill."""
        job = job_of(self.run, self.model)
        return job._blank(spec, mesh, saved.dtypes("params.")) if saved else job.start(spec, mesh)

    @property
    def own_rows(self) -> int | None:
        """The `micro_batches` to build a rank's own rows for, if the model reads no others."""
        return None if self.model._needs_all_rows() else self.run.micro_batches

    @cached_property
    def step(self) -> Any:
        """`step(state, batch)` gives the next state, over the old one's memory, and metrics."""
        return fp.jit(self._step, fallback=True)

    @cached_property
    def evaluate(self) -> Callable[[Any, fp.Batch], tuple[Tensor, Any]]:
        """The mean cross-entropy of some weights on a batch that has targets, with no dropout."""
        mean = fp.evaluate(self.model.balanced(0.0).with_mtp(0.0).loss, self.run.micro_batches)
        return fp.jit(mean, donate=None, fallback=True)

    def _step(self, state: fp.State, batch: fp.Batch) -> tuple[fp.State, dict[str, Any]]:
        # The rate follows the run's steps, which count those that fp16 skipped.
        run, lr = self.run, self.run.optimizer.rate()(state.step + 1)
        job = replace(job_of(run, self.model), optimizer=_optimizer(run.optimizer, lr))
        after, outcome = job.step(state, batch)
        aux = outcome.aux if isinstance(outcome.aux, Mapping) else {}
        metrics = {
            "loss": aux.get("cross_entropy", outcome.loss),
            "grad_norm": where(skipped(after.opt_state), math.inf, outcome.norm),
            "lr": lr,
            "tokens": batch.targets,
        }
        metrics |= {
            name: aux[name] for name in ("balance_loss", "z_loss", "mtp_loss") if name in aux
        }
        if (load_LE := aux.get("expert_load")) is not None:
            metrics["expert_load"] = load_LE.amax(-1) / load_LE.double().mean(-1)
        if run.precision == "fp16":
            metrics |= {"loss_scale": state.opt_state.scale, "skipped": skipped(after.opt_state)}
        return after, metrics
