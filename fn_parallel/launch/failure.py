"""What a user is told of an error, and output that no reader's absence can end a run with."""

import errno
import io
import sys
import traceback
from contextlib import suppress
from typing import Any

import torch
from rich.console import Console

from fn_parallel import InputError
from fn_parallel.core.errors import Failure, printable
from fn_parallel.storage.durable import DISK_FULL

MEMORY_HINT = """\
For less of the weights and optimizer state on a rank, raise the spec's "zero" stage, or use
"split", "pipeline" or "offload". For fewer activations, use its "remat" or "sequence", or raise
the run's "micro_batches". A run resumes under any, with the same numbers, but for a balance loss
over micro-batches."""
HOST_HINT = "Use a machine with more, or more machines. `fn-parallel plan` shows what a rank needs."
# torch, Triton and Inductor have no types of their own for these.
NO_MEMORY = "DefaultCPUAllocator", "Cannot allocate memory", "std::bad_alloc"
NO_COMPILER = "Failed to find C compiler", "No working C++ compiler", "Python.h: No such file"
COMPILER_HINT = (
    "GPU kernels are built with a C and C++ compiler and Python's headers, and this machine lacks "
    "one of them. Install gcc, g++ and python3-dev, or set CC and CXX."
)


def explain(error: Exception, rank: int) -> tuple[int, str]:
    """An exit status and its message."""
    if isinstance(error, InputError | Failure):
        return 2 if isinstance(error, InputError) else 1, str(error)
    if isinstance(error, MemoryError) or any(sign in str(error) for sign in NO_MEMORY):
        cause = str(error).rpartition("DefaultCPUAllocator: ")[2].partition("\n")[0]
        return 1, f"rank {rank} ran out of host memory{f' ({cause})' * bool(cause)}. {HOST_HINT}"
    if isinstance(error, torch.OutOfMemoryError):
        return 1, f"rank {rank} ran out of memory: {error}\n{MEMORY_HINT}"
    if isinstance(error, OSError) and error.errno in DISK_FULL:
        return 1, f"rank {rank} could not write: {error}"
    whole = "".join(traceback.format_exception(error)).rstrip()
    if any(sign in whole for sign in NO_COMPILER):
        return 1, f"rank {rank} could not compile. {COMPILER_HINT}"
    return 1, f"rank {rank} failed:\n{whole}"


def tell(status: int, message: str) -> int:
    """Print the message, if there is one, and return the status."""
    if message:
        Console().show_cursor()  # a rank that ends with its bar up leaves it hidden
        print(f"fn-parallel: {printable(message)}", file=sys.stderr, flush=True)
    return status


def outlive_readers() -> None:
    """Go on in silence once a pipe has closed, as after `| head`, or a terminal has gone."""
    for name in ("stdout", "stderr"):
        if (stream := getattr(sys, name)) and stream is getattr(sys, f"__{name}__"):
            raw = io.BufferedWriter(_Forgiving(stream.fileno(), "w", closefd=False))
            new = io.TextIOWrapper(raw, stream.encoding, "backslashreplace", line_buffering=True)
            setattr(sys, name, new)


class _Forgiving(io.FileIO):
    def write(self, data: Any) -> int:
        with suppress(BrokenPipeError):
            try:
                return super().write(data)
            except OSError as error:
                if error.errno != errno.EIO:
                    raise
        return len(data)
