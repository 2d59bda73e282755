"""The families, by their `model_type`."""

from collections.abc import Mapping
from typing import Any

from fn_parallel.core.errors import InputError, suggest
from fn_parallel.core.settings import convert
from fn_parallel.models.family import UNSUPPORTED, Family
from fn_parallel.models.llama import Llama
from fn_parallel.models.mixtral import Mixtral
from fn_parallel.models.qwen3 import Qwen3
from fn_parallel.models.qwen3_moe import Qwen3Moe

FAMILIES: dict[str, type[Family]] = {
    "llama": Llama,
    "mixtral": Mixtral,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
}


def read(config: Mapping[str, Any]) -> Family:
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise InputError(
            f'model_type "{kind}" is not one of {", ".join(FAMILIES)}.'
            + suggest(str(kind), FAMILIES)
        )
    for name in filter(config.get, UNSUPPORTED):
        raise InputError(f'"{name}" is not supported yet. Remove it, or set it to 0.')
    return convert(dict(config), FAMILIES[kind])
