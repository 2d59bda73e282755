"""The families, by their `model_type`."""

from collections.abc import Mapping
from typing import Any

from fn_parallel.core.errors import InputError
from fn_parallel.core.settings import convert
from fn_parallel.models.families import towers
from fn_parallel.models.families.deepseek import Deepseek
from fn_parallel.models.families.deepseek_v2 import DeepseekV2
from fn_parallel.models.families.deepseek_v3 import DeepseekV3
from fn_parallel.models.families.family import Family
from fn_parallel.models.families.gemma3 import Gemma3
from fn_parallel.models.families.gemma4 import Gemma4
from fn_parallel.models.families.glm4_moe import Glm4Moe
from fn_parallel.models.families.gpt2 import Gpt2
from fn_parallel.models.families.gpt_oss import GptOss
from fn_parallel.models.families.kimi_k2 import KimiK2
from fn_parallel.models.families.llama import Llama
from fn_parallel.models.families.minimax_m2 import MiniMaxM2
from fn_parallel.models.families.ministral3 import Ministral3
from fn_parallel.models.families.mistral import Mistral
from fn_parallel.models.families.mixtral import Mixtral
from fn_parallel.models.families.olmo2 import Olmo2
from fn_parallel.models.families.olmoe import Olmoe
from fn_parallel.models.families.phi3 import Phi3
from fn_parallel.models.families.qwen2 import Qwen2
from fn_parallel.models.families.qwen2_moe import Qwen2Moe
from fn_parallel.models.families.qwen3 import Qwen3
from fn_parallel.models.families.qwen3_5 import Qwen3_5, Qwen3_5Moe
from fn_parallel.models.families.qwen3_moe import Qwen3Moe
from fn_parallel.models.families.qwen3_next import Qwen3Next

FAMILIES: dict[str, type[Family]] = {
    "deepseek": Deepseek,
    "deepseek_v2": DeepseekV2,
    "deepseek_v3": DeepseekV3,
    "gemma3_text": Gemma3,
    "gemma4_text": Gemma4,
    "glm4_moe": Glm4Moe,
    "gpt2": Gpt2,
    "gpt_oss": GptOss,
    "kimi_k2": KimiK2,
    "llama": Llama,
    "minimax_m2": MiniMaxM2,
    "ministral3": Ministral3,
    "mistral": Mistral,
    "mixtral": Mixtral,
    "olmo2": Olmo2,
    "olmoe": Olmoe,
    "phi3": Phi3,
    "qwen2": Qwen2,
    "qwen2_moe": Qwen2Moe,
    "qwen3": Qwen3,
    "qwen3_5_moe_text": Qwen3_5Moe,
    "qwen3_5_text": Qwen3_5,
    "qwen3_moe": Qwen3Moe,
    "qwen3_next": Qwen3Next,
}
# Settings that would change the maths in a way that the decoder lacks, if they were turned on.
UNSUPPORTED = ("add_cross_attention", "router_jitter_noise", "rope_interleaved")


def has(config: Mapping[str, Any]) -> bool:
    kind = towers.text_of(config).get("model_type")
    return isinstance(kind, str) and kind in FAMILIES


def read(whole: Mapping[str, Any]) -> Family:
    """For a config that a family `has`."""
    config = towers.text_of(whole)
    kind, beside = config["model_type"], whole["model_type"] if towers.has(whole) else None
    for name in filter(config.get, UNSUPPORTED):
        raise InputError(f'"{name}" is not supported. Remove it, or turn it off.')
    if not config.get("is_causal", True):
        raise InputError('attention is always causal. Remove "is_causal".')
    family = FAMILIES[kind]
    renamed = {name: config[alias] for alias, name in family.aliases.items() if config.get(alias)}
    return convert({**config, **renamed, "beside": beside}, family)
