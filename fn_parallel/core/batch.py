"""The rows of a step."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from torch import Tensor

from fn_parallel.core import recording
from fn_parallel.core.errors import InputError
from fn_parallel.core.mesh import Axes
from fn_parallel.core.sequence import Sequence

IGNORE = -100  # the label of a token that is no target


class Held(NamedTuple):
    """A step's rows in micro-batches of a size, of which a rank holds only its share of each."""

    rows: int
    size: int

    @classmethod
    def of(cls, rows: int, micro_batches: int) -> Self:
        return cls(rows, max(1, -(-rows // micro_batches)))

    def own(self, axes: Axes) -> list[int]:
        starts = range(0, self.rows, self.size)
        return [at + i for at in starts for i in axes.span(min(self.size, self.rows - at))]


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
    held: Held | None = None  # if the arrays have only this rank's rows, after all
    group: int = 1  # so many rows in turn stay together, on one rank and in one micro-batch
    step: "Batch | None" = field(default=None, repr=False)  # of which this is a micro-batch

    def __post_init__(self) -> None:
        rows = {name: len(array) for name, array in self.arrays.items()}
        if len(set(rows.values())) != 1:
            raise InputError(f"a batch's arrays must have the same number of rows, not {rows}.")
        if self.group < 1 or len(self) % self.group or (self.held and self.group > 1):
            raise InputError(f"a batch of {len(self)} rows cannot be groups of {self.group}.")

    def __len__(self) -> int:
        return self.held.rows if self.held else len(next(iter(self.arrays.values())))

    def __getitem__(self, name: str) -> Tensor:
        return recording.to_device(self.host(name), self.axes.mesh.device)

    def own(self, index: int | None = None) -> range:
        """The rows of this rank, or of the one at `index` along the axes."""
        groups = self.axes.span(len(self) // self.group, index)
        return range(groups.start * self.group, groups.stop * self.group)

    def host(self, name: str) -> Tensor:
        """This rank's rows, left where they are."""
        if name not in self.arrays:
            raise KeyError(f'the batch has no "{name}", only {", ".join(self.arrays)}')
        if self.held:
            self.check_cut(len(self))
            return self.arrays[name]
        rows = self.own()
        return self.arrays[name][rows.start : rows.stop]

    def rows(self, start: int, stop: int) -> Self:
        """Some consecutive rows, split over the same axes."""
        self.check_cut(0)
        arrays = {name: array[start:stop] for name, array in self.arrays.items()}
        return replace(self, arrays=arrays, first_row=self.first_row + start)

    def check_cut(self, size: int) -> None:
        """Refuse to be taken so many rows at a time, if this rank would lack some of its own."""
        if self.held and size != self.held.size:
            raise InputError(
                f"this batch was built for micro-batches of {self.held.size} rows, and is used in "
                "another way. Call `fp.data.batches` without `micro_batches`."
            )
