"""The terms that keep an MoE's experts evenly used."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from fn_parallel import Batch, InputError, Sharded, psum
from fn_parallel.core.trees import Tree, leaves, with_leaves
from fn_parallel.data.rows import sequence_of
from fn_parallel.models.layers.moe import Routing

Scope = Literal["micro_batch", "sequence"]


@dataclass(frozen=True)
class Balancing:
    """The arguments of `Model.balanced`."""

    balance: float = 0.0
    balance_over: Scope = "micro_batch"
    z_loss: float = 0.0
    bias_rate: float = 0.0

    def __post_init__(self) -> None:
        if (over := self.balance_over) not in ("micro_batch", "sequence"):
            raise InputError(f'balance_over is "micro_batch" or "sequence", not "{over}".')


@dataclass(frozen=True)
class Routers:
    """What a model's config says about keeping its experts evenly used."""

    asked: float  # the auxiliary loss that transformers would add, as a `balance`
    usual: float = 0.01  # the `balance` to train fresh weights with
    biased: bool = False  # whether it has selection biases, for `bias_rate` to move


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


def moved_biases(params: Tree, paths: Sequence[str], load_LE: Tensor, rate: float) -> Tree:
    """Each layer's selection bias, moved by `rate` towards even loads."""
    signs_LE = (load_LE.sum(1, keepdim=True) - load_LE * load_LE.shape[1]).sign()
    named, moved = leaves(params), {}
    for path, signs_E in zip(paths, signs_LE, strict=True):
        if (bias := named[path]).layout.held:
            moved[path] = Sharded(bias.local + signs_E.to(bias.local.dtype) * rate, bias.layout)
    return with_leaves(params, moved)
