"""Kimi-K2, which is DeepSeek-V3's architecture under another name."""

from typing import Any, ClassVar

from fn_parallel.models.families.deepseek_v3 import DeepseekV3


class KimiK2(DeepseekV3, frozen=True, kw_only=True):
    architecture: ClassVar[str | None] = "DeepseekV3ForCausalLM"

    def exported(self, config: dict[str, Any]) -> dict[str, Any]:
        """transformers knows the other name only through remote code."""
        return super().exported(config) | {"model_type": "deepseek_v3"}
