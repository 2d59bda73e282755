"""Stopping a run at its time limit."""

import re
import time
from contextlib import suppress
from datetime import timedelta

import msgspec

from fn_parallel import InputError

WRITE_SPEED = 1e8  # bytes a second for a rank, assumed until a save has been timed


def seconds(limit: str | float, key: str) -> float:
    """The length of a time such as "3h50m", or as Slurm writes it. A bare number is seconds."""
    if not isinstance(limit, str):
        return limit
    text = limit.replace(" ", "").upper()
    if clock := re.fullmatch(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)", text):
        text = "{}D{}H{}M{}S".format(*clock.groups("0"))
    days, d, rest = text.rpartition("D")
    with suppress(msgspec.ValidationError):  # as ISO 8601 writes it
        if total := msgspec.convert(f"P{days}{d}{'T' * bool(rest)}{rest}", timedelta):
            return total.total_seconds()
    raise InputError(
        f'{key}: "{limit}" is not a time such as 2d, 3h50m, 90s, 3:50:00 or 1-12:00:00'
    )


class Clock:
    """Whether one more step, an evaluation and the saves still fit before a deadline."""

    def __init__(self, deadline: float, state_bytes: int) -> None:
        self.deadline = deadline
        self.latest = {"step": 0.0, "eval": 0.0, "save": state_bytes / WRITE_SPEED}

    def is_up(self) -> bool:
        # Twice, for the step that a GPU has queued and the save that may be under way.
        return time.monotonic() + 2 * sum(self.latest.values()) >= self.deadline
