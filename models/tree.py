"""The decoder's parameters, described once. The field names are the leaf paths."""

from typing import Any

from fn_parallel import Dim, Param, Sharded, node, normal
from fn_parallel.models.config import Config


@node
class Attention:
    q: Sharded
    k: Sharded
    v: Sharded
    o: Sharded
    q_norm: Sharded | None = None
    k_norm: Sharded | None = None
    q_bias: Sharded | None = None
    k_bias: Sharded | None = None
    v_bias: Sharded | None = None
    o_bias: Sharded | None = None


@node
class LatentAttention:
    q: Sharded  # from the queries' latent, if they have one
    kv: Sharded  # each head's key, less its rotary end, and then its value
    o: Sharded
    kv_latent: Sharded  # the latent, and then the keys' rotary end
    kv_latent_norm: Sharded
    q_latent: Sharded | None = None
    q_latent_norm: Sharded | None = None
    q_latent_bias: Sharded | None = None
    kv_latent_bias: Sharded | None = None
    o_bias: Sharded | None = None


@node
class MLP:
    gate: Sharded | None
    up: Sharded
    down: Sharded
    gate_bias: Sharded | None = None
    up_bias: Sharded | None = None
    down_bias: Sharded | None = None


@node
class MoE:
    router: Sharded
    experts: MLP  # each matrix has the experts as its first dimension
    shared: MLP | None = None
    selection_bias: Sharded | None = None


@node
class Layer:
    attn_norm: Sharded
    attn: Attention | LatentAttention
    mlp_norm: Sharded
    mlp: MLP | None = None
    moe: MoE | None = None
    attn_norm_bias: Sharded | None = None
    mlp_norm_bias: Sharded | None = None


@node
class Decoder:
    embed: Sharded
    positions: Sharded | None
    layers: tuple[Layer, ...]
    norm: Sharded
    head: Sharded | None = None  # None: tied to `embed`
    norm_bias: Sharded | None = None


def describe(c: Config) -> Decoder:
    """The tree, with a `Param` at each leaf."""
    d, vocab, attention = c.hidden, Dim("vocab", c.vocab), _attention(c)

    def layer(**block: Any) -> Layer:
        biases = _biases(c.layer_norm, attn_norm=d, mlp_norm=d)
        return Layer(_ones(d), attention, _ones(d), **block, **biases)

    layers = [layer(mlp=_mlp(c, c.mlp_width))] * c.layers
    if c.experts:
        e, f = Dim("experts", c.experts.count), Dim("expert_mlp", c.experts.width)
        bias: Any = Param((e.size,), 0.0, decay=False, buffer=True)
        moe = MoE(
            router=_matrix(c, e.size, d),
            experts=MLP(_matrix(c, e, f, d), _matrix(c, e, f, d), _matrix(c, e, d, f)),
            shared=_mlp(c, c.experts.shared_width) if c.experts.shared_width else None,
            selection_bias=bias if c.experts.selection_bias else None,
        )
        for i in c.experts.layers:
            layers[i] = layer(moe=moe)
    return Decoder(
        embed=_matrix(c, vocab, d, tied=c.tied),
        positions=_matrix(c, c.learned_positions, d) if c.learned_positions else None,
        layers=tuple(layers),
        norm=_ones(d),
        head=None if c.tied else _matrix(c, vocab, d),
        **_biases(c.layer_norm, norm=d),
    )


def _attention(c: Config) -> Attention | LatentAttention:
    d, heads = c.hidden, Dim("heads", c.heads, c.head_dim)
    values = Dim("heads", c.heads, c.latent.v_dim) if c.latent else heads
    out = {"o": _matrix(c, d, values, gain=c.residual_init_gain)} | _biases(c.o_bias, o=d)
    if (latent := c.latent) is None:
        kv = Dim("heads", c.kv_heads, c.head_dim, even=True)
        return Attention(
            q=_matrix(c, heads, d),
            k=_matrix(c, kv, d),
            v=_matrix(c, kv, d),
            **out,
            **dict.fromkeys(["q_norm", "k_norm"] if c.qk_norm else [], _ones(c.head_dim)),
            **_biases(c.qkv_bias, q=heads, k=kv, v=kv),
        )
    if latent.q_rank:
        out |= {"q_latent": _matrix(c, latent.q_rank, d), "q_latent_norm": _ones(latent.q_rank)}
        out |= _biases(c.qkv_bias, q_latent=latent.q_rank)
    kv = Dim("heads", c.heads, c.head_dim - latent.rotary_dim + latent.v_dim)
    return LatentAttention(
        q=_matrix(c, heads, latent.q_rank or d),
        kv=_matrix(c, kv, latent.kv_rank),
        kv_latent=_matrix(c, latent.kv_rank + latent.rotary_dim, d),
        kv_latent_norm=_ones(latent.kv_rank),
        **out,
        **_biases(c.qkv_bias, kv_latent=latent.kv_rank + latent.rotary_dim),
    )


def _mlp(c: Config, width: int) -> MLP:
    d, f, gated = c.hidden, Dim("mlp", width), c.activation == "swiglu"
    return MLP(
        gate=_matrix(c, f, d) if gated else None,
        up=_matrix(c, f, d),
        down=_matrix(c, d, f, gain=c.residual_init_gain),
        **_biases(c.mlp_bias and gated, gate=f),
        **_biases(c.mlp_bias, up=f, down=d),
    )


def _matrix(c: Config, *shape: Dim | int, gain: float = 1.0, tied: bool = False) -> Any:
    return Param(shape, lambda key, at: c.init_std * gain * normal(key, at), tied=tied)


def _ones(size: int) -> Any:
    return Param((size,), 1.0, decay=False)


def _biases(wanted: bool, **sizes: Dim | int) -> dict[str, Any]:
    return {f"{name}_bias": Param((n,), 0.0, decay=False) for name, n in sizes.items() if wanted}
