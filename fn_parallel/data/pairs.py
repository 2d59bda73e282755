"""DPO's data: pairs of a chosen and a rejected answer, and a step's pairs packed into fewer rows.

Rows come in groups of two. A group's first row has chosen answers, and its second row has the
rejected ones in the same order.
"""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
from torch import Tensor

from fn_parallel.core.errors import InputError
from fn_parallel.data import cache
from fn_parallel.data.corpus import Corpus, Progress
from fn_parallel.data.packing import Dataset, Pieces, TooLong

MOST_IN_A_ROW = 32  # answers; the loss has a slot for each
MOST_TRIED = 2**26  # steps times pairs squared, for `packing_for`: some seconds' work
LENGTH_STEP = 128  # of rows that are cut to fit
# Each length is compiled and recorded, which a rank's saving of so many tokens an epoch repays.
MOST_LENGTHS, WORTH_A_LENGTH = 4, 2**22


class Packing(NamedTuple):
    """The shapes of a run's steps. Each step takes the least of the `lengths` that holds it."""

    groups: int
    lengths: tuple[int, ...]
    longest: int | None  # that a row may be; with None, each is `seq_len` long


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

    def packing_for(
        self, steps: Iterable[Sequence[int]], size: int, ranks: int = 1, longest: int | None = None
    ) -> Packing:
        """For these steps of up to `size` pairs, whose groups so many `ranks` share."""
        tried = list(islice(steps, max(1, MOST_TRIED // size**2)))
        lengths_NP2 = np.zeros((len(tried), size, 2), np.int64)
        for lengths_P2, pairs in zip(lengths_NP2, tried, strict=True):
            lengths_P2[: len(pairs)] = self._lengths[pairs]
        groups, _, needs_N = _fitted(lengths_NP2, longest or self.seq_len, 0, ranks)
        if longest is None:
            return Packing(groups, (self.seq_len,), None)
        needs_N = np.minimum(-(-needs_N // LENGTH_STEP) * LENGTH_STEP, longest)
        rows = 2 * groups / ranks * len(self) / size  # of a rank, in an epoch
        return Packing(groups, _few_lengths(needs_N, WORTH_A_LENGTH / rows), longest)

    def packed(
        self, pairs: Sequence[int], packing: Packing
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """As `take`, in one of the packing's shapes, or in a larger if the pairs fit in none."""
        longest = packing.longest or self.seq_len
        groups, (places,), (need,) = _fitted(self._lengths[pairs][None], longest, packing.groups, 1)
        larger = min(longest, _rounded_up(-(-int(need) // LENGTH_STEP)) * LENGTH_STEP)
        length = next((x for x in packing.lengths if x >= need), larger)
        rows: list[Pieces] = [[] for _ in range(2 * groups)]
        for i, row in enumerate(self._rows_of(pairs).tolist()):
            rows[2 * places[i // 2] + i % 2] += self._pieces(row)
        ids, labels, positions, real = self._laid_out(rows, length)
        if packing.longest:  # padding has documents of its own, none longer than a record may be
            positions = positions.where(real, ((~real).cumsum(1) - 1) % self.seq_len)
        return ids, labels, positions, real

    def _counts(self, rows: Sequence[int]) -> list[int]:
        return super()._counts(self._rows_of(rows).tolist())

    def _shares_rows(self) -> bool:
        return False

    def _rows_of(self, pairs: Sequence[int]) -> np.ndarray:
        return (self._chosen[np.asarray(pairs, np.int64), None] + np.arange(2)).flatten()


def _fitted(
    lengths_NP2: np.ndarray, longest: int, least: int, multiple: int
) -> tuple[int, np.ndarray, np.ndarray]:
    """The fewest groups, from `least` on, whose rows hold each of N steps, and their `_spread`."""
    size = lengths_NP2.shape[1]
    count = max(-(-int(lengths_NP2.sum(1).max()) // longest), -(-size // MOST_IN_A_ROW))
    while True:
        groups = (
            min(size, _rounded_up(-(-count // multiple)) * multiple) if count > least else least
        )
        places_NP, needs_N = _spread(lengths_NP2, groups)
        if needs_N.max() <= longest:
            return groups, places_NP, needs_N
        count = groups + 1


def _spread(lengths_NP2: np.ndarray, groups: int) -> tuple[np.ndarray, np.ndarray]:
    """Each pair's group, and each step's longest row. Pairs go longest first, to the emptiest."""
    steps, size, _ = lengths_NP2.shape
    step_N, places_NP = np.arange(steps), np.zeros((steps, size), np.int64)
    used_2NG, counts_NG = np.zeros((2, steps, groups), np.int64), np.zeros((steps, groups), int)
    for pair_N in np.argsort(-lengths_NP2.max(2), axis=1, kind="stable").T:
        need_2N = lengths_NP2[step_N, pair_N].T
        after_NG = np.where(
            counts_NG < MOST_IN_A_ROW, np.maximum(*(used_2NG + need_2N[..., None])), np.inf
        )
        places_NP[step_N, pair_N] = group_N = after_NG.argmin(1)
        used_2NG[:, step_N, group_N] += need_2N
        counts_NG[step_N, group_N] += 1
    return places_NP, used_2NG.max((0, 2))


def _few_lengths(needs_N: np.ndarray, worth: float) -> tuple[int, ...]:
    """The greatest need, and any others that shorten the average step's rows by `worth`."""

    def mean(lengths: list[int]) -> float:
        return float(np.array(lengths)[np.searchsorted(lengths, needs_N)].mean())

    chosen = [int(needs_N.max())]
    while len(chosen) < MOST_LENGTHS:
        more = min((sorted({*chosen, x}) for x in np.unique(needs_N).tolist()), key=mean)
        if mean(chosen) - mean(more) < worth:
            break
        chosen = more
    return tuple(chosen)


def _rounded_up(count: int) -> int:
    """By at most an eighth, so that few steps differ in shape. Each new shape is recorded anew."""
    unit = 1 << max(0, count.bit_length() - 4)
    return -(-count // unit) * unit
