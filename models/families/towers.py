"""Models that have a vision or an audio tower beside a text model of one of our families."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from fn_parallel.core.errors import InputError

PREFIXES = "model.language_model.", "language_model.model."
HEADS = "lm_head.weight", "language_model.lm_head.weight"


class Towered(NamedTuple):
    architecture: str
    text_type: str  # unless its text_config says
    prefix: str = PREFIXES[0]  # of the text model's tensors, in its makers' files
    head: str = HEADS[0]
    module_prefix: str = PREFIXES[0]  # of its modules, where transformers loads it for text


TOWERS = {
    "gemma3": Towered("Gemma3", "gemma3_text", PREFIXES[1], HEADS[1]),
    "gemma4": Towered("Gemma4", "gemma4_text"),
    "mistral3": Towered("Mistral3", "mistral", PREFIXES[1], HEADS[1]),
    "qwen3_5": Towered("Qwen3_5", "qwen3_5_text", module_prefix="model."),
    "qwen3_5_moe": Towered("Qwen3_5Moe", "qwen3_5_moe_text", module_prefix="model."),
}
# The text model has these as the whole has them.
INHERITED = "tie_word_embeddings", "quantization_config", "dtype", "torch_dtype"


def has(config: Mapping[str, Any]) -> bool:
    return isinstance(kind := config.get("model_type"), str) and kind in TOWERS


def text_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config of the text model alone."""
    if not has(config):
        return dict(config)
    if not isinstance(text := config.get("text_config"), Mapping):
        raise InputError(f'a {config["model_type"]} model needs a "text_config".')
    inherited = {key: config[key] for key in INHERITED if config.get(key) is not None}
    return {"model_type": TOWERS[config["model_type"]].text_type, **text, **inherited}


def around(text: Mapping[str, Any], whole: Mapping[str, Any], tied: bool) -> dict[str, Any]:
    """The config of an export with its towers, given that of its text model alone."""
    inner = {key: x for key, x in text.items() if key != "architectures"}
    outer = {key: x for key, x in whole.items() if key != "quantization_config"}
    name = f"{TOWERS[whole['model_type']].architecture}ForConditionalGeneration"
    return outer | {"text_config": inner, "architectures": [name], "tie_word_embeddings": tied}
