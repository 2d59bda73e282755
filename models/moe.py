"""The mixture-of-experts layer, and the terms that keep its experts evenly used."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from fn_parallel import Batch, InputError, ops, psum
from fn_parallel.models.config import Config
from fn_parallel.models.context import Context, sequence_of
from fn_parallel.models.layers import mlp
from fn_parallel.models.tree import MoE
from fn_parallel.ops.moe.router import shares


@dataclass(frozen=True)
class Balancing:
    balance: float = 0.0
    balance_over: Literal["micro_batch", "sequence"] = "micro_batch"
    z_loss: float = 0.0
    bias_rate: float = 0.0

    def __post_init__(self) -> None:
        if (over := self.balance_over) not in ("micro_batch", "sequence"):
            raise InputError(f'balance_over is "micro_batch" or "sequence", not "{over}".')


class Routing(NamedTuple):
    """Sums over the real tokens that this rank has of each row, or of all its rows as one."""

    load_BE: Tensor  # how many chose each expert
    shares_BE: Tensor | None = None  # their normalised scores
    z: Tensor | None = None  # their squared logsumexp


def moe(p: MoE, x_TD: Tensor, c: Config, at: Context) -> tuple[Tensor, Routing]:
    e, w = c.experts, p.experts
    assert e is not None and w.gate is not None
    logits_TE = ops.linear(x_TD, p.router, wide=True)
    bias_E = None if p.selection_bias is None else p.selection_bias.local
    chosen_TK, weights_TK = ops.route(
        logits_TE, e.top_k, e.normalize, sigmoid=e.sigmoid, bias_E=bias_E, groups=e.groups
    )
    weights_TK = weights_TK if e.gain == 1 else weights_TK * e.gain
    y_TD = ops.routed_experts(
        x_TD, chosen_TK, weights_TK, w.gate, w.up, w.down, at.axes, ends_block=True
    )
    if p.shared is not None:
        y_TD = y_TD + mlp(p.shared, x_TD, c, at.axes)
    real_T1 = at.real_T[:, None]
    chose_TE = (chosen_TK[..., None] == torch.arange(e.count, device=x_TD.device)).any(1) & real_T1
    if not at.balancing:
        return y_TD, Routing(chose_TE.sum(0, keepdim=True))
    shape = len(at.positions_BS), len(at.columns_S), e.count
    shares_BE = (shares(logits_TE, e.sigmoid) * real_T1).view(shape).sum(1)
    z = (logits_TE.logsumexp(1).square() * at.real_T).sum()
    return y_TD, Routing(chose_TE.view(shape).sum(1), shares_BE, z)


def penalties(layers: list[Routing], over: str, batch: Batch) -> Tensor:
    """The balance loss and the z-loss, summed over these layers and this rank's real tokens.

    A scope's balance loss, times its tokens, is linear in their scores once its counts are known.
    So only the counts travel, and every rank's own tokens give their exact share.
    """
    load_LBE, shares_LBE, z_L = (torch.stack(x) for x in zip(*layers, strict=True))
    axes = sequence_of(batch).axes
    if over == "micro_batch":
        load_LBE, axes = load_LBE.sum(1, keepdim=True), axes | batch.axes
    load_LBE = psum(load_LBE, axes).to(shares_LBE.dtype)
    fraction_LBE = load_LBE / load_LBE.sum(2, keepdim=True).clamp(min=1)
    balance = load_LBE.shape[2] * (fraction_LBE * shares_LBE).sum()
    return torch.stack([balance, z_L.sum()])
