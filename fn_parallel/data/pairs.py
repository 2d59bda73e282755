"""DPO's data: pairs of a chosen and a rejected answer, and a step's pairs packed into fewer rows.

Rows come in groups of two. A group's first row has chosen answers, and its second row has the
rejected ones in the same order.
"""

from collections.abc import Iterable, Sequence
from itertools import islice

import numpy as np
from torch import Tensor

from fn_parallel.core.errors import InputError
from fn_parallel.data import cache
from fn_parallel.data.corpus import Corpus, Progress
from fn_parallel.data.packing import Dataset, Pieces, TooLong

MOST_IN_A_ROW = 32  # answers; the loss has a slot for each
MOST_TRIED = 2**27  # steps times pairs squared, for `groups_for`: some seconds' work


class Pairs(Dataset):
    """It counts pairs, and takes two rows for each, the chosen answer's first."""

    def __init__(
        self,
        mix: Sequence[tuple[Corpus, float]],
        seq_len: int,
        too_long: TooLong,
        progress: Progress,
    ) -> None:
        super().__init__(mix, seq_len, False, "cut" if too_long == "skip" else too_long, progress)
        lengths = [rows.documents[:, 2].reshape(-1, 2) for rows in self._rows]
        fit = [x.max(1) <= seq_len for x in lengths]
        kept = [np.flatnonzero(x | (too_long != "skip")) for x in fit]
        if not all(map(len, kept)):
            raise InputError(f"every pair is longer than data.seq_len ({seq_len}). Raise it.")
        self._chosen = np.concatenate(
            [first + 2 * x for first, x in zip(self._firsts, kept, strict=False)]
        )
        self._lengths = np.concatenate(
            [x[some].clip(max=seq_len) for x, some in zip(lengths, kept, strict=True)]
        )
        self._mix = list(map(len, kept)), self._mix[1]
        self._over = sum(int((~x).sum()) for x in fit)
        self.cut, self.skipped = (0, self._over) if too_long == "skip" else (self._over, 0)
        self.targets, self.tokens = self._counts(range(len(self)))
        self.fingerprint = cache.digest([self.fingerprint, "pairs", self._mix[0]])

    def __len__(self) -> int:
        return len(self._chosen)

    def without_targets(self) -> set[int]:
        idle = np.isin(self._rows_of(range(len(self))), list(super().without_targets()))
        return set(np.flatnonzero(idle.reshape(-1, 2).all(1)).tolist())

    def take(self, rows: Sequence[int]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return super().take(self._rows_of(rows).tolist())

    def groups_for(self, steps: Iterable[Sequence[int]], size: int) -> int:
        """How many groups of rows hold each of these steps of up to `size` pairs, when packed."""
        tried = list(islice(steps, max(1, MOST_TRIED // size**2)))
        lengths_NP2 = np.zeros((len(tried), size, 2), np.int64)
        for lengths_P2, pairs in zip(lengths_NP2, tried, strict=True):
            lengths_P2[: len(pairs)] = self._lengths[pairs]
        return min(size, _rounded_up(1 + int(_groups(lengths_NP2, self.seq_len).max())))

    def packed(self, pairs: Sequence[int], groups: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """As `take`, in so many groups of rows, or in more if the pairs do not fit in those."""
        if groups >= len(pairs):
            places = np.arange(len(pairs))
        else:
            places = _groups(self._lengths[pairs][None], self.seq_len)[0]
        if places.max() >= groups:
            groups = min(len(pairs), _rounded_up(1 + int(places.max())))
        rows: list[Pieces] = [[] for _ in range(2 * groups)]
        for i, row in enumerate(self._rows_of(pairs).tolist()):
            rows[2 * places[i // 2] + i % 2] += self._pieces(row)
        return self._laid_out(rows)

    def _counts(self, rows: Sequence[int]) -> list[int]:
        return super()._counts(self._rows_of(rows).tolist())

    def _shares_rows(self) -> bool:
        return False

    def _rows_of(self, pairs: Sequence[int]) -> np.ndarray:
        return (self._chosen[np.asarray(pairs, np.int64), None] + np.arange(2)).flatten()


def _groups(lengths_NP2: np.ndarray, seq_len: int) -> np.ndarray:
    """[N, P]: the group of each pair of N steps, by first-fit decreasing."""
    steps, size, _ = lengths_NP2.shape
    step_N, found_NP, opened = np.arange(steps), np.zeros((steps, size), np.int64), 0
    needs_NP3 = np.dstack([lengths_NP2, lengths_NP2[..., 0] > 0])
    room_NP3 = np.tile([seq_len, seq_len, MOST_IN_A_ROW], (steps, size, 1))
    for pair_N in np.argsort(-lengths_NP2.max(2), axis=1, kind="stable").T:
        need_N3 = needs_NP3[step_N, pair_N]
        group_N = (room_NP3[:, : opened + 1] >= need_N3[:, None]).all(2).argmax(1)
        room_NP3[step_N, group_N] -= need_N3
        found_NP[step_N, pair_N], opened = group_N, max(opened, 1 + group_N.max())
    return found_NP


def _rounded_up(count: int) -> int:
    """By at most an eighth, so that few steps differ in shape. Each new shape is recorded anew."""
    unit = 1 << max(0, count.bit_length() - 4)
    return -(-count // unit) * unit
