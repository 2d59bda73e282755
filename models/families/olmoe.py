"""OLMoE: OLMo 2's attention in Llama's block, with experts in every layer."""

from typing import ClassVar

from fn_parallel.core.settings import Amount
from fn_parallel.models.families.family import Count, Size
from fn_parallel.models.families.olmo2 import Olmo
from fn_parallel.models.layers import MoE


class Olmoe(Olmo, frozen=True, kw_only=True):
    aliases: ClassVar[dict[str, str]] = {"num_local_experts": "num_experts"}

    intermediate_size: Size = 2048
    max_position_embeddings: int = 4096
    clip_qkv: None = None
    num_experts: Count = 64
    num_experts_per_tok: Count = 8
    norm_topk_prob: bool = False
    router_aux_loss_coef: Amount | None = 0.01

    def moe(self, layer: int) -> MoE:
        sizes = self.num_experts, self.num_experts_per_tok, self.intermediate_size
        return self.experts(*sizes, normalize=self.norm_topk_prob)
