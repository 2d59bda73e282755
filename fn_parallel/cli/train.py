"""The `train` command: a pure step through the public API, in a loop."""

import math
import sys
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace

import fn_parallel as fp
from fn_parallel import InputError, models, optim
from fn_parallel.cli import demo
from fn_parallel.cli.launch import Failure
from fn_parallel.cli.progress import Reading, progress
from fn_parallel.cli.run import Run
from fn_parallel.core import settings
from fn_parallel.io import checkpoint, hub
from fn_parallel.io.data import schedule

Step = Callable[[fp.State, fp.Batch], tuple[fp.State, torch.Tensor]]


def make_step(model: models.Model, tx: optim.Transformation, micro_batches: int) -> Step:
    gradient = fp.value_and_grad(model.loss, micro_batches)

    def step(state: fp.State, batch: fp.Batch) -> tuple[fp.State, torch.Tensor]:
        (loss, _), grads = gradient(state.params, batch, fp.fold_in(state.key, state.step))
        updates, opt_state = tx.update(grads, state.opt_state, state.params)
        params = optim.apply_updates(state.params, updates)
        return fp.State(params, opt_state, state.step + 1, state.key), loss

    return fp.donate(step)


def train(run: Run, spec: fp.Spec, is_demo: bool, mesh: fp.Mesh) -> None:
    out = Path(run.out)
    with mesh.agree(), settings.blame(out):
        if checkpoint.of_run(out):
            raise InputError(
                "already holds a checkpoint, and resuming is not supported yet. Choose another "
                f'"out"; to start from its weights, also set model={out}.'
            )
        out.mkdir(parents=True, exist_ok=True)
        if is_demo and mesh.rank == 0:
            demo.write(Path(run.model))
    with mesh.agree():
        model = models.from_pretrained(run.model)
        files = _model_files(model, run.tokenizer)
        spec.resolve(model.params, mesh)  # refuse a bad spec before the slow parts
        data = fp.data.read(
            run.data.path,
            run.data.seq_len,
            tokenizer=run.tokenizer or model._files,
            vocab=model.hf_config["vocab_size"],
            pack=run.data.pack,
            eos=run.data.eos,
        )
    run = _resolved(run, len(data), mesh)
    seed = run.seed if run.data.shuffle else None
    _check_targets(data, run, seed)
    params = optim.train_only(model.load(spec, mesh, run.precision, run.seed), run.trainable)
    tx = run.optimizer.build()
    state = fp.State(params, tx.init(params), step=0, key=fp.key(run.seed))
    del params
    batches = fp.data.batches(data, spec, mesh, run.batch, seed=seed)
    with mesh.agree(), settings.blame(out):
        if mesh.rank == 0:
            settings.write(run, out / "run.yaml")
            settings.write(replace(spec, mesh=dict(mesh.shape)), out / "spec.yaml")
            _announce(run, model, state, data, mesh)

    state = _loop(make_step(model, tx, run.micro_batches), state, batches, run, mesh)

    folder = out / "checkpoints" / f"step-{state.step}"
    fp.save(state, folder, files | {name: out / name for name in ("run.yaml", "spec.yaml")})
    if mesh.rank == 0:
        (out / "done").touch()
        print(f"Saved {folder}. For a Hugging Face folder: fn-parallel export {out} DIR")


def _loop(
    step: Step, state: fp.State, batches: Iterator[fp.Batch], run: Run, mesh: fp.Mesh
) -> fp.State:
    """On a GPU a step is reported once the next is queued, so that the card never waits."""
    assert run.steps is not None
    rate, lag = run.optimizer.rate(), int(mesh.device.type == "cuda")
    queued: list[tuple[dict[str, Any], Reading]] = []
    previous = Reading(torch.zeros(0, device=mesh.device))
    with progress(run.steps, Path(run.out) / "metrics.jsonl", mesh.rank == 0) as record:
        for batch in islice(batches, run.steps):
            state, loss = step(state, batch)
            known = {"lr": rate(state.step), "tokens": batch.targets}
            queued.append((known, Reading(torch.stack([loss, state.opt_state[0].norm]))))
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
    precision = run.precision or ("bf16" if mesh.device.type == "cuda" else "fp32")
    optimizer = replace(run.optimizer, decay_until=run.optimizer.decay_until or steps)
    return replace(run, steps=steps, epochs=None, precision=precision, optimizer=optimizer)


def _check_targets(data: fp.data.Dataset, run: Run, seed: int | None) -> None:
    """Refuse now a run that would stop at a step with no targets, and lose the steps before it."""
    idle = data.without_targets()
    for step, rows in enumerate(islice(schedule(len(data), run.batch, seed), run.steps), 1):
        if idle.issuperset(rows):
            raise InputError(
                f"step {step} has no targets: every label in its rows is -100 or starts a "
                "document. Remove such records, or raise batch or data.seq_len."
            )
        if not idle:
            return


def _model_files(model: models.Model, tokenizer: str | None) -> dict[str, Path]:
    """What a checkpoint needs beside its weights to be exported on its own."""
    assert model._files is not None
    words = hub.locate(tokenizer, hub.TOKENIZER_FILES) if tokenizer else model._files
    files = [model._files / name for name in hub.MODEL_FILES]
    files += [words / name for name in hub.TOKENIZER_FILES]
    return {f"model/{file.name}": file for file in files if file.is_file()}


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
