"""The first DeepSeek MoE: Llama with routed and shared experts after some dense layers."""

from dataclasses import replace
from typing import ClassVar, Literal

from fn_parallel.core.errors import InputError
from fn_parallel.core.settings import Amount, Positive
from fn_parallel.models.config import Config, Experts, Routers
from fn_parallel.models.families.family import Count, Rotary, Size, Whole, with_experts


class Deepseek(Rotary, frozen=True, kw_only=True):
    names: ClassVar[dict[str, str]] = Rotary.names | {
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

    def decoder(self) -> Config:
        bias = self.attention_bias
        config = replace(super().decoder(), qkv_bias=bias, o_bias=bias)
        sparse = range(self.first_k_dense_replace, self.num_hidden_layers)
        layers = frozenset(i for i in sparse if i % self.moe_layer_freq == 0)
        if not (self.n_routed_experts and layers):
            return config
        if not self.num_experts_per_tok:
            raise InputError("num_experts_per_tok is missing: how many experts does a token use?")
        experts = Experts(
            count=self.n_routed_experts,
            top_k=self.num_experts_per_tok,
            width=self.moe_intermediate_size,
            normalize=bool(self.norm_topk_prob),
            layers=layers,
            gain=self.routed_scaling_factor,
            shared_width=self.moe_intermediate_size * (self.n_shared_experts or 0),
        )
        return with_experts(config, self.routing(experts))

    def routers(self, experts: Experts) -> Routers:
        """transformers adds no auxiliary loss to these. The config's is already on our scale."""
        return Routers(0.0, self.aux_loss_alpha or Routers.usual, experts.selection_bias)

    def routing(self, experts: Experts) -> Experts:
        """How the generations differ in choosing and weighing experts."""
        if experts.gain != 1:
            raise InputError("routed_scaling_factor came with deepseek_v2. Here it must be 1.")
        return replace(experts, normalize=experts.normalize and experts.top_k > 1)
