"""RoPE's frequencies: plain, or stretched for longer contexts."""

import math
from typing import Annotated, Literal

import msgspec
import torch
from torch import Tensor

from fn_parallel.core.errors import InputError
from fn_parallel.models.layers import Rotary

Positive = Annotated[float, msgspec.Meta(gt=0)]


class Rope(msgspec.Struct, frozen=True, kw_only=True):
    """A Hugging Face config's `rope_parameters`."""

    rope_type: Literal["default", "linear", "llama3", "yarn", "proportional"]
    rope_theta: Annotated[float, msgspec.Meta(gt=1)]
    original_max_position_embeddings: Positive
    factor: Positive | None = None
    partial_rotary_factor: Annotated[float, msgspec.Meta(gt=0, le=1)] | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    attention_factor: float | None = None
    beta_fast: Positive | None = None
    beta_slow: Positive | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True

    def __post_init__(self) -> None:
        needs = ["factor"] * (self.rope_type not in ("default", "proportional"))
        needs += ["low_freq_factor", "high_freq_factor"] * (self.rope_type == "llama3")
        if missing := [name for name in needs if getattr(self, name) is None]:
            raise InputError(f"{self.rope_type} RoPE needs {' and '.join(missing)}")

    def rotary(self, size: int) -> Rotary:
        """For a head of `size` features."""
        if self.rope_type == "proportional":  # of a whole head's pairs, the slowest stand still
            turning, speeds = (
                int(size * (self.partial_rotary_factor or 1) // 2),
                self._frequencies(size),
            )
            return Rotary(tuple((speeds * (torch.arange(size // 2) < turning)).tolist()))
        if (size := int(size * (self.partial_rotary_factor or 1))) % 2 or not size:
            raise InputError(
                f"partial_rotary_factor leaves RoPE {size} features, and it needs pairs."
            )
        return Rotary(tuple(self._frequencies(size).tolist()), self._gain())

    def _frequencies(self, head_dim: int) -> Tensor:
        pair_R = torch.arange(head_dim // 2, dtype=torch.float64)
        plain_R = torch.tensor(
            Rotary.plain(head_dim, self.rope_theta).frequencies, dtype=torch.float64
        )
        context = self.original_max_position_embeddings
        # Each scheme says how far each pair is slowed towards 1 / factor of its plain speed.
        slowed_R = torch.full_like(pair_R, self.rope_type != "default")
        if self.rope_type == "llama3":
            assert self.low_freq_factor and self.high_freq_factor
            turns_R = context * plain_R / (2 * math.pi)
            band = self.high_freq_factor - self.low_freq_factor
            slowed_R = (self.high_freq_factor - turns_R) / max(band, 1e-30)
        elif self.rope_type == "yarn":
            low, high = (
                head_dim / 2 * math.log(context / (2 * math.pi * turns), self.rope_theta)
                for turns in (self.beta_fast or 32, self.beta_slow or 1)
            )
            low, high = (math.floor(low), math.ceil(high)) if self.truncate else (low, high)
            low, high = max(low, 0), min(high, head_dim - 1)
            slowed_R = (pair_R - low) / (high - low or 0.001)
        return plain_R.lerp(plain_R / (self.factor or 1), slowed_R.clamp(0, 1))

    def _gain(self) -> float:
        """YaRN sharpens attention to make up for the longer context."""
        if self.rope_type != "yarn":
            return 1
        if self.attention_factor is not None:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self._sharpening(self.mscale) / self._sharpening(self.mscale_all_dim)
        return self._sharpening(1)

    def score_gain(self) -> float:
        """Latent attention sharpens the whole score too, of which RoPE turns only a part."""
        return 1 if self.rope_type == "default" else self._sharpening(self.mscale_all_dim or 0) ** 2

    def _sharpening(self, mscale: float) -> float:
        return 1 + 0.1 * math.log(max(1, self.factor or 1)) * mscale
