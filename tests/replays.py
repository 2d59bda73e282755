"""A stand-in for CUDA graphs on a CPU: it keeps torch's operators with their very arguments."""

import threading
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from unittest import mock

import torch
from torch._library.custom_ops import OPDEFS
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from fn_parallel.engine.jit import graphs

# These are a GPU's single kernels. Our other operators are Python around torch's.
KERNELS = {"fn_parallel::ragged", "fn_parallel::ragged_outer_", "fn_parallel::adamw_"}


def tensors(tree):
    return [x for x in pytree.tree_leaves(tree) if isinstance(x, torch.Tensor)]


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.before, self.thread = [], {}, threading.get_ident()

    def __torch_dispatch__(self, func, _, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            is_gloos = threading.get_ident() != self.thread
            return func(*args, **kwargs or {}) if is_gloos else self.run(func, args, kwargs or {})

    def run(self, func, args, kwargs):
        if func.namespace == "fn_parallel" and func._schema.name not in KERNELS:
            with self:
                return OPDEFS[func._schema.name]._init_fn(*args, **kwargs)
        for x in tensors((args, kwargs)) if func._schema.is_mutable else ():
            if (storage := x.untyped_storage())._cdata not in self.before:
                self.before[storage._cdata] = storage, storage.clone()
        result = func(*args, **kwargs)
        if tensors(result) or func._schema.is_mutable:
            kept = pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs, result))
            self.calls.append((func, *kept))
        return result

    def described(self):
        """Each operator with its Python arguments, its tensors' shapes, and any new constant."""

        def describe(func, args, kwargs, _):
            values = args[0].tolist() if func is torch.ops.aten.lift_fresh.default else None
            shapes = pytree.tree_map_only(torch.Tensor, lambda x: f"{x.shape}", (args, kwargs))
            return f"{func} {shapes} {values}"

        return [describe(*call) for call in self.calls]


class Graph:
    dropped = False

    def __init__(self, device):
        self.operators, self.cuts = Operators(), [(0, 1)]

    def capture(self, work):
        with self.operators:
            result = work()
        for storage, values in self.operators.before.values():  # a capture runs nothing
            storage.copy_(values)
        return result

    def cut(self, times):
        self.cuts.append((len(self.operators.calls), times))

    @torch.no_grad()
    def replay(self):
        spans = pairwise([*self.cuts, (None, 0)])
        calls = [x for (a, times), (b, _) in spans for x in self.operators.calls[a:b] * times]
        for func, args, kwargs, result in calls:
            is_view = func.is_view and func.overloadpacket is not torch.ops.aten.to  # it may copy
            if not (is_view or torch.Tag.inplace_view in func.tags):
                new = func(*args, **kwargs)
                for x, values in zip(tensors(result), tensors(new), strict=True):
                    x.data.copy_(values.data.clone())

    def drop(self):
        self.dropped = True


@contextmanager
def replaying():
    """On one rank. A GPU has the real thing."""
    with ExitStack() as stack:
        if not torch.cuda.is_available():
            stack.enter_context(mock.patch.object(graphs, "Graph", Graph))
            stack.enter_context(mock.patch.object(graphs, "available", lambda _: True))
        yield
