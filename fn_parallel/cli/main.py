"""The command line."""

import atexit
import gc
import importlib.metadata
import os
import sys
import time
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import replace

from fn_parallel import InputError, Spec
from fn_parallel.cli import plan as planning
from fn_parallel.cli.generate import generate as generate_text
from fn_parallel.cli.verify import verify as verify_run
from fn_parallel.data import cache
from fn_parallel.launch import failure
from fn_parallel.launch.ranks import available, launch
from fn_parallel.train import demo, inputs, run_file, stop
from fn_parallel.train.command import Command
from fn_parallel.train.evaluation import evaluate as evaluate_run
from fn_parallel.train.export import export as export_run
from fn_parallel.train.held_out import check_apart
from fn_parallel.train.launching import EVERYWHERE, require, require_for
from fn_parallel.train.start import train as train_run
from fn_parallel.train.trainer import resolved

gc.freeze()  # or every full collection walks all that torch has imported
atexit.register(gc.unfreeze)  # or Triton reports its frozen objects as leaks

Words = Annotated[list[str] | None, typer.Argument(metavar="[RUN.yaml] [key=value]...")]
SpecFile = Annotated[
    Path | None, typer.Option(metavar="SPEC.yaml", help="Default: data parallel on all ranks.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON in place of tables.")]
KEYS = (
    "A run file has these keys, shown with their defaults; model and data.path are required. On "
    "the command line, join nested keys with a dot: optimizer.lr=1e-4."
    "\n\n\b\n"  # the next paragraph keeps its lines
    + Path(__file__).with_name("run_keys.yaml").read_text(encoding="utf-8")
)

app = typer.Typer(
    help="Train dense and mixture-of-experts language models on any mesh.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"fn-parallel {importlib.metadata.version('fn-parallel')}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command(epilog=KEYS)
def train(words: Words = None, spec: SpecFile = None) -> None:
    """Train as the run file and its overrides say, or with no model the built-in demo.

    If the run's out holds a checkpoint, continue from it.
    """
    job, is_demo = _read_run(words)
    require_for(job)
    layout = Spec.load(spec) if spec else EVERYWHERE
    began = time.monotonic() - time.process_time()  # the imports took seconds
    work = partial(train_run, job, layout, command=Command(words or (), spec, is_demo), began=began)
    raise typer.Exit(launch(work, layout, stop.seconds(job.timeout, "timeout")))


@app.command()
def evaluate(words: Words = None, spec: SpecFile = None) -> None:
    """Print the loss on eval.path: of the run's newest checkpoint, or with none of its model."""
    job, layout = _ready_run(words, needs_data=False), Spec.load(spec) if spec else EVERYWHERE
    raise typer.Exit(
        launch(partial(evaluate_run, job, layout), layout, stop.seconds(job.timeout, "timeout"))
    )


@app.command()
def prepare(words: Words = None) -> None:
    """Tokenise a run's data ahead of time, on all cores and no GPU."""
    job, model = resolved(_ready_run(words))
    check_apart(job)
    for keys in [job.data, job.eval.data(job.data)] if job.eval else [job.data]:
        inputs.prepare(keys, model, job.other_tokenizer, job.has_pairs)


@app.command()
def plan(
    words: Words = None,
    spec: Annotated[
        Path | None, typer.Option(metavar="SPEC.yaml", help="Default: data parallel.")
    ] = None,
    gpus: Annotated[
        int | None, typer.Option(metavar="N", min=1, help='For "auto", or to search with.')
    ] = None,
    memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="List the specs that fit, as in 80GiB.")
    ] = None,
    expert_room: Annotated[
        float | None, typer.Option(metavar="X", min=1, help="As in a run's metrics. Default: 1.25.")
    ] = None,
    write: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save the resolved spec, or the best.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show each leaf's layout, and a step's memory and traffic, with no ranks and no weights."""
    job = _ready_run(words, needs_data=False)
    if memory is None:
        layout = Spec.load(spec) if spec else EVERYWHERE
        planning.plan(job, layout, gpus, expert_room, write, as_json)
    elif spec or expert_room or not gpus:
        raise InputError(
            "--memory searches for a spec: give it --gpus, and no --spec or --expert-room."
        )
    else:
        planning.search(job, gpus, memory, write, as_json)


@app.command()
def verify(
    words: Words = None,
    spec: Annotated[
        list[Path] | None, typer.Option(metavar="SPEC.yaml", help="Once for each spec.")
    ] = None,
    against: Annotated[
        str | None, typer.Option(metavar="transformers", help="Take the truth from that library.")
    ] = None,
    max_seq_len: Annotated[int, typer.Option(metavar="N", min=2)] = 256,
    as_json: Json = False,
) -> None:
    """Compare a few steps under each spec with float64 on one device, leaf by leaf."""
    if against:
        require("transformers", extra="chat")
    job, layouts = _ready_run(words), [Spec.load(file) for file in spec or []] or [EVERYWHERE]
    world = Spec(mesh={"all": available(layouts)})
    raise typer.Exit(
        launch(partial(verify_run, job, layouts, max_seq_len, against, as_json), world)
    )


@app.command()
def export(
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A run's out, or one checkpoint.")],
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    step: Annotated[
        str | None, typer.Option(metavar="N", help="Or best. Default: the newest.")
    ] = None,
    dtype: Annotated[
        str | None,
        typer.Option(metavar="T", help="fp64, fp32, bf16, fp16 or master. Default: as it ran."),
    ] = None,
    adapter: Annotated[bool, typer.Option("--adapter", help="LoRA alone, for peft.")] = False,
    model: Annotated[
        str | None, typer.Option("--model", metavar="MODEL", help="If OUT is from `fp.save`.")
    ] = None,
) -> None:
    """Write a checkpoint as a Hugging Face folder."""
    if os.environ.get("RANK", "0") == "0":
        export_run(out, folder, step, dtype, adapter, model)


@app.command()
def generate(
    model: Annotated[str, typer.Argument(help="A hub id, a folder, a run's out or a .py file.")],
    prompt: Annotated[str, typer.Option(metavar="TEXT")],
    spec: Annotated[
        Path | None, typer.Option(metavar="SPEC.yaml", help="Default: one rank, or torchrun's.")
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(metavar="N")] = 64,
    temperature: Annotated[float, typer.Option(metavar="T", help="0 is greedy.")] = 0.0,
    top_p: Annotated[float, typer.Option(metavar="P")] = 1.0,
    seed: Annotated[int, typer.Option(metavar="N")] = 0,
    chat: Annotated[bool, typer.Option("--chat", help="Ask it as a user's turn.")] = False,
    precision: Annotated[
        str | None, typer.Option(metavar="P", help="Default: bf16 on a GPU, else fp32.")
    ] = None,
    revision: Annotated[str | None, typer.Option(metavar="R", help="Of a hub model.")] = None,
) -> None:
    """Print a model's continuation of a prompt."""
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    layout = Spec.load(spec) if spec else Spec(mesh={"dp": ranks}, batch=["dp"])
    sampling = {"max_new_tokens": max_new_tokens, "temperature": temperature, "seed": seed}
    sampling["top_p"] = top_p
    work = partial(generate_text, model, revision, prompt, chat, precision, sampling, layout)
    raise typer.Exit(launch(work, layout))


@app.command()
def report(
    outs: Annotated[list[Path], typer.Argument(metavar="OUT...", help="Each run's out.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Default: report.png in the first."),
    ] = None,
) -> None:
    """Draw the loss, norm, speed and expert load of some runs into a picture."""
    require("matplotlib", extra="report")
    from fn_parallel.cli.report import report as report_runs

    report_runs(outs, output or outs[0] / "report.png")


def _ready_run(words: list[str] | None, needs_data: bool = True) -> run_file.Run:
    """For commands that leave `out` alone: the demo's files go to the cache."""
    job, is_demo = _read_run(words, needs_data)
    if not is_demo:
        return job
    folder, usual = (
        cache.entry("demo", [demo.CONFIG, sys.version], demo.write)[0],
        demo.run(job.out),
    )
    path = str(folder / "topics.txt") if job.data.path == usual["data"]["path"] else job.data.path
    return replace(job, model=str(folder), data=replace(job.data, path=path))


def _read_run(words: list[str] | None, needs_data: bool = True) -> tuple[run_file.Run, bool]:
    """The run that a command's words give, and whether it is the demo."""
    overrides = [word for word in words or [] if "=" in word and not os.path.isfile(word)]
    files = [Path(word) for word in words or [] if word not in overrides]
    if files[1:]:
        raise InputError(f'"{files[1]}" is not key=value, and the run file is already {files[0]}.')
    if files or any(word.startswith("model=") for word in overrides):
        return run_file.read(files[0] if files else None, overrides, needs_data=needs_data), False
    asked = run_file.read(None, overrides, demo.run())
    keys = demo.run(asked.out)
    if asked.optimizer.schedule != "constant" and 0 < (asked.steps or 0) < asked.optimizer.warmup:
        keys["optimizer"]["decay_until"] = keys["steps"]  # a short trial: the demo's first steps
    return run_file.read(None, overrides, keys), True


def main() -> None:
    failure.outlive_readers()
    try:
        app(prog_name="fn-parallel")
    except Exception as error:
        # torchrun ends all ranks when one exits, so where all refuse only the first speaks.
        if os.environ.get("LOCAL_RANK", "0") != "0":
            time.sleep(10)
        sys.exit(failure.tell(*failure.explain(error, 0)))
