"""Qwen3-Next: three layers of the gated delta rule to one of gated attention, and many experts."""

import re
from dataclasses import replace
from typing import Any, ClassVar, Literal

from fn_parallel.models.families.family import Count, Size, Whole
from fn_parallel.models.families.llama_like import LlamaLike
from fn_parallel.models.families.qwen2_moe import Qwen2Moe
from fn_parallel.models.layers import Attention, Block, DeltaNet, Layer, MoE, OffsetNorm
from fn_parallel.models.places import Place

LOOKAHEAD = {
    "embed_norm": "pre_fc_norm_embedding",
    "hidden_norm": "pre_fc_norm_hidden",
    "join": "fc",
    "norm": "norm",
}


class Qwen3Next(LlamaLike, frozen=True, kw_only=True):
    names: ClassVar[dict[str, str]] = Qwen2Moe.names | {
        r"(.*)\.attn\.o_gate": r"\1.self_attn.q_proj.weight",
        r"(.*)\.attn\.o_gate_bias": r"\1.self_attn.q_proj.bias",
        r"(.*)\.delta\.\w_conv": r"\1.linear_attn.conv1d.weight",
        r"(.*)\.delta\.a_bias": r"\1.linear_attn.dt_bias",
        r"(.*)\.delta\.log_rate": r"\1.linear_attn.A_log",
        r"(.*)\.delta\.norm": r"\1.linear_attn.norm.weight",
        r"(.*)\.delta\.o": r"\1.linear_attn.out_proj.weight",
        r"(.*)\.delta\.\w": r"\1.linear_attn.in_proj_",
    }
    has_partial_rope: ClassVar[bool] = True

    num_key_value_heads: Count | None = 2
    head_dim: Count | None = 256
    intermediate_size: Size = 5632
    max_position_embeddings: int = 32768
    partial_rotary_factor: float | None = 0.25
    attention_bias: bool = False
    layer_types: list[Literal["full_attention", "linear_attention"]] | None = None  # type: ignore[assignment]
    full_attention_interval: Count = 4
    linear_conv_kernel_dim: Count = 4
    linear_key_head_dim: Count = 128
    linear_value_head_dim: Count = 128
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32
    num_experts: Whole = 512
    num_experts_per_tok: Count = 10
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512
    norm_topk_prob: bool = True
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None
    mtp_num_hidden_layers: Whole = 1  # the files have one, of which the config need not tell

    def block(self, layer: int) -> Block:
        block = super().block(layer)
        kinds = (self.layer_types or [])[layer:]
        if (
            kinds[0] == "full_attention"
            if kinds
            else (layer + 1) % self.full_attention_interval == 0
        ):
            return block
        norm, _, *rest = block.parts.items()
        return Block(dict([norm, ("delta", self.delta()), *rest]))

    def norm(self) -> Layer:
        return OffsetNorm(self.hidden_size, self.rms_norm_eps)

    def attention(self, layer: int) -> Attention:
        bias, own = self.attention_bias, {"qk_norm": self.rms_norm_eps, "offset_norms": True}
        return replace(super().attention(layer), gated=True, qkv_bias=bias, o_bias=bias, **own)

    def delta(self) -> DeltaNet:
        return DeltaNet(
            width=self.hidden_size,
            heads=self.linear_num_key_heads,
            value_heads=self.linear_num_value_heads,
            key_size=self.linear_key_head_dim,
            value_size=self.linear_value_head_dim,
            taps=self.linear_conv_kernel_dim,
            eps=self.rms_norm_eps,
            std=self.initializer_range,
        )

    def moe(self, layer: int) -> MoE | None:
        is_dense = (layer + 1) % self.decoder_sparse_step or layer in (self.mlp_only_layers or ())
        if is_dense or not self.num_experts:
            return None
        sizes = self.num_experts, self.num_experts_per_tok, self.moe_intermediate_size
        shared = self.mlp(self.shared_expert_intermediate_size)
        routed = self.experts(*sizes, normalize=self.norm_topk_prob)
        return replace(routed, shared=shared, gated_shared=True)

    def lookaheads(self) -> tuple[Layer, ...]:
        """The files have no place for a second one's norms."""
        return (self.lookahead(super().block(0)),) * (self.mtp_num_hidden_layers == 1)

    def place(self, path: str) -> Place:
        if found := re.fullmatch(r"mtp\.0\.(?:block\.(.*)|(\w+))", path):
            if found[2]:
                return Place(f"mtp.{LOOKAHEAD[found[2]]}.weight")
            place = self.place(f"layers.0.{found[1]}")
            return place._replace(name="mtp." + place.name.removeprefix(self.text_prefix()))
        place, leaf = super().place(path), path.rpartition(".")[2]
        if ".q_proj." in place.name:  # each head's query, and then its gate
            return place._replace(
                part=int("gate" in leaf), parts=2, groups=self.num_attention_heads
            )
        if leaf.endswith("_conv"):
            return Place.among(place.name, self.sizes()[:3], "qkv".index(leaf[0]), axis=0)
        return self.projection(place.name, leaf) if place.name.endswith("in_proj_") else place

    def sizes(self) -> list[int]:
        """A key head's outputs of `q`, `k`, `v` and `z`."""
        values = (
            self.linear_num_value_heads // self.linear_num_key_heads * self.linear_value_head_dim
        )
        return [self.linear_key_head_dim] * 2 + [values] * 2

    def projection(self, stem: str, leaf: str) -> Place:
        joined, sizes = ("ba", [1, 1]) if leaf in "ba" else ("qkvz", self.sizes())
        heads = self.linear_num_key_heads
        return Place.among(f"{stem}{joined}.weight", sizes, joined.index(leaf), groups=heads)

    def looks_ahead(self, tensor: str) -> bool:
        return tensor.startswith("mtp.")

    def without_mtp(self, config: dict[str, Any]) -> dict[str, Any]:
        return (
            config | {"mtp_num_hidden_layers": 0} if "mtp_num_hidden_layers" in config else config
        )
