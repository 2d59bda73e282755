"""Ending all ranks together, with one message.

Every rank keeps a line to one judge: the launcher, or under torchrun a thread of rank 0. A rank
reports how its job ended and waits for the verdict, so that no peer fails for want of it. A line
that closes is a death. No collective is involved, since the others may be stuck in one.
"""

import json
import os
import secrets
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait

import torch
from rich.console import Console

from fn_parallel import InputError, Mesh
from fn_parallel.core.errors import Failure
from fn_parallel.storage.durable import DISK_FULL

GRACE_SECONDS = 2.0  # after one rank's error, for the others to tidy up and report theirs
# The kernel gives up on a silent machine after 20 s. It answers even while Python is busy.
KEEPALIVE = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 3, "TCP_USER_TIMEOUT": 20_000}
MEMORY_HINT = """\
For less of the weights and optimizer state on a rank, raise the spec's "zero" stage, or use
"split", "pipeline" or "offload". For fewer activations, use its "remat" or "sequence", or raise
the run's "micro_batches". A run resumes under any, with the same numbers, but for a balance loss
over micro-batches."""


def explain(error: Exception, rank: int) -> tuple[int, str]:
    """An exit status and its message."""
    if isinstance(error, InputError | Failure):
        return 2 if isinstance(error, InputError) else 1, str(error)
    if isinstance(error, torch.OutOfMemoryError):
        return 1, f"rank {rank} ran out of memory: {error}\n{MEMORY_HINT}"
    if isinstance(error, OSError) and error.errno in DISK_FULL:
        return 1, f"rank {rank} could not write: {error}"
    return 1, f"rank {rank} failed:\n{''.join(traceback.format_exception(error)).rstrip()}"


def tell(status: int, message: str) -> int:
    """Print the message, if there is one, and return the status."""
    if message:
        Console().show_cursor()  # a rank that ends with its bar up leaves it hidden
        print(f"fn-parallel: {message}", file=sys.stderr, flush=True)
    return status


def judge(lines: Sequence[Connection], death: Callable[[int], str]) -> int:
    """Wait until all ranks finish or one fails, say why, and send them all the exit status."""
    waiting, verdict, deadline = list(lines), (0, ""), None
    while waiting and (ready := wait(waiting, deadline and max(0, deadline - time.monotonic()))):
        line = next(line for line in waiting if line in ready)
        waiting.remove(line)
        try:
            status, message = json.loads(line.recv_bytes())
        except (EOFError, OSError):
            # Any error so far was only a peer's view of this.
            verdict = 1, f"rank {lines.index(line)} {death(lines.index(line))}."
            break
        if status and not deadline:
            verdict, deadline = (status, message), time.monotonic() + GRACE_SECONDS
    status = tell(*verdict)
    for line in reversed(lines):  # rank 0 last, since this may be its thread
        with suppress(OSError):
            line.send_bytes(bytes([status]))
    return status


class Line:
    """A rank's end of its line. It ends the process if the verdict is bad, or the judge is gone."""

    def __init__(self, connection: Connection, if_cut: str = "") -> None:
        self.connection, self.if_cut = connection, if_cut
        os.register_at_fork(after_in_child=connection.close)  # or a worker would hide a death
        self.listener = threading.Thread(target=self._listen, args=[os.getppid()], daemon=True)
        self.listener.start()

    def report(self, status: int, message: str) -> int:
        """Returns only if every rank succeeded."""
        with suppress(OSError):
            sys.stdout.flush()
        with suppress(OSError):
            self.connection.send_bytes(json.dumps([status, message]).encode())
        self.listener.join()
        return 0

    def _listen(self, parent: int) -> None:
        status = 1
        try:
            while not self.connection.poll(0.5):
                # A torchrun that is killed leaves its ranks running, and holding the run's lock.
                if "TORCHELASTIC_RUN_ID" in os.environ and os.getppid() != parent:
                    return
            (status,) = self.connection.recv_bytes()
        except (EOFError, OSError):
            tell(1, self.if_cut)
        finally:
            if status:
                os._exit(status)


def connect(mesh: Mesh) -> Line:
    """Under torchrun: this rank's line to rank 0, which starts the judge."""
    names = mesh.exchange(secrets.token_hex(16))
    if mesh.rank == 0:
        both = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        server = socket.create_server(("", 0), family=family, backlog=2**16, dualstack_ipv6=both)
    port = mesh.exchange(server.getsockname()[1] if mesh.rank == 0 else None)[0]
    mine = socket.create_connection((os.environ["MASTER_ADDR"], port))
    mine.sendall(names[mesh.rank].encode())
    if mesh.rank == 0:
        with server:
            lines = _accept(server, names)
        lost = "died, or its machine was lost"
        threading.Thread(target=judge, args=(lines, lambda _: lost), daemon=True).start()
    speaks = mesh.rank == 1 or os.environ.get("LOCAL_RANK") == "0"
    return Line(_kept_alive(mine), "rank 0 died, or its machine was lost." * speaks)


def _accept(server: socket.socket, names: list[str]) -> list[Connection]:
    """Each rank's line, known by the name that it sends first. Other callers are hung up on."""
    lines: dict[str, Connection] = {}
    server.settimeout(60)
    while len(lines) < len(names):
        with server.accept()[0] as caller, suppress(OSError):
            caller.settimeout(10)
            if (name := caller.recv(len(names[0])).decode("latin-1")) in names:
                lines[name] = _kept_alive(caller)
    return [lines[name] for name in names]


def _kept_alive(end: socket.socket) -> Connection:
    end.setblocking(True)
    end.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in KEEPALIVE.items():
        end.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
    return Connection(end.detach())
