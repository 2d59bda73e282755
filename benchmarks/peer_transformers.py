"""transformers 5.17.0: grouped experts, and on a GPU compiled layers and a compiled loss."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import LlamaForCausalLM, Qwen3MoeForCausalLM

from benchmarks import recipe
from benchmarks.workloads import Step, Workload

# Named here because the Auto classes would import them while the first step's clock runs.
FAMILIES: dict[str, Any] = {"llama": LlamaForCausalLM, "qwen3_moe": Qwen3MoeForCausalLM}


def build(workload: Workload, rows: int) -> Step:
    family = FAMILIES[workload.config["model_type"]]
    options = {"use_cache": False, "attn_implementation": "sdpa"}
    if workload.is_moe:
        options["experts_implementation"] = "grouped_mm"
    with torch.device(workload.device):
        model = family(family.config_class(**workload.config, **options))
    decoder = model.model
    recipe.set_weights(model, decoder.embed_tokens.weight, workload)

    summed_loss = _summed_loss
    if workload.device == "cuda":
        summed_loss = torch.compile(_summed_loss)
        decoder.norm.compile()
        for layer in decoder.layers:
            layer.compile()

    def loss(inputs_BT: Tensor, labels_BT: Tensor) -> Tensor:
        x_ND = decoder(inputs_BT).last_hidden_state.flatten(0, 1)
        return summed_loss(model.lm_head.weight, x_ND, labels_BT.flatten()) / workload.tokens

    return recipe.make_step(model, loss, workload, rows)


def _summed_loss(head_VD: Tensor, x_ND: Tensor, labels_N: Tensor) -> Tensor:
    logits_NV = F.linear(x_ND, head_VD).float()
    return F.cross_entropy(logits_NV, labels_N, reduction="sum")
