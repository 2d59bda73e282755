"""The check that a function given to `tree_map` does not combine values that ranks hold apart.

Each torch call is repeated on tensors of the meta device: once with the leaf's shape, and once for
each split dimension with that dimension doubled. A call whose result does not double too works
across that dimension, as a norm, a matmul or an index may, and would see only one rank's part.
"""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fn_parallel import _torch
from fn_parallel.core import nodes
from fn_parallel.core.errors import InputError
from fn_parallel.core.layout import Layout, Sharded

# These combine values and keep the shape, so shapes cannot show it.
COMBINING = {"cumsum", "cumprod", "softmax", "log_softmax", "sort", "argsort", "normalize"}
COMBINING |= {"layer_norm", "rms_norm", "renorm"}
# These take only a dtype or a device from another tensor.
CASTS = ("to", "type_as")


def checked(fn: Callable[..., Any], leaves: Iterable[Any]) -> Callable[..., Any]:
    """`fn`, to be called for `leaves` in turn. It watches the first leaf that is split each way."""
    remaining, seen = iter(leaves), set()

    def call(*parts: Any) -> Any:
        leaf = next(remaining)
        if not isinstance(leaf, Sharded):
            return fn(*parts)
        split = _split_dims(leaf.layout)
        if not split or (len(leaf.layout.dims), split) in seen:
            return fn(*parts)
        seen.add((len(leaf.layout.dims), split))
        with _Watch(nodes.tensors(parts), leaf.layout.shape, split):
            return fn(*parts)

    return call


def _split_dims(layout: Layout) -> tuple[int, ...]:
    stored = layout.stored_dim if layout.stored.size > 1 else None
    return tuple(i for i, axes in enumerate(layout.split) if axes.size > 1 or i == stored)


class _Watch(TorchFunctionMode):
    def __init__(self, parts: list[Tensor], whole: tuple[int, ...], split: tuple[int, ...]) -> None:
        super().__init__()
        doubled = [(*whole[:i], 2 * whole[i], *whole[i + 1 :]) for i in split]
        self.cases = range(1 + len(split))
        # By a tensor's id: the tensor, which keeps the id taken, and its shape in each case.
        self.shapes: dict[int, tuple[Tensor, list[tuple[int, ...]]]] = {}
        for x in parts:
            examples = tuple(x.shape[: x.ndim - len(whole)])  # in a result of `vmap`
            self.shapes[id(x)] = x, [examples + shape for shape in (whole, *doubled)]

    def __torch_function__(self, fn: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return fn(*args, **kwargs or {})
        name, kwargs = getattr(fn, "__name__", ""), kwargs or {}
        derived = [x for x in nodes.tensors((args, kwargs)) if id(x) in self.shapes]
        if not derived or name.startswith("new_"):
            return fn(*args, **kwargs)
        if name in COMBINING:
            _refuse(name)
        shapes = None if name in CASTS or "device" in kwargs else self._shapes(fn, args, kwargs)
        if shapes and any(math.prod(x) != 2 * math.prod(shapes[0]) for x in shapes[1:]):
            _refuse(name)
        result = fn(*args, **kwargs)
        if isinstance(result, Tensor) and (shapes or result.shape == derived[0].shape):
            self.shapes[id(result)] = result, shapes or self.shapes[id(derived[0])][1]
        return result

    def _shapes(self, fn: Any, args: Any, kwargs: Any) -> list[tuple[int, ...]] | None:
        """Of the call's first result in each case. None if they tell nothing."""
        found = []
        for case in self.cases:
            with _torch.without_dispatch_modes(), _torch.without_transforms():
                given = nodes.map_only(Tensor, partial(self._stand_in, case), (args, kwargs))
                try:
                    results = nodes.tensors(fn(*given[0], **given[1]))
                except (RuntimeError, TypeError, ValueError, IndexError):
                    return None  # it needs values, or an argument has the size of a rank's part
            # An assertion about every value holds for the leaf if it holds on every rank.
            if not results or (results[0].dtype == torch.bool and not results[0].ndim):
                return None
            found.append(tuple(results[0].shape))
        return found

    def _stand_in(self, case: int, x: Tensor) -> Tensor:
        shape = self.shapes[id(x)][1][case] if id(x) in self.shapes else x.shape
        return torch.empty(shape, dtype=x.dtype, device="meta")


def _refuse(name: str) -> NoReturn:
    raise InputError(
        f"the function given to tree_map uses {name} across a leaf that is split, and a rank has "
        "only a part of it. For a gradient's norm, use fp.global_norm(leaf). For anything else, "
        "use leaf.whole(), or optim.leafwise with whole=True."
    )
