"""A run's `out` folder: claiming it, the files that describe the run, and its checkpoints."""

import json
import os
import secrets
import shutil
import socket
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import fn_parallel as fp
from fn_parallel import InputError, Mesh
from fn_parallel.core import settings
from fn_parallel.launch import pulse
from fn_parallel.storage import checkpoint, durable, hub
from fn_parallel.storage.frozen import Frozen
from fn_parallel.train import lock, metrics

EVAL = "eval.json"  # in a checkpoint of a step that was evaluated
SHARING_SECONDS = 10.0  # for a new folder to show on another machine


@contextmanager
def claim(out: Path, mesh: Mesh) -> Iterator[None]:
    """Hold the folder for one run, unless that would overwrite what no run of ours wrote."""
    with ExitStack() as stack:
        with mesh.agree(), settings.blame(out):
            if mesh.rank == 0:
                for name in _foreign(out):
                    raise InputError(f'the run would overwrite your {name}. Choose another "out".')
                (out / "checkpoints").mkdir(parents=True, exist_ok=True)
                stack.enter_context(lock.holding(out))
        _check_shared(out, mesh)
        yield


def _check_shared(out: Path, mesh: Mesh) -> None:
    """Refuse an `out` in which some rank does not see a folder that rank 0 has just made."""
    token = mesh.exchange(secrets.token_hex(8))[0]
    folder = out / "checkpoints" / f".step-{token}.partial"
    with mesh.agree(), settings.blame(out):
        if mesh.rank == 0:
            folder.mkdir()
    deadline = time.monotonic() + SHARING_SECONDS
    durable.refresh(folder)
    while not folder.exists() and time.monotonic() < deadline:
        time.sleep(0.5)
        durable.refresh(folder)
    seen = mesh.exchange(os.access(folder, os.W_OK) or socket.gethostname())
    if mesh.rank == 0:
        folder.rmdir()
    for rank, host in ((rank, x) for rank, x in enumerate(seen) if x is not True):
        raise InputError(
            f"{out}: rank {rank}, on {host}, cannot write to the folder that rank 0 has there. "
            'Give an "out" on a file system that all machines share.'
        )


def _foreign(out: Path) -> Iterator[str]:
    for file in (out / "run.yaml", out / "spec.yaml"):
        if file.exists() and not settings.format_of(file):
            yield file.name
    saved = checkpoint.of_run(out)
    ours = bool(saved) or (out / "run.yaml").exists()
    if os.path.lexists(out / metrics.FILE) and not (ours and metrics.is_ours(out)):
        yield metrics.FILE
    if os.path.lexists(done := out / "done") and not (ours and done.lstat().st_size == 0):
        yield done.name
    for folder in (out / "checkpoints").glob("step-*"):
        if (step := folder.name[5:]).isdecimal() and int(step) > max(saved, default=0):
            yield f"checkpoints/{folder.name}"


def describe(out: Path, resolved: Mapping[str, settings.Settings]) -> dict[str, bytes]:
    """Write each as a YAML file, and return the files' contents."""
    files = {name: (settings.HEADER + settings.dump(x)).encode() for name, x in resolved.items()}
    for name, content in files.items():
        durable.write(out / name, [content])
    return files


def rewind(out: Path, step: int) -> None:
    """Clear the way for the steps after this one. Any later checkpoint was found damaged."""
    (out / "done").unlink(missing_ok=True)
    if not (saved := checkpoint.of_run(out)):
        (out / metrics.FILE).unlink(missing_ok=True)
    for folder in (folder for later, folder in saved.items() if later > step):
        names = (folder.with_suffix(f".damaged{f'-{n}' * (n > 1)}") for n in count(1))
        folder.rename(next(name for name in names if not os.path.lexists(name)))
    for folder in (out / "checkpoints").glob(".step-*.partial"):
        shutil.rmtree(folder, ignore_errors=True)


def prune(out: Path, keep: int) -> None:
    """Leave the newest, and the best on each set of held-out rows that the run has had."""
    kept = {step for _, step in _bests(out).values()}
    for step, folder in list(checkpoint.of_run(out).items())[:-keep]:
        if step not in kept:
            checkpoint.remove(folder)


def best(out: Path, rows: str | None = None) -> tuple[float, int] | None:
    """The lowest held-out loss of a checkpoint, and its step. By default on the newest's rows."""
    found = _bests(out)
    return found.get(rows) if rows else next(iter(found.values()), None)


def loss_before(out: Path) -> float | None:
    """The held-out loss before the run's first step, unless the rows may have changed since."""
    lines = metrics.read(out) if len(_bests(out)) == 1 and (out / metrics.FILE).exists() else ()
    return next((line.get("eval_loss_before") for line, _ in lines), None)


def _bests(out: Path) -> dict[str, tuple[float, int]]:
    """The lowest loss and its step for each set of held-out rows, the newest checkpoint's first."""
    found: dict[str, tuple[float, int]] = {}
    for step, folder in reversed(checkpoint.of_run(out).items()):
        with suppress(InputError):
            if {"loss", "rows"} <= (about := hub.read_json(folder / EVAL)).keys():
                this = about["loss"], step
                found[about["rows"]] = min(this, found.get(about["rows"], this))
    return found


class Saver:
    """A run's saves, one at a time and in the background. All ranks must call its methods."""

    def __init__(
        self, out: Path, keep: int, files: Mapping[str, checkpoint.Content], mesh: Mesh
    ) -> None:
        self.out, self.keep, self.files, self.mesh = out, keep, files, mesh
        self.saving: checkpoint.Saving | None = None
        self.frozen = Frozen()
        self.pruning: threading.Thread | None = None
        self.seconds: float | None = None  # that the latest save took

    def start(self, state: fp.State, held_out: Mapping[str, Any] | None = None) -> None:
        self.wait()
        self.began, folder = time.monotonic(), self.out / "checkpoints" / f"step-{state.step}"
        files = {**self.files, **({EVAL: json.dumps(held_out).encode()} if held_out else {})}
        self.saving = checkpoint.save_again(state, folder, files, True, self.frozen)

    def poll(self) -> None:
        if self.saving and self.saving.done():
            self.saving, self.seconds = None, time.monotonic() - self.began
            if self.mesh.rank == 0:
                self.pruning = threading.Thread(target=prune, args=(self.out, self.keep))
                self.pruning.start()

    @pulse.watched(False)
    def wait(self) -> None:
        if self.saving:
            self.saving.wait()
            self.poll()
        if self.pruning:
            self.pruning.join()
