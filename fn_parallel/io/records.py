"""Data files read as records of token ids."""

import glob
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fn_parallel.core.batch import IGNORE
from fn_parallel.core.errors import InputError
from fn_parallel.core.settings import blame
from fn_parallel.io.hub import parse_json
from fn_parallel.io.tokenizer import Tokenizer

MAX_TEXT_BYTES = 2**28  # a document is tokenised in one piece, at some 130 bytes of memory a byte
SCAN = 2**24  # ids of a .npy that are looked at at a time


@dataclass(frozen=True)
class Record:
    """One document. If it `runs_on`, packing may continue it in the next row."""

    ids: np.ndarray
    labels: np.ndarray
    runs_on: bool


@dataclass(frozen=True)
class Reader:
    tokenizer: Tokenizer | None
    vocab: int | None  # ids must be below this
    eos: int | None  # ends each document of a .npy

    def records(self, patterns: Sequence[str | Path]) -> Iterator[Record]:
        readers = {".txt": self._txt, ".npy": self._npy, ".jsonl": self._jsonl}
        for file in [file for pattern in patterns for file in _expand(pattern)]:
            with blame(file):
                if file.suffix.lower() == ".parquet":
                    raise InputError("Parquet is not supported yet. Convert it to .jsonl.")
                if file.suffix.lower() not in readers:
                    raise InputError(f"data files must end in one of {', '.join(readers)}.")
                yield from readers[file.suffix.lower()](file)

    def _txt(self, file: Path) -> Iterator[Record]:
        if file.stat().st_size > MAX_TEXT_BYTES:
            raise InputError("larger than 256 MiB, the limit for a document. Split it into files.")
        yield from self._text(file.read_text(encoding="utf-8-sig"))

    def _text(self, text: Any) -> Iterator[Record]:
        if not isinstance(text, str) or "\0" in text[:2]:
            raise InputError("expected UTF-8 text.")
        if self.tokenizer is None:
            raise InputError("text needs a tokenizer. Give one, or token ids.")
        if re.search("[\ud800-\udfff]", text):
            raise InputError("the text holds half of a surrogate pair. Remove it.")
        if text:
            ids = self._checked(np.array(self.tokenizer.document(text)), "token id")
            yield Record(ids, ids, runs_on=True)

    def _npy(self, file: Path) -> Iterator[Record]:
        try:
            ids = np.asarray(np.lib.format.open_memmap(file, mode="r"))
        except ValueError as error:
            raise InputError(f"not a .npy array of token ids ({error}).") from None
        if ids.ndim != 1 or ids.dtype.kind not in "iu":
            raise InputError(f"expected a flat array of integers, not {ids.dtype} {ids.shape}.")
        ends = [0]
        if self.eos is not None:
            self._checked(np.array([self.eos]), "data.eos")
        for start in range(0, len(ids), SCAN):
            piece = self._checked(ids[start : start + SCAN], "token id")
            if self.eos is not None:
                ends += (np.flatnonzero(piece == self.eos) + start + 1).tolist()
        for start, stop in zip(ends, [*ends[1:], len(ids)], strict=True):
            if stop > start:
                document = ids[start:stop]
                yield Record(document, document, runs_on=True)

    def _jsonl(self, file: Path) -> Iterator[Record]:
        with file.open(encoding="utf-8-sig") as lines:
            for number, line in enumerate(lines, 1):
                if line.strip():
                    with blame(f"line {number}"):
                        yield from self._record(parse_json(line))

    def _record(self, record: Any) -> Iterator[Record]:
        if isinstance(record, dict) and "messages" in record and "input_ids" not in record:
            raise InputError('"messages" is not supported yet. Give "input_ids" and "labels".')
        if not isinstance(record, dict) or not {"input_ids", "text"} & set(record):
            raise InputError('expected an object with "input_ids" (and "labels"), or with "text".')
        # Other keys are metadata, but for those that look meant to change the loss.
        for name in ("label", "position_ids", *["labels"] * ("input_ids" not in record)):
            if isinstance(record.get(name), list):
                raise InputError(f'"{name}" would be ignored: use "input_ids" and "labels".')
        if "input_ids" not in record:
            yield from self._text(record["text"])
            return
        ids = labels = self._checked(_integers(record, "input_ids"), "token id")
        if record.get("labels") is not None:
            labels = _integers(record, "labels")
            if len(labels) != len(ids):
                raise InputError(
                    f"{len(labels)} labels for {len(ids)} input_ids: they must line up."
                )
            self._checked(labels[labels != IGNORE], "label")
        if record.get("attention_mask") is not None:
            real = _integers(record, "attention_mask") != 0
            if len(real) != len(ids):
                raise InputError("attention_mask must line up with input_ids.")
            ids, labels = ids[real], labels[real]
        if len(ids):
            yield Record(ids, labels, runs_on=False)

    def _checked(self, ids: np.ndarray, what: str) -> np.ndarray:
        for value in (int(ids.min()), int(ids.max())) if len(ids) else ():
            if value < 0 or (self.vocab is not None and value >= self.vocab):
                size = "" if self.vocab is None else f" of {self.vocab} (0 to {self.vocab - 1})"
                raise InputError(f"{what} {value} is outside the model's vocabulary{size}.")
        return ids


def _integers(record: dict[str, Any], name: str) -> np.ndarray:
    values = record[name]
    if not isinstance(values, list) or not all(type(v) is int and abs(v) < 2**63 for v in values):
        raise InputError(f'"{name}" must be a list of whole numbers.')
    return np.array(values, dtype=np.int64)


def _expand(pattern: str | Path) -> list[Path]:
    path = Path(pattern).expanduser()
    names = [str(path)] if path.exists() else sorted(glob.glob(str(path), recursive=True))
    if not (files := [Path(name) for name in names if not Path(name).is_dir()]):
        raise InputError(f'{pattern}: no such file. Give a file, or a glob such as "data/*.txt".')
    return files
