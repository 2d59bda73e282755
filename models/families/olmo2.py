"""OLMo 2: Llama with its norms after each branch, and on all of a token's queries and keys."""

from dataclasses import replace
from typing import ClassVar

from fn_parallel.core.settings import Amount
from fn_parallel.models.families.llama_like import LlamaLike
from fn_parallel.models.layers import Attention, Block


class Olmo(LlamaLike, frozen=True, kw_only=True):
    """What it shares with OLMoE."""

    rms_norm_eps: Amount = 1e-5
    pad_token_id: int | None = 1
    attention_bias: bool = False

    def attention(self, layer: int) -> Attention:
        bias, norm = self.attention_bias, {"qk_norm": self.rms_norm_eps, "norm_all_heads": True}
        return replace(super().attention(layer), qkv_bias=bias, o_bias=bias, **norm)


class Olmo2(Olmo, frozen=True, kw_only=True):
    names: ClassVar[dict[str, str]] = Olmo.names | {
        r"(.*)\.attn_norm": r"\1.post_attention_layernorm.weight",
        r"(.*)\.mlp_norm": r"\1.post_feedforward_layernorm.weight",
    }

    def block(self, layer: int) -> Block:
        return replace(super().block(layer), norm_after=True)
