"""More ranks than there are GPUs."""

import os
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import FakeProcessGroup

import fn_parallel as fp
from benchmarks.links import Link
from fn_parallel.core import recording

SIGNS = 16


def share_gpus() -> None:
    """Under torchrun. NCCL takes ranks that share a GPU if each claims a host of its own."""
    if int(os.environ["LOCAL_WORLD_SIZE"]) > torch.cuda.device_count():
        os.environ.update(NCCL_HOSTID=f"rank{os.environ['RANK']}", NCCL_SOCKET_IFNAME="lo")
        os.environ.update(NCCL_IB_DISABLE="1", NCCL_NVLS_ENABLE="0")


class LoneMesh(fp.Mesh):
    """The first rank of a mesh, with no peers."""

    def group(self, axes: fp.Axes, lane: str) -> Any:
        return _Echo(axes.size)

    def exchange(self, value: Any) -> list[Any]:
        return [value] * self.size


class LinkedMesh(LoneMesh):
    """The same, over simulated links."""

    def group(self, axes: fp.Axes, lane: str) -> Any:
        if (lane, axes.names) not in self._groups:
            self._groups[lane, axes.names] = Link(axes)
        return self._groups[lane, axes.names]


class _Echo:
    """torch's fake backend, but with every result written: as if all peers did as this rank."""

    def __init__(self, size: int) -> None:
        self.fake: Any = FakeProcessGroup._create_internal(0, size)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.fake, name)

    def _allgather_base(self, out: Tensor, x: Tensor) -> Any:
        """Weights get other signs for each peer, or a router would choose an expert of each."""
        if x.itemsize != 2 or x.numel() % SIGNS:
            return self.fake._allgather_base(out, x)
        with recording.unwatched():  # they are made in the first call alone
            signs = _signs(self.fake.size(), x.dtype, x.device)
        torch.mul(x.view(-1, SIGNS), signs, out=out.view(len(signs), -1, SIGNS))
        return None

    def _reduce_scatter_base(self, out: Tensor, x: Tensor) -> Any:
        return self.fake._reduce_scatter_base(out.copy_(x[: len(out)]), x)

    def alltoall_base(self, out: Tensor, x: Tensor, receive: list[int], send: list[int]) -> Any:
        if send[0]:
            torch.index_select(x, 0, torch.arange(len(out), device=x.device) % send[0], out=out)
        return self.fake.alltoall_base(out if send[0] else out.zero_(), x, receive, send)


@cache
def _signs(ranks: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Rows of a Hadamard matrix, which make the copies of a vector nearly orthogonal."""
    rows = [[(-1) ** (rank & i).bit_count() for i in range(SIGNS)] for rank in range(ranks)]
    return torch.tensor(rows, dtype=dtype, device=device)[:, None]
