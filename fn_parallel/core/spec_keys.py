"""A spec's keys and their types."""

from typing import Annotated, Literal

import msgspec

from fn_parallel.core.errors import InputError
from fn_parallel.core.mesh import Axes, Mesh
from fn_parallel.core.sequence import Sequence
from fn_parallel.core.settings import Settings, Whole

Names = str | list[str]
Split = dict[str, Names]


class Zero(Settings, frozen=True):
    stage: Literal[0, 1, 2, 3] = 0
    over: Names | None = None


class Rule(Settings, frozen=True):
    split: Split | None = None
    replicated: Names | None = None


class Stages(Settings, frozen=True):
    axis: str
    schedule: Literal["1f1b", "interleaved", "zero_bubble"] = "1f1b"
    chunks: Annotated[int, msgspec.Meta(ge=1, le=64)] | None = None  # on each stage
    layers: list[Whole] | None = None  # in each chunk

    def __post_init__(self) -> None:
        if self.schedule != "interleaved" and self.chunks not in (None, 1):
            raise InputError(f'chunks needs the "interleaved" schedule, not "{self.schedule}"')


class Keys(Settings, frozen=True):
    mesh: dict[str, Annotated[int, msgspec.Meta(ge=1)] | Literal["auto"]]
    batch: Names = msgspec.field(default_factory=list)
    split: Split = msgspec.field(default_factory=dict)
    sequence: dict[str, Literal["gather", "all_to_all", "ring"]] = msgspec.field(
        default_factory=dict
    )
    zero: Zero = Zero()
    pipeline: Stages | None = None
    remat: Literal["none", "selective", "full"] = "none"
    offload: Literal["none", "optimizer", "all"] = "none"
    leaves: dict[str, Rule] = msgspec.field(default_factory=dict)

    def row_axes(self, mesh: Mesh) -> Axes:
        """The axes that split a batch's rows."""
        return mesh.axes(*listed(self.batch))

    def _sequence(self, mesh: Mesh) -> Sequence:
        def along(method: str) -> Axes:
            return mesh.axes(*[name for name, how in self.sequence.items() if how == method])

        return Sequence(along("ring"), along("all_to_all"), along("gather"))


def listed(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
