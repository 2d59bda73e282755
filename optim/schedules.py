"""The learning rate as a function of the step."""

import math
from collections.abc import Callable
from typing import Any, Literal, get_args

from fn_parallel.core.errors import InputError
from fn_parallel.core.numbers import cos, where

Schedule = Callable[[Any], Any]  # from a step to a rate; either may be a scalar tensor
Kind = Literal["constant", "cosine", "linear", "wsd"]


def schedule(
    kind: Kind,
    lr: float,
    *,
    warmup: int = 0,
    min_lr: float = 0.0,
    decay_until: int | None = None,
    decay_steps: int | None = None,
) -> Schedule:
    """The rate at each step, counted from 1: up to `lr` by `warmup`, to `min_lr` by `decay_until`.

    "cosine" and "linear" fall from the end of the warm-up. "wsd" holds, then falls in a line over
    `decay_steps`, by default a fifth of `decay_until`.

    >>> rate = optim.schedule("linear", 1.0, warmup=2, decay_until=6)
    >>> [rate(step) for step in (1, 2, 4, 6)]
    [0.5, 1.0, 0.5, 0.0]
    """
    if kind not in get_args(Kind):
        raise InputError(f'unknown schedule "{kind}": choose from {", ".join(get_args(Kind))}.')
    if kind != "constant" and decay_until is None:
        raise InputError(f"a {kind} schedule needs decay_until, the step that reaches min_lr.")
    end = decay_until or 0
    start = end - (end / 5 if decay_steps is None else decay_steps) if kind == "wsd" else warmup

    def rate(step: Any) -> Any:
        # With no branch on the step, which under `fp.jit` is on the device.
        held = lr
        if kind != "constant":
            fallen = where(step >= end, 1.0, (step - start) / (end - start or 1))
            left = (1 + cos(math.pi * fallen)) / 2 if kind == "cosine" else 1 - fallen
            held = where(step <= start, lr, min_lr + (lr - min_lr) * left)
        return where(step <= warmup, lr * step / warmup, held) if warmup else held

    return rate
