"""Whether an optimizer's rule is elementwise, told by the operations that it issues.

Its values would not tell: a clip by the leaf's norm, say, does nothing on most inputs.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, resolve_name
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from fn_parallel.core import fast, recording
from fn_parallel.core.errors import InputError

SHAPE = 3, 7  # of the trial's tensors
# Elementwise, though torch does not tag them so.
UNTAGGED = {"_to_copy", "alias", "copy", "detach", "fill", "floor_divide", "masked_fill", "zero"}
UNTAGGED |= {"empty_like", "full_like", "ones_like", "zeros_like"}
SIZES = {"shape", "size", "ndim", "dim", "ndimension", "numel", "nelement", "nbytes", "__len__"}


@contextmanager
def only_elementwise(inputs: list[Tensor]) -> Iterator[None]:
    """Refuse any other work on the inputs, which are scalars or have the shape `SHAPE`."""
    if fast.levels("Vmap"):  # it turns elementwise operations into others
        yield
        return
    with recording.outside(), _Operations(inputs), _Sizes():
        yield


class _Operations(TorchDispatchMode):
    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self.inputs = set(map(id, inputs))

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op.overloadpacket.__name__
        if name == "_local_scalar_dense":
            raise InputError("the rule reads a tensor's value. Use torch.where for a choice.")
        if op._schema.is_mutable and id(args[0]) in self.inputs:
            raise InputError(f"the rule changes an input with {name}. Return a new tensor.")
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise InputError("the rule draws from torch's generator, which differs between ranks.")
        result = op(*args, **kwargs or {})
        found = pytree.tree_leaves((args, kwargs, result))
        shapes = {tuple(x.shape) for x in found if isinstance(x, Tensor)} - {()}
        is_pointwise = torch.Tag.pointwise in op.tags or name.rstrip("_") in UNTAGGED
        if shapes and not (is_pointwise and shapes == {SHAPE}):
            _refuse(name)
        return result


class _Sizes(TorchFunctionMode):
    def __torch_function__(self, fn: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        for name in SIZES.intersection((resolve_name(fn) or "").split(".")):
            _refuse(name)
        return fn(*args, **kwargs or {})


def _refuse(name: str) -> NoReturn:
    raise InputError(
        f"the rule is not elementwise, since it uses {name}: a rank has only a part of each leaf. "
        "Give leafwise whole=True."
    )
