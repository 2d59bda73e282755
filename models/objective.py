"""A loss that is a function of the targets' log-probabilities."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from fn_parallel import Batch, InputError, leaves, ops
from fn_parallel.core import fast, numbers, recording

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
    adds_up: dict[int, bool] = field(default_factory=dict, compare=False)  # by the size of group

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
        if not (step.group in self.adds_up or fast.transformed() or recording.capturing()):
            self.adds_up[step.group] = self._try_split(step)
        if not self.adds_up.get(step.group, True):
            recording.refuse(True, NO_SUM)

    @torch.compiler.disable
    def _try_split(self, step: Batch) -> bool:
        """On four of the step's groups, as three and one: no tensor of a rank's rows fits all."""
        size, mesh = step.group, step.axes.mesh
        rows = [i * (len(step) // size) // 4 * size + j for i in range(4) for j in range(size)]
        # A function that cannot take these rows says so by itself, on any split that it gets wrong.
        with suppress(Exception), recording.outside(), torch.no_grad():
            arrays = {name: x[rows] for name, x in step.arrays.items()}
            some = replace(step, arrays=arrays, axes=mesh.axes())
            drawn_BS = torch.rand(some["targets"].shape, generator=torch.Generator().manual_seed(0))
            values_BS = -drawn_BS.to(mesh.device) * (some["targets"] >= 0)
            whole, first, rest = (
                torch.stack(self(values_BS[start:stop], some.rows(start, stop))[:2])
                for start, stop in ((0, 4 * size), (0, 3 * size), (3 * size, 4 * size))
            )
            agree = (first + rest - whole).abs() <= 1e-2 * (first.abs() + rest.abs())
            return bool((agree | ~whole.isfinite()).all())
        return True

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
