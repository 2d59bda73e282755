"""The rule: the objective is the total sum over the total count, and replicas add gradients."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from fn_parallel.core import fast
from fn_parallel.core.batch import Batch
from fn_parallel.core.collectives import psum
from fn_parallel.core.errors import InputError
from fn_parallel.core.layout import Sharded, as_sharded, mesh_of
from fn_parallel.core.mesh import Axes
from fn_parallel.core.trees import Tree, leaves, tree_map, with_leaves
from fn_parallel.engine.blocks import gather
from fn_parallel.engine.fusion import scaled, widened
from fn_parallel.engine.workspace import Workspace

Result = tuple[Tensor, Any, Tree]  # sum, count, aux
Masters = dict[str, Sharded]
Forward = Callable[[Masters, Any], Result]
NO_TARGETS = "the step has no targets: every label in its rows is -100 or a row's first token."


def value_and_grad(
    loss: Callable[..., Result], micro_batches: int = 1
) -> Callable[..., tuple[tuple[Tensor, Tree], Tree]]:
    """Turn `loss(params, batch, *args) -> (sum, count, aux)` into `((mean, aux), grads)`.

    `mean` is the total sum over the total count, across ranks and micro-batches, and `grads` is
    its gradient, laid out like `params`; a frozen leaf's is zero. `aux` comes back summed, each
    row counted once. `batch` is a `Batch`, or a tree of tensors that every rank takes whole.
    """
    if micro_batches < 1:
        raise InputError(f"micro_batches must be at least 1, not {micro_batches}.")

    def run(params: Tree, batch: Any, *args: Any) -> tuple[tuple[Tensor, Tree], Tree]:
        known = isinstance(batch, Batch) and batch.targets is not None
        if known and not batch.targets:
            raise InputError(NO_TARGETS)
        given = leaves(params)
        rows = batch.axes if isinstance(batch, Batch) else mesh_of(given).axes()
        masters = {path: as_sharded(leaf, rows.mesh) for path, leaf in given.items()}
        if any(leaf.layout.mesh is not rows.mesh for leaf in masters.values()):
            raise InputError("the parameters and the batch must all be on the same mesh.")

        def like_params(named: Masters) -> Tree:
            plain = {p: x.local for p, x in named.items() if not isinstance(given[p], Sharded)}
            return with_leaves(params, named | plain)

        def forward(weights: Masters, micro_batch: Any) -> Result:
            result = loss(like_params(weights), micro_batch, *args)
            if not isinstance(result, tuple) or len(result) != 3:
                raise TypeError("a loss must return (sum, count, aux); aux may be None.")
            total, count, aux = result
            return tree_map(torch.as_tensor, (total, count, {} if aux is None else aux))

        traced = torch.is_grad_enabled() and any(x.local.requires_grad for x in masters.values())
        differentiate = _by_vjp if fast.transformed() or traced else _in_place
        results, sums = differentiate(forward, masters, _cut(batch, micro_batches))
        total, count, aux = _totals(results, rows)
        if not (known or fast.transformed() or count):
            raise InputError("the step has no targets: the loss counted none on any rank.")
        factor = (1 / count).to(total.dtype)
        grads = {
            path: _gradient(sums[path], factor, x) if path in sums else _zero(x)
            for path, x in masters.items()
        }
        return (total * factor, aux), like_params(grads)

    return run


def evaluate(
    loss: Callable[..., Result], micro_batches: int = 1
) -> Callable[..., tuple[Tensor, Tree]]:
    """The `(mean, aux)` of `value_and_grad`, with no gradient and no activations kept."""

    @torch.no_grad()
    def run(params: Tree, batch: Any, *args: Any) -> tuple[Tensor, Tree]:
        rows = batch.axes if isinstance(batch, Batch) else mesh_of(leaves(params)).axes()
        results = [loss(params, part, *args) for part in _cut(batch, micro_batches)]
        total, count, aux = _totals(results, rows)
        return (total / count).to(total.dtype), aux

    return run


def _by_vjp(
    forward: Forward, masters: Masters, micro_batches: list[Any]
) -> tuple[list[Result], dict[str, Tensor]]:
    """The definition, which other transforms can differentiate again."""

    def objective(parts: dict[str, Tensor]) -> tuple[Tensor, list[Result]]:
        weights = gather(masters | {p: Sharded(x, masters[p].layout) for p, x in parts.items()})
        results = [forward(weights, micro_batch) for micro_batch in micro_batches]
        return torch.stack([result[0] for result in results]).sum(), results

    parts = {path: x.local for path, x in masters.items() if x.layout.trainable}
    sums, results = torch.func.grad(objective, has_aux=True)(parts)
    return results, {path: psum(x, masters[path].layout.copies) for path, x in sums.items()}


def _in_place(
    forward: Forward, masters: Masters, micro_batches: list[Any]
) -> tuple[list[Result], dict[str, Tensor]]:
    """The same on plain autograd, under which compiled blocks run and ZeRO can free weights."""
    workspace, results = Workspace(masters, len(micro_batches)), []
    try:
        for i, micro_batch in enumerate(micro_batches, 1):
            workspace.begin(last=i == len(micro_batches))
            with torch.enable_grad():
                result = forward(workspace.leaves(), micro_batch)
                workspace.backward(result[0])
            results.append(tree_map(Tensor.detach, result))
        return results, workspace.gradients()
    finally:
        workspace.close()


def _cut(batch: Any, parts: int) -> list[Any]:
    if parts == 1:
        return [batch]
    rows = len(batch if isinstance(batch, Batch) else pytree.tree_leaves(batch)[0])
    size = max(1, -(-rows // parts))

    def part(start: int) -> Any:
        if isinstance(batch, Batch):
            return batch.rows(start, start + size)
        return tree_map(lambda x: x[start : start + size], batch)

    return [part(start) for start in range(0, max(1, rows), size)]


def _totals(results: list[Result], rows: Axes) -> tuple[Tensor, Tensor, Tree]:
    """The sums over micro-batches and ranks, in one all-reduce."""
    mesh = rows.mesh

    def add(*values: Tensor) -> Tensor:
        terms = [fast.to_device(x, mesh.device) for x in values]
        dtype = fast.wide(terms[0].dtype) if terms[0].is_floating_point() else torch.int64
        return torch.stack(terms).sum(0, dtype=dtype)

    total, count, aux = tree_map(add, *results)
    if mesh.size == 1:
        return total, count.double(), aux
    stats = pytree.tree_leaves(aux)
    if (mesh.all - rows).index:  # another rank has the same rows, and reports them
        stats = [x * 0 for x in stats]  # not zeros_like: every rank must join the transpose
    local = [total, count.double(), *stats]
    flat = psum(torch.cat([x.double().flatten() for x in local]), mesh.all)
    pieces = zip(flat.split([x.numel() for x in local]), local, strict=True)
    summed = iter([piece.view(x.shape).to(x.dtype) for piece, x in pieces])
    return next(summed), next(summed), tree_map(lambda _: next(summed), aux)


def _gradient(total: Tensor, factor: Tensor, master: Sharded) -> Sharded:
    leaf = Sharded(total, master.layout)
    return scaled(widened(leaf) if total.itemsize < 4 else leaf, factor)


def _zero(leaf: Sharded) -> Sharded:
    """Zeros that take no memory."""
    return Sharded(leaf.local.new_zeros(()).expand(leaf.local.shape), leaf.layout)
