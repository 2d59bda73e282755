"""A decoder's block."""

from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from fn_parallel import InputError
from fn_parallel.models.layers.context import Context
from fn_parallel.models.layers.layer import Layer, call
from fn_parallel.models.layers.mlp import MLP
from fn_parallel.models.layers.moe import MoE
from fn_parallel.models.layers.norms import RMSNorm
from fn_parallel.ops.norm import norm_with_residual


@dataclass(frozen=True)
class Block:
    """Residual branches, one after another: `x + dropout(layer(norm(x)))`.

    `parts` has each branch's norm and then its layer, under the names that their leaves get. With
    `norm_after` a branch is `x + dropout(norm(layer(x)))`. `out_norms` has, for each branch
    or for none, one more norm for what its layer gives.
    """

    parts: dict[str, Layer]
    dropout: float = 0.0
    norm_after: bool = False
    out_norms: dict[str, Layer] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if len(self.parts) % 2:
            raise InputError(f"a block needs a norm before each layer, not {list(self.parts)}.")

    @property
    def params(self) -> dict[str, Any]:
        return {name: part.params for name, part in (self.parts | self.out_norms).items()}

    def __call__(self, p: Any, x_TD: Tensor, at: Context) -> tuple[Tensor, dict[str, Any]]:
        names, stats = list(self.parts), {}
        for branch, (norm_name, name) in enumerate(zip(names[::2], names[1::2], strict=True)):
            norm, layer = self.parts[norm_name], self.parts[name]
            ends_block = at.ends_block and name == names[-1] and not self.out_norms
            here = replace(at, branch=branch, ends_block=ends_block)
            if self.norm_after:
                y_TD, stats[name] = call(name, layer, p[name], x_TD, here.part(2))
                y_TD, stats[norm_name] = call(norm_name, norm, p[norm_name], y_TD, here.part(1))
                x_TD = x_TD + here.dropout(y_TD, self.dropout)
                continue
            if type(norm) is RMSNorm:  # one kernel then adds the two gradients of `x`
                x_TD, y_TD = norm_with_residual(x_TD, p[norm_name].local, norm.eps)
            else:
                y_TD, stats[norm_name] = call(norm_name, norm, p[norm_name], x_TD, here.part(1))
            y_TD, stats[name] = call(
                name, layer, p[name], y_TD, here.part(2, type(layer) in (MLP, MoE))
            )
            if self.out_norms:
                out = list(self.out_norms)[branch]
                y_TD, stats[out] = call(
                    out, self.out_norms[out], p[out], y_TD, here.part(1).part(1)
                )
            x_TD = x_TD + here.dropout(y_TD, self.dropout)
        return x_TD, stats
