"""Qwen3-MoE: Qwen3 with experts in some or all layers."""

from typing import ClassVar

from fn_parallel.models.families.family import Count, Size
from fn_parallel.models.families.qwen3 import Qwen3
from fn_parallel.models.layers import MoE


class Qwen3Moe(Qwen3, frozen=True, kw_only=True):
    aliases: ClassVar[dict[str, str]] = {"num_local_experts": "num_experts"}

    num_key_value_heads: Count | None = 4
    head_dim: Count | None = None
    intermediate_size: Size = 6144
    num_experts: Count = 128
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Size = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def moe(self, layer: int) -> MoE | None:
        if (layer + 1) % self.decoder_sparse_step or layer in (self.mlp_only_layers or ()):
            return None
        sizes = self.num_experts, self.num_experts_per_tok, self.moe_intermediate_size
        return self.experts(*sizes, normalize=self.norm_topk_prob)
