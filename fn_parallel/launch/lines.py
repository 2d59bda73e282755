"""Ending all ranks together, with one message.

Every rank keeps a line to one judge: the launcher, or under torchrun a thread of rank 0. A rank
reports how its job ended and waits for the verdict, so that no peer fails for want of it. A line
that closes is a death, and one that falls silent is a rank that has been stopped. No collective is
involved, since the others may be stuck in one.
"""

import json
import os
import secrets
import socket
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

from fn_parallel import Mesh
from fn_parallel.launch import pulse
from fn_parallel.launch.failure import tell

GRACE_SECONDS = 2.0  # after one rank's error, for the others to tidy up and report theirs
# The kernel gives up on a silent machine after 20 s. It answers even while Python is busy.
KEEPALIVE = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 3, "TCP_USER_TIMEOUT": 20_000}
TICK = 0.5  # seconds between looks at the clock
BEAT = 255  # from the judge, in place of an exit status
SILENT = "rank {} has been silent for {:g} s, the run's timeout. Its process is stopped or frozen."


class Clock:
    """It stands still while this process does, as when Ctrl-Z has stopped the whole job."""

    def __init__(self, timeout: float) -> None:
        self.now, self._read, self._beat = 0.0, time.monotonic(), 0.0
        self._between_beats = min(timeout / 10, 10)

    def is_time_to_beat(self) -> bool:
        before, self._read = self._read, time.monotonic()
        self.now += min(self._read - before, 4 * TICK)
        if is_time := self.now >= self._beat:
            self._beat = self.now + self._between_beats
        return is_time


def judge(lines: Sequence[Connection], death: Callable[[int], str], timeout: float) -> int:
    """Wait until all ranks finish or one fails, say why, and send them all the exit status."""
    status = tell(*_verdict(lines, death, timeout))
    _send(lines, status)
    return status


def _verdict(
    lines: Sequence[Connection], death: Callable[[int], str], timeout: float
) -> tuple[int, str]:
    waiting, clock = {line: rank for rank, line in enumerate(lines)}, Clock(timeout)
    heard = dict.fromkeys(range(len(lines)), 0.0)
    places: dict[int, Any] = {}
    verdict, deadline, moved = (0, ""), None, 0.0
    while waiting and not (deadline and clock.now > deadline):
        ready = set(wait(waiting, TICK))
        beats = clock.is_time_to_beat()
        for line, rank in [(line, rank) for line, rank in waiting.items() if line in ready]:
            try:
                said = json.loads(line.recv_bytes())
            except (EOFError, OSError):  # any error so far was only a peer's view of this
                return 1, f"rank {rank} {death(rank)}."
            heard[rank], place = clock.now, said.get("place")
            if place is None or place != places.get(rank):
                places[rank], moved = place, clock.now
            if "status" in said:
                del waiting[line], heard[rank]
                if said["status"] and not deadline:
                    verdict, deadline = (said["status"], said["message"]), clock.now + GRACE_SECONDS
        if beats and not deadline:
            _send(lines, BEAT)
            silent = [rank for rank, then in heard.items() if clock.now - then > timeout]
            if silent:
                return 1, SILENT.format(", ".join(map(str, silent)), timeout)
            if heard and min(heard.values()) - moved > timeout:
                return 1, _stuck({rank: pulse.Place(*places[rank]) for rank in heard}, timeout)
    return verdict


def _stuck(places: dict[int, pulse.Place], timeout: float) -> str:
    """Name a rank that is in the user's code, or else where the fewest are."""
    counts = Counter(x.line for x in places.values())
    rank = min(places, key=lambda rank: (places[rank].is_ours, counts[places[rank].line]))
    return (
        f"rank {rank} has stood at {places[rank].line} for {timeout:g} s, the run's timeout, "
        "and no other has moved."
    )


def _send(lines: Sequence[Connection], byte: int) -> None:
    for line in reversed(lines):  # rank 0 last, since this may be its thread
        with suppress(OSError):
            line.send_bytes(bytes([byte]))


class Line:
    """A rank's end of its line. It ends the process if the verdict is bad, or the judge is gone.

    `speaks` is None if the launcher is the judge, and else whether this rank tells of its loss.
    """

    def __init__(self, connection: Connection, timeout: float, speaks: bool | None = None) -> None:
        self.connection, self.timeout, self.speaks = connection, timeout, speaks
        self.sending, self.has_reported = threading.Lock(), False
        os.register_at_fork(after_in_child=connection.close)  # or a worker would hide a death
        self.listener = threading.Thread(target=self._listen, args=[os.getppid()], daemon=True)
        self.listener.start()

    def report(self, status: int, message: str) -> int:
        """Returns only if every rank succeeded."""
        with suppress(OSError):
            sys.stdout.flush()
        self._say(status=status, message=message)
        self.listener.join()
        return 0

    def _say(self, **words: Any) -> None:
        with self.sending, suppress(OSError):
            if not self.has_reported:
                self.has_reported = "status" in words
                self.connection.send_bytes(json.dumps(words).encode())

    def _listen(self, parent: int) -> None:
        status, clock, heard, places = BEAT, Clock(self.timeout), 0.0, pulse.places()
        try:
            while status == BEAT:
                if clock.is_time_to_beat():
                    self._say(place=next(places))
                if self.connection.poll(TICK):
                    (status,), heard = self.connection.recv_bytes(), clock.now
                # A torchrun that is killed leaves its ranks running, and holding the run's lock.
                elif "TORCHELASTIC_RUN_ID" in os.environ and os.getppid() != parent:
                    status = 1
                elif self.speaks is not None and clock.now - heard > self.timeout:
                    status = tell(1, SILENT.format(0, self.timeout) * self.speaks)
        except (EOFError, OSError):
            tell(1, "rank 0 died, or its machine was lost." * bool(self.speaks))
        finally:
            if status:
                os._exit(1 if status == BEAT else status)


def connect(mesh: Mesh, timeout: float) -> Line:
    """Under torchrun: this rank's line to rank 0, which starts the judge."""
    names = mesh.exchange(secrets.token_hex(16))
    host = "127.0.0.1" if is_one_machine() else ""
    if mesh.rank == 0:
        both = not host and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        server = socket.create_server((host, 0), family=family, backlog=2**16, dualstack_ipv6=both)
    port = mesh.exchange(server.getsockname()[1] if mesh.rank == 0 else None)[0]
    mine = socket.create_connection((host or os.environ["MASTER_ADDR"], port))
    mine.sendall(names[mesh.rank].encode())
    if mesh.rank == 0:
        with server:
            lines = _accept(server, names)
        lost = "died, or its machine was lost"
        threading.Thread(target=judge, args=(lines, lambda _: lost, timeout), daemon=True).start()
    speaks = mesh.rank == 1 or os.environ.get("LOCAL_RANK") == "0"
    return Line(_kept_alive(mine), timeout, speaks)


def is_one_machine() -> bool:
    return os.environ.get("LOCAL_WORLD_SIZE") == os.environ["WORLD_SIZE"]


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
