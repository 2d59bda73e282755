"""The block loop: the one place that knows of gathers, recomputation, compilation and stages."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from fn_parallel.core import fast, numbers, tape, transfers
from fn_parallel.core.errors import InputError
from fn_parallel.core.layout import Layout, Pipeline, Sharded
from fn_parallel.core.reverse import check_weight
from fn_parallel.core.trees import Tree, map_leaves
from fn_parallel.engine.transforms import NO_PIPELINE
from fn_parallel.engine.workspace import Pass, Slot, Unit, without_views

Block = Callable[..., tuple[Tensor, Any]]


def gather(tree: Tree) -> Tree:
    """The weights to compute with: each rank's whole slices, in the layout's dtype.

    `value_and_grad` hands a loss such weights already. A function that calls this works on
    masters too, as in evaluation or under `torch.func`.
    """
    return _gather(tree, pin=True)


def scan(
    block: Block, layers: Sequence[Tree], x: Tensor | Callable[[], Tensor], *args: Any
) -> tuple[Any, list[Any]]:
    """Run `x, stats = block(weights, x, *args)` for each layer; return `x` and all the stats.

    On a GPU in 16 bits the block is compiled, once for all layers that are alike. Under ZeRO-3 a
    layer's weights are held only while it runs, and gathered while the one before it does.

    Under a pipeline only some layers run here, and the others' stats are None. So is the `x`
    returned, unless the last layer was among them. If the first `x` reads weights, give a function
    that makes it: only the first stage calls that.
    """

    def start() -> Tensor:
        return x() if callable(x) else x

    first = _sharded(layers[0]) if layers else []
    if not first or (pipeline := first[0].layout.pipeline) is None:
        return _run(block, layers, start(), args)
    leaves = [_sharded(layer) for layer in layers]
    stats: list[Any] = [None] * len(layers)

    def run(chunk: int, x: Tensor | None) -> Tensor:
        mine = [i for i, some in enumerate(leaves) if some[0].layout.chunks == (chunk,)]
        x, found = _run(block, [layers[i] for i in mine], start() if x is None else x, args)
        for i, value in zip(mine, found, strict=True):
            stats[i] = value
        return x

    if not isinstance(slot := leaves[0][0].value, Slot):
        if fast.transformed() or (torch.is_grad_enabled() and leaves[0][0].local.requires_grad):
            raise InputError(NO_PIPELINE)
        return _relay(run, pipeline), stats
    own = slot.workspace.current
    if own.scans:
        raise InputError("under a pipeline, a loss can call `scan` only once.")
    own.scans, y = 1, run(own.chunk, own.input)
    if own.chunk + 1 == pipeline.chunks:
        return y, stats
    own.output = y
    return None, stats


def _relay(run: Callable[[int, Tensor | None], Tensor], pipeline: Pipeline) -> Tensor | None:
    """A forward pass with no schedule: each chunk hands on to the next."""
    stages = pipeline.axes
    for chunk in range(stages.index, pipeline.chunks, stages.size):
        x = run(
            chunk, transfers.receive(stages, (chunk - 1) % stages.size).wait() if chunk else None
        )
        if chunk + 1 == pipeline.chunks:
            return x
        transfers.send(x, stages, (chunk + 1) % stages.size)()
    return None


def _run(block: Block, layers: Sequence[Tree], x: Tensor, args: Any) -> tuple[Tensor, list[Any]]:
    if fast.applies(x):
        block, args = fast.compiled(block, dynamic=False), pytree.tree_map(numbers.plain, args)
    all_stats = []
    for layer, after in zip(layers, [*layers[1:], None], strict=False):
        x, stats = run_block(partial(_apply, block, x, args), layer, after)
        all_stats.append(stats)
    return x, all_stats


def _apply(block: Block, x: Tensor, args: Any, weights: Tree) -> tuple[Tensor, Any]:
    return block(weights, x, *args)


def run_block(
    block: Callable[[Tree], Any], layer: Tree, after: Tree | None, recompute: bool = False
) -> Any:
    """`block(weights)`, with those of the layer `after` it on their way meanwhile.

    With `recompute`, it is recomputed in full if the spec has no `remat`.
    """
    leaves, weights = _sharded(layer), _gather(layer, pin=fast.transformed())
    for unit in _units(_sharded(after)):
        unit.fetch()
    result = _call(partial(block, weights), leaves[0].layout if leaves else None, recompute)
    if leaves and isinstance(slot := leaves[0].value, Slot) and not fast.transformed():
        result = without_views(result, _units(leaves))
        outputs = [y for y in pytree.tree_leaves(result) if isinstance(y, Tensor)]
        slot.workspace.ran_block(_units(leaves), outputs, keep=after is None)
    return result


@contextmanager
def aside(tree: Tree) -> Iterator[None]:
    """For a use of some weights that has no backward pass, and must not keep them gathered."""
    slot = next((x.value for x in _sharded(tree) if isinstance(x.value, Slot)), None)
    if slot is None:
        yield
        return
    workspace, real = slot.workspace, slot.workspace.current
    workspace.current = own = Pass(real.chunk, [])
    try:
        yield
    finally:
        workspace.current = real
        for unit in own.first_read:
            unit.pins.discard(own)
            unit.release()


def _call(block: Callable[[], Any], layout: Layout | None, recompute: bool) -> Any:
    """A transform has no way to drop saved tensors, and keeps them: the numbers are the same."""
    if not layout or fast.transformed() or not torch.is_grad_enabled():
        return block()
    if layout.remat == "none" and not recompute:
        return block()
    contexts = partial(tape.both_runs, selective=layout.remat == "selective")
    # From this, torch learns whose random state and autocast to restore.
    device = torch.empty(0, device=layout.mesh.device)
    # Stopping at the last saved tensor could leave other ranks waiting in a collective after it.
    with set_checkpoint_early_stop(False):
        return checkpoint(lambda _: block(), device, use_reentrant=False, context_fn=contexts)


def _units(leaves: list[Sharded]) -> list[Unit]:
    slots = [leaf.value for leaf in leaves if isinstance(leaf.value, Slot)]
    return list(dict.fromkeys(slot.unit for slot in slots if slot.unit))


def _sharded(tree: Tree) -> list[Sharded]:
    found = pytree.tree_leaves(tree, is_leaf=lambda leaf: isinstance(leaf, Sharded))
    return [leaf for leaf in found if isinstance(leaf, Sharded)]


def _gather(tree: Tree, pin: bool) -> Tree:
    def weight(leaf: Any) -> Any:
        if not isinstance(leaf, Sharded) or leaf.sink is not None:
            return leaf
        if isinstance(leaf.value, Slot):
            return leaf.value.weight(pin)
        if not leaf.layout.held:
            return leaf
        check_weight(leaf.local, leaf.layout.mesh)
        # Cast last, so that the transpose sums the replicas' gradients in the master's dtype.
        return Sharded(leaf.joined().to(leaf.layout.dtype), leaf.layout.gathered)

    return map_leaves(weight, tree)
