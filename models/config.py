"""The sizes and switches of the one decoder that serves every family."""

from dataclasses import dataclass
from typing import Literal

from fn_parallel.models.families.rope import Rope


@dataclass(frozen=True)
class Experts:
    count: int
    top_k: int
    width: int
    normalize: bool  # a token's chosen scores sum to 1
    layers: frozenset[int]  # the others have a dense MLP
    gain: float = 1.0  # on the chosen scores
    sigmoid: bool = False  # scores, in place of a softmax
    selection_bias: bool = False
    groups: tuple[int, int] | None = None  # how many there are, and how many a token may use
    shared_width: int = 0  # of an MLP that every token goes through as well


@dataclass(frozen=True)
class Latent:
    """Attention whose keys and values, and perhaps queries, are expanded from a narrow vector."""

    q_rank: int | None
    kv_rank: int
    rotary_dim: int  # the end of each head, which for keys is the same in all heads
    v_dim: int
    interleaved: bool  # RoPE turns the pairs (2i, 2i + 1)


@dataclass(frozen=True)
class Dropout:
    embedding: float = 0.0
    attention: float = 0.0
    residual: float = 0.0


@dataclass(frozen=True)
class Config:
    vocab: int
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    norm_eps: float
    rope: Rope | None
    tied: bool
    init_std: float
    padding_token: int | None
    learned_positions: int | None = None  # the size of their table, in a model with no RoPE
    layer_norm: bool = False  # centred and with a bias, in place of RMS norm
    qk_norm: bool = False
    qkv_bias: bool = False
    o_bias: bool = False
    mlp_bias: bool = False
    activation: Literal["swiglu", "gelu", "gelu_tanh"] = "swiglu"
    residual_init_gain: float = 1.0  # on the initial matrices that write to the residual stream
    windows: tuple[int | None, ...] = ()  # each layer's sliding window; empty for none
    score_gains: tuple[float, ...] = ()  # each layer's factor on scores / sqrt(head_dim); or empty
    dropout: Dropout = Dropout()
    latent: Latent | None = None
    experts: Experts | None = None


@dataclass(frozen=True)
class Routers:
    """What a model's config says about keeping its experts evenly used."""

    asked: float  # the auxiliary loss that transformers would add, as a `balance`
    usual: float = 0.01  # the `balance` to train fresh weights with
    biased: bool = False  # whether it has selection biases, for `bias_rate` to move
