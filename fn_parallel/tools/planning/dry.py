"""One rank of a mesh with no peers and no data, running the step that a GPU would."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor

import fn_parallel as fp
from fn_parallel import _torch
from fn_parallel.core import nodes
from fn_parallel.core.layout import Pipeline
from fn_parallel.engine import fusion
from fn_parallel.engine.schedules import program
from fn_parallel.tools.planning.meter import Meter

Traffic = dict[tuple[str, str, str], list[float]]  # by axes, collective and lane: calls and bytes
Sent = tuple[str, int]  # between stages: whose activations, and of how many rows


class DryMesh(fp.Mesh):
    """Its `meter` counts memory, and its groups what a ring algorithm would have it send."""

    def __init__(self, shape: dict[str, int], rank: int, headers: dict[Sent, Tensor]) -> None:
        super().__init__(shape, rank, torch.device("meta"))
        self.meter = Meter()
        self.traffic: Traffic = {}
        self.headers = headers  # the shapes between stages, which the first stage shows
        self.order: dict[str, Iterator[Sent]] = {}

    def expect(self, pipeline: Pipeline, rows: list[int], has_reference: bool) -> None:
        """Before a step, with each micro-batch's number of rows. Any reference runs first."""
        axes, last = pipeline.axes, pipeline.chunks - 1
        events = program(pipeline.schedule, axes.size, pipeline.chunks, len(rows), axes.index)
        here = range(axes.index, pipeline.chunks, axes.size) if has_reference else ()
        for verb, end in ("send", last), ("receive", 0):
            ahead = [("reference", n) for n in rows for chunk in here if chunk != end]
            own = [("model", rows[action.micro_batch]) for v, action in events if v == verb]
            self.order[verb] = iter(ahead + own)

    def group(self, axes: fp.Axes, lane: str) -> Any:
        return _Header(self) if lane == "host" else _Group(self.traffic, axes, lane)

    def exchange(self, value: Any) -> list[Any]:
        return [value] * self.size

    def _compiled(self, fn: Callable[..., Any], dynamic: bool | None) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            with self.meter.within(compiled=True):
                result = fn(*args, **kwargs)
            for x in nodes.tensors(result):
                self.meter.take(x)
            self.meter.note_peak()
            return result

        return run

    def _resize(self, x: Tensor, size: int) -> None:
        self.meter.resized(x, size)
        super()._resize(x, size)

    def _memory_for(self, purpose: str) -> AbstractContextManager[None]:
        return self.meter.within(purpose=purpose)

    @contextmanager
    def metering(self) -> Iterator[Meter]:
        """The fast paths' own code runs. Only the compiler and the kernels are left out."""
        with _torch.scoped_library("aten", "IMPL") as library, self.meter:
            library.impl("scaled_dot_product_attention", _attention, "AutogradMeta")
            yield self.meter
        fusion._on_device.cache_clear()


class _Done:
    def wait(self) -> None:
        pass


class _Header(_Done):
    def __init__(self, mesh: DryMesh) -> None:
        self.mesh = mesh

    def send(self, tensors: list[Tensor], *_: int) -> _Done:
        self.mesh.headers.setdefault(next(self.mesh.order["send"]), tensors[0])
        return self

    def recv(self, tensors: list[Tensor], *_: int) -> _Done:
        tensors[0].copy_(self.mesh.headers[next(self.mesh.order["receive"])])
        return self


class _Group(_Done):
    def __init__(self, traffic: Traffic, axes: fp.Axes, lane: str) -> None:
        self.traffic, self.axes, self.lane = traffic, axes, lane
        self.others = 1 - 1 / axes.size

    def _sent(self, collective: str, size: float) -> _Done:
        key = ", ".join(self.axes.names), collective, self.lane
        calls, so_far = self.traffic.get(key, (0, 0))
        self.traffic[key] = [calls + 1, so_far + size]
        return self

    def allreduce(self, x: Tensor, _: Any) -> _Done:
        return self._sent("all_reduce", 2 * self.others * x.nbytes)

    def broadcast(self, x: Tensor, _: int) -> _Done:
        return self._sent("broadcast", self.others * x.nbytes)

    def _allgather_base(self, out: Tensor, _: Tensor) -> _Done:
        return self._sent("all_gather", self.others * out.nbytes)

    def _reduce_scatter_base(self, _: Tensor, x: Tensor) -> _Done:
        return self._sent("reduce_scatter", self.others * x.nbytes)

    def alltoall_base(self, _: Tensor, x: Tensor, __: list[int], send: list[int]) -> _Done:
        return self._sent("all_to_all", (sum(send) - send[self.axes.index]) * x[:1].nbytes)

    def send(self, tensors: list[Tensor], *_: int) -> _Done:
        return self._sent("send", tensors[0].nbytes)

    def recv(self, *_: Any) -> _Done:
        return self


def _attention(
    q: Tensor, k: Tensor, v: Tensor, attn_mask: Any = None, *_: Any, **__: Any
) -> Tensor:
    """The meta device would hold all the scores, which a GPU's kernels never do."""
    if q.ndim < 4:
        return _attention(q[None], k[None], v[None], attn_mask)[0]
    k, v = (
        x.repeat_interleave(q.shape[1] // x.shape[1], 1) if x.shape[1] < q.shape[1] else x
        for x in (k, v)
    )
    bias = None if attn_mask is None else attn_mask.to(q.dtype).expand(*q.shape[:3], k.shape[2])
    return _torch.efficient_attention(q, k, v, bias, True)[0]
