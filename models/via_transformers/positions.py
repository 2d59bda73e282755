"""RoPE that follows the longest row of a call, which would be another on each rank."""

from typing import Any


def hold_still(module: Any) -> int | None:
    """Keep the frequencies of the first context. It returns that length, if any could change."""
    limits = []
    for part in module.modules():
        kinds = getattr(part, "rope_type", None) if hasattr(part, "config") else None
        for layer, kind in kinds.items() if isinstance(kinds, dict) else [(None, kinds)]:
            if kind not in ("dynamic", "longrope"):
                continue
            given = part.config.rope_parameters[layer] if layer else part.config.rope_parameters
            first = given.get("original_max_position_embeddings") if kind == "longrope" else None
            limits.append(first or part.config.max_position_embeddings)
            part.rope_type = part.rope_type | {layer: "default"} if layer else "default"
    return min(limits, default=None)
