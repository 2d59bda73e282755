"""The capacities of a recorded step, whose sizes cannot depend on its data."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

FIRST = 1.25  # the experts' room at the start, and the least that it shrinks to
SPARE = 1.1  # new room is at least this many times the need
PATIENCE = 20  # steps that must all fit in less room, before it shrinks for the first time


@dataclass
class Room:
    """A step that needs more is done again with more. All ranks have the same `experts`."""

    experts: float = FIRST  # the capacity for split experts' tokens, over an even routing's need
    documents: int = 0  # slots for the documents of a micro-batch; 0 while each row is one
    routes: bool = False  # whether the step has split experts
    patience: int = PATIENCE
    calm_steps: int = 0  # in a row, that would have fitted in less
    calm_need: float = 0.0  # the most that those needed

    def fits(self, needs: Mapping[str, float]) -> bool:
        """Whether a step with these needs was sound. If not, make room to do it again."""
        self.routes |= "experts" in needs
        if needs.get("documents"):  # attention takes more slots by itself, when it is not replayed
            return False
        if needs.get("experts", 0) <= self.experts:
            return True
        self.experts, self.calm_steps, self.calm_need = _size(needs["experts"]), 0, 0.0
        return False

    def shrinks(self, needs: Mapping[str, float]) -> bool:
        """After a sound step: give up room that has long been idle, and say whether it did."""
        if "experts" not in needs or _size(needs["experts"]) >= self.experts:
            self.calm_steps, self.calm_need = 0, 0.0
            return False
        self.calm_steps, self.calm_need = self.calm_steps + 1, max(self.calm_need, needs["experts"])
        if self.calm_steps < self.patience:
            return False
        self.experts, self.calm_steps, self.calm_need = _size(self.calm_need), 0, 0.0
        self.patience *= 2  # each change costs a recording, so a routing that swings causes few
        return True


def _size(need: float) -> float:
    """The first of 1.25, 1.5, 2, 2.5, 3, 4, 5, 6, 8 and so on that leaves some to spare."""
    wanted = max(FIRST, SPARE * need)
    octave = 2.0 ** math.floor(math.log2(wanted))
    return next(octave * step for step in (1, 1.25, 1.5, 2) if octave * step >= wanted)
