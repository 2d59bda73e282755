"""Wide sums of weight gradients, which a backward pass adds into from inside its matmuls.

A compiled graph carries tensors and not objects, so a weight names its sum by a *sink*: a host
scalar that holds the sum's id. An op that adds to the sum returns a token as the sink's gradient,
which keeps the compiler from dropping it, and returns no gradient for the weight itself.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from fn_parallel.core import fast

Write = Callable[..., None]  # as `GradientSum.write` is
_BY_ID: "WeakValueDictionary[int, GradientSum]" = WeakValueDictionary()


class GradientSum:
    """It has no memory until the first gradient arrives, and that one is written, not added.

    If only one is expected there is no sum to round, and `first` may be the weight's own dtype.
    """

    def __init__(self, shape: tuple[int, ...], first: torch.dtype, device: torch.device) -> None:
        self.shape, self.first, self.device = shape, first, device
        self.total: Tensor | None = None
        # Through NumPy, so that no operation of a step has an argument that differs between steps.
        self.sink = torch.empty((), dtype=torch.float64, device="cpu")
        self.sink.numpy()[...] = id(self)
        self.sink.requires_grad_()
        self.deferred: list[Callable[[], None]] | None = None  # where `write` puts off its work
        self.held: list[tuple[Any, ...]] = []  # the writes that came through a `late` sink
        _BY_ID[id(self)] = self

    @staticmethod
    def of(sink: Tensor) -> "GradientSum":
        return _BY_ID[abs(int(sink.item()))]

    def target(self) -> tuple[Tensor, bool]:
        """The buffer, and whether it holds a sum. If not, the caller must overwrite all of it."""
        if self.total is not None:
            return self.so_far(), True
        self.total = torch.empty(self.shape, dtype=self.first, device=self.device)
        return self.total, False

    def write(self, product: Callable[..., None], *factors: Tensor) -> None:
        """Call `product(buffer, *factors, add)`: now, or in the weights' half of a split pass."""

        def run() -> None:
            total, started = self.target()
            product(total, *factors, started)

        if self.deferred is None:
            return run()
        # A compiled graph reuses a tensor's memory once the op that reads it has returned.
        factors = tuple(map(Tensor.clone if fast.applies(factors[0]) else Tensor.detach, factors))
        self.deferred.append(run)

    def so_far(self) -> Tensor:
        """The sum, in float32 or wider, to be added to in place."""
        wide = fast.wide(self.first)
        if self.total is None:
            self.total = torch.zeros(self.shape, dtype=wide, device=self.device)
        self.total = self.total.to(wide)
        return self.total

    def add(self, gradient: Tensor, scale: Tensor | None = None) -> None:
        """Add a gradient that the caller gives up, times a scalar."""
        if self.total is None:
            self.total = gradient.to(fast.wide(self.first)).contiguous()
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


def late(sink: Tensor) -> Tensor:
    """A sink for the same sum, whose writes wait until the backward pass is back at this call.

    It is for a `writer` outside compiled graphs, which would reuse the memory of its factors.
    """

    def write_all(_: Tensor) -> None:
        total = GradientSum.of(sink)
        while total.held:
            total.write(*total.held.pop())

    if (marked := -sink).requires_grad:
        marked.register_hook(write_all)
    return marked


def writer(sink: Tensor) -> Write:
    """The `write` of a sink's sum, put off if the sink is `late`."""
    total = GradientSum.of(sink)
    return total.write if sink.item() > 0 else lambda *write: total.held.append(write)


def overwriting(buffer: Tensor) -> Write:
    """For a weight that has no sum."""
    return lambda product, *factors: product(buffer, *factors, False)


def token() -> Tensor:
    """The gradient of a sink."""
    return torch.zeros((), dtype=torch.float64, device="cpu")
