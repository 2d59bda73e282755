"""The norm of a whole tree."""

import math

import torch
import torch.distributed as dist
from torch import Tensor

from fn_parallel import _torch
from fn_parallel.core import fast, transfers
from fn_parallel.core.collectives import psum
from fn_parallel.core.errors import InputError
from fn_parallel.core.layout import as_sharded, mesh_of
from fn_parallel.core.reverse import check_derivatives
from fn_parallel.core.trees import Tree, leaves
from fn_parallel.engine.fusion import factored

ALONE = 2**24  # elements from which a leaf fills a GPU by itself


@torch.compiler.disable
def global_norm(tree: Tree, order: float = 2.0) -> Tensor:
    """The norm of all trainable leaves as one vector, with the same bits on every rank.

    Each part counts once over its copies. `order` is above 0, and may be `math.inf`.

    >>> fp.global_norm({"a": torch.tensor([3.0]), "b": torch.tensor([4.0])})
    tensor(5.)
    """
    if not order > 0:
        raise InputError(f"the order of a norm must be above 0, not {order}.")
    named = leaves(tree)
    mesh = mesh_of(named)
    dtype = torch.float32
    # Leaves are grouped, so that the work on their scalars does not grow with their number.
    groups: dict[object, tuple[int, tuple[Tensor | float, ...], list[Tensor]]] = {}
    for leaf in (as_sharded(leaf, mesh) for leaf in named.values()):
        x, factors = factored(leaf)
        dtype = torch.promote_types(dtype, x.dtype)
        copies = leaf.layout.copies.size * len(leaf.layout.holders)
        if leaf.layout.trainable and leaf.layout.held:
            x = x if leaf.layout.offload == "none" else _norm(x.to(mesh.device), order)
            key = copies, x.device, x.dtype, *map(id, factors)
            groups.setdefault(key, (copies, factors, []))[2].append(x)
    total = torch.zeros((), dtype=torch.float64, device=mesh.device)
    for copies, factors, parts in groups.values():
        norm = torch.linalg.vector_norm(torch.stack(_norms(parts, order)).double(), order)
        for factor in factors:
            norm = (norm * factor).abs()
        total = total.maximum(norm) if order == math.inf else total + norm**order / copies
    check_derivatives(total, mesh)
    if order != math.inf:
        return (psum(total, mesh.all) ** (1 / order)).to(dtype)
    if mesh.size > 1:
        if fast.transformed() or total.requires_grad:
            raise NotImplementedError("the infinity norm over ranks has no derivative here.")
        total = total.nan_to_num(math.inf, math.inf)  # a maximum over ranks may drop a NaN
        total = transfers.all_reduce(total, mesh.all, "model", dist.ReduceOp.MAX).wait()
    return total.to(dtype)


def _norms(parts: list[Tensor], order: float) -> list[Tensor]:
    """In any order. On a GPU the small ones share a kernel, as each alone would leave it idle."""

    def shares(x: Tensor) -> bool:
        is_derived = x.requires_grad or _torch.in_dual_level()
        return fast.has_kernels(x) and x.numel() < ALONE and not is_derived

    alone, small = [_norm(x, order) for x in parts if not shares(x)], [*filter(shares, parts)]
    dtype = fast.accumulation_dtype(parts[0].dtype)
    return [*alone, *(_torch.norm_of_each(small, order, dtype=dtype) if small else ())]


def _norm(x: Tensor, order: float) -> Tensor:
    x = x if x.numel() else x.sum()  # a zero stands in for an empty part, which has no maximum
    if not x.is_cpu:
        return torch.linalg.vector_norm(x, order, dtype=fast.accumulation_dtype(x.dtype))
    # A CPU adds in one long chain, which in float32 loses 2% over 150 million elements.
    if x.ndim > 1:
        x = torch.linalg.vector_norm(x, order, dim=-1, dtype=fast.accumulation_dtype(x.dtype))
    return torch.linalg.vector_norm(x.double(), order)
