"""Qwen2 and Qwen2.5: Llama with biases on q, k and v, and perhaps a window in the later layers."""

from dataclasses import replace

from fn_parallel.models.families.family import Count, Size
from fn_parallel.models.families.llama_like import LlamaLike
from fn_parallel.models.layers import Attention


class Qwen2(LlamaLike, frozen=True, kw_only=True):
    num_key_value_heads: Count | None = 32
    intermediate_size: Size = 22016
    max_position_embeddings: int = 32768
    use_sliding_window: bool = False
    sliding_window: Size | None = 4096
    max_window_layers: int = 28  # despite its name, the first layer with a window

    def window(self, layer: int) -> int | None:
        slides = self.use_sliding_window and self.slides(layer, layer >= self.max_window_layers)
        return self.sliding_window if slides else None

    def attention(self, layer: int) -> Attention:
        return replace(super().attention(layer), qkv_bias=True)
