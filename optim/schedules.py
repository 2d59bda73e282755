"""The learning rate as a function of the step."""

import math
from collections.abc import Callable
from typing import Literal, get_args

from fn_parallel.core.errors import InputError

Schedule = Callable[[int], float]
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
    """
    if kind not in get_args(Kind):
        raise InputError(f'unknown schedule "{kind}": choose from {", ".join(get_args(Kind))}.')
    if kind != "constant" and decay_until is None:
        raise InputError(f"a {kind} schedule needs decay_until, the step that reaches min_lr.")
    end = decay_until or 0
    start = end - (end / 5 if decay_steps is None else decay_steps) if kind == "wsd" else warmup

    def rate(step: int) -> float:
        if step <= warmup:
            return lr * step / warmup
        if kind == "constant" or step <= start:
            return lr
        fallen = 1.0 if step >= end else (step - start) / (end - start)
        left = (1 + math.cos(math.pi * fallen)) / 2 if kind == "cosine" else 1 - fallen
        return min_lr + (lr - min_lr) * left

    return rate
