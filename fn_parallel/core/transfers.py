"""Collectives along dimension 0 that start now and finish later. Autograd does not see them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor

from fn_parallel.core.mesh import Axes


@dataclass(frozen=True)
class Transfer:
    """A collective in flight. On a GPU, `wait` holds back the stream and not the host."""

    work: Any
    result: Tensor

    def wait(self) -> Tensor:
        self.work.wait()
        return self.result


def all_reduce(x: Tensor, axes: Axes, lane: str, op: Any = dist.ReduceOp.SUM) -> Transfer:
    """Overwrites `x`, which must be contiguous."""
    return Transfer(axes.mesh.group(axes, lane).allreduce(x, op), x)


def all_gather(x: Tensor, axes: Axes, lane: str) -> Transfer:
    out = x.new_empty(axes.size * len(x), *x.shape[1:])
    return Transfer(axes.mesh.group(axes, lane)._allgather_base(out, x.contiguous()), out)


def reduce_scatter(x: Tensor, axes: Axes, lane: str) -> Transfer:
    out = x.new_empty(len(x) // axes.size, *x.shape[1:])
    return Transfer(axes.mesh.group(axes, lane)._reduce_scatter_base(out, x.contiguous()), out)


def all_to_all(x: Tensor, axes: Axes, send: Sequence[int], receive: Sequence[int]) -> Transfer:
    out = x.new_empty(sum(receive), *x.shape[1:])
    group = axes.mesh.group(axes, "model")
    return Transfer(group.alltoall_base(out, x.contiguous(), receive, send), out)
