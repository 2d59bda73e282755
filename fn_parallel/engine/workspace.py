"""When each weight is gathered and freed, and when its gradient is reduced.

Under `in_order`, autograd runs nodes in the reverse of the order they were made. So when the
backward pass reaches a block, every weight that was first read after that block has its whole
gradient.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from fn_parallel.core import host, recording
from fn_parallel.core.layout import Sharded, storage_id
from fn_parallel.core.reverse import pulling
from fn_parallel.core.trees import Tree, block_of
from fn_parallel.engine.buckets import Bucket, into_buckets


@dataclass(eq=False)
class Unit:
    """A block's leaves, or those before or after the blocks."""

    masters: dict[str, Sharded]
    micro_batches: int
    is_block: bool
    chunks: list[int]  # those on this stage that read it
    passes: int  # that have yet to add to its gradient
    # Passes that read it outside the block loop, which alone knows when to gather again.
    pins: set["Pass"] = field(default_factory=set)

    @cached_property
    @torch.compiler.disable
    def buckets(self) -> list[Bucket]:
        """Made when first needed, by when the GPU has work."""
        # They outlive any transform within the loss.
        with torch._C._DisableFuncTorch(), recording.unwatched():
            return into_buckets(self.masters, self.micro_batches)

    def fetch(self) -> None:
        for bucket in self.buckets:
            bucket.fetch()

    def wait(self) -> None:
        self.fetch()
        for bucket in self.buckets:
            bucket.wait()

    def release(self) -> None:
        for bucket in self.buckets if self.is_block and not self.pins else ():
            bucket.release()


def without_views(tree: Tree, units: list[Unit]) -> Tree:
    """The tree, with a copy in place of each view of a weight that `release` may free."""
    buckets = [b for unit in units if unit.is_block for b in unit.buckets if b.transient]
    weights = {storage_id(w.local) for bucket in buckets for w in bucket.weights.values()}

    def is_view(x: object) -> bool:
        return isinstance(x, Tensor) and storage_id(x) in weights

    if not (weights and pytree.tree_any(is_view, tree)):
        return tree
    return pytree.tree_map(lambda x: x.clone() if is_view(x) else x, tree)


@dataclass(eq=False)
class Pass:
    """One micro-batch's way through one chunk of the model, and back."""

    chunk: int
    units: list[Unit]  # whose gradients are still to be reduced, last first
    input: Tensor | None = None  # from the chunk before
    output: Tensor | None = None  # for the chunk after
    scans: int = 0
    blocks: list[list[Unit]] = field(default_factory=list)  # that ran, and have a backward pass
    first_read: dict[Unit, int] = field(default_factory=dict)  # the blocks that had run by then
    position: int | None = None  # the block that the backward pass is in
    deferred: list[Callable[[], None]] | None = None  # the weights' half, if the pass is split


@dataclass(frozen=True, eq=False)
class Slot:
    """The `Source` of a weight that a loss is handed."""

    workspace: "Workspace"
    unit: Unit | None  # None on a stage that does not hold it
    path: str

    def weight(self, pin: bool) -> Sharded:
        unit, current = self.unit, self.workspace.current
        if unit is None or current.chunk not in unit.chunks:
            raise RuntimeError(
                f"{self.path} belongs to another chunk of the pipeline. Read weights only in the "
                "function that gives `scan` its input, in blocks, or once `scan` has an output."
            )
        if unit not in current.first_read:
            current.first_read[unit] = len(current.blocks)
            unit.fetch()
        if pin:
            unit.pins.add(current)
        bucket = next(bucket for bucket in unit.buckets if self.path in bucket.masters)
        bucket.wait()
        return bucket.weights[self.path]

    def __call__(self) -> Tensor:
        return self.weight(pin=True).local


class Workspace:
    """The working weights and gradient sums of one step."""

    def __init__(self, masters: dict[str, Sharded], micro_batches: int) -> None:
        self.units: list[Unit] = []
        self.layouts = {path: leaf.layout.gathered for path, leaf in masters.items()}
        held = [path for path, layout in self.layouts.items() if layout.held]
        for (block, chunks), paths in groupby(
            held, lambda p: (block_of(p), self.layouts[p].chunks)
        ):
            some = {path: masters[path] for path in paths}
            stages = next(iter(some.values())).layout.stages
            here = [chunk for chunk in chunks if chunk % stages.size == stages.index]
            passes = micro_batches * len(here)
            self.units.append(Unit(some, micro_batches, bool(block), here, passes))
        self.travel = any(
            x.layout.stored.size > 1 or x.layout.offload == "all" for x in masters.values()
        )
        self.current = Pass(0, [])
        self.in_flight: list[Iterator[None]] = []

    @property
    def buckets(self) -> list[Bucket]:
        return [bucket for unit in self.units for bucket in unit.buckets]

    def leaves(self) -> dict[str, Sharded]:
        """Weights that are gathered when they are first read."""
        units = {path: unit for unit in self.units for path in unit.masters}
        return {p: Sharded(Slot(self, units.get(p), p), x) for p, x in self.layouts.items()}

    def begin(self, chunk: int) -> Pass:
        """Before a forward pass."""
        units = [unit for unit in self.units if chunk in unit.chunks]
        first_block = next((unit for unit in units if unit.is_block), None)
        for unit in units if self.travel else ():
            for bucket in unit.buckets:
                if not (unit.is_block and bucket.transient) or unit is first_block:
                    bucket.fetch()
        self.current = Pass(chunk, units[::-1])
        return self.current

    def ran_block(self, units: list[Unit], outputs: list[Tensor], keep: bool) -> None:
        """After a block's forward pass: free its weights, and get them back for its backward."""
        for unit in () if keep else units:
            unit.release()
        if outputs := [x for x in outputs if x.grad_fn]:
            index = len(self.current.blocks)
            self.current.blocks.append(units)
            for x in outputs:
                x.register_hook(lambda _: self._reach(index))

    def backward(self, own: Pass, roots: list[tuple[Tensor, Tensor]], split: bool) -> None:
        """Run a backward pass from some tensors and their cotangents, with reductions under it.

        If `split`, the matmuls for the weights' gradients and the reductions wait for `finish`.
        """
        self.current, own.position, own.deferred = own, len(own.blocks), [] if split else None
        buckets = [bucket for unit in own.units for bucket in unit.buckets]
        for total in (total for bucket in buckets for total in bucket.sums.values()):
            total.deferred = own.deferred
        weights = [w for bucket in buckets for w in bucket.weights.values()]
        inputs = [x for w in weights if w.sink is not None for x in (w.local, w.sink)]
        inputs += [] if own.input is None else [own.input]
        if inputs and (roots := [root for root in roots if root[0].requires_grad]):
            tensors, cotangents = zip(*roots, strict=True)
            with pulling():
                torch.autograd.backward(tensors, cotangents, inputs=inputs)
        own.position = None
        for unit in own.units:
            unit.pins.discard(own)
        if not split:
            self.finish(own)

    def finish(self, own: Pass) -> None:
        while own.deferred:
            own.deferred.pop()()
        self._reduce(own, own.units)

    def _reach(self, index: int) -> None:
        """The backward pass is about to enter a block."""
        own = self.current
        if own.position is None:
            raise RuntimeError("a loss cannot run autograd through blocks: use torch.func.")
        if index >= own.position:
            return
        own.position = index
        done = [unit for unit in own.units if own.first_read.get(unit, 0) > index]
        for unit in done:
            unit.pins.discard(own)
            unit.release()
        for unit in own.blocks[index]:
            unit.wait()
        for unit in own.blocks[index - 1] if index else ():
            unit.fetch()
        self._reduce(own, done if own.deferred is None else [])

    def _reduce(self, own: Pass, units: list[Unit]) -> None:
        """Move each reduction in flight on by one collective, then start those of `units`."""
        own.units = [unit for unit in own.units if unit not in units]
        for unit in units:
            unit.passes -= 1
        started = [bucket.reduce(not unit.passes) for unit in units for bucket in unit.buckets]
        self.in_flight = [steps for steps in self.in_flight + started if next(steps, 0) is None]

    def expect(self, more: bool) -> None:
        """Before a micro-batch that runs by itself: say whether `more` come after it."""
        for unit in self.units:
            unit.passes = (1 + more) * len(unit.chunks)

    def rest(self) -> None:
        """Leave nothing in flight, and no weight that the next micro-batch would free."""
        while self.in_flight:
            self._reduce(self.current, [])
        for unit in self.units:
            if any(bucket.arriving for bucket in unit.buckets):
                unit.wait()
            unit.release()

    def gradients(self) -> dict[str, Tensor]:
        """The gradient of each trainable leaf that is here, summed over this stage."""
        self.rest()
        for device in {x.mesh.device for x in self.layouts.values() if x.offload != "none"}:
            host.settle(device)
        return {path: x for bucket in self.buckets for path, x in bucket.gradients().items()}

    def close(self) -> None:
        """Free the working weights now, whoever still holds a `Slot`."""
        for bucket in self.buckets:
            bucket.weights.clear()
