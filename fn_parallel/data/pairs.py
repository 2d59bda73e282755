"""DPO's data: pairs of a chosen and a rejected answer, and a step's pairs packed into fewer rows.

Rows come in groups of two. A group's first row has chosen answers, and its second row has the
rejected ones in the same order. To fill the two evenly, a pair's answers may be swapped.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fn_parallel.core.errors import InputError
from fn_parallel.data import cache
from fn_parallel.data.corpus import Corpus, Progress
from fn_parallel.data.packing import Arrays, Dataset, Pieces, TooLong

MOST_IN_A_ROW = 32  # answers; the loss has a slot for each
MOST_TRIED = 2**26  # steps times pairs squared, for `packing_for`: some seconds' work
LENGTH_STEP = 128  # of rows that are cut to fit
# Each length is compiled and recorded, which a rank's saving of so many tokens an epoch repays.
MOST_LENGTHS, WORTH_A_LENGTH = 4, 2**22

Longest = Callable[[int], int]  # that a row may be in so many groups; at least `seq_len`


class Packing(NamedTuple):
    """The shapes of a run's steps. Each step takes the least of the `lengths` that holds it."""

    groups: int
    lengths: tuple[int, ...]
    longest: Longest | None  # with None, each row is `seq_len` long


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

    def take(self, rows: Sequence[int]) -> Arrays:
        return super().take(self._rows_of(rows).tolist())

    def packing_for(
        self,
        steps: Iterable[Sequence[int]],
        size: int,
        ranks: int = 1,
        longest: Longest | None = None,
    ) -> Packing:
        """The one with the fewest tokens on any of the `ranks`, for steps of up to `size` pairs."""
        tried = list(islice(steps, max(1, MOST_TRIED // size**2)))
        lengths_NP2 = np.zeros((len(tried), size, 2), np.int64)
        for lengths_P2, pairs in zip(lengths_NP2, tried, strict=True):
            lengths_P2[: len(pairs)] = self._lengths[pairs]
        found = []
        for groups, _, needs in self._fitting(lengths_NP2, longest, 0, ranks):
            if longest is None:
                return Packing(groups, (self.seq_len,), None)
            needs_N = np.minimum(-(-np.array(needs) // LENGTH_STEP) * LENGTH_STEP, longest(groups))
            rows = 2 * -(-groups // ranks)  # of a rank
            lengths = _few_lengths(needs_N, WORTH_A_LENGTH * size / (rows * len(self)))
            found.append((rows * _mean_length(needs_N, lengths), Packing(groups, lengths, longest)))
            if max(needs) <= self.seq_len:
                break
        return min(found[::-1], key=lambda each: each[0])[1]  # of equals, the shorter rows

    def packed(self, pairs: Sequence[int], packing: Packing) -> tuple[Arrays, Tensor]:
        """As `take`, in one of the packing's shapes, or in a larger if the pairs fit in none.

        With that comes, for each row, whether each of its answers is swapped.
        """
        lengths, longest = self._lengths[pairs][None], packing.longest
        groups, (places,), (need,) = next(self._fitting(lengths, longest, packing.groups, 1))
        most = longest(groups) if longest else self.seq_len
        larger = min(most, _rounded_up(-(-need // LENGTH_STEP)) * LENGTH_STEP)
        length = next((x for x in packing.lengths if need <= x <= most), larger)
        rows: list[Pieces] = [[] for _ in range(2 * groups)]
        swapped_BA = torch.zeros(len(rows), MOST_IN_A_ROW, dtype=torch.bool)
        for place, answers in zip(places.tolist(), self._chosen[pairs].tolist(), strict=True):
            for side in 0, 1:
                swapped_BA[place ^ side, len(rows[place ^ side])] = place % 2
                rows[place ^ side] += self._pieces(answers + side)
        ids, labels, positions, real = self._laid_out(rows, length)
        if longest:  # padding has documents of its own, none longer than a record may be
            positions = positions.where(real, ((~real).cumsum(1) - 1) % self.seq_len)
        return (ids, labels, positions, real), swapped_BA

    def _fitting(
        self, lengths_NP2: np.ndarray, longest: Longest | None, least: int, multiple: int
    ) -> Iterator[tuple[int, np.ndarray, list[int]]]:
        """Counts of groups, from `least` on, that hold each of N steps, each with its `_spread`."""
        size, most = lengths_NP2.shape[1], longest or (lambda _: self.seq_len)
        tokens = int(lengths_NP2.sum((1, 2)).max())
        count = max(-(-tokens // (2 * most(1))), -(-size // MOST_IN_A_ROW))
        while count <= size:
            rounded = min(size, _rounded_up(-(-count // multiple)) * multiple)
            places_NP, needs = _spread(lengths_NP2, groups := rounded if count > least else least)
            if max(needs) <= most(groups):
                yield groups, places_NP, needs
            count = groups + 1

    def _counts(self, rows: Sequence[int]) -> list[int]:
        return super()._counts(self._rows_of(rows).tolist())

    def _shares_rows(self) -> bool:
        return False

    def _rows_of(self, pairs: Sequence[int]) -> np.ndarray:
        return (self._chosen[np.asarray(pairs, np.int64), None] + np.arange(2)).flatten()


def _spread(lengths_NP2: np.ndarray, groups: int) -> tuple[np.ndarray, list[int]]:
    """The row of each chosen answer, and each step's longest row.

    Pairs go longest first, each where and which way round it leaves a group the shortest.
    """
    steps, size, _ = lengths_NP2.shape
    step_N, places_NP = np.arange(steps), np.zeros((steps, size), np.int64)
    used_NB, counts_NB = np.zeros((2, steps, 2 * groups), np.int64)
    partner_B = np.arange(2 * groups) ^ 1
    for pair_N in np.argsort(-lengths_NP2.max(2), axis=1, kind="stable").T:
        chosen_N1, rejected_N1 = np.split(lengths_NP2[step_N, pair_N], 2, 1)
        after_NB = np.maximum(used_NB + chosen_N1, used_NB[:, partner_B] + rejected_N1)
        row_N = np.where(counts_NB < MOST_IN_A_ROW, after_NB, np.inf).argmin(1)
        places_NP[step_N, pair_N] = row_N
        for rows_N, length_N1 in (row_N, chosen_N1), (row_N ^ 1, rejected_N1):
            used_NB[step_N, rows_N] += length_N1[:, 0]
            counts_NB[step_N, rows_N] += 1
    return places_NP, used_NB.max(1).tolist()


def _few_lengths(needs_N: np.ndarray, worth: float) -> tuple[int, ...]:
    """The greatest need, and any others that shorten the average step's rows by `worth`."""
    chosen: tuple[int, ...] = (int(needs_N.max()),)
    mean = partial(_mean_length, needs_N)
    while len(chosen) < MOST_LENGTHS:
        more = min((tuple(sorted({*chosen, x})) for x in np.unique(needs_N).tolist()), key=mean)
        if mean(chosen) - mean(more) < worth:
            break
        chosen = more
    return chosen


def _mean_length(needs_N: np.ndarray, lengths: tuple[int, ...]) -> float:
    return float(np.array(lengths)[np.searchsorted(lengths, needs_N)].mean())


def _rounded_up(count: int) -> int:
    """By at most an eighth, so that few steps differ in shape. Each new shape is recorded anew."""
    unit = 1 << max(0, count.bit_length() - 4)
    return -(-count // unit) * unit
