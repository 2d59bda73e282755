"""Simulated links: a lone rank's collective takes the time and the SMs that a real one might.

Its kernel copies the result, as if all peers did as this rank, and then waits until the bytes
would have crossed the slowest link. Peers are never late, and links are never shared.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor

import fn_parallel as fp

NODE, INSIDE, BETWEEN, LATENCY = 8, 300e9, 40e9, 20e-6  # GPUs; bytes a second; seconds
RING_SMS, ALL_TO_ALL_SMS = 24, 32  # NCCL's channels on H100s with NVLink
THREADS, SHARED = 640, 200 * 2**10  # NCCL's block leaves no room on its SM for a matmul's
SIGNS = 0x80008000 - 2**32  # of two 16-bit floats, as a signed int
KERNEL = "simulated_link"
SOURCE = """
__device__ uint4 flipped(uint4 x, unsigned at, unsigned mask) {
    unsigned a = at * 2654435761u, h = (a ^ a >> 15) * 2246822519u;
    return {x.x ^ h & mask, x.y ^ h << 1 & mask, x.z ^ h << 2 & mask, x.w ^ h << 3 & mask};
}

extern "C" __global__ void simulated_link(
    uint4* out, const uint4* x, int size, int period, int microseconds, int mask
) {
    unsigned long long start, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    long long threads = gridDim.x * blockDim.x;
    for (long long i = blockIdx.x * blockDim.x + threadIdx.x; i < period; i += 4 * threads) {
        uint4 values[4];
        for (int j = 0; j < 4; j++)
            if (i + j * threads < period) values[j] = x[i + j * threads];
        for (long long at = i; at < size; at += period)
            for (int j = 0; j < 4; j++)
                if (i + j * threads < period && at + j * threads < size)
                    out[at + j * threads] = flipped(values[j], at + j * threads, mask);
    }
    do {
        __nanosleep(500);
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    } while (now - start < 1000ull * microseconds);
}
"""


class Link:
    """Stands in for the NCCL group along some axes, with a stream of its own."""

    def __init__(self, axes: fp.Axes) -> None:
        self.stream, self.others = torch.cuda.Stream(priority=-1), 1 - 1 / axes.size
        self.rate = INSIDE if max(axes.members()) < NODE else BETWEEN

    def allreduce(self, x: Tensor, _: Any) -> "Work":
        return self._start(x[None][:0], x, 2 * self.others * x.nbytes, RING_SMS)

    def _allgather_base(self, out: Tensor, x: Tensor) -> "Work":
        return self._start(out, x, self.others * out.nbytes, RING_SMS, x.itemsize == 2)

    def _reduce_scatter_base(self, out: Tensor, x: Tensor) -> "Work":
        return self._start(out, x[: len(out)], self.others * x.nbytes, RING_SMS)

    def alltoall_base(self, out: Tensor, x: Tensor, _: list[int], send: list[int]) -> "Work":
        return self._start(out, x[: send[0]], x[send[0] :].nbytes, ALL_TO_ALL_SMS)

    def _start(self, out: Tensor, x: Tensor, sent: float, sms: int, flip: bool = False) -> "Work":
        """Fill `out` with copies of `x`. With `flip` they have random signs: see `ranks._Echo`."""
        whole = not (out.nbytes % 16 or x.nbytes % 16 or x.data_ptr() % 16)
        if not whole and out.numel():
            out.view(-1).copy_(x.flatten().repeat(-(-out.numel() // x.numel()))[: out.numel()])
        size = out.nbytes // 16 * whole
        numbers = size, min(size, x.nbytes // 16), round(1e6 * (LATENCY + sent / self.rate))
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            _kernel()((sms, 1, 1), (THREADS, 1, 1), [out, x, *numbers, SIGNS * flip], SHARED)
        return Work(self.stream.record_event(), (out, x))


class Work:
    def __init__(self, end: torch.cuda.Event, tensors: tuple[Tensor, ...]) -> None:
        self.end, self.tensors = end, tensors

    def wait(self) -> None:
        self.end.wait()
        self.tensors = ()


@cache
def _kernel() -> Any:
    kernel = torch.cuda._compile_kernel(SOURCE, KERNEL)
    kernel.set_shared_memory_config(SHARED)
    return kernel
