"""One run at a time in a folder, on any file system, and never blocked for good by a killed one.

`flock` is enough where it works. Some cluster file systems refuse it, or keep it to one machine,
so a run also creates a claim: a numbered file that names it, and that it keeps rewriting. To take
over from a dead run is to create the next number, which only one process can do.
"""

import fcntl
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fn_parallel import InputError

BEAT_SECONDS = 1.0
SILENT_SECONDS = 30.0  # after which the run of another machine counts as dead
BUSY = 'another run is writing here. Choose another "out".'


@contextmanager
def holding(folder: Path) -> Iterator[None]:
    with (folder / ".lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            locked = True
        except BlockingIOError:
            raise InputError(BUSY) from None
        except OSError:
            locked = False
        with _claim(folder, locked):
            yield


@contextmanager
def _claim(folder: Path, locked: bool) -> Iterator[None]:
    earlier = {int(x.suffix[1:]): x for x in folder.glob(".claim.*") if x.suffix[1:].isdecimal()}
    if earlier and _is_live(earlier[max(earlier)], locked):
        raise InputError(BUSY)
    mine, over = folder / f".claim.{max(earlier, default=0) + 1}", threading.Event()
    try:
        file = mine.open("xb", buffering=0)
    except FileExistsError:
        raise InputError(BUSY) from None

    def beat() -> None:
        with suppress(OSError):  # a full disk is for the run to report
            line = f"{socket.gethostname()} {os.getpid()} {time.time():.3f}\n"
            os.pwrite(file.fileno(), line.encode(), 0)
            os.fsync(file)

    def keep_beating() -> None:
        while not over.wait(BEAT_SECONDS):
            beat()

    beat()
    (beating := threading.Thread(target=keep_beating, daemon=True)).start()
    try:
        yield
    finally:
        over.set()
        beating.join()
        file.close()
        for claim in (*earlier.values(), mine):
            claim.unlink(missing_ok=True)


def _is_live(claim: Path, locked: bool) -> bool:
    with suppress(FileNotFoundError, ProcessLookupError):  # its run has ended
        text = claim.read_bytes()
        match text.decode(errors="replace").split():
            case [host, pid, _] if host == socket.gethostname() and pid.isdecimal():
                if locked:
                    return False
                with suppress(PermissionError):
                    os.kill(int(pid), 0)  # sends nothing
                if _is_suspended(pid):
                    return True
        # The process id may have gone to another since, so only a beat shows life.
        deadline = time.monotonic() + SILENT_SECONDS
        while time.monotonic() < deadline:
            time.sleep(BEAT_SECONDS / 4)
            if claim.read_bytes() != text:
                return True
    return False


def _is_suspended(pid: str) -> bool:
    """As by Ctrl-Z. It cannot beat, and may yet go on."""
    return Path("/proc", pid, "stat").read_text().rpartition(")")[2].split()[0] in "Tt"
