"""The first DeepSeek MoE: Llama with routed and shared experts after some dense layers."""

from dataclasses import replace
from typing import Any, ClassVar, Literal

from fn_parallel.core.errors import InputError
from fn_parallel.core.settings import Amount, Positive
from fn_parallel.models.balancing import Routers
from fn_parallel.models.families.family import Count, Size, Whole
from fn_parallel.models.families.llama_like import LlamaLike
from fn_parallel.models.layers import MoE


class Deepseek(LlamaLike, frozen=True, kw_only=True):
    names: ClassVar[dict[str, str]] = LlamaLike.names | {
        r"(.*)\.moe\.shared\.(\w+)_bias": r"\1.mlp.shared_experts.\2_proj.bias",
        r"(.*)\.moe\.shared\.(\w+)": r"\1.mlp.shared_experts.\2_proj.weight",
    }

    num_key_value_heads: Count | None = 32
    attention_bias: bool = False
    n_routed_experts: Count | None = None
    n_shared_experts: Whole | None = None
    num_experts_per_tok: Count | None = None
    moe_intermediate_size: Size = 1407
    first_k_dense_replace: Whole = 0
    moe_layer_freq: Count = 1
    norm_topk_prob: bool | None = False
    routed_scaling_factor: Positive = 1.0
    scoring_func: Literal["softmax"] = "softmax"
    topk_method: Literal["greedy"] = "greedy"
    aux_loss_alpha: Amount | None = None

    def attention(self, layer: int) -> Any:
        bias = self.attention_bias
        return replace(super().attention(layer), qkv_bias=bias, o_bias=bias)

    def moe(self, layer: int) -> MoE | None:
        is_dense = layer < self.first_k_dense_replace or layer % self.moe_layer_freq
        if is_dense or not (count := self.n_routed_experts):
            return None
        if not (top_k := self.num_experts_per_tok):
            raise InputError("num_experts_per_tok is missing: how many experts does a token use?")
        inner, gain = self.moe_intermediate_size, self.routed_scaling_factor
        routed = self.experts(count, top_k, inner, gain=gain, **self.routing(count, top_k))
        shared = self.mlp(inner * self.n_shared_experts) if self.n_shared_experts else None
        return replace(routed, shared=shared)

    def routing(self, experts: int, top_k: int) -> dict[str, Any]:
        """The fields of `Router` in which the generations differ."""
        if self.routed_scaling_factor != 1:
            raise InputError("routed_scaling_factor came with deepseek_v2. Here it must be 1.")
        return {"normalize": bool(self.norm_topk_prob) and top_k > 1}

    def routers(self, layers: int) -> Routers:
        """transformers adds no auxiliary loss to these. The config's is already on our scale."""
        return Routers(0.0, self.aux_loss_alpha or Routers.usual)
