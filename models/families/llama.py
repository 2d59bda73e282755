"""Llama, and the many models that share its config, such as SmolLM2."""

from dataclasses import replace

from fn_parallel.models.config import Config
from fn_parallel.models.families.family import Rotary


class Llama(Rotary, frozen=True, kw_only=True):
    attention_bias: bool = False
    mlp_bias: bool = False

    def decoder(self) -> Config:
        return replace(
            super().decoder(),
            qkv_bias=self.attention_bias,
            o_bias=self.attention_bias,
            mlp_bias=self.mlp_bias,
        )
