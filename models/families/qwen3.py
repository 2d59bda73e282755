"""Qwen3: Qwen2 with a norm on each query and key head, and by default no biases."""

from dataclasses import replace

from fn_parallel.models.config import Config
from fn_parallel.models.families.family import Count
from fn_parallel.models.families.qwen2 import Qwen2


class Qwen3(Qwen2, frozen=True, kw_only=True):
    head_dim: Count | None = 128
    attention_bias: bool = False

    def decoder(self) -> Config:
        return replace(
            super().decoder(),
            qk_norm=True,
            qkv_bias=self.attention_bias,
            o_bias=self.attention_bias,
        )
