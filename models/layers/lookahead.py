"""A layer of multi-token prediction."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fn_parallel import ops
from fn_parallel.models.layers.context import Context
from fn_parallel.models.layers.layer import Layer, call
from fn_parallel.models.layers.leaves import matrix


@dataclass(frozen=True, kw_only=True)
class Lookahead:
    """From what predicts a token, and that token's embedding, to what predicts the one after it."""

    width: int
    std: float
    embed_norm: Layer
    hidden_norm: Layer
    block: Layer
    norm: Layer

    @property
    def params(self) -> dict[str, Any]:
        found = {name: getattr(self, name).params for name in ("embed_norm", "hidden_norm")}
        found["join"] = matrix(self.std, self.width, 2 * self.width)
        return found | {"block": self.block.params, "norm": self.norm.params}

    def __call__(self, p: Any, x_TD: Tensor, at: Context) -> tuple[Tensor, dict[str, Any]]:
        stats: dict[str, Any] = {}

        def run(name: str, x_TD: Tensor) -> Tensor:
            here = replace(at, draws=len(stats), ends_block=False)
            y_TD, stats[name] = call(name, getattr(self, name), p[name], x_TD, here)
            return y_TD

        following_TD = x_TD if at.following_TD is None else at.following_TD  # as in a trial
        both = torch.cat([run("embed_norm", following_TD), run("hidden_norm", x_TD)], 1)
        return run("norm", run("block", ops.linear(both, p["join"]))), stats
