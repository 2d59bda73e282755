"""Records laid out in rows."""

import hashlib
from bisect import bisect_right
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from fn_parallel.core.batch import IGNORE
from fn_parallel.io.records import Record


class Dataset:
    """Rows of `seq_len` tokens, packed in file order and built when they are asked for.

    `cut` counts the records that lost their end because they were longer than a row.
    """

    def __init__(self, records: Iterable[Record], seq_len: int, pack: bool) -> None:
        self.seq_len, self.cut = seq_len, 0
        self._records: list[Record] = []
        self._starts: list[int] = []  # of each record, counting along the rows end to end
        end = 0
        for record in records:
            if not (pack and record.runs_on):
                self.cut += len(record.ids) > seq_len
                record = Record(record.ids[:seq_len], record.labels[:seq_len], runs_on=False)
                if not pack or len(record.ids) > -end % seq_len:
                    end += -end % seq_len
            self._records.append(record)
            self._starts.append(end)
            end += len(record.ids)
        self._rows = -(-end // seq_len)

    def __len__(self) -> int:
        return self._rows

    @property
    def fingerprint(self) -> str:
        """Changes when the rows do."""
        digest = hashlib.sha256()
        for row in range(len(self)):
            for array in self.take([row]):
                digest.update(array.numpy().tobytes())
        return digest.hexdigest()

    def without_targets(self) -> set[int]:
        """The rows that teach nothing."""
        taught = np.zeros(self._rows, bool)
        for record, start in zip(self._records, self._starts, strict=True):
            if record.runs_on:  # a row learns from it if it holds two of its tokens
                first, last = start + 1, start + len(record.ids) - 2
                if start <= last:
                    taught[first // self.seq_len : last // self.seq_len + 1] = True
            else:
                taught[start // self.seq_len] |= (record.labels[1:] != IGNORE).any()
        return set(np.flatnonzero(~taught).tolist())

    def take(self, rows: Sequence[int]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The ids, labels and positions of some rows, and which of their tokens are real."""
        shape = len(rows), self.seq_len
        ids, labels = np.zeros(shape, np.int64), np.full(shape, IGNORE, np.int64)
        positions, real = np.zeros(shape, np.int64), np.zeros(shape, bool)
        for i, row in enumerate(rows):
            first, last = row * self.seq_len, (row + 1) * self.seq_len - 1
            inside = range(bisect_right(self._starts, first) - 1, bisect_right(self._starts, last))
            for j in inside:
                record, start = self._records[j], self._starts[j] - first
                source, at = slice(max(0, -start), self.seq_len - start), max(0, start)
                place = i, slice(at, at + len(record.ids[source]))
                ids[place], labels[place] = record.ids[source], record.labels[source]
                # Padding counts on from the last document: causal attention never looks at it.
                positions[i, at:], real[place] = np.arange(self.seq_len - at), True
        tensor = torch.from_numpy
        return tensor(ids), tensor(labels), tensor(positions), tensor(real)
