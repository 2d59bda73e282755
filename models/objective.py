"""A loss that is a function of the targets' log-probabilities."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from fn_parallel import Batch, InputError, leaves, ops
from fn_parallel.core import fast, numbers, recording
from fn_parallel.models import objective_trial

Function = Callable[[Tensor, Batch], tuple[Tensor, Any, Any]]
VARYING_COUNT = (
    "the objective's count depends on the log-probabilities, so the terms of balancing or mtp "
    "cannot be weighted beside it. Count from the batch alone, or turn those off."
)
NO_SUM = (
    "the objective's sum and count must add up over rows, which ranks and micro-batches split. "
    "Return sums and no means, and pass statistics of several rows as `arrays`. To compare n rows, "
    "build the batch with `group=n`."
)


@dataclass(frozen=True)
class Objective:
    function: Function
    of_tokens: Callable[..., Tensor] = ops.log_probs  # gives what the function takes
    count: Callable[[Batch], Any] | None = None  # of a whole step, if known without the function
    fails: dict[int, bool] = field(default_factory=dict, compare=False)  # `check`, by batch.group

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

    def check(self, batch: Batch) -> None:
        """Refuse a user's function that would give another loss on a step that is split."""
        step = batch.step or batch
        is_split = len(step) > step.group and (batch.axes.size > 1 or len(batch) < len(step))
        if self.count or step.held or not is_split or batch.axes.mesh.device.type == "meta":
            return
        if not (step.group in self.fails or fast.transformed() or recording.capturing()):
            self.fails[step.group] = objective_trial.fails_to_add_up(self, step)
        if self.fails.get(step.group):
            recording.refuse(True, NO_SUM)

    def with_fixed_count(self) -> "Objective":
        """For a loss with further terms. It refuses a count that `step_count` would get wrong."""

        def checked(values_BS: Tensor, batch: Batch) -> Any:
            total, count, aux = self(values_BS, batch)
            recording.refuse(count != self(torch.zeros_like(values_BS), batch)[1], VARYING_COUNT)
            return total, count, aux

        return self if self.count else replace(self, function=checked)

    def reporting_count(self) -> "Objective":
        """With only its count in its aux, which comes back summed."""

        def reporting(values_BS: Tensor, batch: Batch) -> Any:
            total, count, _ = self(values_BS, batch)
            return total, count, {"count": count}

        return replace(self, function=reporting)

    def step_count(self, batch: Batch, like: Tensor) -> Tensor:
        """What the step's sum will be divided by, and so a term that is a mean multiplied by."""
        step = replace(batch.step or batch, axes=batch.axes.mesh.axes())
        count = (
            self.count(step) if self.count else self(like.new_zeros(step["targets"].shape), step)[1]
        )
        return numbers.scalar(count, like.dtype, like.device)
