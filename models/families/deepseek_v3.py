"""DeepSeek-V3: V2 with sigmoid scores, and a bias that takes part only in choosing experts."""

import re
from typing import Any, ClassVar, Literal

from fn_parallel.core.errors import InputError
from fn_parallel.core.settings import Positive
from fn_parallel.models.decoder import Decoder
from fn_parallel.models.families.deepseek_v2 import DeepseekV2
from fn_parallel.models.families.family import Count, Size, Whole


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

    def leaves_out(self, tensor: str) -> bool:
        layer = re.match(r"model\.layers\.(\d+)\.", tensor)
        beyond = int(layer[1]) - self.num_hidden_layers if layer else -1
        return 0 <= beyond < self.num_nextn_predict_layers or super().leaves_out(tensor)

    def notes(self) -> list[str]:
        left_out = "multi-token-prediction layers (num_nextn_predict_layers) are left out."
        return super().notes() + [left_out] * bool(self.num_nextn_predict_layers)

    def exported(self, config: dict[str, Any]) -> dict[str, Any]:
        config = super().exported(config)
        config.pop("num_mtp_layers", None)
        return config | {"num_nextn_predict_layers": 0}
