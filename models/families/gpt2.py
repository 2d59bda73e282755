"""GPT-2: learned positions, LayerNorm, GELU, biases and dropout."""

from typing import ClassVar, Literal

from fn_parallel.core.errors import InputError
from fn_parallel.core.settings import Amount, Fraction
from fn_parallel.models.config import Config, Dropout
from fn_parallel.models.families.family import Count, Family, Size


class Gpt2(Family, frozen=True, kw_only=True):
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

    def decoder(self) -> Config:
        head_dim, rest = divmod(self.n_embd, self.n_head)
        if rest:
            raise InputError(f"n_head ({self.n_head}) must divide n_embd ({self.n_embd}).")
        gain = 1.0 if self.scale_attn_weights else head_dim**0.5
        by_depth = self.scale_attn_by_inverse_layer_idx
        return Config(
            vocab=self.vocab_size,
            hidden=self.n_embd,
            layers=self.n_layer,
            heads=self.n_head,
            kv_heads=self.n_head,
            head_dim=head_dim,
            mlp_width=self.n_inner or 4 * self.n_embd,
            norm_eps=self.layer_norm_epsilon,
            rope=None,
            tied=self.tie_word_embeddings,
            init_std=self.initializer_range,
            padding_token=None,  # its row trains like any other
            learned_positions=self.n_positions,
            layer_norm=True,
            qkv_bias=True,
            o_bias=True,
            mlp_bias=True,
            activation="gelu" if self.activation_function == "gelu" else "gelu_tanh",
            residual_init_gain=(2 * self.n_layer) ** -0.5,
            score_gains=tuple(gain / (i + 1 if by_depth else 1) for i in range(self.n_layer)),
            dropout=Dropout(self.embd_pdrop, self.attn_pdrop, self.resid_pdrop),
        )

    def leaves_out(self, tensor: str) -> bool:
        return tensor.endswith((".attn.bias", ".attn.masked_bias"))  # the causal mask, in old files
