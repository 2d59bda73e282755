"""What the families' Hugging Face configs and tensor names have in common."""

import re
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

import msgspec

from fn_parallel.core.errors import InputError
from fn_parallel.core.settings import Amount, Fraction, blame, convert
from fn_parallel.models.config import Config, Dropout, Experts, Routers
from fn_parallel.models.families.rope import Rope

Size = Annotated[int, msgspec.Meta(ge=1, le=2**24)]
Count = Annotated[int, msgspec.Meta(ge=1, le=2**12)]
Whole = Annotated[int, msgspec.Meta(ge=0, le=2**12)]


class Fp8(msgspec.Struct, frozen=True):
    """A `quantization_config` for matrices stored in fp8, with a scale for each block."""

    quant_method: Literal["fp8"]
    weight_block_size: tuple[Size, Size] = (128, 128)
    activation_scheme: Literal["dynamic"] = "dynamic"


class Family(msgspec.Struct, frozen=True, kw_only=True):
    """The fields of config.json that matter, with transformers' defaults but for the main sizes."""

    # Other keys that transformers takes for a field, and prefers.
    aliases: ClassVar[dict[str, str]] = {}
    # Leaf paths to the hub's names, which but for the head's come after `prefix`. A name's ending
    # ":i/n" means the i-th of n equal runs of outputs, and ".T" that the files have the transpose.
    prefix: ClassVar[str] = "model."
    names: ClassVar[dict[str, str]]
    expert_names: ClassVar[tuple[str, str, str]] = ("gate_proj", "up_proj", "down_proj")

    vocab_size: Size
    initializer_range: Amount = 0.02
    tie_word_embeddings: bool = False
    quantization_config: Fp8 | None = None
    output_router_logits: bool | None = False
    router_aux_loss_coef: Amount | None = 0.001

    def decoder(self) -> Config:
        raise NotImplementedError

    def routers(self, experts: Experts) -> Routers:
        # transformers averages over the layers, and its shares of the choices add up to top_k.
        weight = (self.router_aux_loss_coef or 0.0) * bool(self.output_router_logits)
        return Routers(asked=weight * experts.top_k / len(experts.layers))

    def hub_name(self, path: str) -> str:
        if path == "head":
            return "lm_head.weight"
        found = ((re.fullmatch(pattern, path), name) for pattern, name in self.names.items())
        return self.prefix + next(match.expand(name) for match, name in found if match)

    def leaves_out(self, tensor: str) -> bool:
        """Whether the files may have this tensor although no leaf does."""
        return tensor.endswith("inv_freq")

    def notes(self) -> list[str]:
        """What a user should know is not as the config says."""
        fp8 = "the fp8 weights are read into floats; training and exports are not quantised."
        return [fp8] if self.quantization_config else []

    def exported(self, config: dict[str, Any]) -> dict[str, Any]:
        """The config, made true of an export."""
        return {key: value for key, value in config.items() if key != "quantization_config"}


class Rotary(Family, frozen=True, kw_only=True):
    """Llama's descendants: RoPE, RMS norms and SwiGLU."""

    names: ClassVar[dict[str, str]] = {
        r"embed": r"embed_tokens.weight",
        r"norm": r"norm.weight",
        r"(.*)\.attn_norm": r"\1.input_layernorm.weight",
        r"(.*)\.mlp_norm": r"\1.post_attention_layernorm.weight",
        r"(.*)\.attn\.(\w_norm)": r"\1.self_attn.\2.weight",
        r"(.*)\.attn\.(\w)_bias": r"\1.self_attn.\2_proj.bias",
        r"(.*)\.attn\.(\w)": r"\1.self_attn.\2_proj.weight",
        r"(.*)\.mlp\.(\w+)_bias": r"\1.mlp.\2_proj.bias",
        r"(.*)\.mlp\.(\w+)": r"\1.mlp.\2_proj.weight",
        r"(.*)\.moe\.router": r"\1.mlp.gate.weight",
        r"(.*)\.moe\.experts\.\w+": r"\1.mlp.experts",
    }

    hidden_size: Size
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    intermediate_size: Size = 11008
    hidden_act: Literal["silu", "swish"] = "silu"
    rms_norm_eps: Amount = 1e-6
    attention_dropout: Fraction | None = 0.0
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    pad_token_id: int | None = None
    max_position_embeddings: int = 2048
    original_max_position_embeddings: int | None = None
    rope_theta: float = 10_000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    partial_rotary_factor: float | None = None

    def decoder(self) -> Config:
        heads = self.num_attention_heads
        kv_heads = self.num_key_value_heads or heads
        head_dim = self.head_dim or self.hidden_size // heads
        if heads % kv_heads:
            raise InputError(f"num_key_value_heads ({kv_heads}) must divide the {heads} heads.")
        if head_dim % 2 or not head_dim:
            raise InputError(f"RoPE needs heads of an even size, not {head_dim}. Set head_dim.")
        padding = self.pad_token_id
        return Config(
            vocab=self.vocab_size,
            hidden=self.hidden_size,
            layers=self.num_hidden_layers,
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            mlp_width=self.intermediate_size,
            norm_eps=self.rms_norm_eps,
            rope=self._rope(),
            tied=self.tie_word_embeddings,
            init_std=self.initializer_range,
            padding_token=padding + self.vocab_size if padding and padding < 0 else padding,
            windows=self._windows(),
            dropout=Dropout(attention=self.attention_dropout or 0.0),
        )

    def window(self, layer: int) -> int | None:
        """How many keys a query sees in this layer, if not all."""
        return None

    def _windows(self) -> tuple[int | None, ...]:
        windows, kinds = tuple(map(self.window, range(self.num_hidden_layers))), self.layer_types
        if kinds is not None and len(kinds) != len(windows):
            raise InputError(f"layer_types has {len(kinds)} entries, for {len(windows)} layers.")
        for i, (kind, window) in enumerate(zip(kinds or (), windows, strict=False)):
            if (kind == "sliding_attention") != bool(window):
                raise InputError(
                    f'layer_types has "{kind}" for layer {i}, but by the rest of the config it has '
                    f"{'a' if window else 'no'} sliding_window. Make them agree."
                )
        return windows if any(windows) else ()

    def slides(self, layer: int, default: bool) -> bool:
        """For the families whose `layer_types` choose which layers have the window."""
        kinds = (self.layer_types or [])[layer:]
        return kinds[0] == "sliding_attention" if kinds else default

    def _rope(self) -> Rope:
        given = self.rope_scaling or self.rope_parameters or {}
        if any(isinstance(value, dict) for value in given.values()):
            raise InputError("RoPE settings that differ by type of layer are not supported.")
        if "factor" in given and not {"type", "rope_type"} & set(given):
            raise InputError('the RoPE settings have a "factor" but no "rope_type" to use it.')
        fields = {
            "rope_type": given.get("type", "default"),
            "rope_theta": self.rope_theta,
            "partial_rotary_factor": self.partial_rotary_factor,
            "original_max_position_embeddings": self.max_position_embeddings,
        } | given
        if self.original_max_position_embeddings:
            fields["original_max_position_embeddings"] = self.original_max_position_embeddings
        with blame("rope_scaling" if self.rope_scaling else "rope_parameters"):
            return convert(fields, Rope)


def with_experts(config: Config, experts: Experts) -> Config:
    if experts.top_k > experts.count:
        raise InputError(f"num_experts_per_tok is {experts.top_k}, of {experts.count} experts.")
    return replace(config, experts=experts if experts.layers else None)
