"""Mixtral: Llama with experts in every layer."""

from typing import ClassVar

from fn_parallel.models.config import Config, Experts
from fn_parallel.models.family import Count, Family, Size, refuse_window, with_experts


class Mixtral(Family, frozen=True, kw_only=True):
    moe_name: ClassVar[str] = "block_sparse_moe"
    expert_names: ClassVar[tuple[str, str, str]] = ("w1", "w3", "w2")

    num_key_value_heads: Count | None = 8
    intermediate_size: Size = 14336
    rms_norm_eps: float = 1e-5
    max_position_embeddings: int = 131072
    rope_theta: float = 1e6
    sliding_window: int | None = None
    num_local_experts: Count = 8
    num_experts: Count | None = None  # transformers takes either name
    num_experts_per_tok: Count = 2

    def decoder(self) -> Config:
        refuse_window(self.sliding_window)
        experts = Experts(
            count=self.num_experts or self.num_local_experts,
            top_k=self.num_experts_per_tok,
            width=self.intermediate_size,
            normalize=True,
            layers=frozenset(range(self.num_hidden_layers)),
        )
        return with_experts(super().decoder(), experts)
