"""An optimizer from a rule for one leaf."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fn_parallel import _torch
from fn_parallel.core import fast, numbers
from fn_parallel.core.errors import InputError
from fn_parallel.core.layout import Layout, Sharded, as_sharded, mesh_of
from fn_parallel.core.mesh import Mesh
from fn_parallel.core.params import zeros_like
from fn_parallel.core.trees import Tree, leaves, with_leaves
from fn_parallel.engine.fusion import elementwise
from fn_parallel.optim.pointwise import SHAPE, Tracer
from fn_parallel.optim.transforms import Transformation, decays, trainable
from fn_parallel.optim.whole import on_whole, rounds

Rule = Callable[[Tensor, Tensor, tuple[Tensor, ...], Tensor, bool], tuple[Tensor, Sequence[Tensor]]]
Flat = Callable[..., tuple[Tensor, ...]]  # (grad, *slots, weight, *scalars) -> (update, *slots)
Operands = dict[str, list[Any]]  # some leaves for each path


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

    def init(params: Tree) -> dict[str, Any]:
        weights, mesh = trainable(params), mesh_of(leaves(params))
        for decay, dtype in () if whole else dict.fromkeys(map(_kind, weights.values())):
            _fused(rule, len(names), numbers.scalar(1, dtype, mesh.device), decay)  # or refuse it
        return {"step": 0} | {name: zeros_like(weights) for name in names}

    def update(grads: Tree, state: dict[str, Any], params: Tree) -> tuple[Tree, dict[str, Any]]:
        step, weights, mesh = state["step"] + 1, leaves(params), mesh_of(leaves(params))
        named = trainable(grads)
        kinds: dict[tuple[bool, torch.dtype], Operands] = {}
        for path, grad in named.items():
            operands = [grad, *(state[name][path] for name in names), weights[path]]
            kinds.setdefault(_kind(weights[path]), {})[path] = operands
        found: Operands = {}
        for (decay, dtype), some in kinds.items():
            now = numbers.scalar(step, dtype, mesh.device)
            if whole:
                found |= _on_whole_leaves(partial(_call, rule, decay), some, now, mesh)
                continue
            run, scalars = _fused(rule, len(names), now, decay)
            for path, operands in some.items():
                found[path] = elementwise(run, operands, *scalars, results=1 + len(names))
        updates, *kept = ({p: found[p][i] for p in named} for i in range(1 + len(names)))
        return with_leaves(grads, updates), {"step": step} | dict(zip(names, kept, strict=True))

    return Transformation(init, update)


def _kind(weight: Sharded | Tensor) -> tuple[bool, torch.dtype]:
    dtype = weight.layout.dtype if isinstance(weight, Sharded) else weight.dtype
    return decays(weight), fast.accumulation_dtype(dtype)


def _call(rule: Rule, decay: bool, grad: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
    *slots, weight, step = rest
    results = _checked(rule(grad, weight, tuple(slots), step, decay), weight, len(slots))
    return tuple(x.to(weight.dtype) for x in results)


def _checked(found: Any, weight: Tensor, count: int) -> tuple[Tensor, ...]:
    pair = isinstance(found, tuple | list) and len(found) == 2
    if not (pair and isinstance(found[1], tuple | list) and len(found[1]) == count):
        raise InputError(f"a rule must return (update, slots), with a tuple of {count} slots.")
    if not all(isinstance(x, Tensor) and x.shape == weight.shape for x in (found[0], *found[1])):
        raise InputError("a rule's update and slots must be tensors of the weight's shape.")
    return found[0], *found[1]


def _fused(rule: Rule, count: int, step: Tensor, decay: bool) -> tuple[Flat, list[Tensor]]:
    """The rule as `elementwise` takes one, and its scalars."""

    def as_written(*tensors: Tensor) -> tuple[Tensor, ...]:
        return _call(rule, decay, *tensors)

    if fast.levels("Vmap") or fast.levels("Jvp"):  # they turn elementwise operators into others
        return as_written, [step]
    with _torch.without_transforms():
        trial = [torch.ones(SHAPE, dtype=step.dtype, device=step.device) for _ in range(count + 2)]
    tracer = Tracer(trial, None if fast.transformed() else step)
    with tracer.tracing():
        found = rule(trial[0], trial[-1], tuple(trial[1:-1]), step, decay)
    results = _checked(found, trial[-1], count)
    if fast.transformed():
        return as_written, [step]
    if any(x.requires_grad for x in results):
        # It closes over a tensor that autograd follows. So that `elementwise` does not put it off:
        return as_written, [step.clone().requires_grad_()]
    return tracer.as_rule(results)


def _on_whole_leaves(run: Flat, operands: Operands, step: Tensor, mesh: Mesh) -> Operands:
    alike: dict[tuple[Layout, Any, bool], list[str]] = {}
    for path, (*_, weight) in operands.items():
        layout = as_sharded(weight, mesh).layout
        alike.setdefault((layout, layout.settings, _is_stack(path, layout)), []).append(path)
    found = {path: own[:-1] for path, own in operands.items()}  # empty, on another stage
    for (layout, _, stacked), paths in alike.items():
        for some in rounds(paths, layout, stacked) if layout.held else ():
            results = _one_round(run, [operands[path] for path in some], step, layout, stacked)
            found |= zip(some, results, strict=True)
    return found


def _one_round(
    run: Flat, operands: list[list[Any]], step: Tensor, layout: Layout, stacked: bool
) -> list[list[Any]]:
    """For some leaves that lie alike. A matrix's tensors travel together, along dimension 1."""
    mesh, weight = layout.mesh, operands[0][-1]

    def one_matrix(grad: Tensor, *rest: Tensor) -> Tensor:
        # An fp16 overflow is skipped after this, and would make a decomposition raise first.
        finite = grad.isfinite().all()
        results = run(grad.where(finite, 0), *(x.clone() for x in rest), step)
        return torch.stack(results).where(finite, torch.nan)

    def each_matrix(x: Tensor) -> Tensor:
        return torch.cat([x[:0, 1:], *(one_matrix(*one)[None] for one in x)])  # there may be none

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
