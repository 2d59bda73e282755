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
class MLP:
    gate: Sharded
    up: Sharded
    down: Sharded
    gate_bias: Sharded | None = None
    up_bias: Sharded | None = None
    down_bias: Sharded | None = None


@node
class MoE:
    router: Sharded
    experts: MLP  # each matrix has the experts as its first dimension


@node
class Layer:
    attn_norm: Sharded
    attn: Attention
    mlp_norm: Sharded
    mlp: MLP | None = None
    moe: MoE | None = None


@node
class Decoder:
    embed: Sharded
    layers: tuple[Layer, ...]
    norm: Sharded
    head: Sharded | None = None  # None: tied to `embed`


def describe(c: Config) -> Decoder:
    """The tree, with a `Param` at each leaf."""

    def matrix(*shape: Dim | int) -> Any:
        return Param(shape, lambda key, positions: c.init_std * normal(key, positions))

    def norm(size: int) -> Any:
        return Param((size,), 1.0, decay=False)

    def biases(wanted: bool, **sizes: Dim | int) -> dict[str, Any]:
        return {
            f"{name}_bias": Param((n,), 0.0, decay=False) for name, n in sizes.items() if wanted
        }

    d, vocab, width = c.hidden, Dim("vocab", c.vocab), Dim("mlp", c.mlp_width)
    heads, kv = Dim("heads", c.heads, c.head_dim), Dim("heads", c.kv_heads, c.head_dim, even=True)
    attention = Attention(
        q=matrix(heads, d),
        k=matrix(kv, d),
        v=matrix(kv, d),
        o=matrix(d, heads),
        **dict.fromkeys(["q_norm", "k_norm"] if c.qk_norm else [], norm(c.head_dim)),
        **biases(c.attention_bias, q=heads, k=kv, v=kv, o=d),
    )
    mlp_biases = biases(c.mlp_bias, gate=width, up=width, down=d)
    mlp = MLP(matrix(width, d), matrix(width, d), matrix(d, width), **mlp_biases)
    layers = [Layer(norm(d), attention, norm(d), mlp=mlp)] * c.layers
    if c.experts:
        e, f = Dim("experts", c.experts.count), Dim("expert_mlp", c.experts.width)
        moe = MoE(matrix(e.size, d), MLP(matrix(e, f, d), matrix(e, f, d), matrix(e, d, f)))
        for i in c.experts.layers:
            layers[i] = Layer(norm(d), attention, norm(d), moe=moe)
    return Decoder(matrix(vocab, d), tuple(layers), norm(d), None if c.tied else matrix(vocab, d))
