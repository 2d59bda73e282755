"""Attention for generation, over the keys and values of the tokens so far."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fn_parallel.core import recording
from fn_parallel.ops.attention import masked
from fn_parallel.ops.attention.causal import Mask, attend, fuses

Kept = tuple[Tensor, ...]
# Of inputs [B, S, ...], their positions and realness [B, S], and what it kept before.
Recurrence = Callable[[Tensor, Tensor, Tensor, Kept], tuple[Tensor, Kept]]


@dataclass(eq=False)
class Cache:
    """One layer's keys and values by position, or its state. Each row is one document.

    Keys and values are written in place, and a step that is done again writes the same ones. So a
    recorded step may hold them. It must take the `state` as an argument, and return the new one.
    """

    length: int
    kept: Kept = ()
    state: Kept = ()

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
            self.kept = tuple(F.pad(x, room).contiguous() for x in (k_BSGK, v_BSGK))
            return attend(q_BSHK, k_BSGK, v_BSGK, Mask(positions_BS, window), sinks_H)
        at_B1, window = recording.to_device(positions_BS, q_BSHK.device), window or self.length
        if fuses(q_BSHK, v_BSGK):
            from fn_parallel.ops.kernels import decode

            new = q_BSHK, k_BSGK, v_BSGK
            return decode.attend(new, self.kept[0], self.kept[1], at_B1, window, sinks_H)
        rows_B1 = torch.arange(len(q_BSHK), device=q_BSHK.device)[:, None]
        for kept, x in zip(self.kept, (k_BSGK, v_BSGK), strict=True):
            kept.index_put_((rows_B1, at_B1), x)
        return _attend_once(q_BSHK, self.kept[0], self.kept[1], at_B1, window, sinks_H)

    def recur(self, mix: Recurrence, x_BS: Tensor, positions_BS: Tensor, real_BS: Tensor) -> Tensor:
        y_BS, self.state = mix(x_BS, positions_BS, real_BS, self.state)
        return y_BS


def _attend_once(
    q_B1HK: Tensor,
    k_BSGK: Tensor,
    v_BSGK: Tensor,
    at_B1: Tensor,
    window: int,
    sinks_H: Tensor | None,
) -> Tensor:
    """The heads that share a key head go as its queries, so that the cache is read once."""
    (rows, _, heads, size), groups = q_B1HK.shape, k_BSGK.shape[2]
    if not q_B1HK.numel():
        return masked.attend(q_B1HK, k_BSGK, v_BSGK, None)
    q_BQGK = q_B1HK.reshape(rows, groups, heads // groups, size).transpose(1, 2)
    sight = masked.Sight(
        at_B1, at_B1 + 1 - window, torch.arange(k_BSGK.shape[1], device=at_B1.device)
    )

    def by_head(x_BQG: Tensor) -> Tensor:
        return x_BQG.transpose(1, 2).reshape(rows, 1, heads, -1)

    if sinks_H is None:
        return by_head(masked.attend(q_BQGK, k_BSGK, v_BSGK, sight))
    out_B1HK, lse_B1H1 = map(by_head, masked.partial(q_BQGK, k_BSGK, v_BSGK, sight))
    return masked.with_sinks(out_B1HK, lse_B1H1, sinks_H)[0].to(q_B1HK.dtype)
