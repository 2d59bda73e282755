"""Running a job on every rank of a mesh: torchrun's ranks, or ones started here."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import wait

import huggingface_hub.utils
import torch
import torch.distributed as dist
from rich.console import Console

from fn_parallel import InputError, Mesh, Spec
from fn_parallel.core.errors import Failure
from fn_parallel.core.mesh import fit
from fn_parallel.core.settings import blame

Job = Callable[[Mesh], None]
MAX_CPU_RANKS = 256


def launch(job: Job, spec: Spec) -> int:
    """Run `job(mesh)` on every rank, and return the exit status."""
    gpus = torch.cuda.device_count()
    with blame(spec.source):
        if "WORLD_SIZE" in os.environ:
            fit(spec.mesh, int(os.environ["WORLD_SIZE"]))
            ranks = 1
        else:
            spread = gpus // spec.min_ranks if "auto" in spec.mesh.values() else 1
            ranks = spec.min_ranks * max(1, spread)
        here = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
        if here > (gpus or MAX_CPU_RANKS):
            room = f"{gpus} GPUs" if gpus else f"a limit of {MAX_CPU_RANKS} CPU ranks"
            cpus = " To train on CPUs, set CUDA_VISIBLE_DEVICES to nothing." if gpus else ""
            raise InputError(
                f"the mesh needs {here} ranks on this machine, which has {room}. Shrink it, or "
                f"use torchrun on more machines.{cpus}"
            )
    return _rank(job, spec) if ranks == 1 else _start(job, spec, ranks)


def report(error: InputError | Failure, speak: bool) -> int:
    """Print an error's one message, and return its exit status."""
    if speak:
        print(f"fn-parallel: {error}", file=sys.stderr, flush=True)
    return 2 if isinstance(error, InputError) else 1


def _rank(job: Job, spec: Spec) -> int:
    with Mesh.open(spec.mesh) as mesh:
        if mesh.rank or not sys.stderr.isatty():
            huggingface_hub.utils.disable_progress_bars()
        try:
            job(mesh)
        except (InputError, Failure) as error:
            # Every rank has it. They leave the mesh together, so after the message is out.
            return report(error, speak=mesh.rank == 0)
    return 0


def _start(job: Job, spec: Spec, ranks: int) -> int:
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["fn_parallel.cli.main"])  # import torch once for all ranks
    running, status = {}, 0
    try:
        for rank in range(ranks):
            process = context.Process(target=_child, args=(job, spec, rank, ranks, store.port))
            process.start()
            running[process.sentinel] = rank, process
        while running and not status:
            rank, process = running.pop(wait(list(running))[0])  # type: ignore[arg-type]
            process.join()
            status = process.exitcode or 0
    finally:
        for _, process in running.values():
            process.kill()
            process.join()
        Console().show_cursor()  # a rank that was killed with its bar up leaves it hidden
    if status < 0:
        fresh_line = "\n" * sys.stderr.isatty()
        cause = signal.Signals(-status).name
        print(f"{fresh_line}fn-parallel: rank {rank} was killed by {cause}.", file=sys.stderr)
    return status if status in (0, 2) else 1


def _child(job: Job, spec: Spec, rank: int, ranks: int, port: int) -> None:
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(ranks),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        TORCHELASTIC_USE_AGENT_STORE="True",  # the store is the parent's, as it is torchrun's
    )
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // ranks))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which ends all ranks
    threading.Thread(target=_follow_parent, daemon=True).start()
    sys.exit(_rank(job, spec))


def _follow_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
