"""Documents laid out in rows."""

import hashlib
import struct
import zlib
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from fn_parallel.core.batch import IGNORE
from fn_parallel.core.errors import Failure, InputError
from fn_parallel.data import arrays, cache, fitting
from fn_parallel.data.corpus import BLOCK, OWN, RUNS_ON, Corpus, Progress

OPEN_ARRAYS = 128  # each holds a file descriptor
ROW = struct.Struct("<3I")  # a line of the file "rows": targets, real tokens and a checksum

Pack = bool | Literal["tight"]
TooLong = Literal["refuse", "cut", "skip"]
Arrays = tuple[Tensor, Tensor, Tensor, Tensor]  # ids, labels, positions, and which tokens are real
Pieces = list[tuple[np.ndarray, np.ndarray]]


class Rows:
    """A corpus, the order of its documents, and where each starts along the rows end to end."""

    def __init__(self, corpus: Corpus, folder: Path, seq_len: int, too_long: TooLong) -> None:
        self.corpus, self.folder = corpus, folder
        self.seq_len, self.skips = seq_len, too_long == "skip"
        self.tokens = cache.mapped(corpus.folder / "tokens", "<i4")
        self.documents = _documents(corpus)
        self.starts = cache.mapped(folder / "starts", "<i8")
        self.order = cache.mapped(folder / "order", "<i8")  # empty for the files' own
        self.arrays: dict[int, Any] = {}

    def pieces(self, row: int) -> Pieces:
        """The ids and labels of each document in a row, as far as the row holds it."""
        edge, found = row * self.seq_len, []
        first, last = self.starts.searchsorted([edge, edge + self.seq_len - 1], "right").tolist()
        inside = slice(first - 1, last)
        documents = self.documents[self.order[inside] if len(self.order) else inside].tolist()
        for start, document in zip(self.starts[inside].tolist(), documents, strict=True):
            if not (self.skips and document[3] != RUNS_ON and document[2] > self.seq_len):
                found.append(self.part(document, max(0, edge - start), edge + self.seq_len - start))
        return found

    def part(self, document: list[int], begin: int, end: int) -> tuple[np.ndarray, np.ndarray]:
        number, at, length, labels = document
        array, end = self.tokens if number == OWN else self._array(number), min(length, end)
        ids = array[at + begin : at + end]
        return ids, ids if labels in (RUNS_ON, at) else array[labels + begin : labels + end]

    def _array(self, number: int) -> Any:
        if number not in self.arrays:
            if len(self.arrays) == OPEN_ARRAYS:
                self.arrays.popitem()
            self.arrays[number] = arrays.ids_of(self.corpus.files[number])
        return self.arrays[number]


class Dataset:
    """Rows of `seq_len` tokens, which are built when they are asked for.

    The rows of a weighted mix are numbered source after source, each once; `batches` draws them
    by weight. `tokens` and `targets` count those of all rows. `cut` counts the records that lost
    their end because they were longer than a row, and `skipped` those left out: as too long, or
    with nothing in them to learn from. `fingerprint` is a digest of the rows and their weights.
    """

    def __init__(
        self,
        mix: Sequence[tuple[Corpus, float]],
        seq_len: int,
        pack: Pack,
        too_long: TooLong,
        progress: Progress,
    ) -> None:
        self.seq_len = seq_len
        self._rows, self._about, facts = [], [], []
        for corpus, _ in mix:
            build = partial(_pack, corpus, seq_len, pack, too_long, progress)
            key = [corpus.folder.name, seq_len, pack, too_long]
            folder, found = cache.entry("rows", key, build)
            self._rows.append(Rows(corpus, folder, seq_len, too_long))
            self._about.append(cache.mapped(folder / "rows", "<u4").reshape(-1, 3))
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
        self.targets: int = sum(found["targets"] for found in facts)
        self._dropped = sum(corpus.dropped for corpus, _ in mix)
        self.cut: int = self._over if too_long == "cut" else 0
        self._empty = sum(corpus.skipped for corpus, _ in mix)
        self.skipped = self._empty + self._over - self.cut
        digests = [found["digest"] for found in facts]
        self.fingerprint = cache.digest([seq_len, digests, list(map(str, shares))])

    def __len__(self) -> int:
        return self._firsts[-1]

    def without_targets(self) -> set[int]:
        """The rows that teach nothing."""
        found = (first + np.flatnonzero(x[:, 0] == 0) for first, x in self._by_source())
        return {row for rows in found for row in rows.tolist()}

    def _counts(self, rows: Sequence[int]) -> list[int]:
        """The targets and the real tokens in some rows, which need not be built for that."""
        numbers, total = np.array(rows, np.int64), np.zeros(2, np.int64)
        for first, about in self._by_source():
            own = numbers[(first <= numbers) & (numbers < first + len(about))]
            total += about[own - first, :2].sum(0, dtype=np.int64)
        return total.tolist()

    def _by_source(self) -> Iterator[tuple[int, np.ndarray]]:
        return zip(self._firsts, self._about, strict=False)

    def _pieces(self, row: int) -> Pieces:
        if not 0 <= row < self._firsts[-1]:
            raise IndexError(f"row {row} of {len(self)}")
        source = bisect_right(self._firsts, row) - 1
        rows, row = self._rows[source], row - self._firsts[source]
        if zlib.crc32(_seen(row, pieces := rows.pieces(row))) != self._about[source][row, 2]:
            for folder in (rows.folder, rows.corpus.folder):
                cache.discard(folder)
            raise Failure(
                f"the data in {rows.corpus.folder} is damaged, or a file of ids has changed. "
                "The same command prepares it again."
            )
        return pieces

    def _shares_rows(self) -> bool:
        """Whether any row holds more than one document."""
        sources = zip(self._rows, self._mix[0], strict=True)
        return any(len(x.pieces(row)) > 1 for x, size in sources for row in range(size))

    def take(self, rows: Sequence[int]) -> Arrays:
        """The ids, labels and positions of some rows, and which of their tokens are real."""
        return self._laid_out([self._pieces(row) for row in rows], self.seq_len)

    def _laid_out(self, rows: Sequence[Pieces], length: int) -> Arrays:
        shape, count = (len(rows), length), np.arange(length)
        ids, labels = np.zeros(shape, np.int64), np.full(shape, IGNORE, np.int64)
        positions, real = np.zeros(shape, np.int64), np.zeros(shape, bool)
        for i, pieces in enumerate(rows):
            at = end = 0
            for piece in pieces:
                at, end = end, end + len(piece[0])
                ids[i, at:end], labels[i, at:end] = piece
                positions[i, at:end] = count[: end - at]
            # Padding counts on from the last document: causal attention never looks at it.
            positions[i, at:], real[i, :end] = count[: length - at], True
        tensor = torch.from_numpy
        return tensor(ids), tensor(labels), tensor(positions), tensor(real)


def _documents(corpus: Corpus) -> np.ndarray:
    return cache.mapped(corpus.folder / "documents", "<i8").reshape(-1, 4)


def _pack(
    corpus: Corpus, seq_len: int, pack: Pack, too_long: TooLong, progress: Progress, folder: Path
) -> cache.Facts:
    end = over = longest = tokens = 0
    text_runs_on = pack or too_long != "cut"
    order, opens = _fitted(corpus, seq_len, too_long) if pack == "tight" else (None, None)
    (folder / "order").write_bytes(b"" if order is None else order.astype("<i8").data)
    with (folder / "starts").open("wb") as file:
        for first in range(0, corpus.documents, 2**14):
            some: Any = slice(first, first + 2**14)
            lines = _documents(corpus)[some if order is None else order[some]].tolist()
            for i, (_, _, length, labels) in enumerate(lines, first):
                whole = not (text_runs_on and labels == RUNS_ON)
                if whole and length > seq_len:
                    over, longest = over + 1, max(longest, length)
                    length = 0 if too_long == "skip" else seq_len
                starts_row = not pack or (opens is not None and opens[i])
                if starts_row or (whole and length > -end % seq_len):
                    end += -end % seq_len
                file.write(end.to_bytes(8, "little"))
                end, tokens = end + length, tokens + length
            progress("packing", 0)
    size = -(-end // seq_len)
    open_rows = partial(Rows, corpus, folder, seq_len, too_long)
    facts = {"rows": size, "tokens": tokens, "over": over, "longest": longest}
    return facts | _survey(open_rows, seq_len, size, progress, folder)


def _fitted(corpus: Corpus, seq_len: int, too_long: TooLong) -> tuple[Any, Any]:
    """The documents in their new order, with running text last, and which of them open a row."""
    lengths, labels = _documents(corpus)[:, 2:].T
    whole = np.flatnonzero((labels != RUNS_ON) & ((lengths <= seq_len) | (too_long != "skip")))
    if not len(whole):
        return None, None
    rows = np.full(len(lengths), len(lengths))
    rows[whole] = whole[fitting.rows_of(lengths[whole].clip(max=seq_len), seq_len)]
    order = rows.argsort(kind="stable")
    return order, rows[order] == order


def _survey(
    open_rows: Callable[[], Rows], seq_len: int, size: int, progress: Progress, folder: Path
) -> cache.Facts:
    """Describe each row, and give a digest of them all."""
    digest, stride, total = hashlib.sha256(), -(-BLOCK // 4 // seq_len), 0
    with (folder / "rows").open("wb") as file:
        for row in range(size):
            if row % stride == 0:
                rows = open_rows()  # new maps let go of the old ones' pages
                progress("packing", row / size)
            digest.update(seen := _seen(row, pieces := rows.pieces(row)))
            targets = sum(int(np.count_nonzero(x[1:] != IGNORE)) for _, x in pieces)
            file.write(ROW.pack(targets, sum(len(ids) for ids, _ in pieces), zlib.crc32(seen)))
            total += targets
    return {"digest": digest.hexdigest(), "targets": total}


def _seen(row: int, pieces: Pieces) -> bytes:
    """Just what a model would see of a row. Checkpoints hold a digest of this."""
    parts = []
    for ids, labels in pieces:
        seen = ids.astype("<i4").tobytes()
        targets = b"" if labels is ids else labels[1:].tobytes()
        targets = b"" if targets == seen[4:] else targets
        parts += [struct.pack("<3q", row, len(seen), len(targets)), seen, targets]
    return b"".join(parts)
