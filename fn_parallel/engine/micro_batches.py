"""A step's rows, cut into micro-batches."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fn_parallel.core import nodes, recording
from fn_parallel.core.batch import Batch, Held
from fn_parallel.core.numbers import Number, plain
from fn_parallel.core.trees import tree_map


class MicroBatches:
    """At most `parts` runs of rows, of one size but for the last. `batch` may be a plain tree."""

    def __init__(self, batch: Any, parts: int) -> None:
        self.batch, self.count, self.size = batch, 1, None
        self.arrays = nodes.flatten(dict(batch.arrays) if isinstance(batch, Batch) else batch)[0]
        self.held = batch.held if isinstance(batch, Batch) else None
        if parts > 1:
            rows, group = len(batch if self.held else self.arrays[0]), getattr(batch, "group", 1)
            self.size = Held.of(rows // group, parts).size * group
            self.count = max(1, -(-rows // self.size))
        if self.held:
            batch.check_cut(self.size or len(batch))

    def all(self) -> list[Any]:
        return [self.at(i) for i in range(self.count)]

    def are_on(self, device: torch.device) -> bool:
        return all(isinstance(x, Tensor) and x.device == device for x in self.arrays)

    def at(self, index: Any) -> Any:
        """The index of any but the last may be a `Number`, if the rows `are_on` its device."""
        if (size := self.size) is None:
            return self.batch
        first_row, held = index * size, None
        if self.held:  # the arrays have only this rank's share of each
            count = size if isinstance(index, Number) else min(size, len(self.batch) - first_row)
            held, size = Held(count, count), len(self.batch.axes.span(size))
        start = index * size

        def rows(x: Tensor) -> Tensor:
            if not isinstance(start, Number):
                return x[start : start + size]
            taken = x.index_select(0, plain(start) + torch.arange(size, device=x.device))
            return recording.as_input(taken)

        if not isinstance(self.batch, Batch):
            return tree_map(rows, self.batch)
        arrays = {name: rows(x) for name, x in self.batch.arrays.items()}
        first_row = self.batch.first_row + first_row
        return replace(
            self.batch,
            arrays=arrays,
            first_row=first_row,
            held=held,
            step=self.batch.step or self.batch,
        )
