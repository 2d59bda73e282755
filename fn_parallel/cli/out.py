"""A run's `out` folder: claiming it, and the files that describe the run."""

import fcntl
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from fn_parallel import InputError, Mesh
from fn_parallel.core import settings
from fn_parallel.io import checkpoint

HEADER = "# Resolved by fn-parallel.\n"


@contextmanager
def claim(out: Path, mesh: Mesh) -> Iterator[None]:
    """Hold the folder for one run, unless that would overwrite anything of value."""
    with ExitStack() as stack:
        with mesh.agree(), settings.blame(out):
            if mesh.rank == 0:
                _refuse_if_used(out)
                (out / "checkpoints").mkdir(parents=True, exist_ok=True)
                # The lock goes with its process, so a killed run never blocks the next.
                lock = stack.enter_context((out / ".lock").open("w"))
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise InputError('another run is writing here. Choose another "out".') from None
                except OSError:
                    pass  # some cluster file systems have no locks
                (out / "done").unlink(missing_ok=True)
        yield


def describe(out: Path, resolved: Mapping[str, settings.Settings]) -> dict[str, bytes]:
    """Write each as a YAML file, and return the files' contents."""
    files = {name: (HEADER + settings.dump(value)).encode() for name, value in resolved.items()}
    for name, content in files.items():
        (out / name).write_bytes(content)
    return files


def _refuse_if_used(out: Path) -> None:
    if checkpoint.of_run(out):
        raise InputError(
            "already holds a checkpoint, and resuming is not supported yet. Choose another "
            f'"out"; to start from its weights, also set model={out}.'
        )
    for file in (out / "run.yaml", out / "spec.yaml"):
        if file.exists() and not file.read_bytes().startswith(HEADER.strip().encode()):
            raise InputError(f'the run would overwrite your {file.name}. Choose another "out".')
