"""GLM-4.5 to 4.7: DeepSeek-V3's experts, with plain attention and RoPE on half of each head."""

from dataclasses import replace
from typing import Any, ClassVar

from fn_parallel.core.settings import Amount, Positive
from fn_parallel.models.families.deepseek_v3 import DeepseekV3
from fn_parallel.models.families.family import Count, Size, Whole
from fn_parallel.models.families.llama_like import LlamaLike


class Glm4Moe(DeepseekV3, frozen=True, kw_only=True):
    has_partial_rope: ClassVar[bool] = True

    num_key_value_heads: Count | None = 8
    intermediate_size: Size = 10944
    rms_norm_eps: Amount = 1e-5
    max_position_embeddings: int = 131072
    partial_rotary_factor: float | None = 0.5
    use_qk_norm: bool = False
    q_lora_rank: None = None
    n_routed_experts: Count = 128
    moe_intermediate_size: Size = 1408
    first_k_dense_replace: Whole = 1
    routed_scaling_factor: Positive = 1.0
    n_group: Count | None = 1
    topk_group: Count | None = 1

    def attention(self, layer: int) -> Any:
        eps = self.rms_norm_eps if self.use_qk_norm else None
        return replace(LlamaLike.attention(self, layer), qk_norm=eps, qkv_bias=self.attention_bias)

    def exported(self, config: dict[str, Any]) -> dict[str, Any]:
        heads = self.num_key_value_heads or self.num_attention_heads
        return super().exported(config) | {"num_key_value_heads": heads}
