"""A pool of real ranks that all tests share: Gloo on CPUs, or NCCL ranks that share the GPUs."""

import multiprocessing
import os
import pickle
import time
import traceback
from contextlib import ExitStack
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

import fn_parallel as fp
from tests import interpreter  # noqa: F401

SECONDS = 480 if torch.cuda.is_available() else 240  # on a GPU, each rank compiles for minutes
PRELOAD = ["fn_parallel.cli.main", "pytest"]  # once, for all ranks
if not torch.cuda.is_available():  # importing it starts CUDA, which a forked rank cannot then use
    PRELOAD.append("torch._inductor.compile_fx")


class Pool:
    def __init__(self):
        self.workers = []

    def run(self, spec, job, *args):
        spec = fp.Spec.from_dict(spec)
        self.start(spec.min_ranks)
        pipes = [pipe for _, pipe in self.workers[: spec.min_ranks]]
        for pipe in pipes:
            pipe.send_bytes(pickle.dumps((spec, job, args)))
        results, deadline = {}, time.monotonic() + SECONDS
        try:
            while len(results) < len(pipes):
                ready = wait([p for p in pipes if p not in results], deadline - time.monotonic())
                assert ready, "the ranks hang"
                ok, results[ready[0]] = pickle.loads(ready[0].recv_bytes())
                assert ok, f"rank {pipes.index(ready[0])} failed:\n{results[ready[0]]}"
        except BaseException:
            self.close()  # the other ranks may be waiting for the one that failed
            raise
        return [results[pipe] for pipe in pipes]

    def start(self, size):
        if not self.workers:
            self.store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOAD)
        for rank in range(len(self.workers), size):
            ours, theirs = context.Pipe()
            process = context.Process(target=serve, args=(rank, self.store.port, theirs))
            process.start()
            theirs.close()
            self.workers.append((process, ours))

    def close(self):
        for process, _ in self.workers:
            process.kill()
            process.join()
        self.workers = []


def serve(rank, port, pipe):
    torch.set_num_threads(1)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="8")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", TORCHINDUCTOR_COMPILE_THREADS="1")
    # NCCL takes ranks that share a GPU if each claims a host of its own.
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo")
    os.environ.update(NCCL_IB_DISABLE="1", NCCL_NVLS_ENABLE="0")
    kept = {}  # NCCL takes seconds to connect, so on a GPU meshes are opened once
    while True:
        try:
            spec, job, args = pickle.loads(pipe.recv_bytes())
            shape = tuple(spec.mesh.items())
            with ExitStack() as stack:
                mesh = kept.get(shape) or fp.Mesh.open(spec.mesh, ranks=range(spec.min_ranks))
                if mesh.device.type == "cuda":
                    kept[shape] = mesh
                else:
                    stack.enter_context(mesh)
                result = job(spec, mesh, *args)
            assert not dist.is_initialized()
            reply = True, fp.tree_map(lambda x: x.cpu() if torch.is_tensor(x) else x, result)
        except EOFError:
            return
        except BaseException:
            reply = False, traceback.format_exc()
        pipe.send_bytes(pickle.dumps(reply))


def wholes(tree):
    """Each `Sharded` leaf put back together, by path."""
    return {path: x.whole() for path, x in fp.leaves(tree).items() if isinstance(x, fp.Sharded)}
