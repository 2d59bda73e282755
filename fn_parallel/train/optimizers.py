"""A run's `optimizer` keys as a transformation."""

import math
import weakref
from collections.abc import Mapping
from typing import Any

import fn_parallel as fp
from fn_parallel import InputError, optim
from fn_parallel.core.trees import Tree, first_matches, with_leaves
from fn_parallel.engine.fusion import scaled
from fn_parallel.optim.schedules import Schedule
from fn_parallel.optim.transforms import trainable
from fn_parallel.train import own_model
from fn_parallel.train.run_file import Optimizer


def own(o: Optimizer, schedule: Schedule) -> optim.Transformation | None:
    """That of a Python file. It is made once, since its rule would be compiled each time."""
    if not o.name.endswith(".py"):
        return None
    if not isinstance(
        found := own_model.function(o.name, "optimizer")(schedule), optim.Transformation
    ):
        raise InputError(f"{o.name}: optimizer(schedule) must return an optim.Transformation.")
    return found


def ignores_schedule(o: Optimizer) -> bool:
    """Whether a Python file's optimizer neither calls its `schedule` nor keeps it for later."""
    calls: list[Any] = []

    def schedule(step: Any) -> float:
        calls.append(step)
        return o.lr or 1.0

    kept, made = weakref.ref(schedule), own(o, schedule)
    del schedule
    return made is not None and not calls and kept() is None


def of(o: Optimizer, given: optim.Transformation | None, lr: float) -> optim.Transformation:
    """Clipping comes first even with no limit, since its state reports the norm."""
    clip = optim.clip_by_global_norm(o.clip or math.inf, float(o.norm))
    if o.name == "sgd":
        given = optim.sgd(lr, o.momentum, o.weight_decay)
    elif given is None:
        given = (optim.muon if o.name == "muon" else optim.adamw)(
            lr, o.betas, o.eps, o.weight_decay
        )
    return optim.chain(clip, given, *[_by_factors(o.lr_scale)] * bool(o.lr_scale))


def _by_factors(factors: Mapping[str, float]) -> optim.Transformation:
    """An update is the rate times something, so a factor on the one is a factor on the other."""

    def by_path(params: Tree) -> dict[str, float]:
        shares = first_matches(factors, trainable(params), "optimizer.lr_scale")
        return {p: x for paths, x in zip(shares, factors.values(), strict=True) for p in paths}

    def init(params: Tree) -> tuple[()]:
        by_path(params)
        return ()

    def update(updates: Tree, state: Any, params: Tree) -> tuple[Tree, Any]:
        named = fp.leaves(updates)
        return with_leaves(
            updates, {p: scaled(named[p], x) for p, x in by_path(params).items()}
        ), state

    return optim.Transformation(init, update)
