"""Reverse mode on a mesh: which running transforms follow the rule, and on which thread."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from types import MappingProxyType

import torch
from torch import Tensor

from fn_parallel import _torch
from fn_parallel.core import fast, recording
from fn_parallel.core.errors import InputError
from fn_parallel.core.mesh import Mesh
from fn_parallel.core.scope import set_to

# Their depths, and the meshes used within each.
_OURS: ContextVar[Mapping[int, set[Mesh]]] = ContextVar("ours", default=MappingProxyType({}))
# Whether one of ours is running, and then whether a backward pass would be its own.
_PULLING: ContextVar[bool | None] = ContextVar("pulling", default=None)

NOT_OURS = (
    "torch's own reverse mode would leave out the sums over ranks. "
    "Use fp.grad, fp.vjp or fp.value_and_grad."
)


@contextmanager
def following_the_rule(meshes: set[Mesh]) -> Iterator[None]:
    """Vouch for the innermost one, and collect the meshes that are used under it."""
    with set_to(_OURS, {**_OURS.get(), max(fast.levels("Grad")): meshes}), pulling(False):
        yield


def pulling(back: bool = True) -> AbstractContextManager[None]:
    """Vouch for the backward passes that start here; or, around the user's function, for none."""
    return set_to(_PULLING, back)


def in_order() -> AbstractContextManager[None]:
    """Keep autograd on this thread, where it runs nodes in the reverse of the order they were made.

    A GPU's own thread numbers the nodes that it makes from another count. Ranks that made unequal
    numbers of nodes would then reach a second derivative's collectives in different orders.
    """
    return torch.autograd.set_multithreading_enabled(False)


def using(mesh: Mesh) -> None:
    """Before each collective. In a backward pass of torch's own, it would give a rank's share."""
    if _torch.in_backward_pass() and not _PULLING.get():
        raise InputError(NOT_OURS)
    for meshes in _OURS.get().values():
        meshes.add(mesh)
    if run := recording.current():
        run.meshes[mesh] = None


def check_derivatives(x: Tensor, mesh: Mesh) -> None:
    """Refuse to let a value of the whole mesh be differentiated as if it were one rank's."""
    if mesh.size > 1 and torch.is_grad_enabled() and fast.tracking(x) - set(_OURS.get()):
        raise InputError(NOT_OURS)


def check_weight(x: Tensor, mesh: Mesh) -> None:
    """The same for a weight, which within a step is plain autograd's to track."""
    if fast.transformed() or (
        x.requires_grad and not torch.compiler.is_compiling() and _PULLING.get() is None
    ):
        check_derivatives(x, mesh)
