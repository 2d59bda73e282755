"""The weightless copies of a module that run in its place."""

import copy
import gc
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from types import FunctionType, ModuleType
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fn_parallel import InputError, _torch
from fn_parallel.core import fast, nodes


class Copies:
    """One for each kind of use, since a module may keep a table that it made on its first call."""

    def __init__(self, module: nn.Module, tensors: dict[str, Tensor]) -> None:
        empty = {
            path: nn.Parameter(x.to("meta")) if isinstance(x, nn.Parameter) else x.to("meta")
            for path, x in tensors.items()
        }
        self.pattern = copy.deepcopy(module, {id(tensors[p]): x for p, x in empty.items()})
        self.made: dict[tuple[Any, ...], nn.Module] = {}
        self.recomputes = bool(getattr(module, "is_gradient_checkpointing", False))
        if self.recomputes:  # the engine does it, since a block's weights are gone by then
            cast(Any, self.pattern).gradient_checkpointing_disable()
        trained = [(path, x) for path, x in tensors.items() if x.requires_grad]
        within_reach = _has_another_way(self.pattern, [*module.modules(), *tensors.values()])
        self.stale = [*trained, *empty.items()] if within_reach else []

    def unused(self) -> "Copies":
        """For trials, which must leave nothing behind in the copies that train."""
        other = copy.copy(self)
        other.made = {}
        return other

    def fresh(self, training: bool) -> nn.Module:
        shared = {id(x): x for x in (*self.pattern.parameters(), *self.pattern.buffers())}
        with _torch.without_transforms():
            module = copy.deepcopy(self.pattern, shared)
        return module if training else module.eval()

    def for_use(self, training: bool, dtype: torch.dtype, device: torch.device) -> nn.Module:
        if fast.transformed():  # what it keeps would outlive the transform
            return self.fresh(training)
        if (use := (training, dtype, device, torch.is_inference_mode_enabled())) not in self.made:
            self.made[use] = self.fresh(training)
        return self.made[use]

    def guard(self) -> AbstractContextManager[Any]:
        return _Refusing(self.stale) if self.stale else nullcontext()


class _Refusing(TorchFunctionMode):
    """Nothing may be computed from a weight that `functional_call` has not replaced."""

    def __init__(self, stale: list[tuple[str, Tensor]]) -> None:
        super().__init__()
        self.paths = {id(x): path for path, x in stale}

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = map(id, nodes.flatten((args, kwargs))[0])
        if not (used := [self.paths[x] for x in given if x in self.paths]):
            return func(*args, **kwargs or {})
        describes = getattr(func, "__name__", "") in ("__get__", "size", "dim", "numel", "__len__")
        if describes and not isinstance(result := func(*args, **kwargs or {}), Tensor):
            return result
        raise InputError(
            f"the module reads {used[0]} through a closure or a container, and would miss the "
            "weight that is trained. Use a method, or an attribute."
        )


def _has_another_way(pattern: nn.Module, originals: list[Any]) -> bool:
    """Whether a copy can reach the original, or its own weights other than as attributes."""
    ids = {id(x) for x in (*originals, *pattern.parameters(), *pattern.buffers())}
    held = [
        x
        for part in pattern.modules()
        for key, x in vars(part).items()
        if key not in _torch.MODULE_WEIGHTS
    ]
    return any(id(x) in ids for x in _reached(held))


def _reached(waiting: list[Any]) -> Iterator[Any]:
    seen: set[int] = set()
    while waiting:
        yield (x := waiting.pop())
        if id(x) in seen or isinstance(x, Tensor | nn.Module | type | ModuleType):
            continue
        seen.add(id(x))
        if isinstance(x, FunctionType):
            yield from (x.__globals__.get(name) for name in x.__code__.co_names)
            waiting += [x.__closure__, x.__defaults__, x.__kwdefaults__]
        else:
            waiting += gc.get_referents(x)
