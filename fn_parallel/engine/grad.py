"""The rule: the objective is the total sum over the total count, and replicas add gradients."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fn_parallel import _torch
from fn_parallel.core import fast, nodes, numbers, recording
from fn_parallel.core.batch import Batch
from fn_parallel.core.collectives import psum
from fn_parallel.core.errors import InputError
from fn_parallel.core.layout import Pipeline, Sharded, as_sharded, mesh_of
from fn_parallel.core.mesh import Axes, Mesh
from fn_parallel.core.reverse import check_derivatives, following_the_rule, in_order, pulling
from fn_parallel.core.trees import Tree, flatten, leaves, tree_map
from fn_parallel.engine.blocks import gather
from fn_parallel.engine.fusion import peek, scaled, widened
from fn_parallel.engine.micro_batches import MicroBatches
from fn_parallel.engine.pipeline import execute, sum_over_stages
from fn_parallel.engine.repeat import repeat
from fn_parallel.engine.transforms import NO_PIPELINE
from fn_parallel.engine.workspace import Workspace, without_views
from fn_parallel.engine.written_out import written_out

Result = tuple[Tensor, Any, Tree]  # sum, count, aux
Masters = dict[str, Sharded]
Forward = Callable[[Masters, Any], Result]
NO_TARGETS = "the step has no targets: every label in its rows is -100 or a row's first token."
NONE_COUNTED = "the step has no targets: the loss counted none on any rank."


def value_and_grad(
    loss: Callable[..., Result], micro_batches: int = 1
) -> Callable[..., tuple[tuple[Tensor, Tree], Tree]]:
    """Turn `loss(params, batch, *args) -> (sum, count, aux)` into `((mean, aux), grads)`.

    The rows go through in `micro_batches` parts, one after another.

    `mean` is the total sum over the total count, across ranks and micro-batches, and `grads` is its
    gradient, laid out like `params`; a frozen leaf's is zero. `aux` comes back summed, each row
    counted once. `batch` is a `Batch`, or a tree of tensors that every rank takes whole.

    In fp16, pass the result a `loss_scale`. The backward pass is then that of the mean times the
    scale (or of the sum, if the batch does not know its targets), and `grads` is unscaled again.

    >>> (mean, aux), grads = fp.value_and_grad(model.loss, micro_batches=2)(params, batch)
    >>> f"{mean:.1f}", grads["embed"].local.shape
    ('2.8', torch.Size([16, 8]))
    """
    if micro_batches < 1:
        raise InputError(f"micro_batches must be at least 1, not {micro_batches}.")

    @torch.compiler.disable  # a compiler around it would drop the collectives' transposes
    def run(
        params: Tree, batch: Any, *args: Any, loss_scale: float | Tensor | None = None
    ) -> tuple[tuple[Tensor, Tree], Tree]:
        targets = batch.targets if isinstance(batch, Batch) else None
        if targets is not None:
            recording.refuse(targets == 0, NO_TARGETS)
        given = leaves(params)
        rows = batch.axes if isinstance(batch, Batch) else mesh_of(given).axes()
        masters = {path: as_sharded(leaf, rows.mesh) for path, leaf in given.items()}
        if any(leaf.layout.mesh is not rows.mesh for leaf in masters.values()):
            raise InputError("the parameters and the batch must all be on the same mesh.")

        _, structure = flatten(params)

        def like_params(named: Masters) -> Tree:
            return structure.unflatten(
                [named[p] if isinstance(x, Sharded) else named[p].local for p, x in given.items()]
            )

        def forward(weights: Masters, micro_batch: Any) -> Result:
            return _checked(loss(like_params(weights), micro_batch, *args))

        traced = torch.is_grad_enabled() and any(peek(x).requires_grad for x in masters.values())
        differentiate = _by_vjp if _differentiated() or traced else _in_place
        scalar = partial(numbers.scalar, dtype=torch.float64, device=rows.mesh.device)
        seed = scalar(1 if loss_scale is None else loss_scale)
        seed = seed if loss_scale is None or targets is None else seed / scalar(targets)
        parts = MicroBatches(batch, micro_batches)
        with in_order(), pulling(False), written_out(), rows.mesh._memory_for("activations"):
            if differentiate is _in_place and _by_row(loss, params, parts.at(0), *args):
                parts = MicroBatches(batch, len(batch.own(0)) // batch.group)
            results, sums = differentiate(forward, masters, parts, seed)
        total, count, aux = _totals(results, rows | _pipeline(masters, rows.mesh).axes)
        if targets is None and not fast.transformed():
            recording.refuse(count == 0, NONE_COUNTED)
        factor = (1 / count).to(total.dtype)
        unscale = factor if loss_scale is None else factor / seed.to(factor.dtype)
        grads = {
            path: _gradient(sums[path], unscale, x) if path in sums else _zero(x)
            for path, x in masters.items()
        }
        return (total * factor, aux), like_params(grads)

    return run


def evaluate(
    loss: Callable[..., Result], micro_batches: int = 1
) -> Callable[..., tuple[Tensor, Tree]]:
    """The `(mean, aux)` of `value_and_grad`, with no activations kept but for a transform.

    It takes the same `loss` and `micro_batches`.

    >>> mean, aux = fp.evaluate(model.loss)(params, batch)
    >>> f"{mean:.1f}"
    '2.8'
    """

    @torch.compiler.disable
    def run(params: Tree, batch: Any, *args: Any) -> tuple[Tensor, Tree]:
        given = leaves(params)
        rows = batch.axes if isinstance(batch, Batch) else mesh_of(given).axes()
        stages = _pipeline(given, rows.mesh).axes
        with torch.set_grad_enabled(_differentiated() and torch.is_grad_enabled()), written_out():
            parts = MicroBatches(batch, micro_batches).all()
            results = [_checked(loss(params, part, *args)) for part in parts]
        results = [_of_chunk(result, stages.index + 1 == stages.size) for result in results]
        total, count, aux = _totals(results, rows | stages)
        return (total / count).to(total.dtype), aux

    return run


def _by_row(loss: Callable[..., Result], *args: Any) -> bool:
    """Whether this is the loss of a model that takes a rank's rows one at a time.

    They are then best made micro-batches, which add up in float32 and let ZeRO free the weights.
    """
    ask = getattr(getattr(loss, "__self__", None), "_by_row", None)
    with torch.enable_grad():
        return bool(ask and ask(*args))


def _differentiated() -> bool:
    return fast.transformed() or _torch.in_dual_level()


def _by_vjp(
    forward: Forward, masters: Masters, micro_batches: MicroBatches, seed: Tensor
) -> tuple[list[Result], dict[str, Tensor]]:
    """The definition, which other transforms can differentiate again."""
    if any(x.layout.pipeline for x in masters.values()):
        raise InputError(NO_PIPELINE)

    def objective(parts: dict[str, Tensor]) -> tuple[Tensor, list[Result]]:
        with following_the_rule(set()):
            weights = gather(masters | {p: Sharded(x, masters[p].layout) for p, x in parts.items()})
            results = [forward(weights, micro_batch) for micro_batch in micro_batches.all()]
        total = torch.stack([result[0] for result in results]).sum()
        return total * seed.to(total.dtype), results

    trainable = {path: x for path, x in masters.items() if x.layout.trainable}
    parts = {path: x.local.to(x.layout.mesh.device) for path, x in trainable.items()}
    with pulling():
        sums, results = torch.func.grad(objective, has_aux=True)(parts)
    return results, {
        path: psum(sums[path], x.layout.copies).to(x.local.device) for path, x in trainable.items()
    }


def _in_place(
    forward: Forward, masters: Masters, micro_batches: MicroBatches, seed: Tensor
) -> tuple[list[Result], dict[str, Tensor]]:
    """The same on plain autograd, under which compiled blocks run and ZeRO can free weights."""
    mesh, count = mesh_of(masters), micro_batches.count
    workspace, pipeline = Workspace(masters, count), _pipeline(masters, mesh)

    def through(parts: list[Any]) -> list[Result]:
        found = []

        def objective(index: int, last: bool) -> Tensor:
            result = forward(workspace.leaves(), parts[index])
            kept = without_views(tree_map(Tensor.detach, result), workspace.groups)
            found.append(_of_chunk(kept, last))
            return result[0]

        execute(pipeline, workspace, len(parts), objective, seed)
        return found

    def alone(index: Any, more: bool = True) -> Result:
        workspace.expect(more)
        (result,) = through([micro_batches.at(index)])
        workspace.rest()
        return result

    try:
        if recording.current() and pipeline.chunks == 1 and micro_batches.are_on(mesh.device):
            results = [*repeat(alone, count - 1, mesh.device), alone(count - 1, more=False)]
        else:
            results = through(micro_batches.all())
        sums = workspace.gradients()
    finally:
        workspace.close()
    return results, {
        path: sum_over_stages(sums[path] if x.layout.held else x.local.clone(), x.layout)
        for path, x in masters.items()
        if x.layout.trainable
    }


def _pipeline(named: Mapping[str, Any], mesh: Mesh) -> Pipeline:
    found = {x.layout.pipeline if isinstance(x, Sharded) else None for x in named.values()}
    if len(found) > 1:
        raise InputError("under a pipeline, all the parameters must come from one `Spec.resolve`.")
    return next(iter(found), None) or Pipeline(mesh.axes(), "1f1b", 1)


def _checked(result: Any) -> Result:
    if not isinstance(result, tuple) or len(result) != 3:
        raise TypeError("a loss must return (sum, count, aux); aux may be None.")
    total, count, aux = result
    return tree_map(_as_tensor, (total, count, {} if aux is None else aux))


def _as_tensor(x: Any) -> Tensor:
    return torch.as_tensor(numbers.plain(x))


def _of_chunk(result: Result, last: bool) -> Result:
    """Any chunk may add to the sum, but the targets are counted where they are predicted."""
    return result if last else (result[0], torch.zeros_like(result[1]), result[2])


def _totals(results: list[Result], apart: Axes) -> tuple[Tensor, Tensor, Tree]:
    """The sums over micro-batches and ranks, in one all-reduce. Ranks `apart` do different work."""
    mesh = apart.mesh

    def add(*values: Tensor) -> Tensor:
        terms = [recording.to_device(x, mesh.device) for x in values]
        dtype = (
            fast.accumulation_dtype(terms[0].dtype) if terms[0].is_floating_point() else torch.int64
        )
        return torch.stack(terms).sum(0, dtype=dtype)

    _check_shapes([aux for _, _, aux in results], mesh)
    total, count, aux = tree_map(add, *results)
    check_derivatives(total, mesh)
    if mesh.size == 1:
        return total, count.double(), aux
    stats = nodes.tensors(aux)
    if (mesh.all - apart).index:  # another rank has the same statistics, and reports them
        stats = [x * 0 for x in stats]  # not zeros_like: every rank must join the transpose
    local = [total, count.double(), *stats]
    flat = psum(torch.cat([x.double().flatten() for x in local]), mesh.all)
    pieces = zip(flat.split([x.numel() for x in local]), local, strict=True)
    summed = iter([piece.view(x.shape).to(x.dtype) for piece, x in pieces])
    return next(summed), next(summed), tree_map(lambda _: next(summed), aux)


def _check_shapes(all_aux: list[Tree], mesh: Mesh) -> None:
    """Ranks with buffers of different sizes would crash in the all-reduce."""
    mine = [(path, str([*x.shape])) for aux in all_aux for path, x in leaves(aux).items() if x.ndim]
    found = recording.once(lambda: mesh.exchange(sorted({*mine}))) if mine else []
    first: dict[str, str] = {}
    for path, shape in (each for theirs in found for each in theirs):
        if first.setdefault(path, shape) != shape:
            raise InputError(
                f'"{path}" in the loss\'s aux has the shapes {first[path]} and {shape} in '
                "different micro-batches or ranks, which are added up. Sum it over the rows."
            )


def _gradient(total: Tensor, factor: Tensor, master: Sharded) -> Sharded:
    leaf = Sharded(total, master.layout)
    return scaled(widened(leaf) if total.itemsize < 4 else leaf, factor)


def _zero(leaf: Sharded) -> Sharded:
    """Zeros that take no memory."""
    dtype = fast.accumulation_dtype(leaf.layout.dtype) if leaf.layout.kept_as else None
    return Sharded(leaf.local.new_zeros((), dtype=dtype).expand(leaf.local.shape), leaf.layout)
