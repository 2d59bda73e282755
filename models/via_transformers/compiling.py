"""Compiling a model's norms, rotations and MLPs, which hold nearly all its elementwise work.

Whole blocks are left alone: some loop over positions in Python, or read values as they run.
"""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from fn_parallel import Mesh, _torch
from fn_parallel.core import fast, nodes

PARTS = re.compile(r"(Norm|NormGated|MLP)$")  # by the name of the class
ROTATIONS = re.compile(r"apply_\w*(rotary|rope)")  # the functions that an attention layer calls


@contextmanager
def compiled_parts(module: nn.Module, mesh: Mesh) -> Iterator[None]:
    """Each part's `forward` is an attribute, which a block's recomputation finds as it was."""
    found = dict(_forwards(module, mesh))
    for part, forward in found.items():
        vars(part)["forward"] = partial(forward, part)
    try:
        yield
    finally:
        for part in found:
            del vars(part)["forward"]


def _forwards(part: nn.Module, mesh: Mesh) -> Iterator[tuple[nn.Module, Callable[..., Any]]]:
    forward = type(part).forward
    is_theirs = type(part).__module__.startswith("transformers.") and "forward" not in vars(part)
    if is_theirs and isinstance(forward, FunctionType):
        if PARTS.search(type(part).__name__) and all(map(_is_traceable, part.modules())):
            yield part, partial(_call, mesh, forward)
            return
        rotations = {
            name: partial(_call, mesh, function)
            for name in filter(ROTATIONS.match, forward.__code__.co_names)
            if isinstance(function := forward.__globals__.get(name), FunctionType)
        }
        if rotations:
            yield part, _with_globals(forward, rotations)
    for child in part.children():
        yield from _forwards(child, mesh)


def _is_traceable(part: nn.Module) -> bool:
    """One graph serves all layers, and would miss a user's change to one of them.

    Compiled dropout would draw other numbers.
    """
    is_known = type(part).__module__.startswith(("transformers.", "torch.nn."))
    if not is_known or "forward" in vars(part) or _torch.calls_hooks(part):
        return False
    if isinstance(part, _torch.Dropout):
        return not part.p
    return "dropout" not in inspect.unwrap(type(part).forward).__code__.co_names


def _with_globals(function: FunctionType, named: dict[str, Any]) -> FunctionType:
    """A copy, so that other users of its module are not affected."""
    scope, defaults = function.__globals__ | named, function.__defaults__
    copy = FunctionType(function.__code__, scope, None, defaults, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _call(mesh: Mesh, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Adapters and fp8 reach a module as stand-ins for its weights, which cannot be traced."""
    tensors = nodes.tensors((args, kwargs))
    weights = [x for part in args if isinstance(part, nn.Module) for x in part.parameters()]
    are_plain = all(type(x) is Tensor for x in (*tensors, *weights))
    if not (are_plain and any(map(fast.applies, (*tensors, *weights)))):
        return function(*args, **kwargs)
    return mesh._compiled(function, dynamic=False)(*args, **kwargs)
