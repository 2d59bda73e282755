"""Leaves that travel together: one gather for their weights, one reduction for their gradients."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from fn_parallel.core import fast, host, transfers
from fn_parallel.core.collectives import pad
from fn_parallel.core.layout import Layout, Sharded
from fn_parallel.core.sums import GradientSum, WithSink
from fn_parallel.engine.fusion import working_copy

ALONE = 2**24  # elements from which a slice fills the link by itself, and is not copied to share


def into_buckets(masters: dict[str, Sharded], micro_batches: int) -> list["Bucket"]:
    groups: dict[object, dict[str, Sharded]] = {}
    for path, leaf in masters.items():
        layout = leaf.layout
        # Judged by the largest slice, so that all ranks make the same buckets.
        size = math.prod(-(-n // a.size) for n, a in zip(layout.shape, layout.split, strict=True))
        kind = (
            layout.stored,
            layout.copies,
            layout.zero,
            layout.dtype,
            layout.trainable,
            layout.offload,
            layout.kept_as,
        )
        groups.setdefault(path if size >= ALONE else kind, {})[path] = leaf
    return [Bucket(group, micro_batches) for group in groups.values()]


class Bucket:
    """The working weights and the gradient sums of some leaves, for the length of one step."""

    def __init__(self, masters: dict[str, Sharded], micro_batches: int) -> None:
        self.masters = masters
        self.layouts = [leaf.layout for leaf in masters.values()]
        self.kind = self.layouts[0]  # what they all have in common
        self.mesh = self.kind.mesh
        self.streamed = self.kind.offload == "all"
        self.transient = self.streamed or (self.kind.zero == 3 and self.kind.stored.size > 1)
        # A frozen weight is held once, so a copy in another type lasts only while its block runs.
        self.transient |= self.kind.stored.size == 1 and self.kind.kept_as not in (
            None,
            self.kind.dtype,
        )
        self.weights: dict[str, Sharded] = {}
        terms = micro_batches * self.kind.replicas.size * len(self.kind.chunks)
        first = self.kind.dtype if terms == 1 else fast.accumulation_dtype(self.kind.dtype)
        self.sums = {
            path: GradientSum(leaf.layout.gathered.local_shape, first, self.mesh)
            for path, leaf in masters.items()
            if self.kind.trainable
        }
        if micro_batches > 1 and not self.streamed:
            for total in self.sums.values():
                total.lasts = self.kind.zero < 2 or self.kind.stored.size == 1
                total.derived = {} if self.kind.zero < 3 else None
        self.present = False
        self.arriving: Callable[[], list[Tensor]] | None = None
        self.reduced: Tensor | None = None

    def fetch(self) -> None:
        """Start the upload and the gather, unless the weights are here or on their way."""
        if self.present or self.arriving or (self.kind.stored.size == 1 and not self.streamed):
            return
        if not self.streamed:
            self.arriving = self._start_gather()
            return
        with host.beside(self.mesh.device, "weights") as wait:
            slices = self._start_gather()()

        def arrive() -> list[Tensor]:
            wait()
            return slices

        self.arriving = arrive

    def _start_gather(self) -> Callable[[], list[Tensor]]:
        with self.mesh._memory_for("weights"):
            parts = [working_copy(leaf) for leaf in self.masters.values()]
        if self.kind.stored.size == 1:
            return lambda: parts
        pairs = zip(parts, self.layouts, strict=True)
        with self.mesh._memory_for("buffers"):
            flat = _join([pad(x, at.stored_dim, _share(at)).reshape(1, -1) for x, at in pairs])
            transfer = transfers.all_gather(flat, self.kind.stored, "state")
        return lambda: list(map(_from_parts, self._unpack(transfer.wait()), self.layouts))

    def wait(self) -> None:
        """Have the weights here."""
        if not self.present:
            self.fetch()
            with self.mesh._memory_for("weights"):
                self._receive()

    def _receive(self) -> None:
        slices = (self.arriving or self._start_gather())()
        self.present, self.arriving = True, None
        for path, x in zip(self.masters, slices, strict=True):
            if path in self.weights:
                # The backward pass has saved views of this storage: refill it, unseen by autograd.
                weight = self.weights[path].local
                self.mesh._resize(weight, weight.nbytes)
                weight.data.copy_(x)
            else:
                self.weights[path] = self._weight(path, x)

    def _weight(self, path: str, x: Tensor) -> Sharded:
        own = x.clone(memory_format=torch.contiguous_format) if self.transient else x.contiguous()
        weight, layout = own.detach(), self.masters[path].layout.gathered
        if path not in self.sums:
            return Sharded(weight, layout)
        weight.requires_grad_().register_post_accumulate_grad_hook(partial(_move, self.sums[path]))
        return Sharded(WithSink(weight, self.sums[path].sink), layout)

    def release(self) -> None:
        """If they are transient, free the weights until the next `wait`."""
        if self.transient and self.present:
            for weight in self.weights.values():
                self.mesh._resize(weight.local, 0)
            self.present = False

    def close(self) -> None:
        self.weights.clear()
        for total in self.sums.values():
            total.derived = None

    def reduce(self, last: bool) -> Iterator[None]:
        """Sum the gradients over the replicas, yielding whenever a collective is in flight."""
        stored, copies = self.kind.stored, self.kind.copies
        scatter = stored.size > 1 and (last or self.kind.zero >= 2 or self.streamed)
        if not self.sums or not (scatter or self.streamed or (last and copies.size > 1)):
            return
        sums = zip(self.sums.values(), self.layouts, strict=True)
        flat = _join([_to_parts(total.take(), layout) for total, layout in sums])
        if scatter:
            transfer = transfers.reduce_scatter(flat, stored, "state")
            del flat
            yield
            flat = transfer.wait()
            del transfer
        if self.streamed:
            yield from self._unload(flat, last)
            return
        self.reduced = flat if self.reduced is None else self.reduced.add_(flat)
        if last and copies.size > 1:
            transfer = transfers.all_reduce(self.reduced, copies, "state")
            yield
            transfer.wait()

    def _unload(self, flat: Tensor, last: bool) -> Iterator[None]:
        """The rest of `reduce`, for a sum that waits on the host."""
        with host.beside(flat.device, "gradients") as wait:
            if self.reduced is not None:
                flat += self.reduced.to(flat.device, non_blocking=True)
            if last and self.kind.copies.size > 1:
                transfers.all_reduce(flat, self.kind.copies, "state").wait()
            if self.reduced is None:
                self.reduced = flat.to("cpu", non_blocking=True)
            else:
                self.reduced.copy_(flat, non_blocking=True)
        yield
        wait()

    def gradients(self) -> dict[str, Tensor]:
        """This rank's part of each gradient, once the last reduction is over."""
        if self.reduced is None:
            return {path: total.take() for path, total in self.sums.items()}
        parts = zip(self.masters, self._unpack(self.reduced), self.layouts, strict=True)
        return {path: x[0][tuple(map(slice, layout.local_shape))] for path, x, layout in parts}

    def _unpack(self, flat: Tensor) -> list[Tensor]:
        """Rows of packed parts as one [rows, *padded part] tensor for each leaf."""
        shapes = [_padded_shape(layout) for layout in self.layouts]
        columns = flat.split([math.prod(shape) for shape in shapes], dim=1)
        return [x.view(len(flat), *shape) for x, shape in zip(columns, shapes, strict=True)]


def _move(total: GradientSum, weight: Tensor) -> None:
    """Take a gradient that came by plain autograd, and not through the sink."""
    if weight.grad is not None:
        total.add(weight.grad)
        weight.grad = None


def _join(columns: list[Tensor]) -> Tensor:
    return columns[0] if len(columns) == 1 else torch.cat(columns, dim=1)


def _padded_shape(layout: Layout) -> list[int]:
    return [
        -(-size // layout.stored.size) if dim == layout.stored_dim else size
        for dim, size in enumerate(layout.gathered.local_shape)
    ]


def _share(layout: Layout) -> int:
    return _padded_shape(layout)[layout.stored_dim]


def _to_parts(x: Tensor, layout: Layout) -> Tensor:
    """A slice as one flat row for each rank that stores it."""
    dim, ranks = layout.stored_dim, layout.stored.size
    if ranks > 1:
        share = _share(layout)
        x = pad(x, dim, ranks * share).unflatten(dim, (ranks, share)).movedim(dim, 0)
    return x.reshape(ranks, x.numel() // ranks)


def _from_parts(parts: Tensor, layout: Layout) -> Tensor:
    dim = layout.stored_dim
    joined = parts.movedim(0, dim).flatten(dim, dim + 1)
    return joined.narrow(dim, 0, layout.gathered.local_shape[dim])
