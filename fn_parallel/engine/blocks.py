"""The block loop: the one place that knows of gathers, recomputation, compilation and stages."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from fn_parallel.core import fast, nodes, numbers, tape, transfers
from fn_parallel.core.errors import InputError
from fn_parallel.core.layout import Layout, Pipeline, Sharded, mesh_of
from fn_parallel.core.reverse import check_weight
from fn_parallel.core.sums import WithSink
from fn_parallel.core.trees import Tree, map_leaves, sharded_leaves
from fn_parallel.engine.transforms import NO_PIPELINE
from fn_parallel.engine.workspace import LazyWeight, Pass, WeightGroup, without_views

Block = Callable[..., tuple[Tensor, Any]]


def gather(tree: Tree) -> Tree:
    """The weights to compute with: each rank's whole slices, in the layout's dtype.

    `value_and_grad` hands a loss such weights already. A function that calls this works on masters
    too, as in evaluation or under `torch.func`.

    >>> masters = model.load(fp.Spec(mesh={"dp": 2}, zero={"stage": 3}), mesh, "bf16")
    >>> weight = fp.gather(masters["embed"]).local
    >>> masters["embed"].local.shape, weight.shape, weight.dtype
    (torch.Size([8, 8]), torch.Size([16, 8]), torch.bfloat16)
    """
    return _gather(tree, pin=True)


def scan(
    block: Block, layers: Sequence[Tree], x: Tree | Callable[[], Tree], *args: Any
) -> tuple[Any, list[Any]]:
    """Run `x, stats = block(weights, x, *args)` for each layer; return `x` and all the stats.

    `x` is a tensor, or without a pipeline any tree of them. On a GPU in 16 bits the block is
    compiled, once for all layers that are alike. Under ZeRO-3 a layer's weights are held only while
    it runs, and gathered while the one before it does.

    Under a pipeline only some layers run here, and the others' stats are None. So is the `x`
    returned, unless the last layer was among them. If the first `x` reads weights, give a function
    that makes it: only the first stage calls that.

    >>> def block(p, x, gain):
    ...     return gain * x * p["mlp_norm"].local, x.sum()
    >>> fp.scan(block, params["layers"], torch.ones(8), 2.0)[1]
    [tensor(8.), tensor(16.)]
    """

    def start() -> Tensor:
        return x() if callable(x) else x

    first = next((some[0] for some in map(sharded_leaves, layers) if some), None)
    if first is None or (pipeline := first.layout.pipeline) is None:
        return run_blocks(block, layers, start(), args)
    chunks, leaf = [], first
    for layer in layers:  # one with no weights runs with the layer before it
        leaf = next(iter(sharded_leaves(layer)), leaf)
        chunks.append(leaf.layout.chunks)
    stats: list[Any] = [None] * len(layers)

    def run(chunk: int, x: Tensor | None) -> Tensor:
        mine = [i for i, own in enumerate(chunks) if own == (chunk,)]
        x, found = run_blocks(block, [layers[i] for i in mine], start() if x is None else x, args)
        if chunk + 1 < pipeline.chunks and not isinstance(x, Tensor):
            raise InputError("between the stages of a pipeline, `x` must be one tensor.")
        for i, value in zip(mine, found, strict=True):
            stats[i] = value
        return x

    if not isinstance(source := first.value, LazyWeight):
        if fast.transformed() or (torch.is_grad_enabled() and first.local.requires_grad):
            raise InputError(NO_PIPELINE)
        return _relay(run, pipeline), stats
    current = source.workspace.current
    if current.scans:
        raise InputError("under a pipeline, a loss can call `scan` only once.")
    current.scans, y = 1, run(current.chunk, current.input)
    if current.chunk + 1 == pipeline.chunks:
        return y, stats
    current.output = y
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


def run_blocks(
    block: Block, layers: Sequence[Tree], x: Tensor, args: Any = ()
) -> tuple[Tensor, list[Any]]:
    """`scan`, for layers that are all on this stage."""
    if any(map(fast.applies, nodes.tensors(x))):
        mesh = mesh_of(dict(enumerate(next(filter(None, map(sharded_leaves, layers)), []))))
        block, args = mesh._compiled(block, dynamic=False), nodes.map_trees(numbers.plain, args)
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
    leaves, weights = sharded_leaves(layer), _gather(layer, pin=fast.transformed())
    for group in _groups(sharded_leaves(after)):
        group.fetch()
    result = _call(partial(block, weights), leaves[0].layout if leaves else None, recompute)
    if leaves and isinstance(source := leaves[0].value, LazyWeight) and not fast.transformed():
        result = without_views(result, _groups(leaves))
        outputs = nodes.tensors(result)
        source.workspace.ran_block(_groups(leaves), outputs, keep=after is None)
    return result


@contextmanager
def without_backward(tree: Tree) -> Iterator[None]:
    """For a use of some weights that has no backward pass, and must not keep them gathered."""
    source = next((x.value for x in sharded_leaves(tree) if isinstance(x.value, LazyWeight)), None)
    if source is None:
        yield
        return
    workspace, real = source.workspace, source.workspace.current
    workspace.current = current = Pass(real.chunk, [])
    try:
        yield
    finally:
        workspace.current = real
        for group in current.first_read:
            group.pins.discard(current)
            group.release()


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


def _groups(leaves: list[Sharded]) -> list[WeightGroup]:
    sources = [leaf.value for leaf in leaves if isinstance(leaf.value, LazyWeight)]
    return list(dict.fromkeys(source.group for source in sources if source.group))


def _gather(tree: Tree, pin: bool) -> Tree:
    def weight(leaf: Any) -> Any:
        if not isinstance(leaf, Sharded) or isinstance(leaf.value, WithSink):
            return leaf
        if isinstance(leaf.value, LazyWeight):
            return leaf.value.weight(pin)
        if not leaf.layout.held:
            return leaf
        check_weight(leaf.local, leaf.layout.mesh)
        # Cast last, so that the transpose sums the replicas' gradients in the master's dtype.
        return Sharded(leaf.joined().to(leaf.layout.dtype), leaf.layout.gathered)

    return map_leaves(weight, tree)
