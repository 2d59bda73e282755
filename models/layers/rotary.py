"""Rotary positions (RoPE)."""

from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from fn_parallel.core import fast, recording

Angles = tuple[Tensor, Tensor]  # cosines and sines, each [B, S, R]


@dataclass(frozen=True)
class Rotary:
    """The radians that each of a head's R pairs turns by, from one position to the next.

    `gain` multiplies the cosines and sines. Attention layers that have equal ones share a table.
    """

    frequencies: tuple[float, ...] = field(repr=False)
    gain: float = 1.0
    name: str = field(init=False)  # equal for equal values, and plain enough for a compiled block

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", f"{hash((tuple(self.frequencies), self.gain)):x}")

    @classmethod
    def plain(cls, size: int, theta: float = 10_000.0) -> Self:
        """For `size` features of a head, with no stretching for long contexts."""
        pair_R = torch.arange(size // 2, dtype=torch.float64)
        return cls(tuple((theta ** (-2 * pair_R / size)).tolist()))

    @torch.compiler.disable
    def angles(self, positions_BS: Tensor, dtype: torch.dtype) -> Angles:
        # At least float32: bf16 cannot tell position 257 from 256.
        frequencies_R = torch.tensor(self.frequencies, dtype=fast.accumulation_dtype(dtype))
        angles = positions_BS[..., None] * recording.to_device(frequencies_R, positions_BS.device)
        if self.gain == 1:
            return angles.cos(), angles.sin()
        return angles.cos() * self.gain, angles.sin() * self.gain
