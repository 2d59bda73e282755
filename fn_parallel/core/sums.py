"""Float32 sums of weight gradients, which a backward pass adds into from inside its matmuls.

A compiled graph carries tensors and not objects, so a weight names its sum by a *sink*: a host
scalar that holds the sum's id, and so survives any copy, as by `save_on_cpu`. An op that adds to
the sum returns a token as the sink's gradient, which keeps the compiler from dropping the op, and
no gradient for the weight itself.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from fn_parallel.core import fast, recording
from fn_parallel.core.layout import Sharded
from fn_parallel.core.mesh import Mesh

T = TypeVar("T")
Write = Callable[..., None]  # as `GradientSum.write` is
_BY_ID: "WeakValueDictionary[int, GradientSum]" = WeakValueDictionary()


@dataclass(frozen=True, eq=False)
class WithSink:
    """The `Source` of a gathered weight that is being trained."""

    tensor: Tensor
    sink: Tensor

    def __call__(self) -> Tensor:
        return self.tensor


def sink_of(weight: Sharded) -> Tensor | None:
    """None where the weight's gradient, if it has one, must come by plain autograd."""
    source = getattr(weight, "value", None)
    return source.sink if isinstance(source, WithSink) and not fast.transformed() else None


class GradientSum:
    """It has no memory until the first gradient arrives, and that one is written, not added.

    If only one is expected there is no sum to round, and `dtype` may be the weight's own dtype.
    """

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, mesh: Mesh) -> None:
        self.shape, self.dtype, self.mesh = shape, dtype, mesh
        self.total: Tensor | None = None
        # Through NumPy, so that no operation of a step has an argument that differs between steps.
        with recording.unwatched():
            self.sink = torch.empty((), dtype=torch.float64, device="cpu")
            self.sink.numpy()[...] = id(self)
        self.sink.requires_grad_()
        # A zero-bubble pipeline puts off the weights' gradients, and collects their matmuls here.
        self.deferred: list[Callable[[], None]] | None = None
        self.late_writes: list[tuple[Any, ...]] = []  # see `late`
        self.lasts = False  # whether several micro-batches add to the same memory
        self.derived: dict[Any, Any] | None = None  # see `once_a_step`
        _BY_ID[id(self)] = self

    @staticmethod
    def of(sink: Tensor) -> "GradientSum":
        return _BY_ID[abs(int(sink.item()))]

    def write(self, product: Callable[..., None], *factors: Tensor) -> None:
        """Call `product(buffer, *factors, add)`: now, or when the `deferred` work is done."""

        def run() -> None:
            if add := self.total is not None:
                self.so_far()
            else:
                with self.mesh._memory_for("gradients"):
                    self.total = torch.empty(self.shape, dtype=self.dtype, device=self.mesh.device)
            product(self.total, *factors, add)

        if self.deferred is None:
            return run()
        # A compiled graph reuses a tensor's memory once the op that reads it has returned.
        is_compiled = fast.has_kernels(factors[0]) and factors[0].itemsize <= 2
        factors = tuple(map(Tensor.clone if is_compiled else Tensor.detach, factors))
        self.deferred.append(run)

    def so_far(self) -> Tensor:
        """The sum, in float32 or wider, to be added to in place."""
        dtype = fast.accumulation_dtype(self.dtype)
        with self.mesh._memory_for("gradients"):
            if self.total is None:
                self.total = torch.zeros(self.shape, dtype=dtype, device=self.mesh.device)
            self.total = self.total.to(dtype)
        return self.total

    def add(self, gradient: Tensor, scale: Tensor | None = None) -> None:
        """Add a gradient that the caller gives up, times a scalar."""
        if self.total is None:
            with self.mesh._memory_for("gradients"):
                self.total = gradient.to(fast.accumulation_dtype(self.dtype)).contiguous()
            if scale is not None:
                self.total *= scale
        elif scale is None:
            self.so_far().add_(gradient)
        else:
            self.so_far().addcmul_(gradient, scale)

    def take(self) -> Tensor:
        """Hand over the sum, and start again from zero."""
        total, self.total = self.so_far() if self.total is None else self.total, None
        return total


def once_a_step(sinks: Sequence[Tensor | None], name: Any, derive: Callable[[], T]) -> T:
    """`derive()`, which reads only these sinks' weights. Later micro-batches get the same result.

    Nothing is kept under ZeRO-3 or `offload: all`, which are there to save memory. The result must
    not leave the caller's operator, since a compiled graph would reuse its memory.
    """
    sums = [GradientSum.of(sink) for sink in sinks if sink is not None]
    if len(sums) < len(sinks) or any(total.derived is None for total in sums):
        return derive()
    kept: Any = sums[0].derived
    if (key := (name, *map(id, sums))) not in kept:
        with sums[0].mesh._memory_for("weights"):
            kept[key] = derive()
    return kept[key]


def late(weight: Sharded) -> Sharded:
    """The weight, with writes to its sum put off until the backward pass is back at this call.

    Split experts hide an all-to-all behind those matmuls. It is for a `writer` outside compiled
    graphs, which would reuse the memory of its factors.
    """
    if (sink := sink_of(weight)) is None:
        return weight

    def write_all(_: Tensor) -> None:
        total = GradientSum.of(sink)
        while total.late_writes:
            total.write(*total.late_writes.pop())

    if (marked := -sink).requires_grad:
        marked.register_hook(write_all)
    return Sharded(WithSink(weight.local, marked), weight.layout)


def writer(sink: Tensor) -> Write:
    """The `write` of a sink's sum, put off if the weight is `late`."""
    total, is_late = GradientSum.of(sink), sink.item() < 0
    return (lambda *write: total.late_writes.append(write)) if is_late else total.write


def by_halves(write: Write) -> list[Write]:
    """For the two halves of a stack [E, 2F, D], in turn. Its sum takes them in one write."""
    first: list[Any] = []

    def second(product: Callable[..., None], *factors: Tensor) -> None:
        (earlier, *its_factors), count = first, len(first) - 1

        def both(out: Tensor, *given: Any) -> None:
            gate, up = out.chunk(2, 1)
            earlier(gate, *given[:count], given[-1])
            product(up, *given[count:])

        write(both, *its_factors, *factors)
        first.clear()

    return [lambda *given: first.extend(given), second]


def overwriting(buffer: Tensor) -> Write:
    """For a weight that has no sum."""
    return lambda product, *factors: product(buffer, *factors, False)


def token() -> Tensor:
    """The gradient of a sink."""
    return torch.zeros((), dtype=torch.float64, device="cpu")
