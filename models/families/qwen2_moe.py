"""Qwen2-MoE: Qwen2 with experts, beside a shared one that each token has its own weight for."""

from dataclasses import replace
from typing import Annotated, ClassVar

import msgspec

from fn_parallel.models.families.family import Count, Size
from fn_parallel.models.families.qwen2 import Qwen2
from fn_parallel.models.layers import Attention, MoE


class Qwen2Moe(Qwen2, frozen=True, kw_only=True):
    names: ClassVar[dict[str, str]] = Qwen2.names | {
        r"(.*)\.moe\.shared\.(\w+)": r"\1.mlp.shared_expert.\2_proj.weight",
        r"(.*)\.moe\.shared_router": r"\1.mlp.shared_expert_gate.weight",
    }

    num_key_value_heads: Count | None = 16
    intermediate_size: Size = 5632
    sliding_window: Annotated[int, msgspec.Meta(ge=0)] | None = 4096  # 0 is none
    qkv_bias: bool = True
    num_experts: Count = 60
    num_experts_per_tok: Count = 4
    moe_intermediate_size: Size = 1408
    shared_expert_intermediate_size: Size = 5632
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None

    def window(self, layer: int) -> int | None:
        slides = self.slides(layer, layer % 2 == 0 and layer < self.max_window_layers)
        return (self.use_sliding_window and slides and self.sliding_window) or None

    def attention(self, layer: int) -> Attention:
        return replace(super().attention(layer), qkv_bias=self.qkv_bias)

    def moe(self, layer: int) -> MoE | None:
        if (layer + 1) % self.decoder_sparse_step or layer in (self.mlp_only_layers or ()):
            return None
        sizes = self.num_experts, self.num_experts_per_tok, self.moe_intermediate_size
        shared = self.mlp(self.shared_expert_intermediate_size)
        routed = self.experts(*sizes, normalize=self.norm_topk_prob)
        return replace(routed, shared=shared, gated_shared=True)
