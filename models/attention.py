"""The attention layer, with keys and values that are projected or latent."""

import torch
from torch import Tensor

from fn_parallel import Axes, Sharded, all_gather, fold_in, ops, psum, reduce_scatter
from fn_parallel.core import recording
from fn_parallel.models.config import Config
from fn_parallel.models.context import Context, Place
from fn_parallel.models.layers import affine, biased, norm
from fn_parallel.models.tree import Attention, LatentAttention
from fn_parallel.ops.attention.causal import Mask, attend
from fn_parallel.ops.attention.sequence import key_heads, split_attention, take_heads
from fn_parallel.ops.weights import linears

LATENT_EPS = 1e-6  # whatever the config says for the other norms

Angles = tuple[Tensor, Tensor] | None
Qkv = tuple[Tensor, Tensor, Tensor]


def attention(
    p: Attention | LatentAttention, x_TD: Tensor, c: Config, at: Context, place: Place
) -> Tensor:
    heads, split = p.o.axes("heads"), at.sequence.axes.size > 1
    joined, angles = heads & at.axes, at.angles
    x_BSD = x_TD.view(len(at.positions_BS), len(at.columns_S), c.hidden)
    if split:
        x_BSD = all_gather(x_BSD, joined, 1).contiguous()
        angles = angles and _at_columns(angles, at, joined)
    project = _projected if isinstance(p, Attention) else _latent
    q, k, v = project(p, x_BSD, c, angles)  # type: ignore[arg-type]
    q = q if place.score_gain == 1 else q * place.score_gain
    rate, seeds_BH = c.dropout.attention, None
    if place.keys_B is not None and rate:
        heads_H = torch.arange(q.shape[2], device=q.device) + p.o.span("heads").start
        seeds_BH = fold_in(place.keys_B[:, None], heads_H)
    mask = Mask(at.positions_BS, place.window, rate, seeds_BH)
    if place.cache is not None:
        out = place.cache.attend(q, k, v, at.positions_BS, place.window)
    elif split:
        out = split_attention((q, k, v), mask, at.sequence, joined)
    else:
        out = attend(q, k, v, mask)
    y_BSD = psum(reduce_scatter(ops.linear(out.flatten(2), p.o), joined, 1), heads - joined)
    return biased(y_BSD.flatten(0, 1), p.o_bias)


@torch.compiler.disable
def _at_columns(angles: tuple[Tensor, Tensor], at: Context, joined: Axes) -> Angles:
    columns_S = at.sequence.columns(at.positions_BS.shape[1], joined)
    columns_S = recording.to_device(columns_S, angles[0].device)
    return angles[0][:, columns_S], angles[1][:, columns_S]


def _projected(p: Attention, x_BSD: Tensor, c: Config, angles: Angles) -> Qkv:
    def rotate(x: Tensor, head_norm: Sharded | None) -> Tensor:
        weight = None if head_norm is None else head_norm.local
        return x if angles is None else ops.rotate(x, *angles, weight, c.norm_eps)

    def by_head(y_TO: Tensor, bias: Sharded | None) -> Tensor:
        return _by_head(biased(y_TO.unflatten(0, x_BSD.shape[:2]), bias), c.head_dim)

    q, k, v = linears(x_BSD.flatten(0, 1), p.q, p.k, p.v)
    q_BSHK, k_BSGK = rotate(by_head(q, p.q_bias), p.q_norm), rotate(by_head(k, p.k_bias), p.k_norm)
    v_BSGK = by_head(v, p.v_bias)
    if p.k.axes("heads").size < p.q.axes("heads").size:  # key heads that do not divide are whole
        wanted = key_heads(list(p.q.span("heads")), c.heads // c.kv_heads)
        k_BSGK, v_BSGK = take_heads(k_BSGK, wanted), take_heads(v_BSGK, wanted)
    return q_BSHK, k_BSGK, v_BSGK


def _latent(p: LatentAttention, x_BSD: Tensor, c: Config, angles: Angles) -> Qkv:
    latent = c.latent
    assert latent is not None and angles is not None
    plain, rotary = c.head_dim - latent.rotary_dim, latent.rotary_dim

    def rotate(x: Tensor) -> Tensor:
        # Queries and keys are reordered alike, which leaves their products as they were.
        x = torch.cat([x[..., 0::2], x[..., 1::2]], -1) if latent.interleaved else x
        return ops.rotate(x, *angles, None, 0.0)

    q = x_BSD
    if p.q_latent is not None and p.q_latent_norm is not None:
        q = norm(affine(q, p.q_latent, p.q_latent_bias), p.q_latent_norm, None, LATENT_EPS)
    q, q_end = _by_head(ops.linear(q, p.q), c.head_dim).split([plain, rotary], -1)
    kv, k_end = affine(x_BSD, p.kv_latent, p.kv_latent_bias).split([latent.kv_rank, rotary], -1)
    kv = ops.linear(norm(kv, p.kv_latent_norm, None, LATENT_EPS), p.kv)
    k, v = _by_head(kv, plain + latent.v_dim).split([plain, latent.v_dim], -1)
    k_end = rotate(k_end[:, :, None]).expand_as(q_end)
    return torch.cat([q, rotate(q_end)], -1), torch.cat([k, k_end], -1), v


def _by_head(x: Tensor, size: int) -> Tensor:
    return x.unflatten(-1, (x.shape[-1] // size, size))
