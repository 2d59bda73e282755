"""Documents laid out in rows."""

import hashlib
import struct
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from fn_parallel.core.batch import IGNORE
from fn_parallel.core.errors import InputError
from fn_parallel.data import cache, sources
from fn_parallel.data.corpus import BLOCK, DOCUMENT, OWN, RUNS_ON, Corpus, Progress

OPEN_ARRAYS = 128  # each holds a file descriptor

TooLong = Literal["refuse", "cut", "skip"]


class Rows:
    """A corpus and where its documents start, counting along the rows end to end."""

    def __init__(self, corpus: Corpus, folder: Path, seq_len: int, too_long: TooLong) -> None:
        self.paths, self.seq_len, self.skips = corpus.paths, seq_len, too_long == "skip"
        self.tokens = cache.mapped(corpus.folder / "tokens", "<i4")
        self.documents = cache.mapped(corpus.folder / "documents", "<i8").reshape(-1, 4)
        self.starts = cache.mapped(folder / "starts", "<i8")
        self.arrays: dict[int, np.ndarray] = {}

    def pieces(self, row: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The ids and labels of each document in a row, as far as the row holds it."""
        edge = row * self.seq_len
        first, last = self.starts.searchsorted([edge, edge + self.seq_len - 1], "right").tolist()
        inside = slice(first - 1, last)
        found = zip(self.starts[inside].tolist(), self.documents[inside].tolist(), strict=True)
        for start, (number, at, length, labels) in found:
            if self.skips and labels != RUNS_ON and length > self.seq_len:
                continue
            array = self.tokens if number == OWN else self._array(number)
            begin, end = max(0, edge - start), min(length, edge + self.seq_len - start)
            ids = array[at + begin : at + end]
            yield ids, ids if labels in (RUNS_ON, at) else array[labels + begin : labels + end]

    def _array(self, number: int) -> np.ndarray:
        if number not in self.arrays:
            if len(self.arrays) == OPEN_ARRAYS:
                self.arrays.popitem()
            self.arrays[number] = sources.array(self.paths[number])
        return self.arrays[number]


class Dataset:
    """Rows of `seq_len` tokens, packed in file order and built when they are asked for.

    The rows of a weighted mix are numbered source after source, each once; `batches` draws them
    by weight. `cut` counts the records that lost their end because they were longer than a row,
    and `skipped` those left out: as too long, or with nothing in them to learn from. `fingerprint`
    is a digest of the rows and their weights.
    """

    def __init__(
        self,
        mix: Sequence[tuple[Corpus, float]],
        seq_len: int,
        pack: bool,
        too_long: TooLong,
        progress: Progress,
    ) -> None:
        self.seq_len = seq_len
        self._rows, self._idle, facts = [], [], []
        for corpus, _ in mix:
            build = partial(_pack, corpus, seq_len, pack, too_long, progress)
            key = [corpus.folder.name, seq_len, pack, too_long]
            folder, found = cache.entry("rows", key, build)
            self._rows.append(Rows(corpus, folder, seq_len, too_long))
            self._idle.append(cache.mapped(folder / "idle", "<i8"))
            facts.append(found)
        sizes: list[int] = [found["rows"] for found in facts]
        self._over: int = sum(found["over"] for found in facts)
        if (self._over and too_long == "refuse") or not all(sizes):
            longest, records = max(x["longest"] for x in facts), sum(c.documents for c, _ in mix)
            raise InputError(
                f"{self._over:,} of {records:,} records are longer than data.seq_len ({seq_len}), "
                f"and the longest needs {longest}. Set data.seq_len={longest}, or "
                + "data.too_long=skip to leave them out, or " * (too_long == "refuse")
                + "data.too_long=cut to drop their ends."
            )
        self._firsts = [0, *accumulate(sizes)]
        weights = [Fraction(str(weight)) for _, weight in mix]  # so that 0.1 to 0.3 is 1 to 3
        shares = [weight / sum(weights) for weight in weights]
        self._mix = sizes, shares
        self.tokens: int = sum(found["tokens"] for found in facts)
        self.cut: int = self._over if too_long == "cut" else 0
        self._empty = sum(corpus.skipped for corpus, _ in mix)
        self.skipped = self._empty + self._over - self.cut
        digests = [found["digest"] for found in facts]
        self.fingerprint = cache.digest([seq_len, digests, list(map(str, shares))])

    def __len__(self) -> int:
        return self._firsts[-1]

    def without_targets(self) -> set[int]:
        """The rows that teach nothing."""
        found = zip(self._firsts, self._idle, strict=False)
        return {row for first, idle in found for row in (first + idle).tolist()}

    def _shares_rows(self) -> bool:
        """Whether any row holds more than one document."""
        sources = zip(self._rows, self._mix[0], strict=True)
        return any(len(list(x.pieces(row))) > 1 for x, size in sources for row in range(size))

    def take(self, rows: Sequence[int]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The ids, labels and positions of some rows, and which of their tokens are real."""
        shape, count = (len(rows), self.seq_len), np.arange(self.seq_len)
        ids, labels = np.zeros(shape, np.int64), np.full(shape, IGNORE, np.int64)
        positions, real = np.zeros(shape, np.int64), np.zeros(shape, bool)
        for i, row in enumerate(rows):
            if not 0 <= row < len(self):
                raise IndexError(f"row {row} of {len(self)}")
            source, at, end = bisect_right(self._firsts, row) - 1, 0, 0
            for piece in self._rows[source].pieces(row - self._firsts[source]):
                at, end = end, end + len(piece[0])
                ids[i, at:end], labels[i, at:end] = piece
                positions[i, at:end] = count[: end - at]
            # Padding counts on from the last document: causal attention never looks at it.
            positions[i, at:], real[i, :end] = count[: self.seq_len - at], True
        tensor = torch.from_numpy
        return tensor(ids), tensor(labels), tensor(positions), tensor(real)


def _pack(
    corpus: Corpus, seq_len: int, pack: bool, too_long: TooLong, progress: Progress, folder: Path
) -> cache.Facts:
    end = over = longest = tokens = 0
    text_runs_on = pack or too_long != "cut"
    with (corpus.folder / "documents").open("rb") as lines, (folder / "starts").open("wb") as file:
        while block := lines.read(DOCUMENT.size * 2**14):
            for _, _, length, labels in DOCUMENT.iter_unpack(block):
                whole = not (text_runs_on and labels == RUNS_ON)
                if whole and length > seq_len:
                    over, longest = over + 1, max(longest, length)
                    length = 0 if too_long == "skip" else seq_len
                if not pack or (whole and length > -end % seq_len):
                    end += -end % seq_len
                file.write(end.to_bytes(8, "little"))
                end, tokens = end + length, tokens + length
            progress("packing", 0)
    size = -(-end // seq_len)
    open_rows = partial(Rows, corpus, folder, seq_len, too_long)
    digest = _survey(open_rows, seq_len, size, progress, folder)
    return {"rows": size, "tokens": tokens, "over": over, "longest": longest, "digest": digest}


def _survey(
    open_rows: Callable[[], Rows], seq_len: int, size: int, progress: Progress, folder: Path
) -> str:
    """List the rows with no targets, and give a digest of just what a model would see."""
    digest, stride = hashlib.sha256(), -(-BLOCK // 4 // seq_len)
    with (folder / "idle").open("wb") as idle:
        for row in range(size):
            if row % stride == 0:
                rows = open_rows()  # new maps let go of the old ones' pages
                progress("packing", row / size)
            taught = False
            for ids, labels in rows.pieces(row):
                seen = ids.astype("<i4").tobytes()
                targets = b"" if labels is ids else labels[1:].tobytes()
                targets = b"" if targets == seen[4:] else targets
                digest.update(struct.pack("<3q", row, len(seen), len(targets)) + seen + targets)
                taught = taught or (bool((labels[1:] != IGNORE).any()) if targets else len(ids) > 1)
            if not taught:
                idle.write(row.to_bytes(8, "little"))
    return digest.hexdigest()
