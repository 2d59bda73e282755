"""The runs on one device that a spec is held to, and the key under which they are kept."""

import hashlib
import re
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec
import torch

import fn_parallel as fp
from fn_parallel import InputError, models, optim
from fn_parallel.core.errors import Failure
from fn_parallel.data import cache as store
from fn_parallel.tools.verifying import against as library
from fn_parallel.tools.verifying import checks, trial, truth
from fn_parallel.tools.verifying.hard_batches import Arrays
from fn_parallel.tools.verifying.trial import Trial
from fn_parallel.tools.verifying.truth import ALONE, Truth
from fn_parallel.train.job import Job


@contextmanager
def baseline(
    jobs: Sequence[Job],
    spec: fp.Spec,
    mesh: fp.Mesh,
    steps: Sequence[Arrays],
    against: str | None,
    cache: str | None,
) -> Iterator[tuple[Truth, list[Trial]]]:
    """The first job's truth and each job's reference, which the first rank makes in turn."""
    job, precision = jobs[0], jobs[0].precision or ""
    folders: list[Path] = []
    found: list[dict[str, Any]] = []
    alone = fp.Mesh({"one": 1}, device=mesh.device)

    def make_truth(folder: Path) -> dict[str, Any]:
        other = library.transformers_outcome if against else None
        try:
            truth.record(job, steps, mesh.device, folder, other)
        except torch.OutOfMemoryError:
            raise InputError(
                "a step in float64 does not fit on one device. Lower batch or --max-seq-len."
            ) from None
        except (RuntimeError, TypeError, AssertionError) as error:
            if isinstance(error, Failure) or not re.search("(?i)double|float64", str(error)):
                raise
            raise InputError(
                "the model cannot run in float64, which every verdict needs. Give it a plain "
                f"torch path for that type: {error}"
            ) from None
        return {}

    def make_reference(job: Job, _: Path) -> dict[str, Any]:
        offloaded = msgspec.structs.replace(ALONE, offload=spec.offload)
        true = Truth(folders[0], precision)
        return asdict(trial.run(job, Job.step, offloaded, alone, steps, true))

    try:
        with mesh.agree():
            if mesh.rank == 0:
                key = uuid.uuid4().hex if cache is None else _key(job, steps, alone, against, cache)
                folders.append(store.entry("truth", key, make_truth)[0])
                for each in jobs:
                    own = [key, each.precision, spec.offload]
                    folder, facts = store.entry("reference", own, partial(make_reference, each))
                    folders.append(folder)
                    found.append(facts)
        references = [Trial(**facts) for facts in mesh.exchange(found)[0]]
        yield Truth(folders[0] if folders else None, precision), references
    finally:
        for folder in folders if cache is None else ():
            shutil.rmtree(folder)
            folder.with_suffix(".lock").unlink()


def _key(job: Job, steps: Sequence[Arrays], alone: fp.Mesh, against: str | None, code: str) -> Any:
    roots, device = [*fp.__path__, *models.__path__, *optim.__path__], alone.device
    code_files = sorted(file.read_bytes() for root in roots for file in Path(root).rglob("*.py"))
    source = hashlib.sha256(b"".join(dict.fromkeys(code_files))).hexdigest()
    data = checks.bits(
        [job.model.load(ALONE, alone, "fp64", job.seed), list(map(dict, steps))], alone
    )
    shapes = [[name, list(x.shape)] for arrays in steps for name, x in arrays.items()]
    machine = (
        torch.cuda.get_device_name(device) if device.type == "cuda" else torch.get_num_threads()
    )
    settings = [job.precision, job.micro_batches, job.trainable, job.seed]
    libraries = [torch.__version__, against and version(against)]
    return [code, source, libraries, machine, settings, job.model.hf_config, data, shapes]
