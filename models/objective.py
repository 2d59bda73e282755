"""A loss that is a function of the targets' log-probabilities."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fn_parallel import Batch, InputError, leaves, ops
from fn_parallel.core import numbers

Function = Callable[[Tensor, Batch], tuple[Tensor, Any, Any]]


@dataclass(frozen=True)
class Objective:
    function: Function
    of_tokens: Callable[..., Tensor] = ops.log_probs  # gives what the function takes
    count: Callable[[Batch], Any] | None = (
        None  # of a whole step, if it is known without the function
    )

    def __call__(self, values_BS: Tensor, batch: Batch) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        found = self.function(values_BS, batch)
        if not (isinstance(found, tuple) and len(found) == 3 and isinstance(found[0], Tensor)):
            raise InputError("an objective must return (sum, count, aux), where aux may be None.")
        total, count, aux = found
        if total.ndim or not isinstance(aux, Mapping | None):
            raise InputError("an objective's sum must be one number, and its aux a dict or None.")
        scalar = numbers.scalar(count, torch.float64, total.device)
        named = leaves(dict(aux or {})).items()
        stats = {name: numbers.scalar(x, torch.float64, total.device) for name, x in named}
        return total.to(values_BS.dtype), scalar.detach(), stats

    def step_count(self, batch: Batch, like: Tensor) -> Tensor:
        """What the step's sum will be divided by, and so a term that is a mean multiplied by."""
        step = replace(batch.step or batch, axes=batch.axes.mesh.axes())
        count = (
            self.count(step) if self.count else self(like.new_zeros(step["targets"].shape), step)[1]
        )
        return numbers.scalar(count, like.dtype, like.device)
