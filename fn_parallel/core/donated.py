"""Which memory has been donated to a step.

That is noted on the storage, and not on a leaf, so it holds for every leaf over that memory,
however it was made. A step's results reuse the memory, so a leaf's age tells whose values it has.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

import torch
from torch import Tensor

from fn_parallel import _torch

_CLOCK = count()


def now() -> int:
    """Later than all times so far. A compiled graph has no clock, and its leaves never expire."""
    return sys.maxsize if torch.compiler.is_compiling() else next(_CLOCK)


@contextmanager
def offering(tensors: Sequence[Tensor]) -> Iterator[None]:
    """For the length of a step that may overwrite these as it returns."""
    for x in tensors:
        vars(x.untyped_storage())["offered"] = True
    try:
        yield
    finally:
        for x in tensors:
            vars(x.untyped_storage())["offered"] = False


def is_offered(x: Tensor) -> bool:
    return getattr(x.untyped_storage(), "offered", False)


def overwritten(x: Tensor) -> None:
    """From now on, reading an older leaf over this memory is an error."""
    vars(x.untyped_storage())["overwritten_at"] = now()


def check(x: Any, born: int) -> None:
    if torch.compiler.is_compiling() or type(x) is not Tensor or _torch.is_wrapped(x):
        return
    if x.layout == torch.strided and getattr(x.untyped_storage(), "overwritten_at", 0) > born:
        raise RuntimeError("this leaf was donated to a step: use what the step returned.")
