"""transformers 5.17.0 and peft 0.22: grouped experts, and on a GPU compiled layers and loss."""

from typing import Any

import peft
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe

from benchmarks import peer_training
from benchmarks.workloads import LORA_RANK, Step, Workload

# Named here because the Auto classes would import them while the first step's clock runs.
FAMILIES: dict[str, Any] = {
    "llama": transformers.LlamaForCausalLM,
    "qwen3": transformers.Qwen3ForCausalLM,
    "qwen3_moe": transformers.Qwen3MoeForCausalLM,
    "deepseek_v2": transformers.DeepseekV2ForCausalLM,
    "gpt_oss": transformers.GptOssForCausalLM,
    "qwen3_5_moe_text": transformers.Qwen3_5MoeForCausalLM,  # fastest with flash-linear-attention
    "ernie4_5_moe": transformers.Ernie4_5_MoeForCausalLM,
}


def build(workload: Workload, rows: int) -> Step:
    family = FAMILIES[workload.config["model_type"]]
    positions_BT = torch.tensor(workload.positions(rows), device=workload.device)
    attention = "sdpa" if family._supports_sdpa else "flex_attention"  # which has sinks
    attention = _by_document(positions_BT) if workload.packed else attention
    options = {"use_cache": False, "attn_implementation": attention}
    if workload.is_moe:
        options["experts_implementation"] = "grouped_mm"
    with torch.device(workload.device):
        model = family(family.config_class(**workload.config, **options))
    decoder = model.model
    peer_training.set_weights(model, decoder.embed_tokens.weight, workload)
    if workload.lora:
        _adapt(model, workload.is_moe)
    if workload.precision == "fp8":
        from torchao import float8  # by default with one scale a tensor, its fastest recipe

        float8.convert_to_float8_training(decoder.layers)
    if workload.spec.get("remat"):
        model.gradient_checkpointing_enable({"use_reentrant": False})

    summed_loss = _summed_loss
    if workload.device == "cuda":
        summed_loss = torch.compile(_summed_loss)
        decoder.norm.compile()
        # Without flash-linear-attention this loops over a row's chunks, and compiles for minutes.
        hybrid, rule = vars(modeling_qwen3_5_moe), "torch_chunk_gated_delta_rule"
        hybrid[rule] = torch.compiler.disable(hybrid[rule])
        # For experts, peft changes each layer's class at every call, which would compile it again.
        for layer in () if workload.lora and workload.is_moe else decoder.layers:
            layer.compile()

    counted_BT = torch.tensor(workload.counted(rows), device=workload.device)
    targets = int(counted_BT.sum()) * (workload.batch // rows)

    def loss(inputs_BT: Tensor, labels_BT: Tensor) -> Tensor:
        given = positions_BT if workload.packed else None
        x_ND = decoder(inputs_BT, position_ids=given).last_hidden_state.flatten(0, 1)
        labels_N = labels_BT.where(counted_BT, -100).flatten()
        return summed_loss(model.lm_head.weight, x_ND, labels_N) / targets

    return peer_training.make_step(model, loss, workload, rows)


def _by_document(positions_BT: Tensor) -> str:
    """Register torch's flash attention for packed rows, and return its name."""
    firsts = (positions_BT.flatten() == 0).nonzero().flatten().tolist()
    bounds = positions_BT.new_tensor([*firsts, positions_BT.numel()], dtype=torch.int32)
    longest = int(positions_BT.max()) + 1

    def attend(_: Any, q: Tensor, k: Tensor, v: Tensor, *__: Any, **___: Any) -> Any:
        rows = len(q)
        q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
        out: Any = varlen_attn(q, k, v, bounds, bounds, longest, longest, window_size=(-1, 0))
        return out.unflatten(0, (rows, -1)), None

    transformers.AttentionInterface.register("by_document", attend)
    return "by_document"


def _adapt(model: Any, is_moe: bool) -> None:
    names = ["q", "k", "v", "o"] + ([] if is_moe else ["gate", "up", "down"])
    config = peft.LoraConfig(
        r=LORA_RANK,
        lora_alpha=LORA_RANK,
        target_modules=[f"{name}_proj" for name in names],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"] if is_moe else None,
    )
    peft.get_peft_model(model, config, autocast_adapter_dtype=False)


def _summed_loss(head_VD: Tensor, x_ND: Tensor, labels_N: Tensor) -> Tensor:
    logits_NV = F.linear(x_ND, head_VD).float()
    return F.cross_entropy(logits_NV, labels_N, reduction="sum")
