"""Phi-3 and Phi-4: Llama with some matrices stored as one, and perhaps LongRoPE."""

import math
from dataclasses import replace
from typing import Annotated, ClassVar

import msgspec

from fn_parallel.core.errors import InputError
from fn_parallel.core.settings import Amount, Fraction, Positive, blame, convert
from fn_parallel.models.decoder import Decoder
from fn_parallel.models.families.family import Size
from fn_parallel.models.families.llama_like import LlamaLike
from fn_parallel.models.layers import Attention, Block, Rotary
from fn_parallel.models.places import Place

LONG = "longrope", "su", "yarn"  # all one to this family


class LongRope(msgspec.Struct, frozen=True):
    """As it is within the original context. transformers changes it for a batch that is beyond."""

    short_factor: list[Positive]
    factor: Positive | None = None
    attention_factor: float | None = None


class Phi3(LlamaLike, frozen=True, kw_only=True):
    names: ClassVar[dict[str, str]] = {
        r"(.*)\.mlp\.gate": r"\1.mlp.gate_up_proj.weight:0/2",
        r"(.*)\.mlp\.up": r"\1.mlp.gate_up_proj.weight:1/2",
    } | LlamaLike.names
    has_partial_rope: ClassVar[bool] = True

    intermediate_size: Size = 8192
    rms_norm_eps: Amount = 1e-5
    max_position_embeddings: int = 4096
    original_max_position_embeddings: Annotated[int, msgspec.Meta(ge=2)] = 4096
    pad_token_id: int | None = 32000
    sliding_window: Size | None = None
    resid_pdrop: Fraction = 0.0

    def decoder(self) -> Decoder:
        most = self.original_max_position_embeddings if self._long_rope() else None
        return replace(super().decoder(), most_positions=most)

    def block(self, layer: int) -> Block:
        return replace(super().block(layer), dropout=self.resid_pdrop)

    def window(self, layer: int) -> int | None:
        return self.sliding_window

    def attention(self, layer: int) -> Attention:
        if not (long := self._long_rope()):
            return super().attention(layer)
        given = (self.rope_scaling or self.rope_parameters or {}) | {"rope_type": "default"}
        plain = msgspec.structs.replace(self, rope_scaling=given).attention(layer)
        assert plain.rotary
        if len(long.short_factor) != len(speeds := plain.rotary.frequencies):
            raise InputError(f"short_factor must have {len(speeds)} numbers, one for each pair.")
        context = self.original_max_position_embeddings
        stretch = max(1, long.factor or self.max_position_embeddings / context)
        gain = long.attention_factor or math.sqrt(1 + math.log(stretch, context))
        slowed = tuple(x / by for x, by in zip(speeds, long.short_factor, strict=True))
        return replace(plain, rotary=Rotary(slowed, gain))

    def place(self, path: str) -> Place:
        block, _, matrix = path.partition(".attn.")
        if matrix not in ("q", "k", "v"):
            return super().place(path)
        keys = self.num_key_value_heads or self.num_attention_heads
        name = f"{self.prefix}{block}.self_attn.qkv_proj.weight"
        return Place.among(name, [self.num_attention_heads, keys, keys], "qkv".index(matrix))

    def _long_rope(self) -> LongRope | None:
        given = self.rope_scaling or self.rope_parameters or {}
        with blame("rope_scaling" if self.rope_scaling else "rope_parameters"):
            is_long = given.get("rope_type", given.get("type")) in LONG
            return convert(given, LongRope) if is_long else None
