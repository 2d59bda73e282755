"""MiniMax-M2: Mixtral with sigmoid scores, a selection bias, and norms on all queries and keys."""

from dataclasses import replace
from typing import Any, ClassVar, Literal

import msgspec

from fn_parallel.core.errors import InputError
from fn_parallel.models.families.family import Count, Size
from fn_parallel.models.families.mixtral import Mixtral
from fn_parallel.models.families.rope import Rope
from fn_parallel.models.layers import Attention, MoE


class MiniMaxM2(Mixtral, frozen=True, kw_only=True):
    names: ClassVar[dict[str, str]] = Mixtral.names | {
        r"(.*)\.moe\.selection_bias": r"\1.block_sparse_moe.e_score_correction_bias"
    }
    has_partial_rope: ClassVar[bool] = True

    head_dim: Count | None = 128
    intermediate_size: Size = 1536
    rms_norm_eps: float = 1e-6
    max_position_embeddings: int = 196608
    rope_theta: float = 5e6
    num_local_experts: Count = 256
    num_experts_per_tok: Count = 8
    # The makers' own code reads these, and transformers does not.
    rotary_dim: Count | None = None
    sliding_window: None = None
    scoring_func: Literal["sigmoid"] = "sigmoid"
    qk_norm_type: Literal["per_layer"] = "per_layer"

    def attention(self, layer: int) -> Attention:
        plain = super().attention(layer)
        if self.rotary_dim not in (None, 2 * len(plain.rotary.frequencies)):
            raise InputError("rotary_dim and partial_rotary_factor disagree. Remove one.")
        return replace(plain, qk_norm=self.rms_norm_eps, norm_all_heads=True)

    def rope(self) -> Rope:
        rope, size = super().rope(), self.head_dim or self.hidden_size // self.num_attention_heads
        if rope.partial_rotary_factor or not self.rotary_dim:
            return rope
        return msgspec.structs.replace(rope, partial_rotary_factor=self.rotary_dim / size)

    def exported(self, config: dict[str, Any]) -> dict[str, Any]:
        """With the share of a head that turns, in the form that transformers reads."""
        share = (
            {"partial_rotary_factor": self.rope().partial_rotary_factor} if self.rotary_dim else {}
        )
        return super().exported(config) | share

    def moe(self, layer: int) -> MoE:
        sizes = self.num_local_experts, self.num_experts_per_tok, self.intermediate_size
        return self.experts(*sizes, sigmoid=True, selection_bias=True)
