"""Stopping a run at its time limit."""

import re
import time

from fn_parallel import InputError

UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
WRITE_SPEED = 1e8  # bytes a second for a rank, assumed until a save has been timed


def seconds(limit: str | float) -> float:
    """The length of a time such as "3h50m". A bare number is seconds."""
    text = f"{limit:f}s" if isinstance(limit, int | float) else limit
    part = r"(\d+(?:\.\d+)?)([dhms]) ?"
    total = sum(float(count) * UNITS[unit] for count, unit in re.findall(part, text))
    if not (total and re.fullmatch(f"({part})+", text)):
        raise InputError(f'time_limit: "{limit}" is not a time such as 2d, 3h50m or 90s')
    return total


class Clock:
    """Whether one more step, an evaluation and the saves still fit before a deadline."""

    def __init__(self, deadline: float, state_bytes: int) -> None:
        self.deadline = deadline
        self.latest = {"step": 0.0, "eval": 0.0, "save": state_bytes / WRITE_SPEED}

    def is_up(self) -> bool:
        # Twice, for the step that a GPU has queued and the save that may be under way.
        return time.monotonic() + 2 * sum(self.latest.values()) >= self.deadline
