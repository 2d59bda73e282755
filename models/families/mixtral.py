"""Mixtral: Llama with experts in every layer."""

from typing import ClassVar

from fn_parallel.models.config import Config, Experts
from fn_parallel.models.families.family import Count, Rotary, Size, with_experts


class Mixtral(Rotary, frozen=True, kw_only=True):
    aliases: ClassVar[dict[str, str]] = {"num_experts": "num_local_experts"}
    names: ClassVar[dict[str, str]] = {
        path: name.replace(".mlp.", ".block_sparse_moe.") for path, name in Rotary.names.items()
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

    def decoder(self) -> Config:
        experts = Experts(
            count=self.num_local_experts,
            top_k=self.num_experts_per_tok,
            width=self.intermediate_size,
            normalize=True,
            layers=frozenset(range(self.num_hidden_layers)),
        )
        return with_experts(super().decoder(), experts)
