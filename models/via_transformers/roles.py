"""What a module's names say of its weights: which are idle, and which LoRA should pass over."""

import re

from torch import nn

from fn_parallel.models.carried import TOWER

# Cross-attention waits for another input. A sparse attention's indexer only chooses keys.
IDLE = re.compile(r"\.(encoder_attn(_layer_norm)?|cross_attn|indexer)\.")
ROUTER = re.compile(r"\.(gate|router)\.")
# By model type, the modules whose adapters peft refuses, or loads and does not apply. A Mamba
# reads these weights without calling their modules, and Laguna's are misnamed as they load.
LOST_IN_PEFT = dict.fromkeys(["falcon_h1", "mamba2", "nemotron_h"], r"\.out_proj\.")
LOST_IN_PEFT |= dict.fromkeys(["mamba", "falcon_mamba"], r"\.(out|dt)_proj\.")
LOST_IN_PEFT |= {"jamba": r"\.dt_proj\.", "laguna": r"\.shared_experts\."}


def idle(module: nn.Module) -> set[str]:
    """The weights that a loss on text gives no gradient. Weight decay would wear them down."""
    skipped = tuple(
        f"{name}."
        for name, x in module.named_modules()
        if type(x).__name__.endswith("CrossAttentionDecoderLayer")
    )
    names = (name for name, _ in module.named_parameters())
    return {x for x in names if TOWER.search(x) or IDLE.search(x) or x.startswith(skipped)}


def lost_in_peft(path: str, model_type: str | None) -> bool:
    return model_type in LOST_IN_PEFT and bool(re.search(LOST_IN_PEFT[model_type], path))


def not_for_lora(module: nn.Module, model_type: str | None) -> set[str]:
    """Weights that may look like matrices: convolutions, routers, a Mamba's `A_log` and so on."""
    convolutions = {f"{n}.weight" for n, x in module.named_modules() if isinstance(x, nn.Conv1d)}
    return idle(module) | {
        path
        for path, _ in module.named_parameters()
        if path in convolutions
        or ROUTER.search(path)
        or lost_in_peft(path, model_type)
        or not (path.endswith(".weight") or "experts" in path)
    }
