"""The `plan` command."""

import re
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import humanfriendly
import msgspec
from rich.console import Console
from rich.progress import Progress

import fn_parallel as fp
from fn_parallel import InputError, tools
from fn_parallel.cli.tables import table
from fn_parallel.core import settings
from fn_parallel.core.errors import printable
from fn_parallel.core.room import FIRST
from fn_parallel.tools.planning import searching
from fn_parallel.tools.planning.costs import Flow
from fn_parallel.train.run_file import Run
from fn_parallel.train.trainer import job_of, resolved

ROOM = (
    "Split experts have room for {:g} times an even routing's tokens. A run takes more if it needs "
    "it: see its expert_room metric, and plan that with --expert-room."
)


def plan(
    run: Run, spec: fp.Spec, gpus: int | None, room: float | None, write: Path | None, as_json: bool
) -> None:
    rows = run.rows, run.data.seq_len
    planned = tools.plan(_job(run), spec, rows, gpus=gpus, expert_room=room or FIRST)
    if room and planned.expert_room is None:
        raise InputError("--expert-room has no effect: this spec has no buffers for split experts.")
    _write(planned.spec, write)
    print(_json(planned) if as_json else _text(planned))


def search(run: Run, gpus: int, memory: str, write: Path | None, as_json: bool) -> None:
    try:
        room = humanfriendly.parse_size(memory)
    except humanfriendly.InvalidSize:
        room = 0
    if room < 10**6:  # a number with no unit would be bytes
        raise InputError(f'--memory "{memory}" is not a size such as 80GiB or 141GB.')
    job = _job(run)
    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("Planning each mesh", total=1)
        shape = run.rows, run.data.seq_len
        fitting = tools.search(job, shape, gpus, room, lambda x: bar.update(task, completed=x))
    if not fitting:
        raise InputError(
            f"no spec fits {gpus} GPUs of {memory}. Use more GPUs, or raise micro_batches."
        )
    _write(fitting[0][1].spec, write)
    rows = [
        {"seconds": seconds, "peak": x.ranks[0].peak, "spec": _brief(x.spec)}
        for seconds, x in fitting
    ]
    if as_json:
        return print(_json(rows))
    lines = [(f"{x['seconds']:.3g}", _size(x["peak"]), _flow_style(x["spec"])) for x in rows]
    print(table(["s a step", "peak", "spec"], lines))
    print(
        f"\nAssumed: {searching.FLOPS / 1e12:.0f} TFLOP/s, {searching.INSIDE / 1e9:.0f} GB/s "
        f"within a node of {searching.NODE} and {searching.BETWEEN / 1e9:.0f} GB/s between, and "
        f"{searching.HEADROOM:.0%} of the memory to use."
    )


def _job(run: Run) -> tools.Job:
    with redirect_stdout(sys.stderr):  # a user's file may print, and the output may be JSON
        return job_of(*resolved(run))


def _write(spec: fp.Spec, file: Path | None) -> None:
    if file:
        with settings.blame(file), file.open("x", encoding="utf-8") as out:
            out.write(settings.dump(spec))


def _brief(spec: fp.Spec) -> dict[str, Any]:
    keys = msgspec.to_builtins(spec) | {"leaves": None, "zero": {"stage": spec.zero.stage}}
    keys["pipeline"] = spec.pipeline and {"axis": spec.pipeline.axis}
    return {key: value for key, value in keys.items() if value and value != "none"}


def _flow_style(value: Any) -> str:
    return str(value).replace("'", "")


def _json(value: Any) -> str:
    return msgspec.json.format(msgspec.json.encode(value)).decode()


def _text(planned: tools.Plan) -> str:
    worst, mesh = planned.ranks[0], _flow_style(planned.spec.mesh)
    alike: dict[tuple[Any, ...], list[str]] = {}
    for path, x in planned.leaves.items():
        shown = " x ".join(map(str, x.shape)), x.split or "", x.replicated, x.stored, x.copies
        row = re.sub(r"\.\d+\.", ".*.", path), *map(_flow_style, shown), f"{x.norm_weight:.3g}"
        alike.setdefault(row, []).append(path)
    leaves = [
        (paths[0] if len(paths) == 1 else f"{name} ({len(paths)})", _stages(planned, paths), *rest)
        for (name, *rest), paths in alike.items()
    ]
    memory = [*worst.memory.items(), ("peak", worst.peak), ("on the host", worst.host)]
    busiest: dict[str, list[Flow]] = {}
    for cost in planned.ranks:
        for axes in {flow.axes for flow in cost.traffic}:
            own = [flow for flow in cost.traffic if flow.axes == axes]
            busiest[axes] = max(own, busiest.get(axes, []), key=lambda f: sum(x.bytes for x in f))
    flows = [x for axes in sorted(busiest) for x in busiest[axes]]
    carries = {"model": "activations", "state": "weights, gradients"}
    traffic = [(x.axes, x.collective, carries[x.lane], x.calls, _size(x.bytes)) for x in flows]
    headings = "leaf", "stage", "shape", "split", "replicated", "stored", "copies", "norm weight"
    return "\n\n".join(
        [
            f"Mesh {mesh}, in {planned.precision} on GPUs.",
            *(f"Note: {printable(note)}" for note in planned.notes),
            table(headings, leaves),
            f"Memory at the peak of rank {worst.rank}, the worst, on stage {worst.stage}:",
            table(["for", "size"], [(name, _size(size)) for name, size in memory]),
            *([ROOM.format(planned.expert_room)] if planned.expert_room else []),
            "What a rank sends in a step, on the stage that sends most:"
            if flows
            else "No traffic.",
            *[table(["axes", "collective", "of", "calls", "sent"], traffic)] * bool(flows),
        ]
    )


def _stages(planned: tools.Plan, paths: list[str]) -> str:
    stages = sorted({stage for path in paths for stage in planned.leaves[path].stages})
    is_run = len(stages) > 2 and stages[-1] - stages[0] < len(stages)
    return f"{stages[0]} to {stages[-1]}" if is_run else ", ".join(map(str, stages))


def _size(size: Any) -> str:
    return humanfriendly.format_size(int(size), keep_width=True, binary=True)
