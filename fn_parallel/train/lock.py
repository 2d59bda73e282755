"""One run at a time in a folder, on any file system, and never blocked for good by a killed one.

`flock` is enough where it works. Some cluster file systems refuse it, or keep it to one machine, so
a run also holds a lease: a file that it keeps touching, and that another may take once it is still.
"""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, LeaseCompromise, SoftFileLease, Timeout

from fn_parallel import InputError
from fn_parallel.launch.failure import tell

SILENT_SECONDS = 30.0  # after which the run of another machine counts as dead
BUSY = 'another run is writing here. Choose another "out".'


@contextmanager
def holding(folder: Path) -> Iterator[None]:
    def end(lost: LeaseCompromise) -> None:
        if lost.reason in ("owner-changed", "evicted"):  # after a Ctrl-Z, say
            os._exit(tell(1, f"another run took over {folder} while this one was not running."))

    lock = FileLock(folder / ".lock", blocking=False, fallback_to_soft=False)
    lease = SoftFileLease(
        file := folder / ".lease",
        lease_duration=SILENT_SECONDS,
        heartbeat_interval=SILENT_SECONDS / 30,
        timeout=1.1 * SILENT_SECONDS,
        on_compromise=end,
    )
    with ExitStack() as stack:
        try:
            stack.enter_context(lock)
        except Timeout:
            raise InputError(BUSY) from None
        except OSError:
            pass  # this file system has no flock
        # A kill in the midst of writing the lease leaves it empty, and such a one never expires.
        with suppress(FileNotFoundError):
            if not file.stat().st_size:
                time.sleep(SILENT_SECONDS / 10)
                if not file.stat().st_size:
                    file.unlink()
        try:
            stack.enter_context(lease)
        except Timeout:
            raise InputError(f"{BUSY} If none is, remove {file}.") from None
        yield
