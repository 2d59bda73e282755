"""An optimizer from a rule for one leaf."""

from collections.abc import Callable, Sequence
from functools import cache, partial, wraps
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from fn_parallel import _torch
from fn_parallel.core import fast, nodes, numbers
from fn_parallel.core.errors import InputError
from fn_parallel.core.layout import Layout, Sharded, as_sharded, mesh_of
from fn_parallel.core.mesh import Mesh
from fn_parallel.core.params import zeros_like
from fn_parallel.core.trees import Tree, leaves, with_leaves
from fn_parallel.engine.fusion import elementwise
from fn_parallel.optim.pointwise import SHAPE, Tracer
from fn_parallel.optim.transforms import Transformation, decays, trainable
from fn_parallel.optim.whole import on_whole, rounds

Slots = tuple[Tensor, ...]
Rule = Callable[[Tensor, Tensor, Slots, Any, bool], tuple[Tensor, Sequence[Tensor]]]
Scalars = Callable[[Any, bool], Sequence[Any]]
Flat = Callable[..., Any]  # of (grad, *slots, weight, *scalars)
Operands = dict[str, list[Any]]  # some leaves for each path


class RuleState(SimpleNamespace):
    """`step`, and under each slot's name a dict of the trainable leaves by path."""


nodes.register(
    RuleState,
    lambda state: (list(vars(state).values()), tuple(vars(state)), tuple(vars(state))),
    lambda names, children: RuleState(**dict(zip(names, children, strict=True))),
)


def leafwise(
    rule: Rule, slots: Sequence[str] = (), whole: bool = False, *, scalars: Scalars | None = None
) -> Transformation:
    """An optimizer from `rule(grad, weight, slots, step, decay) -> (update, slots)`.

    `slots` names the state. The rule gets and returns a tuple of such tensors, each like the weight
    and zero at first. `step` counts from 1, and is a scalar in the masters' dtype. `decay` says
    whether the leaf takes weight decay. The update is what to add to the weight.

    The rule is elementwise, and joins the chain's one pass; any other is refused. With `whole` it
    gets each whole leaf, and each expert's apart, and may do anything. The state has `step` and,
    under each slot's name, its leaves by path.

    `scalars(step, decay)` may work out some numbers for the step with Python's own arithmetic. The
    rule then gets a tuple of those, as scalars, in place of `step`.

    >>> def signum(grad, weight, slots, step, decay):
    ...     mu = slots[0].lerp(grad, 0.1)
    ...     return -0.5 * mu.sign(), (mu,)
    >>> tx, w = optim.leafwise(signum, slots=["mu"]), {"w": torch.ones(2)}
    >>> tx.update({"w": torch.tensor([3.0, -4.0])}, tx.init(w), w)[0]
    {'w': tensor([-0.5000,  0.5000])}
    """
    names = (slots,) if isinstance(slots, str) else tuple(slots)
    if len({"step", *names}) <= len(names) or not all(str(x).isidentifier() for x in names):
        raise InputError(f'slots must be distinct names, other than "step": not {names}.')

    def call(decay: bool, grad: Tensor, *rest: Tensor) -> Any:
        """`rest` is the slots, the weight, and then the scalars."""
        *own, weight = rest[: len(names) + 1]
        given = rest[len(names) + 1 :]
        return rule(grad, weight, tuple(own), given if scalars else given[0], decay)

    def init(params: Tree) -> RuleState:
        weights, mesh = trainable(params), mesh_of(leaves(params))
        for decay, dtype in () if whole or scalars else dict.fromkeys(map(_kind, weights.values())):
            _traced(partial(call, decay), len(names), [1], dtype, mesh)  # to refuse it early
        return RuleState(step=0, **{name: zeros_like(weights) for name in names})

    def update(grads: Tree, state: RuleState, params: Tree) -> tuple[Tree, RuleState]:
        step, weights, named = state.step + 1, leaves(params), trainable(grads)
        kinds: dict[tuple[bool, torch.dtype], Operands] = {}
        for path, grad in named.items():
            operands = [grad, *(getattr(state, name)[path] for name in names), weights[path]]
            kinds.setdefault(_kind(weights[path]), {})[path] = operands
        found: Operands = {}
        for (decay, dtype), some in kinds.items():
            given, mesh = scalars(step, decay) if scalars else [step], mesh_of(weights)
            if whole:
                given = [numbers.scalar(x, dtype, mesh.device) for x in given]
                found |= _on_whole_leaves(partial(call, decay), some, given, mesh)
                continue
            if str(getattr(rule, "__module__", "")).startswith(f"{__package__}."):
                run = _untraced(rule, len(names))
            else:
                run, given = _traced(partial(call, decay), len(names), given, dtype, mesh)
            for path, operands in some.items():
                found[path] = elementwise(run, operands, *given, results=1 + len(names))
        updates, *kept = ({p: found[p][i] for p in named} for i in range(1 + len(names)))
        after = RuleState(step=step, **dict(zip(names, kept, strict=True)))
        return with_leaves(grads, updates), after

    return Transformation(init, update)


def _kind(weight: Sharded | Tensor) -> tuple[bool, torch.dtype]:
    dtype = weight.layout.dtype if isinstance(weight, Sharded) else weight.dtype
    return decays(weight), fast.accumulation_dtype(dtype)


def _results(found: Any, weight: Tensor, count: int) -> tuple[Tensor, ...]:
    pair = isinstance(found, tuple | list) and len(found) == 2
    if not (pair and isinstance(found[1], tuple | list) and len(found[1]) == count):
        raise InputError(f"a rule must return (update, slots), with a tuple of {count} slots.")
    if not all(isinstance(x, Tensor) and x.shape == weight.shape for x in (found[0], *found[1])):
        raise InputError("a rule's update and slots must be tensors of the weight's shape.")
    return found[0], *found[1]


@cache  # the same function for the same rule, so that it is compiled once
def _untraced(rule: Rule, slots: int) -> Flat:
    """Our own rules are elementwise, close over nothing, and have the decay among their scalars."""

    @wraps(rule)  # which keeps any kernel for the host: see `fusion._on_host`
    def run(grad: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
        update, kept = rule(grad, rest[slots], rest[:slots], rest[slots + 1 :], True)
        return update, *kept

    return run


def _traced(
    run: Flat, slots: int, given: Sequence[Any], dtype: torch.dtype, mesh: Mesh
) -> tuple[Flat, list[Any]]:
    """What the fused pass is to run, and its scalars. It refuses a rule that is not elementwise."""

    def as_written(*tensors: Tensor) -> tuple[Tensor, ...]:
        weight = tensors[slots + 1]
        return tuple(x.to(weight.dtype) for x in _results(run(*tensors), weight, slots))

    scalars = [numbers.scalar(x, dtype, mesh.device).squeeze() for x in given]
    if fast.levels("Vmap") or fast.levels("Jvp"):  # they turn elementwise operators into others
        return as_written, scalars
    with _torch.without_transforms():
        trial = [torch.ones(SHAPE, dtype=dtype, device=mesh.device) for _ in range(slots + 2)]
    tracer = Tracer(trial, [] if fast.transformed() else scalars)
    with tracer.tracing():
        found = run(*trial, *scalars)
    results = _results(found, trial[-1], slots)
    if fast.transformed():
        return as_written, scalars
    if any(x.requires_grad for x in results):
        # It reads a tensor that autograd follows. So that `elementwise` does not put it off:
        return as_written, [x.clone().requires_grad_() for x in scalars]
    traced, derived = tracer.as_rule(results)
    # Numbers stay numbers, since the pass takes all those as one vector.
    kept = [x if numbers.is_number(x) else y for x, y in zip(given, scalars, strict=True)]
    return traced, kept + derived


def _on_whole_leaves(run: Flat, operands: Operands, scalars: list[Tensor], mesh: Mesh) -> Operands:
    alike: dict[tuple[Layout, Any, bool], list[str]] = {}
    for path, (*_, weight) in operands.items():
        layout = as_sharded(weight, mesh).layout
        alike.setdefault((layout, layout.settings, _is_stack(path, layout)), []).append(path)
    found = {path: own[:-1] for path, own in operands.items()}  # empty, on another stage
    for (layout, _, stacked), paths in alike.items():
        for some in rounds(paths, layout, stacked) if layout.held else ():
            results = _one_round(run, [operands[path] for path in some], scalars, layout, stacked)
            found |= zip(some, results, strict=True)
    return found


def _one_round(
    run: Flat, operands: list[list[Any]], scalars: list[Tensor], layout: Layout, stacked: bool
) -> list[list[Any]]:
    """For some leaves that lie alike. A matrix's tensors travel together, along dimension 1."""
    mesh, weight = layout.mesh, operands[0][-1]

    def one_matrix(grad: Tensor, *rest: Tensor) -> Tensor:
        # An fp16 overflow is skipped after this, and would make a decomposition raise first.
        finite = grad.isfinite().all()
        found = run(grad.where(finite, 0), *(x.clone() for x in rest), *scalars)
        results = [x.to(rest[-1].dtype) for x in _results(found, rest[-1], len(rest) - 1)]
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
