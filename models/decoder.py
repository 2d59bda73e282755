"""The decoder as pure functions. With no axes to split it, it is the single-device model.

Shape letters are listed in `fn_parallel.ops`. Activations between layers are [T, D], T = B * S.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fn_parallel import Batch, Sharded, gather, ops, psum, scan
from fn_parallel.core import fast
from fn_parallel.core.batch import IGNORE
from fn_parallel.data.rows import counts
from fn_parallel.models.attention import attention
from fn_parallel.models.config import Config
from fn_parallel.models.context import (
    Context,
    Place,
    context_of,
    dropout,
    own,
    row_keys,
    sequence_of,
)
from fn_parallel.models.layers import fork, mlp, norm
from fn_parallel.models.moe import Balancing, Routing, moe, penalties
from fn_parallel.models.tree import Decoder, Layer
from fn_parallel.ops.attention.cache import Cache


def hidden_states(
    c: Config,
    p: Decoder,
    batch: Batch,
    key: Tensor | None = None,
    balancing: bool = False,
    caches: Sequence[Cache | None] = (),
) -> tuple[Tensor | None, list[Routing | None]]:
    """The last layer's normed output and each layer's routing, where they are on this stage."""
    at, keys = context_of(c, batch, p.embed.layout.dtype, balancing), row_keys(c, batch, key)

    def embed() -> Tensor:
        x_TD = ops.embedding(own(batch, "tokens", 0), gather(p.embed), c.padding_token, at.axes)
        if p.positions is not None:
            x_TD = x_TD + ops.embedding(own(batch, "positions", 0), gather(p.positions))
        return dropout(x_TD, c.dropout.embedding, keys[-1], 0, at)

    windows, gains = c.windows or [None] * c.layers, c.score_gains or [1.0] * c.layers
    places = map(Place, windows, gains, keys, caches or [None] * c.layers)
    x_TD, routings = scan(block, list(zip(p.layers, places, strict=True)), embed, c, at)
    if x_TD is None:
        return None, routings
    return norm(x_TD, gather(p.norm), gather(p.norm_bias), c.norm_eps), routings


def block(
    layer: tuple[Layer, Place], x_TD: Tensor, c: Config, at: Context
) -> tuple[Tensor, Routing | None]:
    (p, place), routing = layer, None
    x_TD, y_TD = fork(x_TD, p.attn_norm, p.attn_norm_bias, c.norm_eps)
    y_TD = attention(p.attn, y_TD, c, at, place)
    x_TD = x_TD + dropout(y_TD, c.dropout.residual, place.keys_B, 0, at)
    x_TD, y_TD = fork(x_TD, p.mlp_norm, p.mlp_norm_bias, c.norm_eps)
    if p.mlp is not None:
        y_TD = mlp(p.mlp, y_TD, c, at.axes)
    elif p.moe is not None:
        y_TD, routing = moe(p.moe, y_TD, c, at)
    return x_TD + dropout(y_TD, c.dropout.residual, place.keys_B, 1, at), routing


def head(p: Decoder) -> Sharded:
    return gather(p.embed if p.head is None else p.head)


def loss(
    c: Config, b: Balancing, p: Decoder, batch: Batch, key: Tensor | None
) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    balancing = bool(c.experts and (b.balance or b.z_loss))
    x_TD, routings = hidden_states(c, p, batch, key, balancing)
    positions, targets_T = sequence_of(batch).axes, own(batch, "targets", IGNORE)
    if x_TD is None:
        total = targets_T.new_zeros((), dtype=fast.accumulation_dtype(p.embed.layout.dtype))
    else:
        total = ops.cross_entropy(x_TD, head(p), targets_T, batch.axes | positions)
    count, aux = (targets_T != IGNORE).sum(), {}
    if c.experts:
        none_E = targets_T.new_zeros(c.experts.count)
        sparse = [routings[i] for i in sorted(c.experts.layers)]
        loads = [none_E if routing is None else routing.load_BE.sum(0) for routing in sparse]
        aux["expert_load"] = psum(torch.stack(loads), positions)
    if balancing:
        targets, real_tokens = counts(batch, total)
        here = [routing for routing in routings if routing is not None]
        terms = penalties(here, b.balance_over, batch) if here else total.new_zeros(2)
        terms = terms / real_tokens
        # The objective is the total over the step's targets, and the terms are means already.
        parts = psum(torch.cat([total[None] / targets, terms]), positions)
        aux |= dict(zip(["cross_entropy", "balance_loss", "z_loss"], parts, strict=True))
        total = total + (b.balance * terms[0] + b.z_loss * terms[1]) * targets
    return total, count, aux
