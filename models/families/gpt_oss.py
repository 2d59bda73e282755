"""gpt-oss: attention sinks, a window in every other layer, and clamped experts with biases."""

from dataclasses import replace
from typing import Annotated, ClassVar

import msgspec

from fn_parallel.core.settings import Amount
from fn_parallel.models.families.family import Count, Mxfp4, Size
from fn_parallel.models.families.llama_like import LlamaLike
from fn_parallel.models.families.rope import Rope
from fn_parallel.models.layers import Attention, MoE
from fn_parallel.models.places import Place

YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


class GptOss(LlamaLike, frozen=True, kw_only=True):
    aliases: ClassVar[dict[str, str]] = {"num_experts": "num_local_experts"}
    names: ClassVar[dict[str, str]] = {
        r"(.*)\.attn\.sinks": r"\1.self_attn.sinks",
        r"(.*)\.moe\.router": r"\1.mlp.router.weight",
        r"(.*)\.moe\.router_bias": r"\1.mlp.router.bias",
        r"(.*)\.moe\.experts\.gate(_bias|)": r"\1.mlp.experts.gate_up_proj\2:0/2",
        r"(.*)\.moe\.experts\.up(_bias|)": r"\1.mlp.experts.gate_up_proj\2:1/2",
        r"(.*)\.moe\.experts\.down(_bias|)": r"\1.mlp.experts.down_proj\2",
    } | {pattern: name for pattern, name in LlamaLike.names.items() if "moe" not in pattern}

    quantization_config: Mxfp4 | None = None  # type: ignore[assignment]
    num_key_value_heads: Count | None = 8
    head_dim: Count | None = 64
    intermediate_size: Size = 2880
    rms_norm_eps: Amount = 1e-5
    max_position_embeddings: int = 131072
    rope_theta: float = 150_000.0
    attention_bias: bool = True
    sliding_window: Size | None = 128
    num_local_experts: Count = 128
    num_experts_per_tok: Count = 4
    swiglu_limit: Annotated[float, msgspec.Meta(ge=7, le=7)] = 7.0  # which transformers assumes

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.slides(layer, layer % 2 == 0) else None

    def attention(self, layer: int) -> Attention:
        bias = self.attention_bias
        return replace(super().attention(layer), sinks=True, qkv_bias=bias, o_bias=bias)

    def moe(self, layer: int) -> MoE:
        sizes = self.num_local_experts, self.num_experts_per_tok, self.intermediate_size
        return replace(self.experts(*sizes, bias=True), activation="clamped", bias=True)

    def rope(self) -> Rope:
        given = self.rope_scaling or self.rope_parameters
        return super().rope() if given else msgspec.structs.replace(self, rope_scaling=YARN).rope()

    def place(self, path: str) -> Place:
        place = super().place(path)
        if ".experts." not in path:
            return place
        # The gate's outputs and the other's take turns.
        place = place._replace(groups=self.intermediate_size if place.parts > 1 else 1)
        return (
            place._replace(axis=-1) if path.endswith("_bias") else place._replace(transposed=True)
        )
