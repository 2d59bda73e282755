"""The sizes and switches of the one decoder that serves every family."""

from dataclasses import dataclass

from fn_parallel.models.rope import Rope


@dataclass(frozen=True)
class Experts:
    count: int
    top_k: int
    width: int
    normalize: bool  # a token's chosen scores sum to 1
    layers: frozenset[int]  # the others have a dense MLP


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
    rope: Rope
    tied: bool
    init_std: float
    padding_token: int | None
    qk_norm: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    experts: Experts | None = None
