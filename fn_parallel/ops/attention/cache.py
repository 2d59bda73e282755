"""Attention for generation, over the keys and values of the tokens so far."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fn_parallel.core import recording
from fn_parallel.ops.attention import masked
from fn_parallel.ops.attention.causal import Mask, attend

Kept = tuple[Tensor, ...]
# Of inputs [B, S, ...], their positions and realness [B, S], and what it kept before.
Recurrence = Callable[[Tensor, Tensor, Tensor, Kept], tuple[Tensor, Kept]]


@dataclass(eq=False)
class Cache:
    """One layer's keys and values by position, or its state. Each row is one document."""

    length: int
    kept: Kept = ()

    def attend(
        self,
        q_BSHK: Tensor,
        k_BSGK: Tensor,
        v_BSGK: Tensor,
        positions_BS: Tensor,
        window: int | None,
        sinks_H: Tensor | None = None,
    ) -> Tensor:
        """Take in the prompts, or then one more token a row, which overwrites any padding."""
        if not self.kept:
            room = (0, 0, 0, 0, 0, self.length - k_BSGK.shape[1])
            self.kept = tuple(torch.nn.functional.pad(x, room) for x in (k_BSGK, v_BSGK))
            return attend(q_BSHK, k_BSGK, v_BSGK, Mask(positions_BS, window), sinks_H)
        rows_B1 = torch.arange(len(q_BSHK), device=q_BSHK.device)[:, None]
        for kept, new in zip(self.kept, (k_BSGK, v_BSGK), strict=True):
            kept[rows_B1, recording.to_device(positions_BS, kept.device)] = new
        end = max(positions_BS.flatten().tolist(), default=0) + 1
        sight = masked.Sight(positions_BS, positions_BS + 1 - (window or end), torch.arange(end))
        return masked.attend(q_BSHK, self.kept[0][:, :end], self.kept[1][:, :end], sight, sinks_H)

    def recur(self, mix: Recurrence, x_BS: Tensor, positions_BS: Tensor, real_BS: Tensor) -> Tensor:
        y_BS, self.kept = mix(x_BS, positions_BS, real_BS, self.kept)
        return y_BS
