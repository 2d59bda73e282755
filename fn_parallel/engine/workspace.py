"""When each weight is gathered and freed, and when its gradient is reduced.

Autograd on one thread runs nodes in the reverse of the order they were made. So when the backward
pass reaches a block, every weight that was first read after that block has its whole gradient.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from fn_parallel.core.layout import Sharded
from fn_parallel.engine.buckets import Bucket, into_buckets

BLOCK = re.compile(r"(?:.*?\.)??layers\.\d+\.")


@dataclass(eq=False)
class Unit:
    """A block's leaves, or those before or after the blocks."""

    buckets: list[Bucket]
    is_block: bool
    first_read: int | None = None  # the blocks that had run by then, in this micro-batch
    pinned: bool = False  # read outside the block loop, which alone knows when to gather again

    def fetch(self) -> None:
        for bucket in self.buckets:
            bucket.fetch()

    def wait(self) -> None:
        self.fetch()
        for bucket in self.buckets:
            bucket.wait()

    def release(self) -> None:
        for bucket in self.buckets if self.is_block else ():
            bucket.release()


@dataclass(frozen=True, eq=False)
class Slot:
    """The `Source` of a weight that a loss is handed."""

    workspace: "Workspace"
    unit: Unit
    bucket: Bucket
    path: str

    def weight(self, pin: bool) -> Sharded:
        if self.unit.first_read is None:
            self.unit.first_read = len(self.workspace.blocks)
            self.unit.fetch()
        self.unit.pinned |= pin
        self.bucket.wait()
        return self.bucket.weights[self.path]

    def __call__(self) -> Tensor:
        return self.weight(pin=True).local


class Workspace:
    """The working weights and gradient sums of one step."""

    def __init__(self, masters: dict[str, Sharded], micro_batches: int) -> None:
        runs = groupby(masters, key=lambda path: (found := BLOCK.match(path)) and found[0])
        self.units = [
            Unit(into_buckets({path: masters[path] for path in paths}, micro_batches), bool(block))
            for block, paths in runs
        ]
        self.buckets = [bucket for unit in self.units for bucket in unit.buckets]
        self.blocks: list[list[Unit]] = []  # those that have run and have a backward pass
        self.position: int | None = None  # the block that the backward pass is in
        self.unreduced: list[Unit] = []
        self.in_flight: list[Iterator[None]] = []
        self.last = False

    def leaves(self) -> dict[str, Sharded]:
        """Weights that are gathered when they are first read."""
        return {
            path: Sharded(Slot(self, unit, bucket, path), master.layout.gathered)
            for unit in self.units
            for bucket in unit.buckets
            for path, master in bucket.masters.items()
        }

    def begin(self, last: bool) -> None:
        """Before a micro-batch's forward pass."""
        self.last, self.unreduced = last, self.units[::-1]
        first_block = next((unit for unit in self.units if unit.is_block), None)
        for unit in self.units:
            unit.first_read, unit.pinned = None, False
            for bucket in unit.buckets:
                if not (unit.is_block and bucket.transient) or unit is first_block:
                    bucket.fetch()

    def ran_block(self, units: list[Unit], outputs: list[Tensor], keep: bool) -> None:
        """After a block's forward pass: free its weights, and get them back for its backward."""
        for unit in units:
            if not (keep or unit.pinned):
                unit.release()
        if outputs := [x for x in outputs if x.grad_fn]:
            index = len(self.blocks)
            self.blocks.append(units)
            for x in outputs:
                x.register_hook(lambda _: self._reach(index))

    def backward(self, objective: Tensor) -> None:
        """Run a micro-batch's backward pass, with the reductions that are due under it."""
        weights = [w for bucket in self.buckets for w in bucket.weights.values()]
        inputs = [x for w in weights if w.sink is not None for x in (w.local, w.sink)]
        self.position = len(self.blocks)
        if objective.requires_grad and inputs:
            with torch.autograd.set_multithreading_enabled(False):
                objective.backward(inputs=inputs)
        self.blocks, self.position = [], None
        self._reduce(self.unreduced)

    def _reach(self, index: int) -> None:
        """The backward pass is about to enter a block."""
        if self.position is None:
            raise RuntimeError("a loss cannot run autograd through blocks: use torch.func.")
        if index >= self.position:
            return
        self.position = index
        done = [unit for unit in self.unreduced if (unit.first_read or 0) > index]
        for unit in done:
            unit.release()
        for unit in self.blocks[index]:
            unit.wait()
        for unit in self.blocks[index - 1] if index else ():
            unit.fetch()
        self._reduce(done)

    def _reduce(self, units: list[Unit]) -> None:
        """Move each reduction in flight on by one collective, then start those of `units`."""
        self.unreduced = [unit for unit in self.unreduced if unit not in units]
        started = [bucket.reduce(self.last) for unit in units for bucket in unit.buckets]
        self.in_flight = [steps for steps in self.in_flight + started if next(steps, 0) is None]

    def gradients(self) -> dict[str, Tensor]:
        """The summed gradient of each trainable leaf."""
        while self.in_flight:
            self._reduce([])
        return {path: x for bucket in self.buckets for path, x in bucket.gradients().items()}

    def close(self) -> None:
        """Free the working weights now, whoever still holds a `Slot`."""
        for bucket in self.buckets:
            bucket.weights.clear()
