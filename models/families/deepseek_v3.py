"""DeepSeek-V3: V2 with sigmoid scores, and a bias that takes part only in choosing experts."""

import re
from typing import Any, ClassVar, Literal

from fn_parallel.core.errors import InputError
from fn_parallel.core.settings import Positive
from fn_parallel.models.decoder import Decoder
from fn_parallel.models.families.deepseek_v2 import DeepseekV2
from fn_parallel.models.families.family import Count, Size, Whole
from fn_parallel.models.layers import Layer
from fn_parallel.models.places import Place

LOOKAHEAD = {
    "embed_norm": "enorm",
    "hidden_norm": "hnorm",
    "join": "eh_proj",
    "norm": "shared_head.norm",
}


class DeepseekV3(DeepseekV2, frozen=True, kw_only=True):
    aliases: ClassVar[dict[str, str]] = {
        "num_local_experts": "n_routed_experts",
        "num_mtp_layers": "num_nextn_predict_layers",
    }
    names: ClassVar[dict[str, str]] = DeepseekV2.names | {
        r"(.*)\.moe\.selection_bias": r"\1.mlp.gate.e_score_correction_bias"
    }

    intermediate_size: Size = 18432
    max_position_embeddings: int = 4096
    n_routed_experts: Count = 256
    n_shared_experts: Whole | None = 1
    num_experts_per_tok: Count | None = 8
    moe_intermediate_size: Size = 2048
    first_k_dense_replace: Whole = 3
    norm_topk_prob: bool | None = True
    routed_scaling_factor: Positive = 2.5
    scoring_func: Literal["sigmoid"] = "sigmoid"  # type: ignore[assignment]
    topk_method: Literal["noaux_tc"] = "noaux_tc"  # type: ignore[assignment]
    n_group: Count | None = 8
    topk_group: Count | None = 4
    num_nextn_predict_layers: Whole = 0

    def decoder(self) -> Decoder:
        if self.mlp_bias:
            raise InputError("mlp_bias must be false in a deepseek_v3 model.")
        return super().decoder()

    def interleaves(self) -> bool:
        return bool(self.rope_interleave)

    def routing(self, experts: int, top_k: int) -> dict[str, Any]:
        own = {"sigmoid": True, "selection_bias": True, "groups": self.groups(experts, top_k, 2)}
        return own | {"normalize": bool(self.norm_topk_prob)}

    def lookaheads(self) -> tuple[Layer, ...]:
        first = self.num_hidden_layers
        return tuple(
            self.lookahead(self.block(first + i)) for i in range(self.num_nextn_predict_layers)
        )

    def place(self, path: str) -> Place:
        if not (found := re.fullmatch(r"mtp\.(\d+)\.(?:block\.(.*)|(\w+))", path)):
            return super().place(path)
        layer = f"layers.{self.num_hidden_layers + int(found[1])}."
        if found[2]:
            return super().place(layer + found[2])
        return Place(f"{self.prefix}{layer}{LOOKAHEAD[found[3]]}.weight")

    def looks_ahead(self, tensor: str) -> bool:
        layer = re.match(r"model\.layers\.(\d+)\.", tensor)
        beyond = int(layer[1]) - self.num_hidden_layers if layer else -1
        return 0 <= beyond < self.num_nextn_predict_layers

    def copies(self) -> dict[str, str]:
        head = "embed" if self.tie_word_embeddings else "head"
        return {
            f"{self.prefix}layers.{self.num_hidden_layers + i}.{name}.weight": path
            for i in range(self.num_nextn_predict_layers)
            for name, path in (("embed_tokens", "embed"), ("shared_head.head", head))
        }

    def without_mtp(self, config: dict[str, Any]) -> dict[str, Any]:
        kept = {key: value for key, value in config.items() if key != "num_mtp_layers"}
        return kept | {"num_nextn_predict_layers": 0}
