"""Attention between any queries and any keys of a row, which are named by their columns."""

from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from fn_parallel.core import fast, keys, recording

Dropout = tuple[float, Tensor]  # the rate, and a key for each row and query head


@dataclass(frozen=True)
class Sight:
    """Each query sees the keys from column `first` to its own."""

    queries_BS: Tensor
    first_BS: Tensor
    keys_S: Tensor
    dropout: Dropout | None = None

    @classmethod
    def of(cls, positions_BS: Tensor, window: int | None, dropout: Dropout | None) -> Self:
        """For whole rows, in which a position of 0 starts a document."""
        columns_S = torch.arange(positions_BS.shape[1], device=positions_BS.device)
        first_BS = torch.where(positions_BS == 0, columns_S, 0).cummax(1).values
        if window is not None:
            first_BS = first_BS.maximum(columns_S - window + 1)
        return cls(columns_S.expand_as(first_BS), first_BS, columns_S, dropout)

    def part(self, queries: Tensor | slice, keys: Tensor | slice) -> Self:
        return replace(
            self,
            queries_BS=self.queries_BS[:, queries],
            first_BS=self.first_BS[:, queries],
            keys_S=self.keys_S[keys],
        )

    def on(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """[B, 1, queries, keys]: which pairs are seen, and a number for each pair."""
        query, first, key = (
            recording.to_device(x, device) for x in (self.queries_BS, self.first_BS, self.keys_S)
        )
        query, first = query[:, None, :, None], first[:, None, :, None]
        return (first <= key) & (key <= query), query * 2**32 + key if self.dropout else query


def attend(
    q_BSHK: Tensor,
    k_BSGK: Tensor,
    v_BSGK: Tensor,
    sight: Sight | None,
    sinks_H: Tensor | None = None,
) -> Tensor:
    """Any dtype and any derivative. With no `sight`, each row is one whole document."""
    if not q_BSHK.numel():
        # No rows or no heads here. A product, so that each derivative reads what it does elsewhere
        # and joins the same collectives.
        empty = q_BSHK[..., :1].expand(*q_BSHK.shape[:3], v_BSGK.shape[3])
        return empty * k_BSGK.sum() * v_BSGK.sum() * (1 if sinks_H is None else sinks_H.sum())
    if sight and sinks_H is not None:
        return with_sinks(*partial(q_BSHK, k_BSGK, v_BSGK, sight), sinks_H)[0].to(q_BSHK.dtype)
    if sight and sight.dropout:
        return partial(q_BSHK, k_BSGK, v_BSGK, sight)[0].to(q_BSHK.dtype)
    mask = sight.on(q_BSHK.device)[0] if sight else None
    q, k, v = (x.transpose(1, 2) for x in (q_BSHK, k_BSGK, v_BSGK))
    if (narrower := q.shape[3] - v.shape[3]) > 0:  # or torch would hold all the scores
        v = F.pad(v, (0, narrower))
    if sight and q.is_cuda and q.shape[1] > k.shape[1]:  # its kernel for masks shares no key heads
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    # Only the math backend has forward mode and a second derivative.
    fused = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
    with sdpa_kernel([*([] if fast.transformed() else fused), SDPBackend.MATH]):
        out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=not sight, enable_gqa=True)
    return out.transpose(1, 2)[..., : v_BSGK.shape[3]]


def partial(q_BSHK: Tensor, k_BSGK: Tensor, v_BSGK: Tensor, sight: Sight) -> tuple[Tensor, Tensor]:
    """The output and the scores' logsumexp, in float32 or wider, to be merged with other keys'."""
    wide, groups = fast.accumulation_dtype(q_BSHK.dtype), q_BSHK.shape[2] // k_BSGK.shape[2]
    k, v = (x.repeat_interleave(groups, 2) for x in (k_BSGK, v_BSGK))
    q, k, v = (x.transpose(1, 2).to(wide) for x in (q_BSHK, k, v))
    seen, pairs = sight.on(q.device)
    # Finite, so that a query that sees none of these keys gives them no weight and no NaN.
    scores = torch.where(seen, q @ k.mT * q.shape[-1] ** -0.5, torch.finfo(wide).min)
    weights, lse = scores.softmax(-1), scores.logsumexp(-1, keepdim=True)
    if sight.dropout:
        rate, keys_BH = sight.dropout
        weights = keys.dropout(weights, rate, keys_BH[..., None, None], pairs)
    return (weights @ v).transpose(1, 2), lse.transpose(1, 2)


def with_sinks(out_BSHK: Tensor, lse_BSH1: Tensor, sinks_H: Tensor) -> tuple[Tensor, Tensor]:
    """An output and its logsumexp, once each head's sink has taken its share."""
    margin_BSH1 = lse_BSH1 - sinks_H[:, None].to(lse_BSH1.dtype)
    out_BSHK = (out_BSHK * margin_BSH1.sigmoid()).to(out_BSHK.dtype)
    return out_BSHK, lse_BSH1 - F.logsigmoid(margin_BSH1)


def sinks_gradient(dout: Tensor, out_BSHK: Tensor, lse_BSH1: Tensor, sinks_H: Tensor) -> Tensor:
    """From the results of `with_sinks`."""
    along_BSH1 = (dout.to(lse_BSH1.dtype) * out_BSHK).sum(3, keepdim=True)
    return -((sinks_H[:, None] - lse_BSH1).exp() * along_BSH1).sum((0, 1, 3)).to(sinks_H.dtype)
