"""Qwen3: Llama with a norm on each query and key head."""

from dataclasses import replace

from fn_parallel.models.config import Config
from fn_parallel.models.family import Count, Family, Size, refuse_window


class Qwen3(Family, frozen=True, kw_only=True):
    num_key_value_heads: Count | None = 32
    head_dim: Count | None = 128
    intermediate_size: Size = 22016
    max_position_embeddings: int = 32768
    attention_bias: bool = False
    use_sliding_window: bool = False
    sliding_window: int | None = 4096

    def decoder(self) -> Config:
        refuse_window(self.sliding_window if self.use_sliding_window else None)
        return replace(
            super().decoder(),
            qk_norm=True,
            qkv_bias=self.attention_bias,
            o_bias=self.attention_bias,
        )
