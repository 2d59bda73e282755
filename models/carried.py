"""A source's tensors that no leaf takes, such as a vision tower's. Exports have them unchanged."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fn_parallel.storage import hub

# The modules that text never reaches.
TOWER = re.compile(r"(^|[._])(vision|visual|audio|image|multi_modal_projector)[._]")


@dataclass(frozen=True, eq=False)
class Carried:
    """They are read once, on the one rank that writes checkpoints' files and exports."""

    open: Callable[[], hub.Tensors]
    takes: Callable[[str], bool] = lambda name: True
    block: tuple[int, int] | None = None  # of the scales, if matrices may be in fp8
    _held: list[dict[str, Tensor]] = field(default_factory=list, repr=False)

    def tensors(self) -> dict[str, Tensor]:
        if not self._held:
            source = self.open()
            self._held.append({n: source.raw(n).clone() for n in source.files if self.takes(n)})
        return self._held[0]

    def without(self, taken: Callable[[str], bool]) -> "Carried":
        return Carried(self.open, lambda name: self.takes(name) and not taken(name), self.block)

    def exported(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """An export has no quantization_config, so a matrix in fp8 goes as `dtype`."""
        block = self.block
        for name, x in (held := self.tensors()).items():
            if block and (scales := held.get(name + hub.SCALES)) is not None:
                whole = tuple(slice(0, size) for size in x.shape)
                yield name, (x.to(scales.dtype) * hub.scales_at(scales, whole, block)).to(dtype)
            elif not (block and name.endswith((hub.SCALES, hub.ACTIVATION_SCALE))):
                yield name, x

    def __reduce__(self) -> tuple[Any, ...]:
        return Carried, (self.open, self.takes, self.block)


def in_checkpoint(files: Path, block: tuple[int, int] | None) -> Carried | None:
    if not (files / hub.CARRIED).exists():
        return None
    return Carried(lambda: hub.Tensors(files, block, [hub.CARRIED]), block=block)
