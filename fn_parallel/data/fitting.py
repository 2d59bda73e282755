"""Whole records fitted into rows, with as little room left as a quick search finds."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

# The share of a row that may be left empty without looking further. No one is best for all data.
SLACKS = 0.0, 0.003, 0.01

Pattern = tuple[Counter[int], int]  # how many of each length a row has, and how many rows are so


def rows_of(lengths: np.ndarray, size: int) -> np.ndarray:
    """For each record, the first of those in its row.

    The lengths are from 1 to `size`. Records of one length are alike, so the search is over how
    many there are of each, and its time does not grow faster than the tokens do.
    """
    counts = np.bincount(lengths)
    tries = (list(_patterns(counts, size, int(size * slack))) for slack in SLACKS)
    waiting = np.argsort(lengths, kind="stable")
    following = np.cumsum(counts) - counts  # for each length, its next record among those
    firsts = np.empty(len(lengths), np.int64)
    for pattern, times in min(tries, key=lambda rows: sum(times for _, times in rows)):
        places = []
        for length, each in pattern.items():
            start, following[length] = following[length], following[length] + each * times
            places.append(waiting[start : following[length]].reshape(times, each))
        members = np.concatenate(places, 1)
        firsts[members] = members.min(1, keepdims=True)
    return firsts


def _patterns(counts: np.ndarray, size: int, slack: int) -> Iterator[Pattern]:
    counts = counts.copy()
    while counts.any():
        row, room = Counter[int](), size
        while room > slack * bool(row) and (chosen := _next(counts, room, slack, not row)):
            for length in chosen:
                row[length] += 1
                counts[length] -= 1
                room -= length
        # Half of what is possible, so that no length runs out while others need it to fill up.
        more = int(min(counts[length] // each for length, each in row.items())) // 2
        for length, each in row.items():
            counts[length] -= each * more
        yield row, 1 + more


def _next(counts: np.ndarray, room: int, slack: int, is_first: bool) -> list[int]:
    """The longest record that fits, unless that leaves more than `slack` and two others do not."""
    lengths = np.flatnonzero(counts[: room + 1])
    longest = lengths[-1:].tolist()
    if is_first or not longest or room - longest[0] <= slack or room - 2 * longest[0] > slack:
        return longest
    shorter = lengths[2 * lengths <= room][::-1]
    partners = lengths[lengths.searchsorted(room - shorter, "right") - 1]
    pairs = np.where(
        shorter == partners, counts[shorter] // 2, np.minimum(counts[shorter], counts[partners])
    )
    pairs[room - shorter - partners > slack] = 0
    if not pairs.any():
        return longest
    # With no slack, the most plentiful. Otherwise the most alike, which saves the short ones.
    best = (pairs > 0).argmax() if slack else pairs.argmax()
    return [int(shorter[best]), int(partners[best])]
