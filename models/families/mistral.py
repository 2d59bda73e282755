"""Mistral: Llama with a sliding window."""

from fn_parallel.models.families.family import Count, Size
from fn_parallel.models.families.llama_like import LlamaLike


class Mistral(LlamaLike, frozen=True, kw_only=True):
    num_key_value_heads: Count | None = 8
    intermediate_size: Size = 14336
    max_position_embeddings: int = 131072
    sliding_window: Size | None = 4096

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.slides(layer, True) else None
