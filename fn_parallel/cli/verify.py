"""The `verify` command."""

import hashlib
import sys
import sysconfig
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
from msgspec import structs

import fn_parallel as fp
from fn_parallel import InputError, tools
from fn_parallel.cli import data
from fn_parallel.cli.run import Run
from fn_parallel.cli.step import job_of, model_of
from fn_parallel.cli.tables import table
from fn_parallel.core import settings
from fn_parallel.core.errors import Failure
from fn_parallel.io.data import schedule

STEPS = 2  # of the run's own rows; the hard batches follow


def verify(
    run: Run, specs: Sequence[fp.Spec], longest: int, against: Any, as_json: bool, world: fp.Mesh
) -> None:
    """Each spec in turn, on as many of the world's ranks as it needs."""
    with world.agree():
        job = job_of(run, model_of(run))
    length = min(longest, run.data.seq_len)
    dataset = data.load(structs.replace(run.data, seq_len=length), job.model, run.tokenizer, world)
    steps = islice(schedule(dataset, run.batch, run.seed if run.data.shuffle else None), STEPS)
    names = "input_ids", "labels", "positions", "real"
    batches = [dict(zip(names, dataset.take(rows), strict=True)) for rows in steps]
    reports = []
    for spec in specs:
        spread = world.size // spec.min_ranks if "auto" in spec.mesh.values() else 1
        ranks, found = spec.min_ranks * max(1, spread), None
        if ranks > world.size:
            found = tools.Report(
                spec.source, "not run", [f"it needs {ranks} ranks, of {world.size}."]
            )
        elif world.rank < ranks:
            with fp.Mesh.open(spec.mesh, ranks=range(ranks)) as mesh:
                found = tools.verify(
                    job, spec, batches, mesh=mesh, against=against, cache=_code(run)
                )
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


def _code(run: Run) -> str:
    """All that a job from a run file computes with, beside this package and its weights."""
    keys = run.optimizer, run.moe, run.lora or run.moe
    installed = tuple(sysconfig.get_paths().values())
    files = [getattr(module, "__file__", None) or "" for module in list(sys.modules.values())]
    own = [Path(f) for f in sorted(files) if f.endswith(".py") and not f.startswith(installed)]
    sources = [f.read_bytes() for f in own if f.is_file()] if run.model.endswith(".py") else []
    return "".join(map(settings.dump, keys)) + hashlib.sha256(b"".join(sources)).hexdigest()


def _json(reports: list[tools.Report]) -> str:
    return msgspec.json.format(msgspec.json.encode(reports)).decode()


def _text(reports: list[tools.Report]) -> str:
    def worst(report: tools.Report, kind: str) -> str:
        ratios = [x for name, x in report.ratios.items() if name.startswith(kind)]
        return f"{max(ratios):.2f}" if ratios else ""

    kinds = "loss", "norm", "gradient", "update"
    rows = [(x.spec, x.status, *[worst(x, kind) for kind in kinds]) for x in reports]
    lines = [] if reports[1:] else [str(reports[0])]
    if not reports[1:] and reports[0].recipe:
        kept = [f"{what} {' and '.join(how)}" for what, how in reports[0].recipe.items()]
        lines.append(f"  Recipe: {', '.join(kept)}.")
    about = "Errors against float64, over one device's; of leaves, the worst. Rounding gives 1."
    return "\n".join([*lines, "", table(["spec", "result", *kinds], rows), about])
