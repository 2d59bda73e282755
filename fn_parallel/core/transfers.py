"""Collectives along dimension 0 that start now and finish later. Autograd does not see them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fn_parallel import _torch
from fn_parallel.core import recording, reverse, tape
from fn_parallel.core.mesh import Axes

FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
HEADER = 16  # numbers that go ahead of a sent tensor: its dtype, then its shape


@dataclass(frozen=True)
class Transfer:
    """A collective in flight. On a GPU, `wait` holds back the stream and not the host."""

    work: Any
    result: Tensor
    taped: bool = False

    def wait(self) -> Tensor:
        return tape.keep(self._finish) if self.taped else self._finish()

    def _finish(self) -> Tensor:
        if self.work is not None:
            self.work.wait()
        return self.result


def all_reduce(x: Tensor, axes: Axes, lane: str, op: Any = dist.ReduceOp.SUM) -> Transfer:
    """Overwrites `x`, which must be contiguous."""
    return _start(axes, lane, x, lambda group: group.allreduce(x, op))


def all_gather(x: Tensor, axes: Axes, lane: str) -> Transfer:
    out = x.new_empty(axes.size * len(x), *x.shape[1:])
    return _start(axes, lane, out, lambda group: _torch.all_gather_into(group, out, x.contiguous()))


def reduce_scatter(x: Tensor, axes: Axes, lane: str) -> Transfer:
    out = x.new_empty(len(x) // axes.size, *x.shape[1:])
    return _start(
        axes, lane, out, lambda group: _torch.reduce_scatter_into(group, out, x.contiguous())
    )


def all_to_all(x: Tensor, axes: Axes, send: Sequence[int], receive: Sequence[int]) -> Transfer:
    out = x.new_empty(sum(receive), *x.shape[1:])
    return _start(axes, "model", out, lambda g: g.alltoall_base(out, x.contiguous(), receive, send))


def broadcast(x: Tensor, axes: Axes, root: int) -> Transfer:
    """Overwrites `x`, which must be contiguous, with that of the rank at index `root`."""
    return _start(axes, "model", x, lambda group: group.broadcast(x, root))


def send(x: Tensor, axes: Axes, index: int) -> Callable[[], Any]:
    """Start sending to the rank at `index`, and return the function that waits for the end."""
    works = []

    def send_header() -> None:
        header = torch.tensor([FLOATS.index(x.dtype), *x.shape, *[-1] * (HEADER - 1 - x.ndim)])
        works.append(
            axes.mesh.group(axes.mesh.all, "host").send([header], axes.members()[index], 0)
        )

    reverse.using(axes.mesh)
    recording.once(send_header)
    if x.numel():
        works.append(axes.mesh.group(axes, "model").send([x.contiguous()], index, 0))
    return lambda: [work.wait() for work in works]


def receive(axes: Axes, index: int) -> Transfer:
    """The other end of `send`. It waits for the sender's host, to learn the shape."""

    def receive_header() -> list[int]:
        header = torch.empty(HEADER, dtype=torch.int64)
        axes.mesh.group(axes.mesh.all, "host").recv([header], axes.members()[index], 0).wait()
        return [n for n in header.tolist() if n >= 0]

    reverse.using(axes.mesh)
    dtype, *shape = recording.once(receive_header)
    x = torch.empty(shape, dtype=FLOATS[dtype], device=axes.mesh.device)
    return Transfer(axes.mesh.group(axes, "model").recv([x], index, 0) if x.numel() else None, x)


def _start(axes: Axes, lane: str, out: Tensor, launch: Callable[[Any], Any]) -> Transfer:
    reverse.using(axes.mesh)
    taped = lane == "model"
    work = None if taped and tape.skips() else launch(axes.mesh.group(axes, lane))
    return Transfer(work, out, taped)
