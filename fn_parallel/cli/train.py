"""The `train` command: a pure step through the public API, in a loop."""

import math
import os
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace

import fn_parallel as fp
from fn_parallel import InputError, models
from fn_parallel.cli import demo
from fn_parallel.cli.data import load
from fn_parallel.cli.out import claim, describe
from fn_parallel.cli.progress import Reading, progress
from fn_parallel.cli.run import Run
from fn_parallel.cli.step import Trainer
from fn_parallel.core import settings
from fn_parallel.core.errors import Failure
from fn_parallel.io import hub
from fn_parallel.io.data import schedule
from fn_parallel.models.model import default_precision

CHECKED_ROWS = 2**24  # how far ahead a step with no targets is looked for: some seconds' work


def train(run: Run, spec: fp.Spec, is_demo: bool, mesh: fp.Mesh) -> None:
    run = replace(run, out=os.path.expanduser(run.out))
    with claim(Path(run.out), mesh):
        with mesh.agree(), settings.blame(run.model):
            if is_demo and mesh.rank == 0:
                demo.write(Path(run.model).expanduser())
        _train(run, spec, mesh)


def _train(run: Run, spec: fp.Spec, mesh: fp.Mesh) -> None:
    out = Path(run.out)
    with mesh.agree():
        model = models.from_pretrained(run.model)
        files = _model_files(model, run.tokenizer)
        spec.resolve(model.params, mesh)  # refuse a bad spec before the slow parts
    data = load(run.data, model, run.tokenizer, mesh)
    run = _resolved(run, len(data), mesh)
    seed = run.seed if run.data.shuffle else None
    _check_targets(data, run, seed)
    trainer = Trainer(run, model)
    state = trainer.start(spec, mesh)
    batches = fp.data.batches(data, spec, mesh, run.batch, seed=seed)
    with mesh.agree(), settings.blame(out):
        if mesh.rank == 0:
            resolved = {"run.yaml": run, "spec.yaml": replace(spec, mesh=dict(mesh.shape))}
            files |= describe(out, resolved)
            _announce(run, model, state, data, mesh)

    state = _loop(trainer, state, batches, run, mesh)

    folder = out / "checkpoints" / f"step-{state.step}"
    fp.save(state, folder, files)
    if mesh.rank == 0:
        (out / "done").touch()
        print(f"Saved {folder}. For a Hugging Face folder: fn-parallel export {out} DIR")


def _loop(
    trainer: Trainer, state: fp.State, batches: Iterator[fp.Batch], run: Run, mesh: fp.Mesh
) -> fp.State:
    """On a GPU a step is reported once the next is queued, so that the card never waits."""
    assert run.steps is not None
    lag = int(mesh.device.type == "cuda")
    queued: list[tuple[dict[str, Any], Reading]] = []
    previous = Reading(torch.zeros(0, device=mesh.device))
    with progress(run.steps, Path(run.out) / "metrics.jsonl", mesh.rank == 0) as record:
        for batch in islice(batches, run.steps):
            state, metrics = trainer.step(state, batch)
            known = {"lr": metrics["lr"], "tokens": batch.targets}
            queued.append((known, Reading(torch.stack([metrics["loss"], metrics["grad_norm"]]))))
            while len(queued) > (lag if state.step < run.steps else 0):
                known, reading = queued.pop(0)
                (mean, norm), seconds = reading.after(previous)
                number, previous = state.step - len(queued), reading
                if not math.isfinite(mean + norm):
                    raise Failure(f"step {number} diverged: loss {mean}, gradient norm {norm}.")
                speed = run.batch * run.data.seq_len / seconds
                timing = {"seconds": seconds, "tokens_per_second": speed}
                record({"step": number, "loss": mean, "grad_norm": norm} | known | timing)
    return state


def _resolved(run: Run, rows: int, mesh: fp.Mesh) -> Run:
    """The run with nothing left to the machine, or to a length that a later launch may change."""
    steps = run.steps or (math.ceil(run.epochs * rows / run.batch) if run.epochs else 1000)
    precision = run.precision or default_precision(mesh)
    optimizer = replace(run.optimizer, decay_until=run.optimizer.decay_until or steps)
    return replace(run, steps=steps, epochs=None, precision=precision, optimizer=optimizer)


def _check_targets(data: fp.data.Dataset, run: Run, seed: int | None) -> None:
    """Refuse now a run that would stop at a step with no targets, and lose the steps before it."""
    idle = data.without_targets()
    steps = min(run.steps or 0, CHECKED_ROWS // run.batch + 1) if idle else 0
    for step, rows in enumerate(islice(schedule(len(data), run.batch, seed), steps), 1):
        if idle.issuperset(rows):
            raise InputError(
                f"step {step} has no targets: every label in its rows is -100 or starts a "
                "document. Remove such records, or raise batch or data.seq_len."
            )


def _model_files(model: models.Model, tokenizer: str | None) -> dict[str, bytes]:
    """What a checkpoint needs beside its weights to be exported on its own."""
    files = model._files
    if tokenizer:
        files = {name: content for name, content in files.items() if name in hub.MODEL_FILES}
        files |= hub.read_files(hub.locate(tokenizer, hub.TOKENIZER_FILES), hub.TOKENIZER_FILES)
    return {f"model/{name}": content for name, content in files.items()}


def _announce(
    run: Run, model: models.Model, state: fp.State, data: fp.data.Dataset, mesh: fp.Mesh
) -> None:
    layouts = [leaf.layout for leaf in fp.leaves(state.params).values()]
    total = sum(math.prod(layout.shape) for layout in layouts)
    trainable = sum(math.prod(layout.shape) for layout in layouts if layout.trainable)
    shape = " x ".join(f"{name} {size}" for name, size in mesh.shape.items())
    origin = "read" if model._weights else f"fresh from seed {run.seed}"
    print(f"{run.model}: {total:,} parameters ({origin}), {trainable:,} trainable, {run.precision}")
    print(f"{len(data):,} rows of {data.seq_len} tokens; mesh {shape} on {mesh.device.type}")
    if data.cut:
        print(f"Note: {data.cut:,} records were cut to data.seq_len.", file=sys.stderr)
    if model.hf_config.get("router_aux_loss_coef"):
        print("Note: the config's router_aux_loss_coef is not used.", file=sys.stderr)
