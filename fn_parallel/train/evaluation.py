"""The `evaluate` command."""

import os
from dataclasses import replace

import msgspec

import fn_parallel as fp
from fn_parallel import InputError, optim
from fn_parallel.core.errors import printable
from fn_parallel.train import peers, resume
from fn_parallel.train.held_out import evaluator
from fn_parallel.train.run_file import Run
from fn_parallel.train.trainer import Trainer, for_launch, other_model_keys

STATELESS = optim.Transformation(lambda params: (), lambda grads, state, params: (grads, state))


def evaluate(run: Run, spec: fp.Spec, mesh: fp.Mesh) -> None:
    """The held-out loss of the weights that `train` would start from. It writes nothing."""
    if run.eval is None:
        raise InputError("there is no data to evaluate on. Give eval.path.")
    run = msgspec.structs.replace(run, out=os.path.expanduser(run.out))
    saved = resume.find(run, mesh)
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
    peers.check_same(run, model, [spec], mesh)
    held_out = evaluator(trainer, spec, mesh)
    assert held_out
    state = job._blank(spec, mesh, saved.reader.dtypes("")) if saved else job.start(spec, mesh)
    loss = held_out.loss(saved.reader.restore(state._replace(opt_state=())) if saved else state)
    if mesh.rank == 0:
        print(printable(f"{saved.folder if saved else run.model}: eval loss {loss!r}"))


def _check_same_model(run: Run, saved: resume.Saved) -> None:
    keys = " and ".join(key for key in other_model_keys(run, saved.run) if key != "tokenizer")
    cause = f"it was trained with another value of {keys}" if keys else None
    if cause := cause or resume.other_reference(run, saved.run):
        raise InputError(
            f"{saved.folder} is not of this run: {cause}. Give its own run.yaml to evaluate it, "
            "or another out to evaluate the model."
        )
