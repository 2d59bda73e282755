"""Mixtral: Llama with experts in every layer."""

from typing import ClassVar

from fn_parallel.models.families.family import Count, Size
from fn_parallel.models.families.llama_like import LlamaLike
from fn_parallel.models.layers import MoE


class Mixtral(LlamaLike, frozen=True, kw_only=True):
    aliases: ClassVar[dict[str, str]] = {"num_experts": "num_local_experts"}
    names: ClassVar[dict[str, str]] = {
        path: name.replace(".mlp.", ".block_sparse_moe.") for path, name in LlamaLike.names.items()
    }
    expert_names: ClassVar[tuple[str, str, str]] = ("w1", "w3", "w2")

    num_key_value_heads: Count | None = 8
    intermediate_size: Size = 14336
    rms_norm_eps: float = 1e-5
    max_position_embeddings: int = 131072
    rope_theta: float = 1e6
    sliding_window: Size | None = None
    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2

    def window(self, layer: int) -> int | None:
        return self.sliding_window

    def moe(self, layer: int) -> MoE:
        return self.experts(
            self.num_local_experts, self.num_experts_per_tok, self.intermediate_size
        )
