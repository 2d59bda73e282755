"""GPT-2: learned positions, LayerNorm, GELU, biases and dropout."""

from typing import Any, ClassVar, Literal

from fn_parallel.core.errors import InputError
from fn_parallel.core.settings import Amount, Fraction
from fn_parallel.models.decoder import Decoder
from fn_parallel.models.families.family import Count, Family, Size
from fn_parallel.models.layers import MLP, Attention, Block, Layer, LayerNorm


class Gpt2(Family, frozen=True, kw_only=True):
    architecture: ClassVar[str | None] = "GPT2LMHeadModel"
    aliases: ClassVar[dict[str, str]] = {
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    }
    prefix: ClassVar[str] = "transformer."
    names: ClassVar[dict[str, str]] = {"embed": "wte.weight", "positions": "wpe.weight"} | {
        path + ending: name.format(kind)
        for ending, kind in (("", "weight"), ("_bias", "bias"))
        for path, name in {
            r"norm": r"ln_f.{}",
            r"layers\.(\d+)\.attn_norm": r"h.\1.ln_1.{}",
            r"layers\.(\d+)\.mlp_norm": r"h.\1.ln_2.{}",
            r"layers\.(\d+)\.attn\.q": r"h.\1.attn.c_attn.{}.T:0/3",
            r"layers\.(\d+)\.attn\.k": r"h.\1.attn.c_attn.{}.T:1/3",
            r"layers\.(\d+)\.attn\.v": r"h.\1.attn.c_attn.{}.T:2/3",
            r"layers\.(\d+)\.attn\.o": r"h.\1.attn.c_proj.{}.T",
            r"layers\.(\d+)\.mlp\.up": r"h.\1.mlp.c_fc.{}.T",
            r"layers\.(\d+)\.mlp\.down": r"h.\1.mlp.c_proj.{}.T",
        }.items()
    }

    n_embd: Size
    n_layer: Count
    n_head: Count
    n_inner: Size | None = None
    n_positions: Size = 1024
    activation_function: Literal["gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu"] = "gelu_new"
    layer_norm_epsilon: Amount = 1e-5
    embd_pdrop: Fraction = 0.1
    attn_pdrop: Fraction = 0.1
    resid_pdrop: Fraction = 0.1
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True

    def decoder(self) -> Decoder:
        if self.n_embd % self.n_head:
            raise InputError(f"n_head ({self.n_head}) must divide n_embd ({self.n_embd}).")
        return Decoder(
            vocab=self.vocab_size,
            width=self.n_embd,
            layers=tuple(map(self.block, range(self.n_layer))),
            norm=LayerNorm(self.n_embd, self.layer_norm_epsilon),
            tied=self.tie_word_embeddings,
            std=self.initializer_range,
            learned_positions=self.n_positions,
            dropout=self.embd_pdrop,
        )

    def block(self, layer: int) -> Block:
        width, size, std = self.n_embd, self.n_embd // self.n_head, self.initializer_range
        gain = 1.0 if self.scale_attn_weights else size**0.5
        norm, output_gain = LayerNorm(width, self.layer_norm_epsilon), (2 * self.n_layer) ** -0.5
        attention = Attention(
            width=width,
            heads=self.n_head,
            kv_heads=self.n_head,
            head_size=size,
            score_gain=gain / (layer + 1 if self.scale_attn_by_inverse_layer_idx else 1),
            dropout=self.attn_pdrop,
            qkv_bias=True,
            o_bias=True,
            std=std,
            output_gain=output_gain,
        )
        activation: Any = "gelu" if self.activation_function == "gelu" else "gelu_tanh"
        mlp = MLP(width, self.n_inner or 4 * width, activation, True, std, output_gain)
        parts: dict[str, Layer] = {
            "attn_norm": norm,
            "attn": attention,
            "mlp_norm": norm,
            "mlp": mlp,
        }
        return Block(parts, self.resid_pdrop)

    def leaves_out(self, tensor: str) -> bool:
        return tensor.endswith((".attn.bias", ".attn.masked_bias"))  # the causal mask, in old files
