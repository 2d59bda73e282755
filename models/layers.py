"""Norms and the MLP."""

import torch.nn.functional as F
from torch import Tensor

from fn_parallel import Axes, Sharded, ops
from fn_parallel.core import fast
from fn_parallel.core.collectives import gather_tokens, scatter_tokens
from fn_parallel.models.config import Config
from fn_parallel.models.tree import MLP
from fn_parallel.ops.mlp import swiglu
from fn_parallel.ops.norm import norm_with_residual


def norm(x_TD: Tensor, weight_D: Sharded, bias_D: Sharded | None, eps: float) -> Tensor:
    if bias_D is None:
        return F.rms_norm(x_TD, x_TD.shape[-1:], weight_D.local, eps)
    if fast.transformed():  # with no rows, torch's own has constants for its gradients
        centred_TD = x_TD - x_TD.mean(-1, keepdim=True)
        return norm(centred_TD, weight_D, None, eps) + bias_D.local
    return F.layer_norm(x_TD, x_TD.shape[-1:], weight_D.local, bias_D.local, eps)


def fork(
    x_TD: Tensor, weight_D: Sharded, bias_D: Sharded | None, eps: float
) -> tuple[Tensor, Tensor]:
    """The residual stream, and its norm for a branch."""
    if bias_D is None:
        return norm_with_residual(x_TD, weight_D.local, eps)
    return x_TD, norm(x_TD, weight_D, bias_D, eps)


def mlp(p: MLP, x_TD: Tensor, c: Config, token_axes: Axes) -> Tensor:
    """It ends its block: the result is only added to the output."""
    x_TD = gather_tokens(x_TD, p.down.axes("mlp"), token_axes)
    if p.gate is None:
        approximate = "tanh" if c.activation == "gelu_tanh" else "none"
        y_TD = ops.linear(F.gelu(affine(x_TD, p.up, p.up_bias), approximate=approximate), p.down)
    elif p.up_bias is None:
        y_TD = swiglu(x_TD, p.gate, p.up, p.down, ends_block=True)
    else:
        hidden_TF = F.silu(affine(x_TD, p.gate, p.gate_bias)) * affine(x_TD, p.up, p.up_bias)
        y_TD = ops.linear(hidden_TF, p.down)
    y_TD = scatter_tokens(y_TD, p.down.axes("mlp"), token_axes)
    return biased(y_TD, p.down_bias)


def affine(x: Tensor, weight: Sharded, bias: Sharded | None) -> Tensor:
    return biased(ops.linear(x, weight), bias)


def biased(x: Tensor, bias: Sharded | None) -> Tensor:
    return x if bias is None else x + bias.local
