"""Llama, and the many models that share its config, such as SmolLM2."""

from dataclasses import replace

from fn_parallel.models.families.llama_like import LlamaLike
from fn_parallel.models.layers import MLP, Attention


class Llama(LlamaLike, frozen=True, kw_only=True):
    attention_bias: bool = False
    mlp_bias: bool = False

    def attention(self, layer: int) -> Attention:
        bias = self.attention_bias
        return replace(super().attention(layer), qkv_bias=bias, o_bias=bias)

    def mlp(self, inner: int) -> MLP:
        return replace(super().mlp(inner), bias=self.mlp_bias)
