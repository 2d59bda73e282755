"""What Llama's descendants share. A family overrides the methods in which it differs."""

from typing import Any, ClassVar, Literal

from fn_parallel.core.errors import InputError
from fn_parallel.core.settings import Amount, Fraction, blame, convert
from fn_parallel.models.decoder import Decoder
from fn_parallel.models.families.family import Count, Family, Size
from fn_parallel.models.families.rope import Rope
from fn_parallel.models.layers import MLP, Attention, Block, Layer, MoE, RMSNorm, Rotary, Router
from fn_parallel.models.layers.lookahead import Lookahead


class LlamaLike(Family, frozen=True, kw_only=True):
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
    has_partial_rope: ClassVar[bool] = False  # whether transformers lets it turn a part of a head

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

    def decoder(self) -> Decoder:
        self._check_windows()
        padding = self.pad_token_id
        return Decoder(
            vocab=self.vocab_size,
            width=self.hidden_size,
            layers=tuple(map(self.block, range(self.num_hidden_layers))),
            norm=self.norm(),
            tied=self.tie_word_embeddings,
            std=self.initializer_range,
            padding_token=padding + self.vocab_size if padding and padding < 0 else padding,
        )

    def block(self, layer: int) -> Block:
        attention, moe = self.attention(layer), self.moe(layer)
        second = {"moe": moe} if moe else {"mlp": self.mlp(self.intermediate_size)}
        return Block(
            {"attn_norm": self.norm(), "attn": attention, "mlp_norm": self.norm(), **second}
        )

    def lookahead(self, block: Block) -> Lookahead:
        norms = dict.fromkeys(["embed_norm", "hidden_norm", "norm"], self.norm())
        return Lookahead(width=self.hidden_size, std=self.initializer_range, block=block, **norms)

    def norm(self) -> Layer:
        return RMSNorm(self.hidden_size, self.rms_norm_eps)

    def attention(self, layer: int) -> Any:
        heads = self.num_attention_heads
        size = self.head_dim or self.hidden_size // heads
        if size % 2 or not size:
            raise InputError(f"RoPE needs heads of an even size, not {size}. Set head_dim.")
        return Attention(
            width=self.hidden_size,
            heads=heads,
            kv_heads=self.num_key_value_heads or heads,
            head_size=size,
            rotary=self.rotary(layer, size),
            window=self.window(layer),
            dropout=self.attention_dropout or 0.0,
            std=self.initializer_range,
        )

    def rotary(self, layer: int, size: int) -> Rotary:
        return self.rope().rotary(size)

    def mlp(self, inner: int) -> MLP:
        return MLP(self.hidden_size, inner, std=self.initializer_range)

    def moe(self, layer: int) -> MoE | None:
        """None for a layer that has an MLP."""
        return None

    def experts(self, count: int, top_k: int, inner: int, **routing: Any) -> MoE:
        router = Router(self.hidden_size, count, top_k, std=self.initializer_range, **routing)
        return MoE(self.hidden_size, count, inner, router, std=self.initializer_range)

    def window(self, layer: int) -> int | None:
        """How many keys a query sees in this layer, if not all."""
        return None

    def _check_windows(self) -> None:
        windows, kinds = tuple(map(self.window, range(self.num_hidden_layers))), self.layer_types
        if kinds is not None and len(kinds) != len(windows):
            raise InputError(f"layer_types has {len(kinds)} entries, for {len(windows)} layers.")
        for i, (kind, window) in enumerate(zip(kinds or (), windows, strict=False)):
            if (kind == "sliding_attention") != bool(window):
                raise InputError(
                    f'layer_types has "{kind}" for layer {i}, but by the rest of the config it has '
                    f"{'a' if window else 'no'} sliding_window. Make them agree."
                )

    def slides(self, layer: int, default: bool) -> bool:
        """For the families whose `layer_types` choose which layers have the window."""
        kinds = (self.layer_types or [])[layer:]
        return kinds[0] == "sliding_attention" if kinds else default

    def rope(self) -> Rope:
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
            if fields["partial_rotary_factor"] not in (None, 1) and not self.has_partial_rope:
                raise InputError("a partial_rotary_factor other than 1 is not supported.")
            return convert(fields, Rope)
