"""The `train` command: from a run's files, or its newest checkpoint, to the loop."""

import json
import math
import os
import shlex
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import islice
from pathlib import Path

import torch
from msgspec.structs import replace

import fn_parallel as fp
from fn_parallel import InputError, models
from fn_parallel.core import settings
from fn_parallel.core.errors import Failure
from fn_parallel.core.trees import is_table
from fn_parallel.data.loading import schedule
from fn_parallel.data.tokenizer import Tokenizer
from fn_parallel.models import companions
from fn_parallel.models.model import ABOUT
from fn_parallel.storage import checkpoint, hub
from fn_parallel.train import defaults, demo, inputs, own_model, peers, resume, stop
from fn_parallel.train.command import Command
from fn_parallel.train.held_out import check_apart, evaluator
from fn_parallel.train.loop import Diverged, OnStep, loop
from fn_parallel.train.out import Saver, claim, describe, prune, rewind
from fn_parallel.train.references import Distill
from fn_parallel.train.run_file import Run, read
from fn_parallel.train.trainer import Trainer, for_launch


def train(
    run: Run,
    spec: fp.Spec,
    mesh: fp.Mesh,
    command: Command | None = None,
    began: float = 0,
    on_step: OnStep | None = None,
) -> None:
    """`began` is the `time.monotonic()` from which the time limit counts, if not from now."""
    limit = math.inf if run.time_limit is None else stop.seconds(run.time_limit, "time_limit")
    deadline = (began or time.monotonic()) + limit
    mesh.same({"out": run.out, "resume_from": run.resume_from}, peers.ADVICE)
    run = replace(run, out=os.path.expanduser(run.out))
    with claim(Path(run.out), mesh), _deterministic() if run.deterministic else nullcontext():
        with mesh.agree(), settings.blame(run.model):
            if command and command.is_demo and mesh.rank == 0:
                if not checkpoint.of_run(Path(run.out)):
                    demo.check_unedited(Path(run.model).expanduser())
                demo.write(Path(run.model).expanduser())
        _train(run, spec, mesh, deadline, command or Command(), on_step)


def _train(
    run: Run,
    spec: fp.Spec,
    mesh: fp.Mesh,
    deadline: float,
    command: Command,
    on_step: OnStep | None,
) -> None:
    out, saved = Path(run.out), resume.find(run, mesh)
    start, written = saved.step if saved else 0, replace(spec, mesh=dict(mesh.shape))
    with mesh.agree(), resume.naming_changes(run, saved, command):
        given = _with_its_past(run, saved)
        run, model = for_launch(given, saved, mesh)
        if not saved:
            defaults.check_rate_is_known(given, model)
        model._layouts(spec, mesh, run.precision)  # refuse a bad spec before the slow parts
        files = dict[str, checkpoint.Content](
            _model_files(run, model, is_new=not (saved and saved.is_own))
        )
        check_apart(run)
    peers.check_same(run, model, [written], mesh)
    with resume.naming_changes(run, saved, command):
        dataset = inputs.load(run.data, model, run.other_tokenizer, mesh, run.has_pairs)
    origin = saved.origin(dataset.fingerprint) if saved else resume.Origin()
    run = defaults.for_length(run, len(dataset), *origin)
    run = defaults.for_schedule(
        resume.inherit_decay(run, saved.run, saved.is_own) if saved else run
    )
    trainer = Trainer(run, model)
    assert run.steps is not None and run.checkpoint.keep is not None
    with mesh.agree():
        _check(trainer, saved, dataset, spec, mesh, command)
    if start == run.steps:
        with mesh.agree(), settings.blame(out):
            if mesh.rank == 0:
                rewind(out, start)
                prune(out, run.checkpoint.keep)
                (out / "done").touch()
                how = 'give more "steps" and resume_from, with a new "out"'
                how = how if defaults.ends_at_zero(run.optimizer) else 'raise "steps"'
                print(f"{out} has all {start} steps. To train on, {how}.")
        return

    seed = run.seed if run.data.shuffle else None
    skip = origin.rows + (start - origin.step) * run.batch
    inputs.check_targets(
        dataset, run.batch, range(start + 1, run.steps + 1), seed, skip, run.skip_steps
    )
    evaluate = evaluator(trainer, spec, mesh, None if saved and saved.is_own else dataset)
    files[resume.DATA] = dataset.fingerprint.encode()
    files[resume.ORIGIN] = json.dumps(origin._asdict()).encode()
    if isinstance(reference := trainer.job.reference, Distill):
        files[resume.TEACHER] = json.dumps(resume.described(reference.teacher)).encode()

    def begin() -> fp.State:
        """Called in place, so that the loop holds the only reference and a step can free it."""
        state = trainer.start(spec, mesh, saved.reader if saved else None)
        state = saved.reader.restore(state)._replace(key=state.key) if saved else state
        with mesh.agree(), settings.blame(out):
            if mesh.rank == 0:
                rewind(out, start)
                files.update(describe(out, {"run.yaml": run, "spec.yaml": written}))
                if carried := model._carried_tensors(mesh):
                    files[f"model/{hub.CARRIED}"] = carried
                _announce(run, model, state, dataset, mesh, saved)
                model._say([model._route(), *model._repeats(spec, mesh)], mesh)
        return state

    # These follow neither `steps` nor the first step, so a step's shape is the same after a resume.
    usual = min(max(1000, 3 * len(dataset) // run.batch), 2**20 // run.batch + 1)
    batch_of = trainer.batches(
        dataset, spec, mesh, islice(schedule(dataset, run.batch, seed), usual)
    )
    batches = map(batch_of, schedule(dataset, run.batch, seed, skip))
    saver = Saver(out, run.checkpoint.keep, files, mesh)
    try:
        step, cause = loop(trainer, begin(), batches, evaluate, saver, deadline, on_step)
    except Diverged as error:
        raise Failure(f"{error} {resume.after_divergence(run, command)}") from None
    if mesh.rank == 0:
        print(f"Saved {out / 'checkpoints' / f'step-{step}'}.", end=" ")
        if cause:
            print(f"Stopped by {cause}; the same command continues.")
        else:
            (out / "done").touch()
            print(f"For a Hugging Face folder: fn-parallel export {shlex.quote(str(out))} DIR")


def _with_its_past(run: Run, saved: resume.Saved | None) -> Run:
    """With what earlier launches kept and skipped."""
    latest = Path(run.out) / "run.yaml"  # a launch may have ended before its first checkpoint
    if saved and saved.is_own and run.checkpoint.keep is None and latest.exists():
        run = replace(
            run, checkpoint=replace(run.checkpoint, keep=read(latest, []).checkpoint.keep)
        )
    return resume.with_past_skips(run, saved) if saved else run


def _check(
    trainer: Trainer,
    saved: resume.Saved | None,
    dataset: fp.data.Dataset,
    spec: fp.Spec,
    mesh: fp.Mesh,
    command: Command,
) -> None:
    run, model, faults = trainer.run, trainer.job.model, []
    first = 1 + (saved.step if saved and not saved.is_own else 0)
    for step in sorted({*run.skip_steps} - {*(saved.run.skip_steps if saved else ())}):
        if not first <= step <= (run.steps or 0):
            raise InputError(f"skip_steps has {step}, but the steps are {first} to {run.steps}.")
    if saved and saved.is_own:
        faults = [*resume.changes(run, model, dataset.fingerprint, saved)]
        faults += defaults.faults(run, model, dataset) if run.steps != saved.step else []
    else:
        defaults.refuse_faults(run, model)
    if saved and (faults or not saved.is_own or run.steps != saved.step):
        if not faults and (run.steps or 0) < saved.step + (not saved.is_own):
            raise InputError(
                f"steps is {run.steps}, but {saved.folder} is at step {saved.step}. Raise it."
            )
        resume.check(run, faults, trainer.job._blank(spec, mesh, {}), saved, command)
        resume.check_meaning(run, trainer.job, saved)


@contextmanager
def _deterministic() -> Iterator[None]:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # read at the first matmul
    # NCCL reads these at a group's first collective. NVLS adds in the switch, in no fixed order.
    os.environ.update(NCCL_ALGO="Ring", NCCL_NVLS_ENABLE="0")
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


def _model_files(run: Run, model: models.Model, is_new: bool) -> dict[str, bytes]:
    """What a checkpoint needs beside its weights to be exported on its own."""
    files = model._files
    if run.other_tokenizer:
        tokenizer = Tokenizer(run.tokenizer)
        theirs = hub.read_files(tokenizer.folder, hub.TOKENIZER_FILES)
        is_own = theirs.items() <= files.items()  # some have tokens that the model was never given
        is_own = is_own or run.tokenizer == model._hf_config.get("_name_or_path")
        dims = [dim for leaf in fp.leaves(model.params).values() for dim in leaf.dims]
        rows = model.vocab or max((x.size for x in dims if is_table((x,))), default=0)
        if is_new and rows and not is_own and tokenizer.size > rows:
            raise InputError(
                f"tokenizer: {run.tokenizer} has {tokenizer.size:,} tokens, but the model has rows "
                f"for {rows:,}. Add rows first, with transformers' resize_token_embeddings."
            )
        files = {name: x for name, x in files.items() if hub.is_of_the_model(name)} | theirs
        files |= companions.with_stops(tokenizer, files, not is_own)
    elif model._folder:
        files = files | companions.with_stops(Tokenizer(model._folder), files)
    files = files | ({ABOUT: json.dumps(about).encode()} if (about := model._about()) else {})
    files = {f"model/{name}": content for name, content in files.items()}
    if run.code:
        files[resume.CODE] = own_model.digest(*run.code).encode()
    return files


def _announce(
    run: Run,
    model: models.Model,
    state: fp.State,
    dataset: fp.data.Dataset,
    mesh: fp.Mesh,
    saved: resume.Saved | None,
) -> None:
    layouts = [leaf.layout for leaf in fp.leaves(state.params).values()]
    total = sum(math.prod(layout.shape) for layout in layouts)
    trainable = sum(math.prod(layout.shape) for layout in layouts if layout.trainable)
    shape = " x ".join(f"{name} {size}" for name, size in mesh.shape.items())
    origin = "read" if model._read else f"fresh from seed {run.seed}"
    origin = f"resumed after step {state.step}" if state.step else origin
    print(f"{run.model}: {total:,} parameters ({origin}), {trainable:,} trainable, {run.precision}")
    plural = "s" * (len(dataset) != 1)
    rows = f"{len(dataset):,} " + (f"pair{plural} of rows" if run.has_pairs else f"row{plural}")
    print(f"{rows} of {run.data.seq_len} tokens; mesh {shape} on {mesh.device.type}")
    chosen = {"optimizer.lr": run.optimizer.lr, "data.pack": str(run.data.pack).lower()}
    chosen |= {f"moe.{k}": x for k in ("balance", "bias_rate") if (x := getattr(run.moe, k))}
    print(", ".join(f"{key} {value}" for key, value in chosen.items()))
    notes = model._notes() + inputs.notes(dataset) + inputs.context_notes(run.data, model)
    notes += resume.notes(run, saved) if saved else []
    for note in notes:
        print(f"Note: {note}", file=sys.stderr)
