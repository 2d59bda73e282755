"""Gemma 3's text model: mostly sliding layers, a norm on both sides of each branch, and GeGLU."""

from dataclasses import replace
from typing import Any, ClassVar, Literal

import msgspec

from fn_parallel.core.errors import InputError
from fn_parallel.core.settings import Positive
from fn_parallel.models.decoder import Decoder
from fn_parallel.models.families.family import Count, Size
from fn_parallel.models.families.llama_like import LlamaLike
from fn_parallel.models.layers import MLP, Attention, Block, Layer, OffsetNorm, Rotary

KINDS = "full_attention", "sliding_attention"


class Gemma(LlamaLike, frozen=True, kw_only=True):
    """What it shares with Gemma 4."""

    names: ClassVar[dict[str, str]] = LlamaLike.names | {
        r"(.*)\.attn_out_norm": r"\1.post_attention_layernorm.weight",
        r"(.*)\.mlp_norm": r"\1.pre_feedforward_layernorm.weight",
        r"(.*)\.mlp_out_norm": r"\1.post_feedforward_layernorm.weight",
    }

    hidden_size: Size = 2304
    num_attention_heads: Count = 8
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    intermediate_size: Size = 9216
    hidden_act: Any = None  # which transformers does not read
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    max_position_embeddings: int = 131072
    pad_token_id: int | None = 0
    tie_word_embeddings: bool = True
    attention_bias: bool = False
    sliding_window: Size | None = 4096
    sliding_window_pattern: Count = 6
    final_logit_softcapping: Positive | None = None

    def decoder(self) -> Decoder:
        gain, cap = self.hidden_size**0.5, self.final_logit_softcapping
        return replace(super().decoder(), embedding_gain=gain, logit_cap=cap)

    def window(self, layer: int) -> int | None:
        slides = self.slides(layer, (layer + 1) % self.sliding_window_pattern > 0)
        return self.sliding_window if slides else None

    def mlp(self, inner: int) -> MLP:
        return replace(super().mlp(inner), activation="geglu")

    def rotary(self, layer: int, size: int) -> Rotary:
        by_kind = self.rope_parameters or {}
        if by_kind.keys() - set(KINDS) or not all(
            isinstance(x, dict | None) for x in by_kind.values()
        ):
            raise InputError(f"rope_parameters must have the settings of {' and '.join(KINDS)}.")
        slides = bool(self.window(layer))
        given = self.rope_for(slides, by_kind.get(KINDS[slides]) or {})
        return (
            msgspec.structs.replace(self, rope_scaling=None, rope_parameters=given)
            .rope()
            .rotary(size)
        )

    def rope_for(self, slides: bool, given: dict[str, Any]) -> dict[str, Any]:
        raise NotImplementedError


class Gemma3(Gemma, frozen=True, kw_only=True):
    vocab_size: Size = 262208
    num_hidden_layers: Count = 26
    query_pre_attn_scalar: Positive = 256
    rope_theta: float = 1e6
    rope_local_base_freq: float = 1e4
    attn_logit_softcapping: None = None
    use_bidirectional_attention: Literal[False] | None = False

    def decoder(self) -> Decoder:
        if self.beside and self.final_logit_softcapping:
            raise InputError(
                "transformers ignores final_logit_softcapping beside a tower. Remove it."
            )
        return super().decoder()

    def block(self, layer: int) -> Block:
        norms = dict.fromkeys(["attn_out_norm", "mlp_out_norm"], self.norm())
        return replace(super().block(layer), out_norms=norms)

    def norm(self) -> Layer:
        return OffsetNorm(self.hidden_size, self.rms_norm_eps)

    def attention(self, layer: int) -> Attention:
        plain, bias = super().attention(layer), self.attention_bias
        gain = (plain.head_size / self.query_pre_attn_scalar) ** 0.5
        norms = {"qk_norm": self.rms_norm_eps, "offset_norms": True}
        return replace(plain, score_gain=gain, qkv_bias=bias, o_bias=bias, **norms)

    def rope_for(self, slides: bool, given: dict[str, Any]) -> dict[str, Any]:
        if (self.rope_scaling or {}).keys() & {"type", "rope_type"} == {"type"}:
            raise InputError(
                'transformers ignores "type" in Gemma\'s rope_scaling. Use "rope_type".'
            )
        if slides:
            return {"rope_theta": self.rope_local_base_freq} | given
        return given | (self.rope_scaling or {})
