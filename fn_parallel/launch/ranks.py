"""Running a job on every rank of a mesh: torchrun's ranks, or ones started here."""

import multiprocessing
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

import huggingface_hub.utils
import torch
import torch.distributed as dist

from fn_parallel import InputError, Mesh, Spec
from fn_parallel.core.mesh import fit
from fn_parallel.core.settings import blame
from fn_parallel.launch import failure, lines

Work = Callable[[Mesh], None]
MAX_CPU_RANKS = 256
TIMEOUT = 600.0  # seconds
# A rank may rightly wait long for another that is alive: for its download, or its disk.
LEAST_WAIT, LONGEST_WAIT, LEAST_PATIENCE = 1800.0, 1e6, 60.0
SIGNALS = signal.SIGTERM, signal.SIGUSR1, signal.SIGINT


def available(specs: Sequence[Spec]) -> int:
    """The ranks for some specs in turn: torchrun's, or those of use. "auto" is 2 on CPUs."""
    gpus = torch.cuda.device_count()
    wanted = [spec.ranks_in(gpus or 2 * spec.min_ranks) for spec in specs]
    possible = [ranks for ranks in wanted if ranks <= (gpus or MAX_CPU_RANKS)]
    return int(os.environ.get("WORLD_SIZE", max(possible, default=1)))


def launch(job: Work, spec: Spec, timeout: float = TIMEOUT) -> int:
    """Run `job(mesh)` on every rank, and return the exit status. A silent rank ends it."""
    gpus = torch.cuda.device_count()
    with blame(spec.source):
        if "WORLD_SIZE" in os.environ:
            fit(spec.mesh, int(os.environ["WORLD_SIZE"]))
            ranks = 1
        else:
            ranks = spec.ranks_in(gpus)
        here = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
        if here > (gpus or MAX_CPU_RANKS):
            room = f"{gpus} GPUs" if gpus else f"a limit of {MAX_CPU_RANKS} CPU ranks"
            cpus = " To train on CPUs, set CUDA_VISIBLE_DEVICES to nothing." if gpus else ""
            raise InputError(
                f"the mesh needs {here} ranks on this machine, which has {room}. Shrink it, or "
                f"use torchrun on more machines.{cpus}"
            )
    return _rank(job, spec, timeout) if ranks == 1 else _start(job, spec, ranks, timeout)


@contextmanager
def catching(then: Callable[[], None] = lambda: None) -> Iterator[list[str]]:
    """The names of the signals so far that ask for a stop. A second Ctrl-C ends the process."""
    caught: list[str] = []

    def handle(number: int, _: object) -> None:
        caught.append(signal.Signals(number).name)
        if number == signal.SIGINT:
            signal.signal(number, signal.SIG_DFL)
        then()

    is_main = threading.current_thread() is threading.main_thread()  # no other gets signals
    before = {number: signal.signal(number, handle) for number in SIGNALS if is_main}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _rank(job: Work, spec: Spec, timeout: float, line: lines.Line | None = None) -> int:
    report = line.report if line else failure.tell
    try:
        if "WORLD_SIZE" in os.environ and lines.is_one_machine():
            loopback = socket.if_indextoname(1)
            os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
        wait = timedelta(seconds=min(max(LEAST_WAIT, 2 * timeout), LONGEST_WAIT))
        patience = timedelta(seconds=min(max(LEAST_PATIENCE, timeout), LONGEST_WAIT))
        # After an error the mesh stays open, so that peers wait and do not fail in their turn.
        mesh = Mesh.open(spec.mesh, timeout=wait, patience=patience)
        if line is None and "WORLD_SIZE" in os.environ:
            report = lines.connect(mesh, timeout).report
        if mesh.rank or not sys.stderr.isatty():
            huggingface_hub.utils.disable_progress_bars()
        job(mesh)
        mesh.__exit__(None)
    except Exception as error:
        # From in here: letting go of the traceback would first wait for any save under way.
        return report(*failure.explain(error, int(os.environ.get("RANK", 0))))
    return report(0, "")


def _start(job: Work, spec: Spec, ranks: int, timeout: float) -> int:
    # Left to itself, the store would listen on every interface.
    server = socket.create_server(("127.0.0.1", 0), backlog=ranks)
    (host, port), fd = server.getsockname(), server.detach()
    store = dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=fd)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["fn_parallel.cli.main"])  # import torch once for all ranks
    processes: list[BaseProcess] = []
    ends = []

    def pass_on() -> None:
        for process in processes:
            with suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGTERM)  # type: ignore[arg-type]

    def death(rank: int) -> str:
        if caught:
            return f"ended on {caught[0]}, without saving"
        processes[rank].join(5)
        code = processes[rank].exitcode or 0
        if code == -signal.SIGKILL:
            return "was killed by SIGKILL, as when the host has no memory left"
        return f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"

    try:
        for rank in range(ranks):
            ours, theirs = context.Pipe()
            args = job, spec, rank, ranks, store.port, timeout, theirs
            (process := context.Process(target=_child, args=args)).start()
            theirs.close()
            processes.append(process)
            ends.append(ours)
        with catching(pass_on) as caught:
            status = lines.judge(ends, death, timeout)
            for each in [] if status else processes:
                each.join()
        return status
    finally:
        for each in processes:
            each.kill()
        for each in processes:
            each.join()


def _child(
    job: Work, spec: Spec, rank: int, ranks: int, port: int, timeout: float, line: Connection
) -> None:
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(ranks),
        LOCAL_WORLD_SIZE=str(ranks),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        TORCHELASTIC_USE_AGENT_STORE="True",  # the store is the parent's, as it is torchrun's
    )
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // ranks))
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # with no traceback from each rank
    failure.outlive_readers()
    _rank(job, spec, timeout, lines.Line(line, timeout))
