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

from fn_parallel import _torch
from fn_parallel.core import host, nodes, recording
from fn_parallel.core.layout import Sharded, mesh_of
from fn_parallel.core.reverse import pulling
from fn_parallel.core.sums import sink_of
from fn_parallel.core.trees import Tree, block_of
from fn_parallel.engine.buckets import Bucket, into_buckets


@dataclass(eq=False)
class WeightGroup:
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
        """Made when first needed, so that the GPU already has work to do meanwhile."""
        # They outlive any transform within the loss.
        with _torch.without_transforms(), recording.unwatched():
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


def without_views(tree: Tree, groups: list[WeightGroup]) -> Tree:
    """The tree, with a copy in place of each view of a weight that `release` may free."""
    buckets = [b for group in groups if group.is_block for b in group.buckets if b.transient]
    weights = {_torch.storage_id(w.local) for bucket in buckets for w in bucket.weights.values()}

    def is_view(x: object) -> bool:
        return isinstance(x, Tensor) and _torch.storage_id(x) in weights

    if not (weights and any(map(is_view, nodes.tensors(tree)))):
        return tree
    return nodes.map_trees(lambda x: x.clone() if is_view(x) else x, tree)


@dataclass(eq=False)
class Pass:
    """One micro-batch's way through one chunk of the model, and back."""

    chunk: int
    groups: list[WeightGroup]  # whose gradients are still to be reduced, last first
    input: Tensor | None = None  # from the chunk before
    output: Tensor | None = None  # for the chunk after
    scans: int = 0
    # The blocks that have a backward pass, and how many had run when each group was first read.
    blocks: list[list[WeightGroup]] = field(default_factory=list)
    first_read: dict[WeightGroup, int] = field(default_factory=dict)
    position: int | None = None  # the block that the backward pass is in
    # Under a zero-bubble schedule, the matmuls for the weights' gradients, which `finish` runs.
    deferred: list[Callable[[], None]] | None = None


@dataclass(frozen=True, eq=False)
class LazyWeight:
    """The `Source` of a weight that a loss is handed."""

    workspace: "Workspace"
    group: WeightGroup | None  # None on a stage that does not hold it
    path: str

    def weight(self, pin: bool) -> Sharded:
        group, current = self.group, self.workspace.current
        if group is None or current.chunk not in group.chunks:
            raise RuntimeError(
                f"{self.path} belongs to another chunk of the pipeline. Read weights only in the "
                "function that gives `scan` its input, in blocks, or once `scan` has an output."
            )
        if group not in current.first_read:
            current.first_read[group] = len(current.blocks)
            group.fetch()
        if pin:
            group.pins.add(current)
        bucket = next(bucket for bucket in group.buckets if self.path in bucket.masters)
        bucket.wait()
        return bucket.weights[self.path]

    def __call__(self) -> Tensor:
        return self.weight(pin=True).local


class Workspace:
    """The working weights and gradient sums of one step."""

    def __init__(self, masters: dict[str, Sharded], micro_batches: int) -> None:
        self.mesh = mesh_of(masters)
        self.groups: list[WeightGroup] = []
        self.layouts = {path: leaf.layout.gathered for path, leaf in masters.items()}
        held = [path for path, layout in self.layouts.items() if layout.held]
        for (block, chunks), paths in groupby(
            held, lambda p: (block_of(p), self.layouts[p].chunks)
        ):
            some = {path: masters[path] for path in paths}
            stages = next(iter(some.values())).layout.stages
            here = [chunk for chunk in chunks if chunk % stages.size == stages.index]
            passes = micro_batches * len(here)
            self.groups.append(WeightGroup(some, micro_batches, bool(block), here, passes))
        self.prefetches = any(
            x.layout.stored.size > 1 or x.layout.offload == "all" for x in masters.values()
        )
        self.current = Pass(0, [])
        self.in_flight: list[Iterator[None]] = []

    @property
    def buckets(self) -> list[Bucket]:
        return [bucket for group in self.groups for bucket in group.buckets]

    def leaves(self) -> dict[str, Sharded]:
        """Weights that are gathered when they are first read."""
        groups = {path: group for group in self.groups for path in group.masters}
        return {p: Sharded(LazyWeight(self, groups.get(p), p), x) for p, x in self.layouts.items()}

    def begin(self, chunk: int) -> Pass:
        """Before a forward pass."""
        groups = [group for group in self.groups if chunk in group.chunks]
        first_block = next((group for group in groups if group.is_block), None)
        for group in groups if self.prefetches else ():
            for bucket in group.buckets:
                if not (group.is_block and bucket.transient) or group is first_block:
                    bucket.fetch()
        self.current = Pass(chunk, groups[::-1])
        return self.current

    def ran_block(self, groups: list[WeightGroup], outputs: list[Tensor], keep: bool) -> None:
        """After a block's forward pass: free its weights, and get them back for its backward."""
        for group in () if keep else groups:
            group.release()
        if outputs := [x for x in outputs if x.grad_fn]:
            index = len(self.current.blocks)
            self.current.blocks.append(groups)
            for x in outputs:
                x.register_hook(lambda _: self._reach(index))

    def backward(self, current: Pass, roots: list[tuple[Tensor, Tensor]], split: bool) -> None:
        """Run a backward pass from some tensors and their cotangents, with reductions under it.

        If `split`, the matmuls for the weights' gradients and the reductions wait for `finish`.
        """
        self.current = current
        current.position, current.deferred = len(current.blocks), [] if split else None
        buckets = [bucket for group in current.groups for bucket in group.buckets]
        for total in (total for bucket in buckets for total in bucket.sums.values()):
            total.deferred = current.deferred
        weights = [w for bucket in buckets for w in bucket.weights.values()]
        inputs = [x for w in weights if (sink := sink_of(w)) is not None for x in (w.local, sink)]
        inputs += [] if current.input is None else [current.input]
        if inputs and (roots := [root for root in roots if root[0].requires_grad]):
            tensors, cotangents = zip(*roots, strict=True)
            with pulling():
                torch.autograd.backward(tensors, cotangents, inputs=inputs)
        current.position = None
        for group in current.groups:
            group.pins.discard(current)
        if not split:
            self.finish(current)

    def finish(self, current: Pass) -> None:
        while current.deferred:
            current.deferred.pop()()
        self._reduce(current, current.groups)

    def _reach(self, index: int) -> None:
        """The backward pass is about to enter a block."""
        current = self.current
        if current.position is None:
            raise RuntimeError("a loss cannot run autograd through blocks: use torch.func.")
        if index >= current.position:
            return
        current.position = index
        done = [group for group in current.groups if current.first_read.get(group, 0) > index]
        for group in done:
            group.pins.discard(current)
            group.release()
        for group in current.blocks[index]:
            group.wait()
        for group in current.blocks[index - 1] if index else ():
            group.fetch()
        self._reduce(current, done if current.deferred is None else [])

    def _reduce(self, current: Pass, groups: list[WeightGroup]) -> None:
        """Move each reduction in flight on by one collective, then start those of `groups`."""
        current.groups = [group for group in current.groups if group not in groups]
        for group in groups:
            group.passes -= 1
        started = [bucket.reduce(not group.passes) for group in groups for bucket in group.buckets]
        with self.mesh._memory_for("gradients"):
            self.in_flight = [steps for steps in self.in_flight + started if next(steps, 0) is None]

    def expect(self, more: bool) -> None:
        """Before a micro-batch that runs by itself: say whether `more` come after it."""
        for group in self.groups:
            group.passes = (1 + more) * len(group.chunks)

    def rest(self) -> None:
        """Leave nothing in flight, and no weight that the next micro-batch would free."""
        while self.in_flight:
            self._reduce(self.current, [])
        for group in self.groups:
            if any(bucket.arriving for bucket in group.buckets):
                group.wait()
            group.release()

    def gradients(self) -> dict[str, Tensor]:
        """The gradient of each trainable leaf that is here, summed over this stage."""
        self.rest()
        if any(layout.offload != "none" for layout in self.layouts.values()):
            host.settle(self.mesh.device)
        return {path: x for bucket in self.buckets for path, x in bucket.gradients().items()}

    def close(self) -> None:
        """Free the working weights now, whoever still holds a `LazyWeight`."""
        for bucket in self.buckets:
            bucket.close()
