"""The `train` command: from a run's files, or its newest checkpoint, to the loop."""

import json
import math
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch
from msgspec.structs import replace

import fn_parallel as fp
from fn_parallel import InputError, models
from fn_parallel.cli import data, demo, resume, stop
from fn_parallel.cli.held_out import evaluator
from fn_parallel.cli.loop import loop
from fn_parallel.cli.out import Saver, claim, describe, prune, rewind
from fn_parallel.cli.run import Run
from fn_parallel.cli.step import Trainer, model_of
from fn_parallel.core import settings
from fn_parallel.io import checkpoint, hub
from fn_parallel.models.model import ABOUT, default_precision


def train(run: Run, spec: fp.Spec, mesh: fp.Mesh, is_demo: bool = False, began: float = 0) -> None:
    """`began` is the `time.monotonic()` from which the time limit counts, if not from now."""
    limit = math.inf if run.time_limit is None else stop.seconds(run.time_limit)
    deadline = (began or time.monotonic()) + limit
    run = replace(run, out=os.path.expanduser(run.out))
    with claim(Path(run.out), mesh), _deterministic() if run.deterministic else nullcontext():
        with mesh.agree(), settings.blame(run.model):
            if is_demo and mesh.rank == 0:
                demo.write(Path(run.model).expanduser())
        _train(run, spec, mesh, deadline)


def _train(run: Run, spec: fp.Spec, mesh: fp.Mesh, deadline: float) -> None:
    out = Path(run.out)
    # One rank's listing, since a network file system may show each machine another.
    names = mesh.exchange([folder.name for folder in checkpoint.of_run(out).values()])[0]
    folders = [out / "checkpoints" / name for name in reversed(names)]
    saved = checkpoint.first_sound(folders, mesh) if folders else None
    start = saved.manifest.values.get("step", 0) if saved else 0
    with mesh.agree():
        run = resume.continued(run, saved.folder) if saved else run
        model = model_of(run, saved.folder if saved else None)
        files = _model_files(model, run.tokenizer)
        model._layouts(spec, mesh, run.precision)  # refuse a bad spec before the slow parts
    dataset = data.load(run.data, model, run.tokenizer, mesh)
    run = _resolved(run, len(dataset), mesh)
    assert run.steps is not None
    with mesh.agree():
        if saved:
            resume.check_data(run, dataset.fingerprint, saved.folder)
        if start > run.steps:
            raise InputError(f"steps is {run.steps}, but {out} is at step {start}. Raise it.")

    if start == run.steps:
        with mesh.agree(), settings.blame(out):
            if mesh.rank == 0:
                rewind(out, start)
                prune(out, run.checkpoint.keep)
                (out / "done").touch()
                print(f'{out} has all {start} steps. Raise "steps", or choose another "out".')
        return

    seed = run.seed if run.data.shuffle else None
    data.check_targets(dataset, run.batch, run.steps, seed)
    trainer = Trainer(run, model)
    evaluate = evaluator(trainer, spec, mesh)

    def begin() -> fp.State:
        """Called in place, so that the loop holds the only reference and a step can free it."""
        state = trainer.start(spec, mesh, blank=bool(saved))
        state = saved.restore(state) if saved else state
        with mesh.agree(), settings.blame(out):
            if mesh.rank == 0:
                rewind(out, start)
                resolved = {"run.yaml": run, "spec.yaml": replace(spec, mesh=dict(mesh.shape))}
                files.update(describe(out, resolved) | {resume.DATA: dataset.fingerprint.encode()})
                _announce(run, model, state, dataset, mesh, saved.folder if saved else None)
        return state

    batches = fp.data.batches(dataset, spec, mesh, run.batch, seed=seed, start=start)
    saver = Saver(out, run.checkpoint.keep, files, mesh)
    step, cause = loop(trainer, begin(), batches, evaluate, saver, deadline)
    if mesh.rank == 0:
        print(f"Saved {out / 'checkpoints' / f'step-{step}'}.", end=" ")
        if cause:
            print(f"Stopped by {cause}; the same command continues.")
        else:
            (out / "done").touch()
            print(f"For a Hugging Face folder: fn-parallel export {out} DIR")


@contextmanager
def _deterministic() -> Iterator[None]:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # read at the first matmul
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def _resolved(run: Run, rows: int, mesh: fp.Mesh) -> Run:
    """The run with nothing left to the machine, or to a length that a later launch may change."""
    steps = run.steps or (math.ceil(run.epochs * rows / run.batch) if run.epochs else 1000)
    precision = run.precision or default_precision(mesh)
    optimizer = replace(run.optimizer, decay_until=run.optimizer.decay_until or steps)
    return replace(run, steps=steps, epochs=None, precision=precision, optimizer=optimizer)


def _model_files(model: models.Model, tokenizer: str | None) -> dict[str, bytes]:
    """What a checkpoint needs beside its weights to be exported on its own."""
    files = model._files
    if tokenizer:
        files = {name: content for name, content in files.items() if name in hub.MODEL_FILES}
        files |= hub.read_files(hub.locate(tokenizer, hub.TOKENIZER_FILES), hub.TOKENIZER_FILES)
    files = files | ({ABOUT: json.dumps(model._about()).encode()} if model._about() else {})
    return {f"model/{name}": content for name, content in files.items()}


def _announce(
    run: Run,
    model: models.Model,
    state: fp.State,
    dataset: fp.data.Dataset,
    mesh: fp.Mesh,
    resumed: Path | None,
) -> None:
    layouts = [leaf.layout for leaf in fp.leaves(state.params).values()]
    total = sum(math.prod(layout.shape) for layout in layouts)
    trainable = sum(math.prod(layout.shape) for layout in layouts if layout.trainable)
    shape = " x ".join(f"{name} {size}" for name, size in mesh.shape.items())
    origin = "read" if model._is_read() else f"fresh from seed {run.seed}"
    origin = f"resumed after step {state.step}" if state.step else origin
    print(f"{run.model}: {total:,} parameters ({origin}), {trainable:,} trainable, {run.precision}")
    print(f"{len(dataset):,} rows of {run.data.seq_len} tokens; mesh {shape} on {mesh.device.type}")
    notes = model._notes() + data.notes(dataset)
    until = run.optimizer.decay_until or 0
    if run.optimizer.schedule != "constant" and until < (run.steps or 0):
        notes.append(f"from step {until} on, the rate is {run.optimizer.min_lr}.")
    if resumed:
        notes += resume.notes(run, resumed)
    for note in notes:
        print(f"Note: {note}", file=sys.stderr)
