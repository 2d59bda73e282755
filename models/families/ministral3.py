"""Ministral 3: Mistral with YaRN, whose queries grow beyond its first context."""

from dataclasses import replace

import msgspec

from fn_parallel.core.settings import Amount, blame, convert
from fn_parallel.models.families.family import Count, Size
from fn_parallel.models.families.mistral import Mistral
from fn_parallel.models.layers import Attention

YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
YARN |= {"original_max_position_embeddings": 16384, "llama_4_scaling_beta": 0.1}


class Sharpening(msgspec.Struct, frozen=True):
    llama_4_scaling_beta: Amount
    original_max_position_embeddings: Size


class Ministral3(Mistral, frozen=True, kw_only=True):
    head_dim: Count | None = 128
    rms_norm_eps: Amount = 1e-5
    max_position_embeddings: int = 262144
    pad_token_id: int | None = 11
    sliding_window: Size | None = None

    def attention(self, layer: int) -> Attention:
        if not (given := self.rope_scaling or self.rope_parameters):
            return msgspec.structs.replace(self, rope_parameters=YARN).attention(layer)
        with blame("rope_parameters"):
            sharpening = msgspec.structs.astuple(convert(given, Sharpening))
        return replace(super().attention(layer), sharpening=sharpening)
