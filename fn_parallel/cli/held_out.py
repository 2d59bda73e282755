"""The loss on a run's `eval` data."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import fn_parallel as fp
from fn_parallel import InputError
from fn_parallel.cli import data
from fn_parallel.cli.step import Trainer


def evaluator(trainer: Trainer, spec: fp.Spec, mesh: fp.Mesh) -> Callable[[Any], float] | None:
    """A function of the weights: the mean loss over the held-out targets, each counted once."""
    run = trainer.run
    if run.eval is None:
        return None
    dataset = data.load(run.eval.data(run.data), trainer.model, run.tokenizer, mesh)
    rows = range(len(dataset))[: run.eval.rows]
    if mesh.rank == 0:
        for note in data.notes(dataset):
            print(f"Note: in the eval data, {note}", file=sys.stderr)

    def batches() -> Iterator[fp.Batch]:
        for first in rows[:: run.batch]:
            ids, *rest = dataset.take(list(rows[first : first + run.batch]))
            if (batch := fp.data.batch(ids, spec, mesh, *rest)).targets:
                yield batch

    def evaluate(params: Any) -> float:
        means = [(trainer.evaluate(params, batch), batch.targets or 0) for batch in batches()]
        return sum(float(mean) * count for mean, count in means) / sum(n for _, n in means)

    if next(batches(), None) is None:
        raise InputError("eval: its rows have no targets. Give other data, or raise eval.rows.")
    return evaluate
