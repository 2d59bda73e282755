"""Whether a spec's numbers differ from one device's by rounding, or by a bug."""

import io
import json
import math
import os
import socket
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

import cloudpickle
import torch
from torch import Tensor

import fn_parallel as fp
from fn_parallel import InputError
from fn_parallel.core.errors import Failure
from fn_parallel.core.mesh import fit
from fn_parallel.core.trees import select
from fn_parallel.launch.ranks import available, launch
from fn_parallel.models.model import Model
from fn_parallel.models.precisions import PRECISIONS, default_precision
from fn_parallel.tools.verifying import against as library
from fn_parallel.tools.verifying import trial, verdict
from fn_parallel.tools.verifying.baseline import baseline
from fn_parallel.tools.verifying.hard_batches import Arrays, with_hard_ones
from fn_parallel.tools.verifying.trial import Step, Trial
from fn_parallel.tools.verifying.truth import Truth, in_float64
from fn_parallel.train.job import Job

BYTES = 96  # for each parameter: float64 weights, gradient and moments, before and after a step
HELD = 64  # for each that a rank of the fp64 pass computes with: those, and its copies in transit
SHOWN = 8

Status = Literal["passed", "failed", "unsupported", "not run"]


@dataclass(frozen=True)
class Report:
    """What `verify` found, the same on every rank. In a test: `assert report.passed, report`."""

    spec: str
    status: Status
    failures: list[str] = field(default_factory=list)  # pass by pass, worst first
    notes: list[str] = field(default_factory=list)
    # The candidate's error over the reference's: "loss", "norm", "gradient PATH", "update PATH".
    ratios: dict[str, float] = field(default_factory=dict)
    recipe: dict[str, list[str]] = field(default_factory=dict)  # such as "moments": ["float32@cpu"]
    mesh: dict[str, int] = field(default_factory=dict)  # as it ran
    noise: float | None = None  # the relative error of the reference's whole gradient
    # Such as {"bf16": "passed", "fp64": "failed"}. Ratios, recipe and noise are the first's.
    passes: dict[str, Status] = field(default_factory=dict)
    fp64_ratios: dict[str, float] = field(default_factory=dict)

    @property
    def passed(self) -> bool:
        """Whether the spec ran, and met every check."""
        return self.status == "passed"

    def __repr__(self) -> str:
        more = [f"and {len(self.failures) - SHOWN} more."] if self.failures[SHOWN:] else []
        lines = [*self.failures[:SHOWN], *more, *[f"Note: {note}" for note in self.notes]]
        passes = " ".join(f"The {name} pass {_ended(x)}." for name, x in self.passes.items())
        return "\n  ".join(filter(None, [f"{self.spec}: {self.status}", passes, *lines]))


def _ended(status: Status) -> str:
    return "was refused" if status == "unsupported" else status


def verify(
    job: Job,
    spec: fp.Spec,
    batches: Sequence[Tensor | Arrays],
    *,
    mesh: fp.Mesh | None = None,
    step: Step = Job.step,
    unused: str | Sequence[str] = (),
    against: Literal["transformers"] | None = None,
    cache: str | None = None,
    memory: int | None = None,
) -> Report:
    """Take a step on each batch in float64, then as the job says on one device, then under `spec`.

    It must pass in the job's precision and again in fp64, where rounding hides nothing. A batch is
    token ids, the arguments of `fp.data.batch`, or other arrays with rows first. With no `mesh`,
    ranks are started here. `step(job, state, batch)` is yours, to be run under the spec. `unused`
    declares leaves that may get no gradient. With `cache`, a text that changes whenever the job's
    code does, the one-device runs are kept. A model is narrowed to fit `memory` bytes.

    >>> job = tools.Job(model, optim.sgd(0.1), "fp64")
    >>> tools.verify(job, spec, [torch.arange(12).view(2, 6)], mesh=mesh).passed
    True
    """
    if against and job.reference:
        raise InputError("transformers has only the cross-entropy to compare with.")
    if against not in (None, "transformers"):
        raise InputError(f'the truth can come from "transformers", not from "{against}".')
    select(job.trainable, fp.leaves(job.model.params), "trainable")
    work = partial(_verify, job, spec, batches, step, unused, against, cache, memory)
    if mesh is not None:
        return work(mesh)
    ranks = spec.ranks_in(available([spec]))
    if ranks == 1 or "WORLD_SIZE" in os.environ:
        with fp.Mesh.open(spec.mesh) as mesh:
            return work(mesh)
    with tempfile.TemporaryDirectory() as scratch:
        file, packed = Path(scratch, "report.json"), io.BytesIO()
        _Pickler(packed).dump(work)
        if launch(
            partial(_deliver, packed.getvalue(), file), fp.Spec(mesh={**fit(spec.mesh, ranks)})
        ):
            raise Failure("a rank of verify failed, and its error is printed above.")
        return Report(**json.loads(file.read_text()))


class _Pickler(cloudpickle.Pickler):
    """For the ranks that are started here: closures by value, and every module by name."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType):  # torch has some of their own classes
            return import_module, (value.__name__,)
        return super().reducer_override(value)


def _deliver(work: bytes, file: Path, mesh: fp.Mesh) -> None:
    report = cloudpickle.loads(work)(mesh)
    if mesh.rank == 0:
        file.write_text(json.dumps(asdict(report)))


def _verify(
    job: Job,
    spec: fp.Spec,
    batches: Sequence[Tensor | Arrays],
    step: Step,
    unused: str | Sequence[str],
    against: str | None,
    cache: str | None,
    memory: int | None,
    mesh: fp.Mesh,
) -> Report:
    notes: list[str] = []
    try:
        job = replace(job, precision=job.precision or default_precision(mesh))
        job = _fitted(job, spec, mesh, memory, notes)
        if against:
            job = replace(job, model=library.comparable(job.model))
            notes.append("the truth is transformers', with no dropout and no balancing.")
        layouts = fp.leaves(job.model._layouts(spec, mesh, job.precision))
        declared, steps = (
            select(unused, layouts, "unused"),
            with_hard_ones(batches, job.micro_batches),
        )
        jobs = [job] if job.precision == "fp64" else [job, in_float64(job)]
        with baseline(jobs, spec, mesh, steps, against, cache) as (true, references):
            passes = {
                each.precision or "": _pass(each, step, spec, mesh, steps, true, reference)
                for each, reference in zip(jobs, references, strict=True)
            }
    except (InputError, Failure) as error:
        return replace(_stopped(spec, error), notes=notes)
    own, reference = passes[job.precision or ""], references[0]
    idle = [
        name.split(" ", 1) for name, x in verdict.pooled(reference, reference).items() if not x[2]
    ]
    if paths := [rest[0] for kind, *rest in idle if kind == "gradient" and rest[0] not in declared]:
        notes.append(f"trainable, but with no gradient in any step: {', '.join(paths)}.")
    notes += own.notes
    if mesh.size == 1:
        notes.append("the mesh has one rank, so nothing was split.")
    if len(steps) == len(batches):
        notes.append("hard batches are made only from token ids, so there were none.")
    statuses = {name: x.status for name, x in passes.items()}
    return replace(
        own,
        status=min(statuses.values(), key=["failed", "unsupported", "passed"].index),
        failures=[
            f"in the {name} pass, {text}" for name, x in passes.items() for text in x.failures
        ],
        notes=notes,
        passes=statuses,
        fp64_ratios=passes["fp64"].ratios,
    )


def _pass(
    job: Job,
    step: Step,
    spec: fp.Spec,
    mesh: fp.Mesh,
    steps: Sequence[Arrays],
    truth: Truth,
    reference: Trial,
) -> Report:
    """The candidate in one precision, held to the reference in the same."""
    attempt = partial(trial.run, job, step, steps=steps, truth=truth)
    try:
        candidate = attempt(spec, mesh)
        ratios, faults = mesh.exchange(verdict.judged(candidate, reference))[0]
        blamed = verdict.likely_axes(attempt, reference, spec, mesh) if faults else {}
    except (InputError, Failure) as error:
        return _stopped(spec, error)
    except Exception as error:
        error.add_note(f"This was in the {job.precision} pass of verify.")
        raise
    noise, failures = verdict.noise(reference, PRECISIONS[job.precision or ""])
    failures += [f"{text}. {verdict.where(name, blamed)}" for name, text in faults.items()]
    recipe: dict[str, list[str]] = {}
    for name, kinds in candidate.recipe.items():
        recipe[name.split()[0]] = sorted({*recipe.get(name.split()[0], []), *kinds})
    notes = [
        f"{candidate.rerouted} choices of experts were near-ties that rounding turned "
        f"({reference.rerouted} on one device). That is no bug; they followed the truth."
    ] * bool(candidate.rerouted)
    status: Status = "failed" if failures else "passed"
    return Report(spec.source, status, failures, notes, ratios, recipe, dict(mesh.shape), noise)


def _stopped(spec: fp.Spec, error: Exception) -> Report:
    status: Status = "unsupported" if isinstance(error, InputError) else "failed"
    return Report(spec.source, status, [str(error)])


def _size(model: Model) -> int:
    return sum(math.prod(param.sizes) for param in fp.leaves(model.params).values())


def _fits(model: Model, spec: fp.Spec, mesh: fp.Mesh, memory: int | None) -> bool:
    """Whether every host and GPU holds the truth, and then all its ranks of the fp64 pass."""
    host = device = socket.gethostname()
    room = {host: memory or os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")}
    if mesh.device.type == "cuda":
        gpu = torch.cuda.get_device_properties(mesh.device)
        device = str(gpu.uuid)
        room[device] = memory or gpu.total_memory
    layouts = fp.leaves(model._layouts(spec, mesh, "fp64")).values()
    held = HELD * sum(math.prod(layout.gathered.local_shape) for layout in layouts)
    own = Counter(dict.fromkeys([device] if spec.offload == "none" else room, held))
    whole = _size(model) if mesh.rank == 0 else 0
    own[host] += BYTES * whole  # the judge repeats each step there
    needs = sum(map(Counter, mesh.exchange(own)), Counter[str]())
    return all(mesh.exchange(all(max(needs[x], BYTES * whole) <= room[x] for x in room)))


def _fitted(job: Job, spec: fp.Spec, mesh: fp.Mesh, memory: int | None, notes: list[str]) -> Job:
    model: Any = job.model
    while not _fits(model, spec, mesh, memory):
        if (model := model._narrower()) is None:
            raise InputError("the model is too large to verify in float64. Give a smaller one.")
    if model is not job.model:
        notes.append(
            f"verified at a reduced size: {_size(model):,} fresh parameters of "
            f"{_size(job.model):,}, in the same leaves, with smaller widths."
        )
    return replace(job, model=model)
