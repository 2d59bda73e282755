"""Files of token ids, which are read where they lie: a .npy, and Megatron's .idx with its .bin."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fn_parallel.core.errors import InputError
from fn_parallel.core.settings import blame
from fn_parallel.data.cache import mapped
from fn_parallel.data.sources import File

# An index starts with its mark, version, type of ids, and the lengths of its arrays.
HEADER, MARK = struct.Struct("<9sQBQQ"), b"MMIDIDX\0\0"
TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


def ids_of(file: File) -> Any:
    """All its ids end to end, memory-mapped, to be sliced."""
    if file.suffix == ".idx":
        return mapped(file.parts[1], _index(file.path)[0])
    ids = _npy(file.path)
    return ids.reshape(-1) if ids.flags.c_contiguous else ids.flat


def record_length(file: File) -> int | None:
    """None for running text."""
    ids = _npy(file.path) if file.suffix == ".npy" else None
    return ids.shape[1] if ids is not None and ids.ndim == 2 else None


def edges(file: File, eos: int | None, block: int) -> Iterator[np.ndarray]:
    """Where its documents end, counting in ids, for a block of them at a time."""
    total = len(ids_of(file))
    if file.suffix == ".idx":
        yield from _indexed(file, block)
    elif (length := record_length(file)) is not None:
        rows = total // max(1, length)
        yield from (
            length * np.arange(i + 1, min(rows, i + block) + 1) for i in range(0, rows, block)
        )
    else:
        for first in range(0, total if eos is not None else 0, block):
            yield first + 1 + np.flatnonzero(ids_of(file)[first : first + block] == eos)
    yield np.array([total])


def _npy(path: Path) -> np.ndarray:
    with blame(path):
        try:
            ids = np.asarray(np.lib.format.open_memmap(path, mode="r"))
        except ValueError as error:
            raise InputError(f"not a .npy array of token ids ({error}).") from None
        if ids.ndim not in (1, 2) or ids.dtype.kind not in "iu":
            raise InputError(
                f"expected integers, flat or in rows, not {ids.dtype} of shape {ids.shape}."
            )
    return ids


def _index(path: Path) -> tuple[str, np.ndarray, np.ndarray, np.ndarray]:
    """The ids' type; each sequence's length and first byte; each document's first sequence."""
    with blame(path):
        index = mapped(path, "u1")
        head = index[: HEADER.size].tobytes().ljust(HEADER.size)
        mark, version, code, sequences, documents = HEADER.unpack(head)
        if (mark, version) != (MARK, 1) or code not in TYPES:
            raise InputError("not version 1 of Megatron's index of integer token ids.")
        ends = [HEADER.size + n for n in (0, 4 * sequences, 12 * sequences)]
        if len(index) != ends[-1] + 8 * documents:
            raise InputError("the index is cut short, or has more than text in it.")
        _, lengths, pointers, firsts = np.split(index, ends)
        lengths, pointers = lengths.view("<i4"), pointers.view("<i8")
        size = np.dtype(TYPES[code]).itemsize
        needed = int(pointers[-1]) + size * int(lengths[-1]) if sequences else 0
        if (found := path.with_suffix(".bin").stat().st_size) != needed or needed % size:
            raise InputError(f"it describes {needed:,} bytes, but its .bin has {found:,}.")
    return TYPES[code], lengths, pointers, firsts.view("<i8")


def _indexed(file: File, block: int) -> Iterator[np.ndarray]:
    kind, lengths, pointers, firsts = _index(file.path)
    size, end, before = np.dtype(kind).itemsize, 0, 0
    damaged = InputError(f"{file.path}: damaged: its sequences do not follow one another.")
    for i in range(0, len(lengths), block):
        some = lengths[i : i + block]
        ends = end + np.cumsum(some, dtype=np.int64)
        if some.min() < 0 or (pointers[i : i + block] != size * (ends - some)).any():
            raise damaged
        end = ends[-1]
    for i in range(0, len(firsts), block):
        some = firsts[i : i + block]
        if (np.diff(some, prepend=before) < 0).any() or (before := some[-1]) > len(lengths):
            raise damaged
        yield pointers[some[some < len(lengths)]] // size
