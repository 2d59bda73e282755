"""The `verify` command."""

import math
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from itertools import islice
from typing import Any

import msgspec
from msgspec import structs

import fn_parallel as fp
from fn_parallel import InputError, tools
from fn_parallel.cli.tables import table
from fn_parallel.core import settings
from fn_parallel.core.errors import Failure
from fn_parallel.data.loading import schedule
from fn_parallel.data.pairs import Pairs
from fn_parallel.train import inputs, peers
from fn_parallel.train.run_file import Run
from fn_parallel.train.trainer import job_of, resolved

STEPS = 2  # of the run's own rows; the hard batches follow


def verify(
    run: Run, specs: Sequence[fp.Spec], longest: int, against: Any, as_json: bool, world: fp.Mesh
) -> None:
    """Each spec in turn, on as many of the world's ranks as it needs."""
    length, reports = min(longest, run.data.seq_len), []
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        with world.agree():
            run, model = resolved(run)
            job = job_of(run, model)
        peers.check_same(run, model, specs, world)
        batches = _batches(run, job, length, world)
    # What a user's file computes with cannot be known, so its runs on one device are not kept.
    keys = map(settings.dump, filter(None, (run.optimizer, run.moe, run.lora)))
    cache = None if run.code or run.objective else "".join(keys)
    for spec in specs:
        ranks, found = spec.ranks_in(world.size), None
        if ranks > world.size:
            found = tools.Report(
                spec.source, "not run", [f"it needs {ranks} ranks, of {world.size}."]
            )
        elif world.rank < ranks:
            # Left open after an error, or the peers' lost connections would be reported instead.
            mesh = fp.Mesh.open(spec.mesh, ranks=range(ranks))
            found = tools.verify(job, spec, batches, mesh=mesh, against=against, cache=cache)
            mesh.__exit__(None)
        report = tools.Report(**world.exchange(found and vars(found))[0])
        cut = [f"rows were cut to {length} tokens; --max-seq-len sets that."]
        reports.append(replace(report, notes=report.notes + cut * (length < run.data.seq_len)))
        if world.rank == 0 and not as_json and specs[1:]:
            print(reports[-1], flush=True)
    if world.rank == 0:
        print(_json(reports) if as_json else _text(reports), flush=True)
    world.exchange(None)
    if bad := [report for report in reports if not report.passed]:
        refused = len(reports) == 1 and bad[0].status != "failed"
        raise (InputError if refused else Failure)(
            f"{bad[0].spec}: {bad[0].status}: {bad[0].failures[0]}"
        )


def _batches(run: Run, job: tools.Job, length: int, world: fp.Mesh) -> list[dict[str, Any]]:
    """The run's first steps that have targets."""
    keys = run.data
    if length < keys.seq_len:
        keys = structs.replace(keys, seq_len=length, too_long="cut")
    dataset = inputs.load(keys, job.model, run.other_tokenizer, world, run.has_pairs)
    idle, seed = dataset.without_targets(), run.seed if run.data.shuffle else None
    early = islice(schedule(dataset, run.batch, seed), 100)
    if not (steps := [rows for rows in early if not idle.issuperset(rows)][:STEPS]):
        raise InputError(f"rows of {length} tokens have no targets. Raise --max-seq-len.")
    names = "input_ids", "labels", "positions", "real"
    taken = (dataset.take(rows) for rows in steps)
    if isinstance(dataset, Pairs) and keys.pack:  # either answer may be the chosen one here
        packing = dataset.packing_for(steps, run.batch)
        taken = (dataset.packed(rows, packing)[0] for rows in steps)
    return [dict(zip(names, arrays, strict=True)) for arrays in taken]


def _json(reports: list[tools.Report]) -> str:
    return msgspec.json.format(msgspec.json.encode(reports)).decode()


def _text(reports: list[tools.Report]) -> str:
    def worst(ratios: dict[str, float], kind: str = "") -> str:
        found = [x for name, x in ratios.items() if name.startswith(kind)]
        return format(max(found), ".2f" if max(found) < 1000 else ".1e") if found else ""

    def result(report: tools.Report) -> str:
        failed = [name for name, status in report.passes.items() if status == "failed"]
        return f"failed in {' and '.join(failed)}" if failed else report.status

    kinds = "loss", "norm", "gradient", "update"
    rows = [
        (
            x.spec,
            math.prod(x.mesh.values()) if x.mesh else "",
            result(x),
            *[worst(x.ratios, k) for k in kinds],
            worst(x.fp64_ratios),
        )
        for x in reports
    ]
    lines = [] if reports[1:] else [str(reports[0])]
    if not reports[1:] and reports[0].recipe:
        kept = [f"{what} {' and '.join(how)}" for what, how in reports[0].recipe.items()]
        lines.append(f"  Recipe: {', '.join(kept)}.")
        lines.append(f"  One device's gradient is off by {reports[0].noise:.2g} of its norm.")
    about = (
        "Each number is the worst leaf's error as a multiple of one device's. Rounding gives 1.\n"
        "The last column is the worst of all four in the fp64 pass."
    )
    headings = ["spec", "ranks", "result", *kinds, "fp64"]
    return "\n".join([*lines, "", table(headings, rows), about])
