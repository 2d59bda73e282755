"""Files and folders that appear whole or not at all, whenever the process or the machine dies."""

import errno
import glob
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from fn_parallel.core.errors import Failure, InputError
from fn_parallel.core.mesh import Mesh

DISK_FULL = errno.ENOSPC, errno.EDQUOT


def hidden(path: Path) -> Path:
    """A name for a file or folder while it is being written or removed.

    It is never used twice. An NFS client remembers what a name led to, or that it led nowhere.
    """
    path = path.resolve()
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")


def refresh(folder: Path) -> None:
    """Open a folder and those above it, which makes NFS look again at what is in each."""
    for each in (*reversed(folder.absolute().parents), folder):
        with suppress(OSError):
            os.close(os.open(each, os.O_RDONLY))


@contextmanager
def creating(folder: Path, mesh: Mesh) -> Iterator[Path]:
    """A place to write, which takes the folder's name once it is durable. Use `writing` in it."""
    with drafting(folder, mesh) as partial:
        yield partial
        with writing(folder, mesh):
            if mesh.rank == 0:
                publish(partial, folder)


@contextmanager
def drafting(folder: Path, mesh: Mesh) -> Iterator[Path]:
    """An empty hidden folder, which is removed afterwards unless it was published."""
    partial = hidden(folder)
    partial = partial.with_name(mesh.exchange(partial.name)[0])
    with mesh.agree():
        try:
            if mesh.rank == 0:
                if folder.exists() and any(folder.iterdir()):
                    raise InputError(
                        f"{folder}: already holds files, which are never overwritten. "
                        "Use a new folder."
                    )
                for abandoned in _drafts(folder):
                    shutil.rmtree(abandoned, ignore_errors=True)
                partial.mkdir(parents=True)
                _take_permissions(partial, folder)
        except OSError as error:
            kind = Failure if error.errno in DISK_FULL else InputError
            raise kind(f"{folder}: {error.strerror}.") from None
    refresh(partial)
    try:
        yield partial
    finally:
        if mesh.rank == 0:
            shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def writing(folder: Path, mesh: Mesh) -> Iterator[None]:
    """All ranks leave together, with one message if any could not write."""
    with mesh.agree():
        try:
            yield
        except (OSError, SafetensorError) as error:
            raise Failure(f"{folder} was not written: {error}") from None


def publish(draft: Path, path: Path) -> None:
    """Give a file or a folder its name, once all of it is on the disk."""
    for each in [*draft.rglob("*"), draft]:
        sync(each)
    inode = draft.stat().st_ino
    try:
        draft.rename(path.resolve())
    except FileNotFoundError:  # NFS says so if it did the rename, and then had to ask again
        if not path.exists() or path.stat().st_ino != inode:
            raise
    sync(draft.parent)


def write(file: Path, pieces: Iterable[bytes]) -> None:
    """Replace a file at one stroke."""
    for abandoned in _drafts(file):
        abandoned.unlink()
    with (draft := hidden(file)).open("wb") as stream:
        _take_permissions(draft, file)
        stream.writelines(pieces)
    publish(draft, file)


def _drafts(path: Path) -> list[Path]:
    path = path.resolve()
    return list(path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 8}.partial"))


def _take_permissions(draft: Path, replaced: Path) -> None:
    if replaced.exists():
        with suppress(PermissionError):  # a group that this user is not in
            os.chown(draft, -1, replaced.stat().st_gid)
        shutil.copystat(replaced, draft)  # the mode, and any access list


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
