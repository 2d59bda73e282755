"""The loss on a run's `eval` data."""

import filecmp
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import fn_parallel as fp
from fn_parallel import InputError
from fn_parallel.core.settings import blame
from fn_parallel.data.loading import listed
from fn_parallel.data.overlap import shared_fraction
from fn_parallel.data.shapes import KEYS
from fn_parallel.data.sources import File, files
from fn_parallel.launch import pulse
from fn_parallel.train import inputs
from fn_parallel.train.run_file import Run
from fn_parallel.train.trainer import Trainer


def check_apart(run: Run) -> None:
    """Refuse held-out files that are trained on, under any name."""
    if run.eval is None:
        return
    trained = defaultdict(list)
    for file in (file for source in listed(run.data.path) for file in files(source)):
        trained[file.path.stat().st_size].append(file)
    for held in (file for source in listed(run.eval.path) for file in files(source)):
        for file in trained[held.path.stat().st_size]:
            with blame(held.path):
                apart = file.field != held.field and not {file.field, held.field} <= {None, *KEYS}
                if not apart and (file.path.samefile(held.path) or _equal(file, held)):
                    raise InputError(
                        f"it is in eval.path, and data.path has it too, as {file.path}. Its loss "
                        "would not be held out. Leave it out of one of them."
                    )


def _equal(one: File, other: File) -> bool:
    pairs = zip(one.parts, other.parts, strict=False)
    return bool(one.path.stat().st_size) and all(filecmp.cmp(*x, shallow=False) for x in pairs)


def _check_records(held: fp.data.Dataset, trained: fp.data.Dataset) -> None:
    """A few records are in both by chance. Most are so only by mistake."""
    share = shared_fraction(held, trained)
    found = f"{100 * share:.3g}% of the records in eval.path are in data.path too"
    if share > 0.5:
        raise InputError(f"{found}, so its loss would not be held out. Take them out of data.path.")
    if share:
        print(f"Note: {found}.", file=sys.stderr)


class Evaluator(NamedTuple):
    loss: Callable[[fp.State], float]  # the mean over the held-out data, all of it counted once
    fingerprint: str  # of the rows that it is over


def evaluator(
    trainer: Trainer, spec: fp.Spec, mesh: fp.Mesh, trained: fp.data.Dataset | None = None
) -> Evaluator | None:
    """Any `trained` data is searched for the held-out records."""
    run = trainer.run
    if run.eval is None:
        return None
    with blame("eval.path"):
        dataset = inputs.load(
            run.eval.data(run.data), trainer.model, run.other_tokenizer, mesh, run.has_pairs
        )
    with mesh.agree():
        if trained and mesh.rank == 0:
            _check_records(dataset, trained)
    rows = range(len(dataset))[: run.eval.rows]
    if mesh.rank == 0:
        for note in inputs.notes(dataset):
            print(f"Note: in the eval data, {note}", file=sys.stderr)

    steps = [rows[first : first + run.batch] for first in rows[:: run.batch]]
    batch_of = trainer.batches(dataset, spec, mesh, steps)

    def batches() -> Iterator[fp.Batch]:
        for some in steps:
            pulse.moved()
            if (batch := batch_of(some)).targets:
                yield batch

    def evaluate(state: fp.State) -> float:
        means = [[*map(float, x)] for x in [trainer.evaluate(state, x) for x in batches()]]
        total, count = sum(mean * n for mean, n in means if n), sum(n for _, n in means)
        return total / count if count else math.nan

    if next(batches(), None) is None:
        raise InputError("eval: its rows have no targets. Give other data, or raise eval.rows.")
    return Evaluator(evaluate, f"{dataset.fingerprint} {len(rows)}")
