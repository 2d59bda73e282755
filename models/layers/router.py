"""The layer that chooses each token's experts."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from fn_parallel import InputError, Param, ops
from fn_parallel.models.layers.context import Context
from fn_parallel.models.layers.leaves import Weights, add_bias, biases, matrix


class Choices(NamedTuple):
    """What a router gives in place of `y_TD`: each token's K experts, and their weights.

    The balance loss and the z-loss read `logits_TE`, whose softmax or `sigmoid` are the scores.
    """

    experts_TK: Tensor
    weights_TK: Tensor
    logits_TE: Tensor
    sigmoid: bool = False


@dataclass(frozen=True)
class Router:
    """The `top_k` of `experts` by a matrix's scores, times `gain`. See `ops.route` for the rest.

    A router's leaves lie beside the experts in its `MoE`'s dict, and it is given all of that. They
    are `router`, which no spec splits, any `selection_bias`, and with `bias` a `router_bias`.
    """

    width: int
    experts: int
    top_k: int
    normalize: bool = True
    gain: float = 1.0
    sigmoid: bool = False
    selection_bias: bool = False
    groups: tuple[int, int] | None = None
    std: float = 0.02
    bias: bool = False

    def __post_init__(self) -> None:
        if not 1 <= self.top_k <= self.experts:
            raise InputError(f"num_experts_per_tok is {self.top_k}, of {self.experts} experts.")

    @property
    def params(self) -> dict[str, Param]:
        bias = {"selection_bias": Param((self.experts,), 0.0, decay=False, buffer=True)}
        router = {"router": matrix(self.std, self.experts, self.width)}
        router |= biases(self.bias, router=self.experts)
        return router | bias if self.selection_bias else router

    def __call__(self, p: Weights, x_TD: Tensor, at: Context) -> tuple[Choices, None]:
        logits_TE = add_bias(p, "router", ops.linear(x_TD, p["router"], wide=True))
        sigmoid = self.sigmoid
        bias_E = p["selection_bias"].local if self.selection_bias else None
        experts_TK, weights_TK = ops.route(
            logits_TE,
            self.top_k,
            self.normalize,
            sigmoid=sigmoid,
            bias_E=bias_E,
            groups=self.groups,
        )
        weights_TK = weights_TK if self.gain == 1 else weights_TK * self.gain
        return Choices(experts_TK, weights_TK, logits_TE, sigmoid), None
