"""Where this rank's main thread is, so that ranks that are alive and stuck can be told."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

IDLE = 0.02  # of one core

_moves = 0
_is_watched = False  # a download or a save may rightly stay in one place for long


class Place(NamedTuple):
    moves: int
    line: str
    is_ours: bool  # so it is probably waiting for another rank


@contextmanager
def watched(wanted: bool = True) -> Iterator[None]:
    global _is_watched
    before, _is_watched = _is_watched, wanted
    try:
        yield
    finally:
        _is_watched = before


def moved() -> None:
    """Call it on each turn of a loop, which might always be found at the same line."""
    global _moves
    _moves += 1


def places() -> Iterator[Place | None]:
    """The place at each look. A rank that sleeps and polls has not left the one before."""
    place, clocks = None, (time.monotonic(), time.process_time())
    while True:
        before, clocks = clocks, (time.monotonic(), time.process_time())
        is_idle = clocks[1] - before[1] < IDLE * (clocks[0] - before[0])
        if not (place and is_idle and place.moves == _moves and _is_watched):
            place = _here()
        yield place


def _here() -> Place | None:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    if not (frame and _is_watched):
        return None
    is_ours = frame.f_globals.get("__name__", "").startswith(("fn_parallel.", "torch."))
    return Place(_moves, f"{frame.f_code.co_filename}:{frame.f_lineno}", is_ours)
