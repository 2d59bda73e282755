"""DeepSeek-V2: latent attention, and a limit on the groups of experts that a token may use."""

from dataclasses import replace
from typing import Any, ClassVar, Literal

from fn_parallel.core.errors import InputError
from fn_parallel.models.families.deepseek import Deepseek
from fn_parallel.models.families.family import Count, Size, Whole
from fn_parallel.models.layers import MLP, LatentAttention, MoE
from fn_parallel.models.places import Place

LATENT_NAMES = {
    r"(.*)\.attn\.kv": r"\1.self_attn.kv_b_proj.weight",
    r"(.*)\.attn\.kv_latent": r"\1.self_attn.kv_a_proj_with_mqa.weight",
    r"(.*)\.attn\.kv_latent_bias": r"\1.self_attn.kv_a_proj_with_mqa.bias",
    r"(.*)\.attn\.q_latent": r"\1.self_attn.q_a_proj.weight",
    r"(.*)\.attn\.q_latent_bias": r"\1.self_attn.q_a_proj.bias",
    r"(.*)\.attn\.(\w+)_latent_norm": r"\1.self_attn.\2_a_layernorm.weight",
}


class DeepseekV2(Deepseek, frozen=True, kw_only=True):
    aliases: ClassVar[dict[str, str]] = {"num_experts": "n_routed_experts"}
    names: ClassVar[dict[str, str]] = Deepseek.names | LATENT_NAMES

    q_lora_rank: Size | None = 1536
    kv_lora_rank: Size = 512
    qk_nope_head_dim: Whole = 128
    qk_rope_head_dim: Count = 64
    v_head_dim: Count = 128
    rope_interleave: bool | None = True
    mlp_bias: bool = False
    n_routed_experts: Count = 64
    n_shared_experts: Whole | None = 2
    moe_layer_freq: Literal[1] = 1  # transformers could not load an export with any other
    topk_method: Literal["greedy", "group_limited_greedy"] = "greedy"  # type: ignore[assignment]
    n_group: Count | None = None
    topk_group: Count | None = None

    def attention(self, layer: int) -> LatentAttention:
        if self.qk_rope_head_dim % 2:
            raise InputError(f"qk_rope_head_dim must be even, not {self.qk_rope_head_dim}.")
        return LatentAttention(
            width=self.hidden_size,
            heads=self.num_attention_heads,
            q_rank=self.q_lora_rank,
            kv_rank=self.kv_lora_rank,
            plain_size=self.qk_nope_head_dim,
            value_size=self.v_head_dim,
            rotary=self.rope().rotary(self.qk_rope_head_dim),
            interleaved=self.interleaves(),
            score_gain=self.rope().score_gain(),
            dropout=self.attention_dropout or 0.0,
            qkv_bias=self.attention_bias,
            o_bias=self.attention_bias,
            std=self.initializer_range,
        )

    def mlp(self, inner: int) -> MLP:
        return replace(super().mlp(inner), bias=self.mlp_bias)

    def moe(self, layer: int) -> MoE | None:
        if (found := super().moe(layer)) and self.mlp_bias and not self.n_shared_experts:
            raise InputError("mlp_bias needs n_shared_experts of 1 or more.")
        return found

    def interleaves(self) -> bool:
        if not self.rope_interleave:
            raise InputError("rope_interleave can be false only in a deepseek_v3 model.")
        return True

    def routing(self, experts: int, top_k: int) -> dict[str, Any]:
        groups = None if self.topk_method == "greedy" else self.groups(experts, top_k, 1)
        return {"normalize": False, "groups": groups}

    def groups(self, experts: int, top_k: int, scored: int) -> tuple[int, int] | None:
        """The limit on groups, each of which counts as its best `scored` experts."""
        count, kept = self.n_group, self.topk_group
        if not count or not kept or kept > count:
            raise InputError(f"topk_group ({kept}) must be from 1 to n_group ({count}).")
        size, rest = divmod(experts, count)
        if rest or size < scored:
            raise InputError(
                f"n_group ({count}) must divide the {experts} experts into equal groups "
                f"of at least {scored}."
            )
        if top_k > kept * size:
            raise InputError(
                f"num_experts_per_tok is {top_k}, but topk_group ({kept}) leaves a token "
                f"only {kept * size} experts."
            )
        return (count, kept) if kept < count else None

    def place(self, path: str) -> Place:
        name = super().place(path).name
        return Place(name.replace(".q_proj.", ".q_b_proj.") if self.q_lora_rank else name)

    def notes(self) -> list[str]:
        unused = "the config's norm_topk_prob is not used, as in transformers' deepseek_v2."
        return super().notes() + [unused] * (
            self.scoring_func == "softmax" and bool(self.norm_topk_prob)
        )

    def exported(self, config: dict[str, Any]) -> dict[str, Any]:
        return super().exported(config) | {
            "num_key_value_heads": self.num_attention_heads,
            "n_shared_experts": self.n_shared_experts or 0,
        }
