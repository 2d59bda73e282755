"""Pinned host memory, and the streams that copy to and from it beside the compute."""

import math
import mmap
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fn_parallel.core import fast, nodes

# What snapshots are done with, by size. Pinning takes several times as long as a copy.
_IDLE: defaultdict[int, list[Tensor]] = defaultdict(list)


def pinned(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A host tensor for `device`. torch's own pinned memory would round it up to a power of 2."""
    if device.type != "cuda" or not math.prod(shape) or fast.transformed():
        return torch.empty(shape, dtype=dtype)
    pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE)
    with suppress(OSError):  # a kernel without huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)
    x = torch.frombuffer(pages, dtype=dtype).zero_()  # touched on all cores, not the driver's one
    with torch.cuda.device(device):
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(x.data_ptr(), x.nbytes, 0))
    weakref.finalize(x.untyped_storage(), _unpin, x.data_ptr(), device).atexit = False
    return x.view(tuple(shape)).detach()


def _unpin(address: int, device: torch.device) -> None:
    torch.cuda.synchronize(device)
    torch.cuda.cudart().cudaHostUnregister(address)


def room_for(x: Tensor) -> Tensor:
    """A host tensor like `x`. For a GPU's, it is pinned memory that is kept to be used again."""
    if not x.is_cuda:
        return torch.empty(x.shape, dtype=x.dtype)
    idle = _IDLE[x.nbytes]
    memory = idle.pop() if idle else pinned([x.nbytes], torch.uint8, x.device)
    loan = torch.from_numpy(memory.numpy())
    weakref.finalize(loan.untyped_storage(), idle.append, memory).atexit = False
    return loan.view(x.dtype).view(x.shape)


def snapshot(tensors: list[Tensor]) -> Callable[[], list[Tensor]]:
    """Queue copies to the host, ahead of later work. The result waits for them, and lets go."""
    copies = [room_for(x).copy_(x.detach(), non_blocking=True) for x in tensors]
    devices = {x.device for x in tensors if x.is_cuda}
    ends = {device: torch.cuda.current_stream(device).record_event() for device in devices}

    def take() -> list[Tensor]:
        for device, end in ends.items():
            with torch.cuda.device(device):  # a new thread would make a context on the first GPU
                end.synchronize()
        taken, copies[:] = copies[:], []
        return taken

    return take


@contextmanager
def beside(device: torch.device, lane: object) -> Iterator[Callable[[], None]]:
    """Queue the body on a lane's own stream, after the work so far. Yields the wait for its end.

    A tensor made outside and read in the body must outlive that wait.
    """
    if device.type != "cuda":
        yield lambda: None
        return
    stream, end = _stream(device, lane), torch.cuda.Event()
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        try:
            yield end.wait
        finally:
            end.record()


def settle(device: torch.device) -> None:
    """Wait until the host can read and write what the streams were copying."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


class WithScalars(TorchFunctionMode):
    """Lets a host tensor meet a GPU's scalar, as torch lets a GPU's tensor meet the host's."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(x.is_cpu and x.ndim for x in nodes.tensors((args, kwargs))):
            args, kwargs = nodes.map_only(Tensor, _scalar_on_host, (args, kwargs))
        return func(*args, **kwargs or {})


def _scalar_on_host(x: Tensor) -> Tensor:
    return x if x.ndim or not x.is_cuda else x.cpu()


@cache
def _stream(device: torch.device, lane: object) -> Any:
    return torch.cuda.Stream(device)
