"""The decoder as pure functions. With no axes to split it, it is the single-device model.

Shape letters are listed in `fn_parallel.ops`. Activations between layers are [T, D], T = B * S.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fn_parallel import Axes, Batch, Sharded, gather, ops, psum, scan
from fn_parallel.models.config import Config, Experts
from fn_parallel.models.tree import MLP, Attention, Decoder, Layer, MoE


@dataclass(frozen=True)
class Context:
    """What the blocks know of their tokens."""

    positions_BS: Tensor  # on the host
    cos_BSR: Tensor
    sin_BSR: Tensor
    real_T: Tensor
    axes: Axes  # that split the tokens


def hidden_states(c: Config, p: Decoder, batch: Batch) -> tuple[Tensor, Sharded, list[Tensor]]:
    """The last layer's normed output, the head to apply to it, and each MoE layer's load."""
    table = gather(p.embed)
    x_TD = ops.embedding(batch["tokens"].flatten(), table, c.padding_token)
    cos_BSR, sin_BSR = c.rope.tables(batch["positions"], c.head_dim, x_TD.dtype)
    context = Context(
        batch.host("positions"), cos_BSR, sin_BSR, batch["real"].flatten(), batch.axes
    )
    x_TD, loads = scan(block, p.layers, x_TD, c, context)
    head = table if p.head is None else gather(p.head)
    return norm(gather(p.norm), x_TD, c), head, [load for load in loads if load is not None]


def block(p: Layer, x_TD: Tensor, c: Config, context: Context) -> tuple[Tensor, Tensor | None]:
    x_TD = x_TD + attention(p.attn, norm(p.attn_norm, x_TD, c), c, context)
    if p.mlp is not None:
        return x_TD + mlp(p.mlp, norm(p.mlp_norm, x_TD, c)), None
    assert p.moe is not None and c.experts is not None
    y_TD, load_E = moe(p.moe, norm(p.mlp_norm, x_TD, c), c.experts, context)
    return x_TD + y_TD, load_E


def norm(weight_D: Sharded, x_TD: Tensor, c: Config) -> Tensor:
    return F.rms_norm(x_TD, (c.hidden,), weight_D.local, c.norm_eps)


def attention(p: Attention, x_TD: Tensor, c: Config, context: Context) -> Tensor:
    def project(weight: Sharded, bias: Sharded | None) -> Tensor:
        shape = *context.positions_BS.shape, weight.local.shape[0] // c.head_dim, c.head_dim
        return biased(ops.linear(x_TD, weight), bias).view(shape)

    def rotate(x: Tensor, head_norm: Sharded | None) -> Tensor:
        weight = None if head_norm is None else head_norm.local
        return ops.rotate(x, context.cos_BSR, context.sin_BSR, weight, c.norm_eps)

    q_BSHK = rotate(project(p.q, p.q_bias), p.q_norm)
    k_BSGK = rotate(project(p.k, p.k_bias), p.k_norm)
    v_BSGK = project(p.v, p.v_bias)
    if p.k.axes("heads").size < p.q.axes("heads").size:  # key heads that do not divide are whole
        wanted = [head // (c.heads // c.kv_heads) for head in p.q.span("heads")]
        k_BSGK, v_BSGK = serving(k_BSGK, wanted), serving(v_BSGK, wanted)
    out_BSHK = ops.causal_attention(q_BSHK, k_BSGK, v_BSGK, context.positions_BS)
    y_TD = ops.linear(out_BSHK.flatten(2).flatten(0, 1), p.o)
    return biased(psum(y_TD, p.o.axes("heads")), p.o_bias)


def serving(x_BSGK: Tensor, wanted: list[int]) -> Tensor:
    """The key head that each query head here wants, shared between them where that is even."""
    if not wanted:
        return x_BSGK[:, :, :0]
    if all(wanted.count(head) == wanted.count(wanted[0]) for head in wanted):
        return x_BSGK[:, :, wanted[0] : wanted[-1] + 1]
    return torch.stack([x_BSGK[:, :, head] for head in wanted], 2)


def mlp(p: MLP, x_TD: Tensor) -> Tensor:
    gate_TF = biased(ops.linear(x_TD, p.gate), p.gate_bias)
    up_TF = biased(ops.linear(x_TD, p.up), p.up_bias)
    y_TD = ops.linear(F.silu(gate_TF) * up_TF, p.down)
    return biased(psum(y_TD, p.down.axes("mlp")), p.down_bias)


def moe(p: MoE, x_TD: Tensor, c: Experts, context: Context) -> tuple[Tensor, Tensor]:
    """The layer's output, and how many real tokens chose each expert."""
    logits_TE = ops.linear(x_TD, p.router, wide=True)
    chosen_TK, weights_TK = ops.route(logits_TE, c.top_k, c.normalize)
    e = p.experts
    y_TD = ops.routed_experts(x_TD, chosen_TK, weights_TK, e.gate, e.up, e.down, context.axes)
    chose_TE = (chosen_TK[..., None] == torch.arange(c.count, device=x_TD.device)).any(1)
    return y_TD, (chose_TE & context.real_T[:, None]).sum(0)


def biased(x: Tensor, bias: Sharded | None) -> Tensor:
    return x if bias is None else x + bias.local
