"""Which memory has been donated to a step.

That is noted on the storage, and not on a leaf, so it holds for every leaf over that memory. A step
writes the new weights over the old ones, so both leaves then have the same storage. The old leaf
was made before the write and the new one after, and a counter of time tells them apart.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

import torch
from torch import Tensor

from fn_parallel import _torch

UNKNOWN = sys.maxsize  # the time within a compiled graph. A leaf made there is never donated.
_CLOCK = count()
_latest_overwrite = 0  # a leaf that was made after this needs no look at its storage


def now() -> int:
    return next(_CLOCK)


@contextmanager
def donating(tensors: Sequence[Tensor]) -> Iterator[None]:
    """For the length of a step that may overwrite these as it returns."""
    for x in tensors:
        vars(x.untyped_storage())["is_donated"] = True
    try:
        yield
    finally:
        for x in tensors:
            vars(x.untyped_storage())["is_donated"] = False


def is_donated(x: Tensor) -> bool:
    return getattr(x.untyped_storage(), "is_donated", False)


def overwritten(x: Tensor, when: int) -> None:
    """Make it an error to read a leaf over this memory that was made before `when`."""
    global _latest_overwrite
    vars(x.untyped_storage())["overwritten_at"] = when
    _latest_overwrite = max(_latest_overwrite, when)


def check(x: Any, made_at: int) -> None:
    if torch.compiler.is_compiling() or made_at > _latest_overwrite:
        return
    has_storage = type(x) is Tensor and x.layout == torch.strided and not _torch.is_wrapped(x)
    if has_storage and getattr(x.untyped_storage(), "overwritten_at", 0) > made_at:
        raise RuntimeError("this leaf was donated to a step: use what the step returned.")
