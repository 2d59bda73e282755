"""Qwen3: Qwen2 with a norm on each query and key head, and by default no biases."""

from dataclasses import replace

from fn_parallel.models.families.family import Count
from fn_parallel.models.families.qwen2 import Qwen2
from fn_parallel.models.layers import Attention


class Qwen3(Qwen2, frozen=True, kw_only=True):
    head_dim: Count | None = 128
    attention_bias: bool = False

    def attention(self, layer: int) -> Attention:
        bias, eps = self.attention_bias, self.rms_norm_eps
        return replace(super().attention(layer), qk_norm=eps, qkv_bias=bias, o_bias=bias)
