"""Trying a user's objective on a few rows, together and apart."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fn_parallel import Batch
from fn_parallel.core import recording

GROUPS = 4  # of rows
CUTS = 2, 3  # A rank's own rows, in a closure, broadcast with these parts only if it has one row.
ROUNDING = 1e-2  # with room for a function that computes in 16 bits


@dataclass(frozen=True)
class _WithoutAxes:
    """A batch on which a function fails if it calls a collective, or runs a model."""

    batch: Batch

    def __getattr__(self, name: str) -> Any:
        if name == "axes":
            raise AttributeError(name)
        return getattr(self.batch, name)

    def __getitem__(self, name: str) -> Tensor:
        return self.batch[name]

    def __len__(self) -> int:
        return len(self.batch)


@torch.compiler.disable
def fails_to_add_up(objective: Callable[..., Any], step: Batch) -> bool:
    """Whether that is seen. It is not of a function that raises here, or never repeats a result."""
    device, generator = step.axes.mesh.device, torch.Generator().manual_seed(0)

    def noise(like: Tensor) -> Tensor:
        return torch.rand(like.shape, generator=generator).to(like.device)

    def result(start: int, stop: int) -> Tensor:
        """The sum and the count of some groups."""
        rows = _WithoutAxes(some.rows(start * size, stop * size))
        return torch.stack(objective(values_BS[start * size : stop * size], rows)[:2])

    devices = [device] if device.type == "cuda" else []
    with recording.outside(), torch.no_grad(), torch.random.fork_rng(devices):
        size, groups = step.group, len(step) // step.group
        picked = [i * groups // GROUPS * size + j for i in range(GROUPS) for j in range(size)]
        arrays = {name: x[picked] for name, x in step.arrays.items()}
        # A first step's rewards may all be equal, which would hide their mean.
        arrays |= {n: x + noise(x).to(x.dtype) for n, x in arrays.items() if x.is_floating_point()}
        some = replace(step, arrays=arrays, axes=step.axes.mesh.axes())
        values_BS = -noise(some["targets"]) * (some["targets"] >= 0)
        for cut in CUTS:
            with suppress(Exception):
                whole, first, rest = result(0, GROUPS), result(0, cut), result(cut, GROUPS)
                agree = (first + rest - whole).abs() <= ROUNDING * (first.abs() + rest.abs())
                if whole.equal(result(0, GROUPS)) and whole.isfinite().all() and not agree.all():
                    return True
    return False
