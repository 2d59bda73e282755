"""The block loop: the one place that knows of ZeRO-3 gathers, prefetch and compilation."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree

from fn_parallel.core import fast
from fn_parallel.core.layout import Sharded
from fn_parallel.core.trees import Tree, map_leaves
from fn_parallel.engine.workspace import Slot


def gather(tree: Tree) -> Tree:
    """The weights to compute with: each rank's whole slices, in the layout's dtype.

    `value_and_grad` hands a loss such weights already. A function that calls this works on
    masters too, as in evaluation or under `torch.func`.
    """
    return _gather(tree, pin=True)


def scan(
    block: Callable[..., tuple[Tensor, Any]], layers: Sequence[Tree], x: Tensor, *args: Any
) -> tuple[Tensor, list[Any]]:
    """Run `x, stats = block(weights, x, *args)` for each layer; return `x` and all the stats.

    On a GPU in 16 bits the block is compiled, once for all layers that are alike. Under ZeRO-3 a
    layer's weights are held only while it runs, and gathered while the one before it does.
    """
    if fast.applies(x):
        block = fast.compiled(block, dynamic=False)
    slots = [_slots(layer) for layer in layers]
    units = [list(dict.fromkeys(slot.unit for slot in layer)) for layer in slots]
    all_stats = []
    for i, layer in enumerate(layers):
        weights, last = _gather(layer, pin=fast.transformed()), i + 1 == len(layers)
        for unit in () if last else units[i + 1]:
            unit.fetch()
        x, stats = block(weights, x, *args)
        all_stats.append(stats)
        if slots[i] and not fast.transformed():
            outputs = [y for y in pytree.tree_leaves((x, stats)) if isinstance(y, Tensor)]
            slots[i][0].workspace.ran_block(units[i], outputs, keep=last)
    return x, all_stats


def _slots(tree: Tree) -> list[Slot]:
    found = pytree.tree_leaves(tree, is_leaf=lambda leaf: isinstance(leaf, Sharded))
    return [x.value for x in found if isinstance(x, Sharded) and isinstance(x.value, Slot)]


def _gather(tree: Tree, pin: bool) -> Tree:
    def weight(leaf: Any) -> Any:
        if not isinstance(leaf, Sharded) or leaf.sink is not None:
            return leaf
        if isinstance(leaf.value, Slot):
            return leaf.value.weight(pin)
        # Cast last, so that the transpose sums the replicas' gradients in the master's dtype.
        return Sharded(leaf.joined().to(leaf.layout.dtype), leaf.layout.gathered)

    return map_leaves(weight, tree)
