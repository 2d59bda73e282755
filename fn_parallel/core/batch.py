"""The rows of a step."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor

from fn_parallel.core import recording
from fn_parallel.core.errors import InputError
from fn_parallel.core.mesh import Axes
from fn_parallel.core.sequence import Sequence

IGNORE = -100  # the label of a token that is no target


@dataclass(frozen=True, eq=False)
class Batch:
    """Named arrays with rows first, of which `batch[name]` is this rank's share on its device.

    Every rank holds all the rows on the host, so that all know the number of `targets` without
    asking, and a micro-batch is the same rows on every mesh. `first_row` places it in its step.
    Under `jit`, the arrays and the counts are on the device, and `first_row` may be.
    """

    arrays: Mapping[str, Tensor]
    axes: Axes  # that split the rows
    targets: int | Tensor | None = None  # in the whole step, if known
    first_row: Any = 0
    real_tokens: int | Tensor | None = None  # in the whole step, if known
    sequence: Sequence | None = None  # how a model may split the positions; the arrays are whole

    def __post_init__(self) -> None:
        rows = {name: len(array) for name, array in self.arrays.items()}
        if len(set(rows.values())) != 1:
            raise InputError(f"a batch's arrays must have the same number of rows, not {rows}.")

    def __len__(self) -> int:
        return len(next(iter(self.arrays.values())))

    def __getitem__(self, name: str) -> Tensor:
        return recording.to_device(self.host(name), self.axes.mesh.device)

    def host(self, name: str) -> Tensor:
        """This rank's rows, left where they are."""
        rows = self.axes.span(len(self))
        return self.arrays[name][rows.start : rows.stop]

    def rows(self, start: int, stop: int) -> Self:
        """Some consecutive rows, split over the same axes."""
        arrays = {name: array[start:stop] for name, array in self.arrays.items()}
        return replace(self, arrays=arrays, first_row=self.first_row + start)
