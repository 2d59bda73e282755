"""Folders that are made once, named after all that they depend on, whole or absent, and private."""

import functools
import hashlib
import json
import os
import shutil
import uuid
import zlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from fn_parallel.core.errors import Failure
from fn_parallel.storage import durable

FORMAT = 2  # raise it when the same input would give other files
MANIFEST = "manifest.json"

Facts = dict[str, Any]


def root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "fn-parallel"
    return Path(os.environ.get("FN_PARALLEL_CACHE") or default).expanduser()


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def entry(kind: str, key: Any, build: Callable[[Path], Facts]) -> tuple[Path, Facts]:
    """The folder for a key and the facts that `build` returned. It is called only if need be."""
    folder = root() / f"{kind}-v{FORMAT}-{digest(key)[:32]}"
    try:
        if folder.exists() and not os.access(folder, os.R_OK):  # another user's, in a shared cache
            folder = folder.with_name(f"{folder.name}-{os.getuid()}")
        _close(folder.parent)
        while (facts := _facts(folder)) is None:
            folder.parent.mkdir(0o700, parents=True, exist_ok=True)
            # The lock only saves work, and goes with its process. The rename gives the safety.
            with ExitStack() as stack:
                with suppress(OSError):  # some cluster file systems have no locks
                    stack.enter_context(
                        FileLock(folder.with_suffix(".lock"), fallback_to_soft=False)
                    )
                durable.refresh(folder)
                if folder.exists() and _facts(folder) is None:
                    shutil.rmtree(folder)  # damaged since it was made
                if not folder.exists():
                    _make(folder, build)
    except OSError as error:
        raise Failure(
            f"cannot write the data cache in {folder.parent}: {error.strerror}. "
            "Set FN_PARALLEL_CACHE to a writable folder with room."
        ) from None
    return folder, facts


def discard(folder: Path) -> None:
    """Have an entry made again by whoever next asks for it."""
    with suppress(OSError):
        (folder / MANIFEST).unlink()


def mapped(file: Path, dtype: str) -> np.ndarray:
    """The numbers in an entry's file."""
    return np.asarray(np.memmap(file, dtype, "r")) if file.stat().st_size else np.zeros(0, dtype)


@functools.cache
def _close(root: Path) -> None:
    """Keep others out of this user's entries, whatever made them: tokens decode to their text."""
    for folder in root.glob("*-v[0-9]*-*"):
        with suppress(OSError):  # not this user's, or a cache that is only read
            if (folder / MANIFEST).exists() and folder.stat().st_mode & 0o077:
                folder.chmod(0o700)


def _make(folder: Path, build: Callable[[Path], Facts]) -> None:
    draft = folder.with_suffix(f".draft-{uuid.uuid4().hex}")
    try:
        draft.mkdir(0o700)
        facts = build(draft)
        checksums = {file.name: _checksum(file) for file in draft.iterdir()}
        (draft / MANIFEST).touch()
        for file in draft.iterdir():
            file.chmod(0o600)
        (draft / MANIFEST).write_bytes(_manifest(draft, checksums, facts))
        durable.publish(draft, folder)
    except OSError:
        durable.refresh(folder)
        if not folder.exists():  # else another writer was faster
            raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    for abandoned in folder.parent.glob(f"{folder.name}.draft-*"):
        shutil.rmtree(abandoned, ignore_errors=True)


def _facts(folder: Path) -> Facts | None:
    """None unless the entry is sound. Its files are read again only if they have been touched."""
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        manifest = json.loads(text := (folder / MANIFEST).read_bytes())
        checksums, facts = manifest["checksums"], manifest["facts"]
        if (now := _manifest(folder, checksums, facts)) == text:
            return facts
        is_whole = manifest["digest"] == digest([checksums, facts])
        if is_whole and all(_checksum(folder / name) == x for name, x in checksums.items()):
            with suppress(OSError):  # a cache that is only read
                durable.write(folder / MANIFEST, [now])
            return facts
    return None


def _manifest(folder: Path, checksums: dict[str, int], facts: Facts) -> bytes:
    stats = [(folder / name).stat() for name in checksums]
    stamps = [[x.st_size, x.st_mtime_ns, x.st_ctime_ns] for x in stats]
    fields = {"checksums": checksums, "facts": facts, "digest": digest([checksums, facts])}
    return json.dumps(fields | {"stamps": stamps}).encode()


def _checksum(file: Path) -> int:
    found = 0
    with file.open("rb") as stream:
        while block := stream.read(2**22):
            found = zlib.crc32(block, found)
    return found
