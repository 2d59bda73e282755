"""A run's `out` folder: claiming it, the files that describe the run, and its checkpoints."""

import fcntl
import shutil
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import fn_parallel as fp
from fn_parallel import InputError, Mesh
from fn_parallel.core import settings
from fn_parallel.io import checkpoint, durable

HEADER = "# Resolved by fn-parallel.\n"


@contextmanager
def claim(out: Path, mesh: Mesh) -> Iterator[None]:
    """Hold the folder for one run, unless that would overwrite anything of value."""
    with ExitStack() as stack:
        with mesh.agree(), settings.blame(out):
            if mesh.rank == 0:
                _refuse_to_overwrite(out)
                (out / "checkpoints").mkdir(parents=True, exist_ok=True)
                # The lock goes with its process, so a killed run never blocks the next.
                lock = stack.enter_context((out / ".lock").open("w"))
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise InputError('another run is writing here. Choose another "out".') from None
                except OSError:
                    pass  # some cluster file systems have no locks
        yield


def _refuse_to_overwrite(out: Path) -> None:
    for file in (out / "run.yaml", out / "spec.yaml"):
        if file.exists() and not file.read_bytes().startswith(HEADER.strip().encode()):
            raise InputError(f'the run would overwrite your {file.name}. Choose another "out".')


def describe(out: Path, resolved: Mapping[str, settings.Settings]) -> dict[str, bytes]:
    """Write each as a YAML file, and return the files' contents."""
    files = {name: (HEADER + settings.dump(value)).encode() for name, value in resolved.items()}
    for name, content in files.items():
        durable.hidden(out / name).write_bytes(content)
        durable.publish(out / name)
    return files


def rewind(out: Path, step: int) -> None:
    """Clear the way for the steps after this one. Any later checkpoint was found damaged."""
    (out / "done").unlink(missing_ok=True)
    for later, folder in checkpoint.of_run(out).items():
        if later > step:
            shutil.rmtree(aside := folder.with_suffix(".damaged"), ignore_errors=True)
            folder.rename(aside)
    for folder in (out / "checkpoints").glob(".step-*.partial"):
        shutil.rmtree(folder, ignore_errors=True)


def prune(out: Path, keep: int) -> None:
    """Remove all but the newest checkpoints. Each loses its name first, so none is seen torn."""
    for folder in list(checkpoint.of_run(out).values())[:-keep]:
        shutil.rmtree(folder.rename(folder.with_name(f".{folder.name}.partial")), True)


class Saver:
    """A run's saves, one at a time and in the background. All ranks must call its methods."""

    def __init__(self, out: Path, keep: int, files: dict[str, bytes], mesh: Mesh) -> None:
        self.out, self.keep, self.files, self.mesh = out, keep, files, mesh
        self.saving: checkpoint.Saving | None = None
        self.pruning: threading.Thread | None = None
        self.seconds: float | None = None  # that the latest save took

    def start(self, state: fp.State) -> None:
        self.wait()
        self.began, folder = time.monotonic(), self.out / "checkpoints" / f"step-{state.step}"
        self.saving = fp.save(state, folder, self.files, background=True)

    def poll(self) -> None:
        if self.saving and self.saving.done():
            self.saving, self.seconds = None, time.monotonic() - self.began
            if self.mesh.rank == 0:
                self.pruning = threading.Thread(target=prune, args=(self.out, self.keep))
                self.pruning.start()

    def wait(self) -> None:
        if self.saving:
            self.saving.wait()
            self.poll()
        if self.pruning:
            self.pruning.join()
