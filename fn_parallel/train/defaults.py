"""The keys that follow the job when they are null, and the keys that the job cannot use."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec.structs import replace

import fn_parallel as fp
from fn_parallel import InputError, models
from fn_parallel.core.trees import is_table, select
from fn_parallel.data.arrays import record_length
from fn_parallel.data.loading import listed
from fn_parallel.data.sources import PACKINGS, TABLES, TEXTS, files
from fn_parallel.models import probe
from fn_parallel.train import optimizers
from fn_parallel.train.run_file import Moe, Optimizer, Run, by_key

FINE_TUNING_RATE = 2e-5  # a higher one makes a trained model forget
FRESH_RATE = 3e-4  # for weights that start from nothing, as adapters do
BIAS_RATE = 1e-3  # DeepSeek-V3's
STEPS, KEEP = 1000, 3
RATE_KEYS = "lr", "schedule", "warmup", "min_lr", "decay_until", "decay_steps"


class Fault(NamedTuple):
    """Why a run would give wrong numbers, and keys that would mend it."""

    cause: str
    mend: dict[str, Any]


def for_model(run: Run, model: models.Model, first: Run | None = None) -> Run:
    """The run with the choices that its model decides. `first` is any run that it continues."""
    reach = model._reach(run.data.seq_len)
    if reach.later_tokens:
        raise InputError(f"{run.model}: {probe.SEES_TARGETS}")
    tuned = model._read and not _trains_adapters(model)
    if not first:
        _check_rate_is_used(run.optimizer)
    lr = _given(run.optimizer.lr, FINE_TUNING_RATE if tuned else FRESH_RATE)
    moe = _balancing(run.moe, model)
    packing: Any = "tight" if run.data.shuffle else True
    if run.has_pairs:  # a balance loss depends on which tokens share a row or a micro-batch
        packing = not moe.balance
    elif isinstance(run.objective, str):  # a user's objective may take a row as one example
        packing = False
    if run.new_tokens:
        _check_rows_are_trained(run, model)
    pack = _given(run.data.pack, reach.other_documents is False and packing)
    run = replace(
        run,
        data=replace(run.data, pack=pack, too_long=run.data.too_long or "refuse"),
        optimizer=replace(run.optimizer, lr=lr),
        moe=moe,
        checkpoint=replace(run.checkpoint, keep=run.checkpoint.keep or KEEP),
    )
    now, was = by_key(run), by_key(first) if first else {}
    for key, cause in _idle(run, model):
        if now[key] != was.get(key):  # a stored run goes on with what it was given
            raise InputError(f"{key} is {now[key]}, which has no effect {cause}. Remove it.")
    return run


def check_rate_is_known(given: Run, model: models.Model) -> None:
    """For a new run, as its user gave it."""
    matters = given.optimizer.lr is None and not _trains_adapters(model)
    if model._maybe_read and not model._read and matters:
        raise InputError(
            f"{given.model} reads tensors, which may or may not be its weights. Set optimizer.lr: "
            f"{FINE_TUNING_RATE} suits trained weights, and {FRESH_RATE} fresh ones."
        )


def _trained(model: models.Model) -> list[str]:
    return [path for path, x in fp.leaves(model.params).items() if not (x.frozen or x.buffer)]


def _trains_adapters(model: models.Model) -> bool:
    return any("lora_" in path for path in _trained(model))  # ours, or peft's


def for_length(run: Run, rows: int, first_step: int = 0, first_row: int = 0) -> Run:
    """The run with its steps counted, if after `first_step` it reads on from `first_row`."""
    steps = run.steps or STEPS
    if run.epochs:
        steps = first_step + math.ceil((run.epochs * rows - first_row) / run.batch)
    return replace(run, steps=steps, epochs=None)


def for_schedule(run: Run) -> Run:
    o = run.optimizer
    until = o.decay_until or (run.steps if o.schedule != "constant" else None)
    return replace(run, optimizer=replace(o, decay_until=until))


def faults(run: Run, model: models.Model, rows: fp.data.Dataset | None = None) -> Iterator[Fault]:
    """The `rows` are those of a run that has begun."""
    o = run.optimizer
    if run.data.pack and model._reach().other_documents and (not rows or rows._shares_rows()):
        kept = {"data.too_long": run.data.too_long} if rows and rows._over else {}
        yield Fault(
            f"data.pack is {str(run.data.pack).lower()}, but {probe.MIXES}",
            {"data.pack": False} | kept,
        )
    if o.schedule != "constant" and o.min_lr > (o.lr or 0):
        cause = f"optimizer.min_lr ({o.min_lr}) is above optimizer.lr ({o.lr}), so the rate rises"
        yield Fault(cause, {"optimizer.min_lr": 0})
    if ends_at_zero(o) and (o.decay_until or math.inf) < (run.steps or 0):
        cause = f"steps is {run.steps}, but the rate is 0 from step {o.decay_until} on"
        yield Fault(cause, {"optimizer.decay_until": run.steps})


def refuse_faults(run: Run, model: models.Model) -> None:
    for cause, mend in faults(run, model):
        keys = " ".join(f"{key}={value}".lower() for key, value in mend.items())
        raise InputError(f"{cause}. Set {keys}.")
    o = run.optimizer
    for key, steps in ("warmup", o.warmup), ("decay_steps", o.decay_steps or 0):
        if o.schedule != "constant" and steps > (o.decay_until or math.inf):
            raise InputError(
                f"optimizer.{key} is {steps}, but the schedule ends at step {o.decay_until}. Lower "
                "it, or for a short trial set optimizer.decay_until to the full run's steps."
            )


def ends_at_zero(o: Optimizer) -> bool:
    return o.schedule != "constant" and not o.min_lr


def _check_rate_is_used(o: Optimizer) -> None:
    # A run's own run.yaml has the default rate, which nobody asked for.
    o = replace(o, lr=None) if o.lr in (FINE_TUNING_RATE, FRESH_RATE) else o
    given = [key for key in RATE_KEYS if getattr(o, key) != getattr(Optimizer(), key)]
    if given and optimizers.ignores_schedule(o):
        raise InputError(
            f"optimizer.{given[0]} has no effect, since {o.name} does not use its `schedule`. "
            "Use that as the rate, or remove the key."
        )


def _check_rows_are_trained(run: Run, model: models.Model) -> None:
    named = fp.leaves(model.params).items()
    tables = [path for path, x in named if is_table(x.dims) and x.sizes[0] == model.vocab]
    tables = [path for path in tables if path in ("embed", "head")] or tables
    if set(tables) - select(run.trainable, _trained(model), "trainable"):
        key = f"lora.also_train=[{','.join(tables)}]" if run.lora else "trainable"
        raise InputError(f"new_tokens get rows that are frozen, so cannot be learnt. Set {key}.")


def _given(value: Any, default: Any) -> Any:
    return default if value is None else value


def _balancing(moe: Moe, model: models.Model) -> Moe:
    routers = model._routers()
    fresh = model._has_fresh_experts()
    if fresh and routers is None and moe.balance is None:
        raise InputError(
            "the module has fresh experts, and no auxiliary loss that would keep some from "
            "starving. Give a built-in family's config as the model, or from_module a loss of your "
            "own. To train it with no balancing, set moe.balance=0."
        )
    bias_rate = _given(moe.bias_rate, BIAS_RATE if routers and fresh and routers.biased else 0.0)
    balance = routers.asked if routers else 0.0
    if routers and fresh and not (balance or bias_rate):
        balance = routers.usual
    return replace(moe, balance=_given(moe.balance, balance), bias_rate=bias_rate)


def _idle(run: Run, model: models.Model) -> Iterator[tuple[str, str]]:
    """The keys that are off their defaults and can have no effect, and why."""
    o, moe = run.optimizer, run.moe
    name, schedule = f"with optimizer.name={o.name}", f"with optimizer.schedule={o.schedule}"
    unused = {
        "momentum": name if o.name != "sgd" else None,
        "betas": name if o.name == "sgd" else None,
        "eps": name if o.name == "sgd" else None,
        "min_lr": schedule if o.schedule == "constant" else None,
        "decay_until": schedule if o.schedule == "constant" else None,
        "decay_steps": schedule if o.schedule != "wsd" else None,
    }
    unused |= dict.fromkeys(
        ["betas", "eps", "weight_decay"] if o.name.endswith(".py") else [], name
    )
    for key, cause in unused.items():
        if cause and getattr(o, key) != getattr(Optimizer(), key):
            yield f"optimizer.{key}", cause
    if model._routers() is None:
        own = run.model.endswith(".py")
        cause = "on your own model, whose loss must add it" if own else "on a model with no experts"
        for key in ("balance", "z_loss", "bias_rate"):
            if getattr(moe, key):
                yield f"moe.{key}", cause
    if moe.balance_over != Moe().balance_over and not moe.balance:
        yield "moe.balance_over", "without moe.balance"
    sources = listed(run.data.path) + (listed(run.eval.path) if run.eval else [])
    sources = [x for x in sources if not x.path.lower().endswith((*TEXTS, *TABLES, *PACKINGS))]
    found = (file for source in sources for file in files(source))
    with suppress(InputError):  # `plan` needs no data, and any other command says what is wrong
        flat = (x.suffix == ".npy" and record_length(x) is None for x in found)
        if run.data.eos is not None and not any(flat):
            yield "data.eos", "without a flat .npy file"
