"""Whether a spec's numbers differ from one device's by rounding, or by a bug."""

import io
import json
import math
import os
import tempfile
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
from fn_parallel.models.model import PRECISIONS, default_precision
from fn_parallel.tools import against as library
from fn_parallel.tools import trial, verdict
from fn_parallel.tools.baseline import baseline
from fn_parallel.tools.hard import Arrays, with_hard_ones
from fn_parallel.tools.job import Job
from fn_parallel.tools.launch import available, launch
from fn_parallel.tools.trial import Step

BYTES = 96  # for each parameter: float64 weights, gradient and moments, before and after a step
SHOWN = 8


@dataclass(frozen=True)
class Report:
    """What `verify` found, the same on every rank. In a test: `assert report.passed, report`."""

    spec: str
    status: Literal["passed", "failed", "unsupported", "not run"]
    failures: list[str] = field(default_factory=list)  # worst first
    notes: list[str] = field(default_factory=list)
    # The candidate's error over the reference's: "loss", "norm", "gradient PATH", "update PATH".
    ratios: dict[str, float] = field(default_factory=dict)
    recipe: dict[str, list[str]] = field(default_factory=dict)  # such as "moments": ["float32@cpu"]
    mesh: dict[str, int] = field(default_factory=dict)  # as it ran
    noise: float | None = None  # the relative error of the reference's whole gradient

    @property
    def passed(self) -> bool:
        """Whether the spec ran, and met every check."""
        return self.status == "passed"

    def __repr__(self) -> str:
        more = [f"and {len(self.failures) - SHOWN} more."] if self.failures[SHOWN:] else []
        lines = [*self.failures[:SHOWN], *more, *[f"Note: {note}" for note in self.notes]]
        return "\n  ".join([f"{self.spec}: {self.status}", *lines])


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

    A batch is token ids, the arguments of `fp.data.batch`, or other arrays with rows first. With
    no `mesh`, ranks are started here. `step(job, state, batch)` is yours, to be run under the spec.
    `unused` declares leaves that may get no gradient. With `cache`, a text that changes whenever
    the job's code does, the one-device runs are kept. A model is narrowed to fit `memory` bytes.
    """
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
        job = _fitted(job, mesh.exchange(memory or _memory(mesh.device))[0], notes)
        if against:
            job = replace(job, model=library.comparable(job.model))
            notes.append("the truth is transformers', with no dropout and no balancing.")
        layouts = fp.leaves(job.model._layouts(spec, mesh, job.precision))
        declared, steps = (
            select(unused, layouts, "unused"),
            with_hard_ones(batches, job.micro_batches),
        )
        with baseline(job, spec, mesh, steps, against, cache) as (true, reference):
            attempt = partial(trial.run, job, step, steps=steps, truth=true)
            candidate = attempt(spec, mesh)
            ratios, faults = mesh.exchange(verdict.judged(candidate, reference))[0]
            blamed = verdict.likely_axes(attempt, reference, spec, mesh) if faults else {}
    except (InputError, Failure) as error:
        refused = isinstance(error, InputError)
        return Report(spec.source, "unsupported" if refused else "failed", [str(error)], notes)
    idle = [
        name.split(" ", 1) for name, x in verdict.pooled(reference, reference).items() if not x[2]
    ]
    if paths := [rest[0] for kind, *rest in idle if kind == "gradient" and rest[0] not in declared]:
        notes.append(f"trainable, but with no gradient in any step: {', '.join(paths)}.")
    if candidate.rerouted:
        notes.append(
            f"{candidate.rerouted} choices of experts were near-ties that rounding turned "
            f"({reference.rerouted} on one device). That is no bug; they followed the truth."
        )
    if mesh.size == 1:
        notes.append("the mesh has one rank, so nothing was split.")
    if len(steps) == len(batches):
        notes.append("hard batches are made only from token ids, so there were none.")
    noise, failures = verdict.noise(reference, PRECISIONS[job.precision or ""])
    failures += [f"{text}. {verdict.where(name, blamed)}" for name, text in faults.items()]
    recipe: dict[str, list[str]] = {}
    for name, kinds in candidate.recipe.items():
        recipe[name.split()[0]] = sorted({*recipe.get(name.split()[0], []), *kinds})
    status: Any = "failed" if failures else "passed"
    return Report(spec.source, status, failures, notes, ratios, recipe, dict(mesh.shape), noise)


def _memory(device: torch.device) -> int:
    host = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min(host, torch.cuda.mem_get_info(device)[1]) if device.type == "cuda" else host


def _fitted(job: Job, memory: int, notes: list[str]) -> Job:
    def size(model: Any) -> int:
        dims = (param.dims for param in fp.leaves(model.params).values())
        return sum(math.prod(dim.size * dim.unit for dim in shape) for shape in dims)

    model: Any = job.model
    while size(model) * BYTES > memory:
        if (model := model._narrower()) is None:
            raise InputError(
                "the model is too large for one device in float64. Give a smaller one."
            )
    if model is not job.model:
        notes.append(
            f"verified at a reduced size: {size(model):,} fresh parameters of {size(job.model):,}, "
            "in the same leaves, with smaller widths."
        )
    return replace(job, model=model)
