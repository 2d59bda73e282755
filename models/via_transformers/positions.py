"""How many positions a module can take."""

import re
from typing import Any, NamedTuple

from torch import Tensor

from fn_parallel import InputError
from fn_parallel.data.rows import check_positions

CONTEXTS = "max_position_embeddings", "max_target_positions", "max_seq_len"
TABLE = re.compile(r"(^|\.)(wpe|(embed_)?positions?(_embed\w*)?|pos_encoding)(\.|$)")


class Limits(NamedTuple):
    short_rope: int | None
    table: int | None  # of a document's positions
    row: int | None  # for a mask or a bias that is made once

    def check(self, positions_BS: Tensor) -> None:
        for most, kind in (self.short_rope, "positions of short RoPE"), (self.table, "positions"):
            if most:
                check_positions(positions_BS, most, kind)
        if self.row and positions_BS.shape[-1] > self.row:
            raise InputError(
                f"the model takes rows of up to {self.row} tokens, and not of "
                f"{positions_BS.shape[-1]}. Use shorter rows."
            )


def limits(module: Any) -> Limits:
    """It also stops the module's RoPE from changing."""
    config = getattr(module.config, "get_text_config", lambda: module.config)()
    context = next(filter(None, (getattr(config, key, None) for key in CONTEXTS)), 0)
    tensors = dict([*module.named_parameters(), *module.named_buffers()])
    sizes = [len(x) for name, x in tensors.items() if x.ndim == 2 and TABLE.search(name)]
    has_table = any(context <= size <= context + 2 for size in sizes)  # some start from row 2
    has_mask = any(x.shape == (1, 1, context, context) for x in tensors.values())
    by_row = has_mask or getattr(config, "model_type", None) == "mpt"
    return Limits(_hold_still(module), context if has_table else None, context if by_row else None)


def _hold_still(module: Any) -> int | None:
    """Keep the frequencies of the first context. It returns that length, if any could change.

    They would follow the longest row of a call, which is another on each rank.
    """
    lengths = []
    for part in module.modules():
        kinds = getattr(part, "rope_type", None) if hasattr(part, "config") else None
        for layer, kind in kinds.items() if isinstance(kinds, dict) else [(None, kinds)]:
            if kind not in ("dynamic", "longrope"):
                continue
            given = part.config.rope_parameters[layer] if layer else part.config.rope_parameters
            first = given.get("original_max_position_embeddings") if kind == "longrope" else None
            lengths.append(first or part.config.max_position_embeddings)
            part.rope_type = part.rope_type | {layer: "default"} if layer else "default"
    return min(lengths, default=None)
