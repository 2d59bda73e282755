"""The text models of Qwen3.5: Qwen3-Next, with the delta rule's projections stored apart.

Its RoPE has sections for an image's rows and columns, which for text all turn alike.
"""

from typing import ClassVar, Literal

from fn_parallel.models.families.family import Count, Size, Whole
from fn_parallel.models.families.qwen3_next import Qwen3Next
from fn_parallel.models.layers import MoE
from fn_parallel.models.places import Place


class Qwen3_5Moe(Qwen3Next, frozen=True, kw_only=True):
    fuses_experts: ClassVar[bool] = True

    num_experts: Whole = 256
    num_experts_per_tok: Count = 8
    # transformers reads none of these.
    norm_topk_prob: Literal[True] = True
    decoder_sparse_step: Literal[1] = 1
    mlp_only_layers: tuple[()] | None = None  # type: ignore[assignment]
    attn_output_gate: Literal[True] = True

    def projection(self, stem: str, leaf: str) -> Place:
        if leaf in "zba":
            return Place(f"{stem}{leaf}.weight")
        return Place.among(f"{stem}qkv.weight", self.sizes()[:3], "qkv".index(leaf))


class Qwen3_5(Qwen3_5Moe, frozen=True, kw_only=True):
    num_key_value_heads: Count | None = 4
    intermediate_size: Size = 12288

    def moe(self, layer: int) -> MoE | None:
        return None
