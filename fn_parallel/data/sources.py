"""Data files, read in small items."""

import glob
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np

from fn_parallel.core.errors import InputError
from fn_parallel.core.settings import Positive, Settings, Text, blame
from fn_parallel.data.tokenizer import CUT, Tokenizer

SUFFIXES = ".txt", ".jsonl", ".parquet", ".npy"
KEYS = "input_ids", "messages", "text"  # a record is read from the first that it has
LOSS_KEYS = "labels", "attention_mask", "tools", "label", "position_ids", "chat_template_kwargs"
MAX_TEXT = 2**28  # characters tokenised in one piece, at some 130 bytes of memory each
PIECE = 2**16  # characters of a .txt that are read at a time


class Source(Settings, frozen=True):
    """A file or a glob, its share of the rows, and the key that its records are read from."""

    path: Text
    weight: Positive | None = None
    field: Text | None = None


class File(NamedTuple):
    path: Path
    suffix: str
    field: str | None


class Piece(NamedTuple):
    """Text, and whether it starts and ends its document."""

    text: str
    first: bool = True
    last: bool = True


class Item(NamedTuple):
    place: str  # for messages
    content: Piece | str | dict[str, Any]  # of a .txt, a .jsonl and a .parquet
    size: float  # in bytes, roughly


def files(source: Source) -> list[File]:
    path = Path(source.path).expanduser()
    names = [str(path)] if path.exists() else sorted(glob.glob(str(path), recursive=True))
    found = [File(p, p.suffix.lower(), source.field) for p in map(Path, names) if not p.is_dir()]
    if not found:
        raise InputError(
            f'{source.path}: no such file. Give a file, or a glob such as "data/*.txt".'
        )
    for file in found:
        with blame(file.path):
            if file.suffix not in SUFFIXES:
                raise InputError(f"data files must end in one of {', '.join(SUFFIXES)}.")
            if not file.path.is_file():
                raise InputError("a pipe or a broken link. Give a regular file.")
            if file.field and file.suffix in (".txt", ".npy"):
                raise InputError('it has no records, so "field" would be ignored. Remove the key.')
    return found


def items(file: File, tokenizer: Tokenizer) -> Iterator[Item]:
    """The contents of any file but a .npy."""
    with blame(file.path):
        if file.suffix == ".parquet":
            yield from _rows(file)
            return
        with file.path.open(encoding="utf-8-sig") as text:
            yield from _pieces(text, tokenizer) if file.suffix == ".txt" else _lines(text)


def array(path: Path) -> np.ndarray:
    """A .npy, memory-mapped."""
    with blame(path):
        try:
            ids = np.asarray(np.lib.format.open_memmap(path, mode="r"))
        except ValueError as error:
            raise InputError(f"not a .npy array of token ids ({error}).") from None
        if ids.ndim != 1 or ids.dtype.kind not in "iu":
            raise InputError(f"expected a flat array of integers, not {ids.dtype} {ids.shape}.")
    return ids


def _pieces(file: TextIO, tokenizer: Tokenizer) -> Iterator[Item]:
    held: list[str] = []
    first = True
    while text := file.read(PIECE):
        if held and tokenizer.can_cut and (cut := CUT.search(text)):
            piece = "".join([*held, text[: cut.end()]])
            yield Item(file.name, Piece(piece, first, last=False), len(piece.encode()))
            held, first, text = [], False, text[cut.end() :]
        held.append(text)
        if len(held) > MAX_TEXT // PIECE:
            raise InputError(
                f"over {MAX_TEXT:,} characters with no place where this tokenizer lets them be "
                "cut, which is the limit. Split the file."
            )
    piece = "".join(held)
    yield Item(file.name, Piece(piece, first), len(piece.encode()))


def _lines(file: TextIO) -> Iterator[Item]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_TEXT + 1), ""), 1):
        if len(line) > MAX_TEXT:
            raise InputError(f"line {number}: over {MAX_TEXT:,} characters, the limit. Split it.")
        # Files that were joined have a byte order mark at the start of each.
        if record := line.removeprefix("\ufeff").strip():
            yield Item(f"{file.name}: line {number}", record, len(line.encode()))


def _rows(file: File) -> Iterator[Item]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise InputError("Parquet needs pyarrow: install fn-parallel[parquet].") from None
    try:
        # With a buffer and no read-ahead, memory does not grow with the size of a row group.
        with pyarrow.parquet.ParquetFile(file.path, buffer_size=2**20, pre_buffer=False) as table:
            wanted, names = [file.field] if file.field else KEYS, table.schema_arrow.names
            if not set(wanted) & set(names):
                raise InputError(
                    f'no column {" or ".join(wanted)}. Set "field" to one of {", ".join(names)}.'
                )
            columns = [name for name in names if name in (*wanted, *LOSS_KEYS)]
            size = file.path.stat().st_size / max(1, table.metadata.num_rows)
            batches = table.iter_batches(64, columns=columns, use_threads=False)
            rows = (row for batch in batches for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield Item(f"{file.path}: row {number}", _without_nulls(row), size)
    except pyarrow.ArrowException as error:
        raise InputError(f"not a readable Parquet file ({error}).") from None


def _without_nulls(value: Any) -> Any:
    """Parquet gives each mapping in a column the keys of all the others, set to null."""
    if isinstance(value, dict):
        return {key: _without_nulls(x) for key, x in value.items() if x is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return [_without_nulls(x) for x in value]
    return value
