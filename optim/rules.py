"""An optimizer from a rule for one leaf."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fn_parallel.core import fast, numbers
from fn_parallel.core.errors import InputError
from fn_parallel.core.layout import Layout, Sharded, as_sharded, mesh_of
from fn_parallel.core.params import zeros_like
from fn_parallel.core.trees import Tree, leaves, with_leaves
from fn_parallel.engine.fusion import elementwise
from fn_parallel.optim.pointwise import SHAPE, only_elementwise
from fn_parallel.optim.transforms import Transformation, decays, trainable
from fn_parallel.optim.whole import on_whole, rounds

Rule = Callable[[Tensor, Tensor, tuple[Tensor, ...], Tensor, bool], tuple[Tensor, Sequence[Tensor]]]
Flat = Callable[..., tuple[Tensor, ...]]  # (grad, *slots, weight, step) -> (update, *slots)


def leafwise(rule: Rule, slots: Sequence[str] = (), whole: bool = False) -> Transformation:
    """An optimizer from `rule(grad, weight, slots, step, decay) -> (update, slots)`.

    `slots` names the state. The rule gets and returns a tuple of such tensors, each like the weight
    and zero at first. `step` counts from 1, and is a scalar in the masters' dtype. `decay` says
    whether the leaf takes weight decay. The update is what to add to the weight.

    The rule is elementwise, and joins the chain's one pass; any other is refused. With `whole` it
    gets each whole leaf, and each expert's apart, and may do anything. The state is a dict with
    "step" and, under each slot's name, its leaves by path.

        def signum(grad, weight, slots, step, decay):
            mu = slots[0].lerp(grad, 0.1)
            return -1e-4 * mu.sign(), (mu,)

        tx = optim.leafwise(signum, slots=["mu"])
    """
    names = (slots,) if isinstance(slots, str) else tuple(slots)
    if len({"step", *names}) <= len(names) or not all(str(x).isidentifier() for x in names):
        raise InputError(f'slots must be distinct names, other than "step": not {names}.')
    flat = {decay: _flat(rule, len(names), decay) for decay in (False, True)}

    def init(params: Tree) -> dict[str, Any]:
        weights, mesh = trainable(params), mesh_of(leaves(params))
        kinds = {(decays(x), fast.wide(as_sharded(x, mesh).layout.dtype)) for x in weights.values()}
        for decay, dtype in () if whole else kinds:
            trial = [
                torch.ones(SHAPE, dtype=dtype, device=mesh.device) for _ in range(len(names) + 2)
            ]
            now = numbers.scalar(1, dtype, mesh.device)
            with only_elementwise([*trial, now]):
                rule(trial[0], trial[-1], tuple(trial[1:-1]), now, decay)
            flat[decay](*trial, now)
        return {"step": 0} | {name: zeros_like(weights) for name in names}

    def update(grads: Tree, state: dict[str, Any], params: Tree) -> tuple[Tree, dict[str, Any]]:
        step, weights, mesh = state["step"] + 1, leaves(params), mesh_of(leaves(params))
        operands = {
            path: [grad, *(state[name][path] for name in names), weights[path]]
            for path, grad in trainable(grads).items()
        }
        alike: dict[tuple[Layout, Any, bool], list[str]] = {}
        for path in operands:
            layout = as_sharded(weights[path], mesh).layout
            alike.setdefault((layout, layout.settings, _is_stack(path, layout)), []).append(path)
        steps = {
            dtype: numbers.scalar(step, dtype, mesh.device)
            for dtype in {fast.wide(layout.dtype) for layout, *_ in alike}
        }
        found: dict[str, list[Any]] = {}
        for (layout, _, stacked), paths in alike.items():
            run, now = flat[decays(weights[paths[0]])], steps[fast.wide(layout.dtype)]
            if whole and layout.held:
                for some in rounds(paths, layout, stacked):
                    results = _on_whole_leaves(
                        run, [operands[p] for p in some], now, layout, stacked
                    )
                    found |= zip(some, results, strict=True)
            else:
                found |= {
                    p: elementwise(run, operands[p], now, results=1 + len(names)) for p in paths
                }
        updates, *kept = ({p: found[p][i] for p in operands} for i in range(1 + len(names)))
        return with_leaves(grads, updates), {"step": step} | dict(zip(names, kept, strict=True))

    return Transformation(init, update)


def _flat(rule: Rule, count: int, decay: bool) -> Flat:
    """The rule as `elementwise` calls one."""

    def leaf_rule(grad: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
        *slots, weight, step = rest
        found = rule(grad, weight, tuple(slots), step, decay)
        pair = isinstance(found, tuple | list) and len(found) == 2
        if not (pair and isinstance(found[1], tuple | list) and len(found[1]) == count):
            raise InputError(f"a rule must return (update, slots), with a tuple of {count} slots.")
        results = found[0], *found[1]
        if not all(isinstance(x, Tensor) and x.shape == weight.shape for x in results):
            raise InputError("a rule's update and slots must be tensors of the weight's shape.")
        # Copies, since a result may be an input that the same pass overwrites.
        return tuple(x.to(weight.dtype, copy=True) for x in results)

    return leaf_rule


def _on_whole_leaves(
    run: Flat, operands: list[list[Any]], step: Tensor, layout: Layout, stacked: bool
) -> list[list[Any]]:
    """For some leaves that lie alike. A matrix's tensors travel together, along dimension 1."""
    mesh, weight = layout.mesh, operands[0][-1]

    def each_matrix(x: Tensor) -> Tensor:
        done = [torch.stack(run(*(y.clone() for y in one), step))[None] for one in x]
        return torch.cat([x[:0, 1:], *done])  # a rank may have none

    def packed(own: list[Any]) -> Tensor:
        parts = [as_sharded(x, mesh).local.to(mesh.device) for x in own]
        return torch.stack(parts, 1) if stacked else torch.stack(parts)[None]

    x = on_whole(each_matrix, torch.cat(list(map(packed, operands))), layout, stacked)
    home = as_sharded(weight, mesh).local

    def leaf(part: Tensor) -> Any:
        part = part.reshape(home.shape).to(home.device, copy=True).contiguous()
        return Sharded(part, layout) if isinstance(weight, Sharded) else part

    return [list(map(leaf, own.unbind(1))) for own in x.tensor_split(len(operands))]


def _is_stack(path: str, layout: Layout) -> bool:
    """Whether the first dimension lists experts. A module's dimensions have no names."""
    dims = layout.dims
    return len(dims) > 1 and (dims[0].name == "experts" or (len(dims) == 3 and "experts" in path))
