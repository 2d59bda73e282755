"""CUDA graphs, and the stream and the memory that they share on a device."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch

from fn_parallel.core import host

T = TypeVar("T")

# No graph keeps a value in the pool from one call to the next, so all on a device can share one.
_LIVE: "WeakKeyDictionary[Graph, torch.device]" = WeakKeyDictionary()


class Graph:
    """Captured kernels. It is `dropped` when its memory is wanted, or its mesh closes."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.dropped = device, False
        self.sections: list[tuple[torch.cuda.CUDAGraph, int]] = []  # each replayed so many times
        self.pool: Any = next((x.pool for x in _on(device)), None) or torch.cuda.graph_pool_handle()

    def capture(self, work: Callable[[], T]) -> T:
        """Run `work` in Python, with its kernels recorded and not run."""
        mode = torch.cuda.get_sync_debug_mode()
        with on_capture_stream(self.device), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty|Synchronization debug mode")
            self.cut(1)
            try:
                # Each would wait for the GPU. An error before that leaves the stream usable.
                torch.cuda.set_sync_debug_mode("error")
                with torch.compiler.set_stance("fail_on_recompile"):
                    result = work()
            except BaseException:
                with suppress(RuntimeError):
                    self.sections[-1][0].capture_end()
                raise
            finally:
                torch.cuda.set_sync_debug_mode(mode)
            self.sections[-1][0].capture_end()
        _LIVE[self] = self.device
        return result

    def cut(self, times: int) -> None:
        """Begin another section. No other stream may have work in flight."""
        if self.sections:
            self.sections[-1][0].capture_end()
        self.sections.append((torch.cuda.CUDAGraph(), times))
        # Relaxed, since other threads may be saving a checkpoint or watching NCCL.
        self.sections[-1][0].capture_begin(self.pool, capture_error_mode="relaxed")

    def replay(self) -> None:
        for section, times in self.sections:
            for _ in range(times):
                section.replay()

    def drop(self) -> None:
        """The driver lets a replay that is under way finish. The host does not wait for it."""
        while self.sections:
            self.sections.pop()[0].reset()
        self.dropped = True


def available(device: torch.device) -> bool:
    return device.type == "cuda"


@contextmanager
def on_capture_stream(device: torch.device) -> Iterator[None]:
    """Run on the stream that captures, where libraries then have their workspaces ready."""
    with ExitStack() as afterwards, host.beside(device, "jit") as wait:
        afterwards.callback(wait)
        yield


def before_running(device: torch.device) -> None:
    """A run in Python cannot use the graphs' pool. If it might need as much, free that."""
    if device.type != "cuda":
        return
    pools = {x.pool for x in _on(device)}
    segments = torch.cuda.memory_snapshot() if pools else []
    held = sum(x["total_size"] for x in segments if tuple(x["segment_pool_id"]) in pools)
    torch.cuda.empty_cache()
    if held > torch.cuda.mem_get_info(device)[0]:
        for graph in _on(device):
            graph.drop()
        torch.cuda.empty_cache()


def before_capturing(device: torch.device) -> None:
    """Nothing can be freed during a capture, so hand back what a run in Python left cached."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        # Only a backward pass leaves much in cycles, and collecting would slow each generation.
        if torch.is_grad_enabled():
            gc.collect()
        torch.cuda.empty_cache()


def _on(device: torch.device) -> list[Graph]:
    return [graph for graph, where in _LIVE.items() if where == device and not graph.dropped]
