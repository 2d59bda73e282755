"""Logits that stay the head's input, so that a loss can take them a chunk at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fn_parallel as fp
from fn_parallel import Dim, Sharded, ops
from fn_parallel.core import fast
from fn_parallel.core.batch import IGNORE
from fn_parallel.models.modules.calling import without_autocast
from fn_parallel.models.via_transformers.stand_in import StandIn

ALIGNMENT = 8  # of a matrix's rows, for the fused head
CASTS = "float", "to", "contiguous"


@dataclass(frozen=True)
class Logits:
    """`gain * (x @ head.mT + bias)`, and with an `outer` gain, that times the tanh of it."""

    x_BSD: Tensor
    head: Sharded
    bias_V: Tensor | None
    gain: float = 1.0
    outer: float | None = None

    def whole(self, x_BSD: Tensor | None = None) -> Tensor:
        x_BSD = (self.x_BSD if x_BSD is None else x_BSD).to(self.head.layout.dtype)
        with without_autocast(x_BSD):
            z = ops.linear(x_BSD, self.head)
        z = z if self.bias_V is None else z + self.bias_V.to(z.dtype)
        z = z if self.gain == 1 else z * self.gain
        return z if self.outer is None else z.tanh() * self.outer

    def log_probs(self, targets_T: Tensor, summed: bool) -> Tensor:
        head, x_TD = self.head, self.x_BSD.flatten(0, -2)
        if self.bias_V is not None:  # as the weight of one more feature, which is always 1
            x_TD = F.pad(x_TD, (0, ALIGNMENT), value=1)
            bias_VA = F.pad(self.bias_V[:, None].to(head.local.dtype), (0, ALIGNMENT - 1))
            head = Sharded(torch.cat([head.local, bias_VA], 1), head.layout)
        gain = self.gain * (self.outer or 1)
        x_TD = (x_TD if gain == 1 else x_TD * gain).to(head.layout.dtype)
        if summed:
            return -ops.cross_entropy(x_TD, head, targets_T, cap=self.outer)
        return ops.log_probs(x_TD, head, targets_T, cap=self.outer)


class Deferred(StandIn):
    """It follows casts, gains and a soft cap. Any other use makes the logits."""

    logits: Logits

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, (first, *rest) = getattr(func, "__name__", "").strip("_"), args or [None]
        in_place = getattr(func, "__name__", "").endswith("_") and "__" not in func.__name__
        if isinstance(first, Deferred) and first.made is None and not (in_place or kwargs):
            found, by_number = first.logits, len(rest) == 1 and isinstance(rest[0], int | float)
            if name in CASTS:
                return first
            if name == "tanh" and found.outer is None:
                return _deferred(replace(found, outer=1.0))
            if name in ("mul", "rmul", "div", "truediv") and by_number and rest[0]:
                factor = rest[0] if "mul" in name else 1 / rest[0]
                field = "gain" if found.outer is None else "outer"
                return _deferred(replace(found, **{field: getattr(found, field) * factor}))
        return super().__torch_function__(func, types, args, kwargs)


def _deferred(logits: Logits) -> Deferred:
    return Deferred.of(logits.whole, logits=logits)


@contextmanager
def deferring(head: nn.Linear, weight: Any) -> Iterator[None]:
    def forward(x_BSD: Tensor) -> Tensor:
        leaf = fp.gather(weight)
        vocab, width = leaf.layout.dims
        layout = replace(leaf.layout, dims=(Dim("vocab", vocab.size), width))
        value = leaf.value if isinstance(leaf, Sharded) else leaf.local
        return _deferred(Logits(x_BSD, Sharded(value, layout), head.bias))

    if "forward" in vars(head):  # the user's own
        yield
        return
    vars(head)["forward"] = forward
    try:
        yield
    finally:
        del vars(head)["forward"]


def held_back(logits: Tensor) -> Logits | None:
    return logits.logits if isinstance(logits, Deferred) and logits.made is None else None


def whole(logits: Tensor) -> Tensor:
    return logits.value() if isinstance(logits, Deferred) else logits


def log_probs(logits: Tensor, targets_BS: Tensor, summed: bool) -> Tensor:
    if found := held_back(logits):
        return found.log_probs(targets_BS.flatten(), summed)
    logits_TV = whole(logits).flatten(0, 1)
    logits_TV = logits_TV.to(fast.accumulation_dtype(logits_TV.dtype))
    kind = "sum" if summed else "none"
    return 0 - F.cross_entropy(logits_TV, targets_BS.flatten(), ignore_index=IGNORE, reduction=kind)
