"""The arithmetic that a step needs, as model FLOPs utilisation counts it: none is recomputed."""

import math
from collections import Counter
from collections.abc import Callable

from torch import Tensor

from fn_parallel.core.trees import Tree, is_table, leaves
from fn_parallel.models.config import Config

Flops = Callable[[Tensor], float]  # of a step's forward and backward passes, from its positions


def counter(c: Config, params: Tree) -> Flops:
    """Matmuls, with no gradient for a frozen weight; and attention over the keys that are seen."""
    a_token = 0.0
    for path, leaf in leaves(params).items():
        shape = leaf.layout.shape
        is_lookup = is_table(leaf.layout.dims) and path != ("embed" if c.tied else "head")
        if len(shape) > 1 and not (is_lookup or path == "positions"):
            used = c.experts.top_k / c.experts.count if c.experts and len(shape) == 3 else 1
            a_token += (6 if leaf.layout.trainable else 4) * used * math.prod(shape)
    a_pair = 6 * c.heads * (c.head_dim + (c.latent.v_dim if c.latent else c.head_dim))
    windows = Counter(c.windows or [None] * c.layers)

    def flops(positions_BS: Tensor) -> float:
        seen_BS = positions_BS.numpy() + 1
        pairs = sum(n * int(seen_BS.clip(1, window).sum()) for window, n in windows.items())
        return a_token * seen_BS.size + a_pair * pairs

    return flops
