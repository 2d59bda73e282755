"""What the families' Hugging Face configs and tensor names have in common."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

import msgspec

from fn_parallel.core.errors import InputError
from fn_parallel.core.settings import blame, convert
from fn_parallel.models.config import Config, Experts
from fn_parallel.models.rope import Rope

Size = Annotated[int, msgspec.Meta(ge=1, le=2**24)]
Count = Annotated[int, msgspec.Meta(ge=1, le=2**12)]

# Settings that would change the maths in a way that the decoder lacks, if they were turned on.
UNSUPPORTED = (
    "attention_dropout",
    "router_jitter_noise",
    "quantization_config",
    "rope_interleaved",
)


class Family(msgspec.Struct, frozen=True, kw_only=True):
    """The fields of config.json that matter, with transformers' defaults but for the main sizes."""

    # Where an MoE block is in the hub's files, and what its experts call gate, up and down.
    moe_name: ClassVar[str] = "mlp"
    expert_names: ClassVar[tuple[str, str, str]] = ("gate_proj", "up_proj", "down_proj")

    vocab_size: Size
    hidden_size: Size
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    intermediate_size: Size = 11008
    hidden_act: Literal["silu", "swish"] = "silu"
    rms_norm_eps: Annotated[float, msgspec.Meta(ge=0)] = 1e-6
    initializer_range: Annotated[float, msgspec.Meta(ge=0)] = 0.02
    tie_word_embeddings: bool = False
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
        )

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


def refuse_window(window: int | None) -> None:
    if window is not None:
        raise InputError(f"attention with a sliding_window ({window}) is not supported yet.")


def with_experts(config: Config, experts: Experts) -> Config:
    if experts.top_k > experts.count:
        raise InputError(f"num_experts_per_tok is {experts.top_k}, of {experts.count} experts.")
    return replace(config, experts=experts if experts.layers else None)
