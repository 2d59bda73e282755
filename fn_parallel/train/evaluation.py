"""The `evaluate` command."""

import os
import sys
from dataclasses import replace

import msgspec

import fn_parallel as fp
from fn_parallel import InputError, optim
from fn_parallel.core.errors import printable
from fn_parallel.train import peers, resume
from fn_parallel.train.held_out import evaluator
from fn_parallel.train.run_file import Run
from fn_parallel.train.trainer import Trainer, for_launch

STATELESS = optim.Transformation(lambda params: (), lambda grads, state, params: (grads, state))


def evaluate(run: Run, spec: fp.Spec, mesh: fp.Mesh) -> None:
    """The held-out loss of the weights that `train` would start from. It writes nothing."""
    if run.eval is None:
        raise InputError("there is no data to evaluate on. Give eval.path.")
    run = msgspec.structs.replace(run, out=os.path.expanduser(run.out))
    saved = resume.find(run, mesh)
    if saved and _place(saved.run.model) == _place(run.model):
        run = msgspec.structs.replace(run, model=saved.run.model)
    saved = saved if saved and (not saved.is_own or saved.run.model == run.model) else None
    with mesh.agree():
        if saved:
            _check_same_model(run, saved)
        else:  # nothing is trained, so fresh experts need no balancing
            moe = msgspec.structs.replace(run.moe, balance=run.moe.balance or 0.0)
            run = msgspec.structs.replace(run, moe=moe)
        run, model = for_launch(run, saved, mesh)
        trainer = Trainer(run, model)
        model._layouts(spec, mesh, run.precision)
        job = replace(trainer.job, optimizer=STATELESS)
        if saved:
            resume.check_meaning(run, job, saved)
    peers.check_same(run, model, [spec], mesh)
    held_out = evaluator(trainer, spec, mesh)
    assert held_out
    state = job._blank(spec, mesh, saved.reader.dtypes("")) if saved else job.start(spec, mesh)
    loss = held_out.loss(saved.reader.restore(state._replace(opt_state=())) if saved else state)
    if mesh.rank == 0:
        print(printable(f"{saved.folder if saved else run.model}: eval loss {loss!r}"))
    if mesh.rank == 0 and run.has_pairs and not saved:
        print(
            "Note: under DPO, a model is its own starting model, so its loss is ln 2. To evaluate "
            "a DPO run, give its run.yaml.",
            file=sys.stderr,
        )


def _place(model: str) -> str:
    """The same for each way to write a path."""
    return os.path.realpath(os.path.expanduser(model))


def _check_same_model(run: Run, saved: resume.Saved) -> None:
    keys = " and ".join(x for x in resume.other_model_keys(run, saved.run) if x != "tokenizer")
    cause = f"it was trained with another value of {keys}" if keys else None
    if run.model.endswith(".py") and saved.is_own and (edited := resume.edited(run, saved)):
        raise InputError(
            f"{edited} since {saved.folder} was saved. To evaluate those weights with the new "
            f"code, give resume_from={saved.folder} and another out."
        )
    if cause := cause or resume.other_reference(run, saved.run):
        raise InputError(
            f"{saved.folder} is not of this run: {cause}. Give its own run.yaml to evaluate it, "
            "or another out to evaluate the model."
        )
