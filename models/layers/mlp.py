"""The MLP."""

from dataclasses import dataclass
from typing import Literal

import torch.nn.functional as F
from torch import Tensor

from fn_parallel import Dim, InputError, Param, ops
from fn_parallel.core.collectives import gather_tokens, scatter_tokens
from fn_parallel.models.layers.context import Context
from fn_parallel.models.layers.leaves import Weights, add_bias, affine, biases, matrix
from fn_parallel.ops.mlp import swiglu
from fn_parallel.ops.moe.experts import ACTIVATIONS


@dataclass(frozen=True)
class MLP:
    """From `width` features to `inner` and back, through `up`, `down` and for a GLU `gate`.

    A spec splits `inner` as "mlp". Matrices start from a normal of `std`, times `output_gain` for
    `down`. "geglu" has GELU's tanh form.
    """

    width: int
    inner: int
    activation: Literal["swiglu", "geglu", "gelu", "gelu_tanh"] = "swiglu"
    bias: bool = False
    std: float = 0.02
    output_gain: float = 1.0

    def __post_init__(self) -> None:
        if self.activation not in (kinds := ("swiglu", "geglu", "gelu", "gelu_tanh")):
            raise InputError(f'an MLP has one of {", ".join(kinds)}, not "{self.activation}".')

    @property
    def params(self) -> dict[str, Param]:
        d, f = self.width, Dim("mlp", self.inner)
        first = ["gate", "up"] if self.activation in ACTIVATIONS else ["up"]
        return {
            **dict.fromkeys(first, matrix(self.std, f, d)),
            "down": matrix(self.std * self.output_gain, d, f),
            **biases(self.bias, **dict.fromkeys(first, f), down=d),
        }

    def __call__(self, p: Weights, x_TD: Tensor, at: Context) -> tuple[Tensor, None]:
        split = p["down"].axes("mlp")
        x_TD = gather_tokens(x_TD, split, at.axes)
        # In generation, a step has too few tokens for the fused kernel's tiles.
        if self.activation == "swiglu" and not self.bias and at.cache is None:
            y_TD = swiglu(x_TD, p["gate"], p["up"], p["down"], at.ends_block)
        else:
            y_TD = ops.linear(self._hidden(p, x_TD), p["down"])
        return add_bias(p, "down", scatter_tokens(y_TD, split, at.axes)), None

    def _hidden(self, p: Weights, x_TD: Tensor) -> Tensor:
        if self.activation in ACTIVATIONS:
            return ACTIVATIONS[self.activation](affine(p, "gate", x_TD), affine(p, "up", x_TD))
        approximate = "tanh" if self.activation == "gelu_tanh" else "none"
        return F.gelu(affine(p, "up", x_TD), approximate=approximate)
