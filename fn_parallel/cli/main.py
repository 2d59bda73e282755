"""The command line."""

import os
import sys
import time
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from fn_parallel import InputError, Spec
from fn_parallel.cli import demo, run
from fn_parallel.cli.export import export as export_run
from fn_parallel.cli.launch import launch, report
from fn_parallel.cli.train import train as train_run
from fn_parallel.core.errors import Failure

app = typer.Typer(
    help="Train dense and mixture-of-experts language models on any mesh.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.command()
def train(
    words: Annotated[list[str] | None, typer.Argument(metavar="[RUN.yaml] [key=value]...")] = None,
    spec: Annotated[
        Path | None, typer.Option(metavar="SPEC.yaml", help="Default: data parallel on all ranks.")
    ] = None,
) -> None:
    """Train as the run file and its overrides say, or with no model the built-in demo."""
    overrides = [word for word in words or [] if "=" in word and not os.path.isfile(word)]
    files = [Path(word) for word in words or [] if word not in overrides]
    if files[1:]:
        raise InputError(f'"{files[1]}" is not key=value, and the run file is already {files[0]}.')
    is_demo = not files and not any(word.startswith("model=") for word in overrides)
    if is_demo:
        job = run.read(None, overrides, demo.run(run.read(None, overrides, demo.run()).out))
    else:
        job = run.read(files[0] if files else None, overrides)
    layout = Spec.load(spec) if spec else Spec(mesh={"dp": "auto"}, batch=["dp"])
    raise typer.Exit(launch(partial(train_run, job, layout, is_demo), layout))


@app.command()
def export(
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A run's out, or one checkpoint.")],
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    step: Annotated[int | None, typer.Option(metavar="N", help="Default: the newest.")] = None,
    dtype: Annotated[
        str | None,
        typer.Option(metavar="T", help="fp64, fp32, bf16, fp16 or master. Default: the source's."),
    ] = None,
) -> None:
    """Write a checkpoint as a Hugging Face folder."""
    if os.environ.get("RANK", "0") == "0":
        export_run(out, folder, step, dtype)


def main() -> None:
    try:
        app(prog_name="fn-parallel")
    except (InputError, Failure) as error:
        # torchrun ends all ranks when one exits, so where all refuse only the first speaks.
        if os.environ.get("LOCAL_RANK", "0") != "0":
            time.sleep(10)
        sys.exit(report(error, speak=True))
