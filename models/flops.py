"""The arithmetic that a step needs, as model FLOPs utilisation counts it: none is recomputed."""

import math
from collections import Counter
from collections.abc import Callable

from torch import Tensor

from fn_parallel.core.trees import Tree, is_table, leaves
from fn_parallel.models.decoder import Decoder
from fn_parallel.models.layers import Attention, DeltaNet, LatentAttention, MoE
from fn_parallel.models.layers.layer import walk

Flops = Callable[[Tensor], float]  # of a step's forward and backward passes, from its positions


def counter(decoder: Decoder, params: Tree) -> Flops | None:
    """Matmuls, with no gradient for a frozen weight; and attention over the keys that are seen.

    None if there are experts whose router does not tell its `top_k`.
    """
    a_pair, shares = Counter[int | None](), set()  # by window; and of the experts that a token uses
    a_token, head = 0.0, "embed" if decoder.tied else "head"
    for _, layer in walk(decoder):
        if isinstance(layer, Attention):
            a_pair[layer.window] += 12 * layer.heads * layer.head_size
        elif isinstance(layer, LatentAttention):
            sizes = layer.plain_size + layer.rotary_size + layer.value_size
            a_pair[layer.window] += 6 * layer.heads * sizes
        elif isinstance(layer, DeltaNet):  # the state is read twice and written once
            a_token += 18 * layer.value_heads * layer.key_size * layer.value_size
        elif isinstance(layer, MoE):
            inner = [x for _, x in walk(layer) if hasattr(x, "top_k")]
            shares.add(inner[0].top_k / layer.experts if inner else None)
    share = shares.pop() if len(shares) == 1 else None
    for path, leaf in leaves(params).items():
        dims = leaf.layout.dims
        if len(dims) > 1 and (path == head or not is_table(dims)) and path != "positions":
            if (used := share if dims[0].name == "experts" else 1) is None:
                return None
            if path.startswith("mtp.") and not decoder.mtp:
                continue
            used *= 1 + len(decoder.mtp) * (path == head)
            a_token += (6 if leaf.layout.trainable else 4) * used * math.prod(leaf.layout.shape)

    def flops(positions_BS: Tensor) -> float:
        seen_BS = positions_BS.numpy() + 1
        pairs = sum(n * int(seen_BS.clip(1, window).sum()) for window, n in a_pair.items())
        return a_token * seen_BS.size + pairs

    return flops
