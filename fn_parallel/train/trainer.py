"""A run's model and its step, made through the public API as a user would."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from msgspec import structs
from torch import Tensor

import fn_parallel as fp
from fn_parallel import models
from fn_parallel.core.batch import Held
from fn_parallel.core.numbers import where
from fn_parallel.core.settings import blame
from fn_parallel.data.loading import batch_of
from fn_parallel.data.pairs import Longest, Pairs
from fn_parallel.data.tokenizer import Tokenizer
from fn_parallel.models.low_rank import Lora
from fn_parallel.models.precisions import default_precision
from fn_parallel.optim.schedules import Schedule
from fn_parallel.storage import checkpoint
from fn_parallel.train import defaults, new_tokens, optimizers, own_model, resume, run_file
from fn_parallel.train.job import Job, skipped
from fn_parallel.train.references import Distill, Dpo
from fn_parallel.train.run_file import Run

# The loop's own names in a line of metrics.
TAKEN = {"step", "loss", "grad_norm", "lr", "tokens", "seconds", "skipped", "loss_scale", "tflops"}
TAKEN |= {"eval_loss", "eval_loss_before", "expert_room"}
TAKEN |= {"tokens_per_second", "real_tokens_per_second"}
LONG_ROW = 4096  # tokens of packed pairs, with which little is left over
MOST_LOGGED = 1024  # numbers in one tensor of a loss's aux


def model_of(run: Run, saved: Path | None = None, first: Run | None = None) -> models.Model:
    """The run's model: from a checkpoint of the `first` run if that had the same, but for code."""
    is_same = first and not resume.other_model_keys(run, first)
    if saved and is_same and not run.model.endswith(".py"):
        return _with_mtp(models.from_pretrained(saved), run)
    model = own_model.named(run.model, run.seed, run.revision, run.config)
    with blame("new_tokens"):
        model = new_tokens.added(model, run.new_tokens, run.tokenizer) if run.new_tokens else model
    model = _with_mtp(model, run)
    if saved and not run.model.endswith(".py"):
        model = _with_source_of(model, models.from_pretrained(saved))
    with blame("lora"):
        return models.lora(model, **structs.asdict(run.lora)) if run.lora else model


def _with_source_of(model: models.Model, stored: models.Model) -> models.Model:
    """A checkpoint's weights go with its own towers, and its adapters with its own base."""
    if isinstance(model, Lora):
        return replace(model, _base=_with_source_of(model._base, stored), _carried=stored._carried)
    source = stored._base if isinstance(stored, Lora) else stored
    return replace(model, _origin=source._origin, _carried=stored._carried)


def for_launch(run: Run, saved: resume.Saved | None, mesh: fp.Mesh) -> tuple[Run, models.Model]:
    """The run with nothing left to the machine or the model, and that model."""
    model = model_of(run, saved.folder, saved.run) if saved else model_of(run)
    run = resume.inherit(run, model, saved.run, saved.is_own) if saved else run
    run = defaults.for_model(run, model, saved.run if saved else None)
    return structs.replace(run, precision=run.precision or default_precision(mesh)), model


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
        model = model.balanced(**structs.asdict(run.moe))
    objective, reference = run.objective, None
    with blame("objective"):
        if isinstance(objective, str):
            model = model.with_objective(own_model.function(objective, "objective"))
        elif objective:
            reference = _reference(run, objective, model)
    lr = run.optimizer.lr or 0.0
    optimizer = optimizers.of(run.optimizer, optimizers.own(run.optimizer, lambda _: lr), lr)
    return Job(
        model, optimizer, run.precision, run.micro_batches, run.trainable, run.seed, reference
    )


def _reference(
    run: Run, keys: run_file.Dpo | run_file.Distill, model: models.Model
) -> Dpo | Distill:
    model.with_objective(lambda *_: (torch.zeros(()), 0, None))  # which some models refuse
    if isinstance(keys, run_file.Dpo):
        return Dpo(keys.beta, adapters_off=bool(run.lora))
    found = Distill(models.from_pretrained(keys.teacher), keys.temperature, keys.weight)
    found.check(model, Tokenizer(run.other_tokenizer or model._folder), run.new_tokens)
    return found


@dataclass(frozen=True)
class Trainer:
    run: Run  # as resolved
    model: models.Model

    def start(
        self, spec: fp.Spec, mesh: fp.Mesh, saved: checkpoint.Reader | None = None
    ) -> fp.State:
        """The state before step 1, or else one that is left for a checkpoint to fill."""
        return (
            self.job._blank(spec, mesh, saved.dtypes("")) if saved else self.job.start(spec, mesh)
        )

    @cached_property
    def job(self) -> Job:
        return job_of(self.run, self.model)

    def batches(
        self, dataset: fp.data.Dataset, spec: fp.Spec, mesh: fp.Mesh, usual: Iterable[Sequence[int]]
    ) -> Callable[[Sequence[int]], fp.Batch]:
        """Makes a batch from its rows' numbers. Pairs get shapes that suit the `usual` steps."""
        run, packing, ranks = self.run, None, spec.row_axes(mesh).size
        if isinstance(dataset, Pairs) and run.data.pack:
            packing = dataset.packing_for(usual, run.batch, *self._room_for_pairs(ranks, mesh))
        # A rank builds only its own rows, if the model reads no others.
        parts = None if self.model._needs_all_rows() or run.objective else run.micro_batches
        return lambda rows: batch_of(dataset, rows, spec, mesh, parts, packing)

    def _room_for_pairs(self, ranks: int, mesh: fp.Mesh) -> tuple[int, Longest | None]:
        """The ranks that packing deals rows to, and any longest row that it may choose.

        Longer rows fill more evenly, and cost no more where attention skips other documents.
        """
        run = self.run
        if run.moe.balance:  # which depends on the packing, so that must not depend on the spec
            return 1, None
        if run.model.endswith(".py") or not self.model._is_built_in():  # it may need `seq_len`
            return ranks, None
        if not _skips_documents(run, mesh):
            return ranks, lambda _: run.data.seq_len
        return ranks, partial(_longest_row, run, ranks)

    @cached_property
    def step(self) -> Any:
        """`step(state, batch)` gives the next state, over the old one's memory, and metrics."""
        o = self.run.optimizer
        own = optimizers.own(o, partial(_rate_of_update, o.rate(), sorted({*self.run.skip_steps})))
        return fp.jit(partial(_step, self.job, self.run, own), fallback=True)

    @cached_property
    def evaluate(self) -> Callable[[Any, fp.Batch], tuple[Tensor, Any]]:
        """A state's mean loss on a batch that has targets, and what that is the mean over.

        It has no dropout, no balancing and no multi-token prediction.
        """
        plain = replace(self.job, model=self.job.model.balanced(0.0).with_mtp(0.0))
        run = fp.jit(partial(_mean_and_count, plain, self.run), donate=None, fallback=True)
        # The step's number would be one more input, and the optimizer's state many.
        return lambda state, batch: run(state._replace(opt_state=(), step=0), batch)


def _rate_of_update(rate: Schedule, skipped_steps: list[int], update: Any) -> Any:
    """A user's optimizer counts its updates, and the schedule counts skipped steps too."""
    for step in skipped_steps:
        update = where(update >= step, update + 1, update)
    return rate(update)


def _skips_documents(run: Run, mesh: fp.Mesh) -> bool:
    return mesh.device.type == "cuda" and run.precision not in ("fp32", "fp64")


def _share(run: Run, ranks: int, groups: int) -> int:
    """The most of a step's groups of rows that one rank has in a micro-batch."""
    return math.ceil(Held.of(groups, run.micro_batches).size / ranks)


def _tokens_of_rank(run: Run, ranks: int) -> int:
    """In its chosen answers' rows of a micro-batch, were the pairs not packed."""
    return _share(run, ranks, run.batch) * run.data.seq_len


def _longest_row(run: Run, ranks: int, groups: int) -> int:
    """That needs no more micro-batches than the run has, and no more tokens in one."""
    most = _tokens_of_rank(run, ranks) // _share(run, ranks, groups)
    return max(run.data.seq_len, min(LONG_ROW, most))


def _for_rows(job: Job, run: Run, batch: fp.Batch) -> Job:
    """Packed pairs take fewer tokens, and so fewer micro-batches of no more."""
    if job._group == 1:
        return job
    ranks, length = batch.axes.size, batch.arrays["tokens"].shape[1]
    groups = Held.of(run.batch, run.micro_batches).size
    if length > run.data.seq_len:
        groups = ranks * (_tokens_of_rank(run, ranks) // length)
    return replace(job, micro_batches=math.ceil(len(batch) / job._group / groups))


def _mean_and_count(job: Job, run: Run, state: fp.State, batch: fp.Batch) -> tuple[Tensor, Any]:
    job = _for_rows(job, run, batch)
    if objective := job.model._objective:
        job = replace(job, model=job.model._with(objective.reporting_count()))
    loss, batch = job._loss(state, batch)
    mean, aux = fp.evaluate(loss, job.micro_batches)(state.params, batch)
    if objective:
        return mean, aux["count"]
    return mean, Dpo.count(batch) if job._group > 1 else batch.targets


def _step(
    job: Job, run: Run, own: Any, state: fp.State, batch: fp.Batch
) -> tuple[fp.State, dict[str, Any]]:
    job, o = _for_rows(job, run, batch), run.optimizer
    # The rate follows the run's steps, which count those that were skipped.
    lr = o.rate()(state.step + 1)
    after, outcome = replace(job, optimizer=optimizers.of(o, own, lr)).step(state, batch)
    aux = fp.leaves(outcome.aux) if isinstance(outcome.aux, Mapping) else {"aux": outcome.aux}
    main = "objective" if job.model._objective or job.reference else "cross_entropy"
    has_terms = "balance_loss" in aux or "mtp_loss" in aux or main == "cross_entropy"
    metrics = {
        "loss": aux.pop(main, outcome.loss) if has_terms else outcome.loss,
        "grad_norm": where(skipped(after.opt_state), math.inf, outcome.norm),
        "lr": lr,
        "tokens": batch.targets,
    }
    if (load_LE := aux.pop("expert_load", None)) is not None:
        metrics["expert_load"] = load_LE.amax(-1) / load_LE.double().mean(-1)
    if job.precision == "fp16":
        metrics |= {"loss_scale": state.opt_state.scale, "skipped": skipped(after.opt_state)}
    numbers = {n: x for n, x in aux.items() if isinstance(x, Tensor) and x.numel() <= MOST_LOGGED}
    return after, metrics | {f"aux.{n}" if n in TAKEN else n: x for n, x in numbers.items()}
