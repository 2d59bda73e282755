"""Gemma 4's text model: wider heads in its full layers, and perhaps experts beside each MLP.

The small ones give each layer an embedding of its own, and their last layers have no keys.
"""

import re
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal

import msgspec
import torch
import torch.nn.functional as F
from torch import Tensor

from fn_parallel import Dim, InputError, gather, ops
from fn_parallel.models.balancing import Routers
from fn_parallel.models.decoder import Decoder, Params
from fn_parallel.models.families.family import Count, Size, Whole
from fn_parallel.models.families.gemma3 import Gemma
from fn_parallel.models.layers import Context, Layer, MoE
from fn_parallel.models.layers.gemma4 import Gemma4Attention, Gemma4Block, Gemma4Router
from fn_parallel.models.layers.leaves import matrix, ones
from fn_parallel.models.layers.norms import wide_norm

FULL_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}


class Heads(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """In which a layer differs from the config."""

    head_dim: Count | None = None
    num_key_value_heads: Count | None = None


@dataclass(frozen=True, kw_only=True)
class Gemma4Decoder(Decoder):
    """It starts the stream that `Gemma4Block` describes."""

    keys: int  # the stream's features for keys and values
    inputs: int  # and for the layers' inputs
    input_size: int
    eps: float

    @property
    def stream(self) -> int:
        return self.width + self.keys + self.inputs

    @property
    def params(self) -> Params:
        if not self.inputs:
            return super().params
        inputs = {
            "embed": matrix(self.std, Dim("vocab", self.vocab), self.inputs),
            "up": matrix(self.std, self.inputs, self.width),
            "norm": ones(self.input_size),
        }
        return {"inputs": inputs} | super().params

    def embed(self, p: Params, tokens_T: Tensor, at: Context) -> Tensor:
        x_TD = super().embed(p, tokens_T, at)
        stream_TD = F.pad(x_TD, (0, self.keys))
        if not self.inputs:
            return stream_TD
        own, size = gather(p["inputs"]), self.input_size
        found_TI = ops.embedding(tokens_T, own["embed"], self.padding_token, at.axes)
        made_TI = (ops.linear(x_TD, own["up"]) * self.width**-0.5).unflatten(
            1, (self.inputs // size, size)
        )
        made_TI = wide_norm(made_TI, own["norm"].local, self.eps).flatten(1).to(x_TD.dtype)
        return torch.cat(
            [stream_TD, (made_TI + found_TI * x_TD.new_full((), size**0.5)) * 0.5**0.5], 1
        )


class Gemma4(Gemma, frozen=True, kw_only=True):
    names: ClassVar[dict[str, str]] = {
        r"inputs\.embed": r"embed_tokens_per_layer.weight",
        r"inputs\.up": r"per_layer_model_projection.weight",
        r"inputs\.norm": r"per_layer_projection_norm.weight",
        r"(.*)\.input_gate": r"\1.per_layer_input_gate.weight",
        r"(.*)\.input_down": r"\1.per_layer_projection.weight",
        r"(.*)\.input_out_norm": r"\1.post_per_layer_input_norm.weight",
        r"(.*)\.gain": r"\1.layer_scalar",
        r"(.*)\.dense_out_norm": r"\1.post_feedforward_layernorm_1.weight",
        r"(.*)\.moe_out_norm": r"\1.post_feedforward_layernorm_2.weight",
        r"(.*)\.moe\.norm": r"\1.pre_feedforward_layernorm_2.weight",
        r"(.*)\.moe\.router": r"\1.router.proj.weight",
        r"(.*)\.moe\.router_norm": r"\1.router.scale",
        r"(.*)\.moe\.gains": r"\1.router.per_expert_scale",
        r"(.*)\.moe\.experts\.\w+": r"\1.experts",
    } | {pattern: name for pattern, name in Gemma.names.items() if "moe" not in pattern}
    has_partial_rope: ClassVar[bool] = True
    fuses_experts: ClassVar[bool] = True

    vocab_size: Size = 262144
    num_hidden_layers: Count = 30
    sliding_window: Size | None = 512
    rope_scaling: None = None
    use_bidirectional_attention: Literal["vision"] | None = None
    global_head_dim: Count = 512
    num_global_key_value_heads: Count | None = None
    per_layer_config: dict[Annotated[str, msgspec.Meta(pattern=r"^\d+$")], Heads] | None = None
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Whole = 0
    use_double_wide_mlp: bool = False
    vocab_size_per_layer_input: Size = 262144
    hidden_size_per_layer_input: Whole | None = 256
    enable_moe_block: bool = False
    num_experts: Count | None = None
    top_k_experts: Count | None = None
    moe_intermediate_size: Size | None = None

    def decoder(self) -> Decoder:
        size, (_, sliding, full, inputs) = self.hidden_size_per_layer_input or 0, self._stream()
        if size and self.vocab_size_per_layer_input != self.vocab_size:
            raise InputError("vocab_size_per_layer_input must be the vocab_size.")
        own: dict[str, Any] = {
            "keys": sliding + full,
            "inputs": inputs,
            "input_size": size,
            "eps": self.rms_norm_eps,
        }
        return Gemma4Decoder(**vars(super().decoder()) | own)

    def block(self, layer: int) -> Any:
        attention, size = self.attention(layer), self.hidden_size_per_layer_input or 0
        mlp = self.mlp(
            self.intermediate_size * (1 + (self.use_double_wide_mlp and attention.borrows))
        )
        norms = ["attn_norm", "attn_out_norm", "mlp_norm", "mlp_out_norm"]
        norms += ["dense_out_norm", "moe_out_norm"] * self.enable_moe_block
        parts: dict[str, Layer] = {"attn": attention, "mlp": mlp}
        parts |= {"moe": moe} if (moe := self.moe(layer)) else {}
        parts |= dict.fromkeys(norms + ["input_out_norm"] * bool(size), self.norm())
        shared = 1 + (not self.window(layer)) if attention.shares else None
        return Gemma4Block(
            parts=parts,
            stream=self._stream(),
            shared=shared,
            input_size=size,
            std=self.initializer_range,
        )

    def window(self, layer: int) -> int | None:
        return None if layer + 1 == self.num_hidden_layers else super().window(layer)

    def attention(self, layer: int) -> Gemma4Attention:
        (heads, size), lenders = self._heads(layer), self._lenders()
        sized = msgspec.structs.replace(self, head_dim=size, num_key_value_heads=heads)
        borrows = layer >= self.num_hidden_layers - self.num_kv_shared_layers
        own = {"qk_norm": self.rms_norm_eps, "score_gain": size**0.5}
        own |= dict.fromkeys(["qkv_bias", "o_bias"], self.attention_bias)
        return Gemma4Attention(
            **vars(Gemma.attention(sized, layer)) | own,
            values_are_keys=self.attention_k_eq_v and not self.window(layer),
            shares=borrows or layer in lenders.values(),
            borrows=borrows,
        )

    def moe(self, layer: int) -> MoE | None:
        if not self.enable_moe_block:
            return None
        if not (self.num_experts and self.top_k_experts and self.moe_intermediate_size):
            raise InputError(
                "enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size."
            )
        routed = self.experts(self.num_experts, self.top_k_experts, self.moe_intermediate_size)
        router = Gemma4Router(**vars(routed.router), eps=self.rms_norm_eps)
        return replace(routed, router=router, activation="geglu", norm=self.norm())

    def routers(self, layers: int) -> Routers:
        """transformers adds no auxiliary loss to it."""
        return Routers(0.0)

    def rope_for(self, slides: bool, given: dict[str, Any]) -> dict[str, Any]:
        share = given.get("partial_rotary_factor", self.partial_rotary_factor or 1)
        if share != 1 and given.get("rope_type") != "proportional":
            raise InputError('a partial_rotary_factor needs the rope_type "proportional".')
        return given or ({} if slides else FULL_ROPE)

    def carries(self, tensor: str) -> bool:
        """The makers' files have keys and values for the layers that borrow theirs."""
        found = re.search(r"layers\.(\d+)\.self_attn\.[kv]_", tensor)
        first = self.num_hidden_layers - self.num_kv_shared_layers
        return bool(found and first <= int(found[1]) < self.num_hidden_layers) or super().carries(
            tensor
        )

    def _heads(self, layer: int) -> tuple[int, int]:
        """How many key heads a layer has, and their size."""
        if self.per_layer_config is not None:
            own = {int(i): x for i, x in self.per_layer_config.items()}.get(layer, Heads())
        elif self.window(layer):
            own = Heads()
        else:
            own = Heads(
                self.global_head_dim,
                self.num_global_key_value_heads if self.attention_k_eq_v else None,
            )
        heads = own.num_key_value_heads or self.num_key_value_heads or self.num_attention_heads
        return heads, own.head_dim or self.head_dim or self.hidden_size // self.num_attention_heads

    def _lenders(self) -> dict[bool, int]:
        """By whether they slide: the layers whose keys and values later ones borrow."""
        first = max(0, self.num_hidden_layers - self.num_kv_shared_layers)
        last = {bool(self.window(i)): i for i in range(first)}
        borrowers = {i: bool(self.window(i)) for i in range(first, self.num_hidden_layers)}
        for i, slides in borrowers.items():
            if slides not in last or self._heads(i) != self._heads(last[slides]):
                raise InputError(
                    f"by num_kv_shared_layers, layer {i} has no like layer to borrow from."
                )
        return {slides: last[slides] for slides in borrowers.values()}

    def _stream(self) -> tuple[int, int, int, int]:
        sizes = {slides: self._heads(layer) for slides, layer in self._lenders().items()}
        sliding, full = (
            2 * heads * size for heads, size in (sizes.get(x, (0, 0)) for x in (True, False))
        )
        return (
            self.hidden_size,
            sliding,
            full,
            self.num_hidden_layers * (self.hidden_size_per_layer_input or 0),
        )
