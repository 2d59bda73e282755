"""Muon: momentum, orthogonalised whole matrix by whole matrix."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fn_parallel.core import fast
from fn_parallel.core.errors import InputError
from fn_parallel.core.layout import Layout, Sharded, as_sharded, mesh_of
from fn_parallel.core.trees import Tree, hidden_matrices, leaves, select, with_leaves
from fn_parallel.engine.fusion import elementwise
from fn_parallel.optim.adam import adamw
from fn_parallel.optim.rules import RuleState, Slots, leafwise
from fn_parallel.optim.schedules import Schedule
from fn_parallel.optim.transforms import Transformation, trainable
from fn_parallel.optim.whole import on_whole, rounds

QUINTIC, ROUNDS = (3.4445, -4.775, 2.0315), 5  # the Newton-Schulz iteration of torch.optim.Muon


class MuonState(NamedTuple):
    velocity: dict[str, Any]  # by path, for the matrices
    adamw: RuleState  # for the other leaves


def muon(
    lr: float | Schedule,
    betas: tuple[float, float] = (0.9, 0.95),
    eps: float = 1e-8,
    weight_decay: float = 0.1,
    momentum: float = 0.95,
    matrices: str | Sequence[str] | None = None,
) -> Transformation:
    """Muon with Nesterov momentum and AdamW's update size, and `adamw` for the other leaves.

    `lr` and `weight_decay` serve both, and `betas` and `eps` are AdamW's.

    `matrices` are patterns over leaf paths, by default the blocks' matrices other than routers. A
    leaf of three dimensions is a stack of matrices. One rank orthogonalises each matrix.

    >>> state = optim.muon(1e-3).init(params)
    >>> "layers.0.attn.q" in state.velocity, "embed" in state.adamw.mu
    (True, True)
    """
    look_ahead = leafwise(_nesterov, ["velocity"], scalars=lambda *_: (momentum, 1 - momentum))
    rest = adamw(lr, betas, eps, weight_decay)

    def descent(layout: Layout) -> Transformation:
        """For matrices of one shape, which decides the size that matches AdamW's update."""

        def scalars(step: Any, decay: bool) -> tuple[Any, ...]:
            rate, size = lr(step) if callable(lr) else lr, 0.2 * max(layout.shape[-2:]) ** 0.5
            return 1 - momentum, -rate * size, -rate * weight_decay * decay

        return leafwise(_descend, ["velocity", "direction"], scalars=scalars)

    def init(params: Tree) -> MuonState:
        named, mesh = trainable(params), mesh_of(leaves(params))
        dims = {path: as_sharded(x, mesh).layout.dims for path, x in leaves(params).items()}
        chosen = hidden_matrices(dims) if matrices is None else select(matrices, dims, "matrices")
        own = {path: x for path, x in named.items() if path in chosen and len(dims[path]) in (2, 3)}
        if not own:
            raise InputError("Muon has no matrix to train. Use AdamW, or name its `matrices`.")
        others = {path: leaf for path, leaf in named.items() if path not in own}
        return MuonState(look_ahead.init(own).velocity, rest.init(others))

    def update(grads: Tree, state: MuonState, params: Tree) -> tuple[Tree, MuonState]:
        others, weights = trainable(grads), leaves(params)
        mesh, before = mesh_of(weights), RuleState(step=state.adamw.step, velocity=state.velocity)
        alike: dict[tuple[Layout, Any], dict[str, Any]] = {}
        for path in state.velocity:
            layout = as_sharded(weights[path], mesh).layout
            alike.setdefault((layout, layout.settings), {})[path] = others.pop(path)
        updates, adam = rest.update(others, state.adamw, weights)
        velocity = dict(state.velocity)
        for (layout, _), own in alike.items():
            directions = _directions(look_ahead.update(own, before, weights)[0], layout)
            ready = RuleState(**vars(before), direction=directions)
            some, after = descent(layout).update(own, ready, weights)
            updates, velocity = updates | some, velocity | after.velocity
        return with_leaves(grads, updates), MuonState(velocity, adam)

    return Transformation(init, update)


def _nesterov(
    grad: Tensor, _: Tensor, slots: Slots, scalars: Any, __: bool
) -> tuple[Tensor, Slots]:
    momentum, rate = scalars
    velocity = slots[0].lerp(grad, rate)
    return grad.lerp(velocity, momentum), (velocity,)


def _descend(grad: Tensor, weight: Tensor, slots: Slots, scalars: Any, _: bool) -> Any:
    """The velocity is made again here, in the update's pass, so that it can reuse its memory."""
    (velocity, direction), (rate, size, decay) = slots, scalars
    return torch.addcmul(weight * decay, direction, size), (velocity.lerp(grad, rate), direction)


def _directions(ahead: dict[str, Any], layout: Layout) -> dict[str, Any]:
    """Leaves that lie alike, orthogonalised. It empties `ahead`, to free each as it goes."""
    found: dict[str, Any] = {}
    for some in rounds(list(ahead), layout, stacked=len(layout.dims) == 3):
        parts = [ahead.pop(path) for path in some]
        parts = [elementwise(_in_bf16, [x])[0] if layout.dtype.itemsize == 2 else x for x in parts]
        is_plain = isinstance(parts[0], Tensor)
        parts = _orthogonalised([as_sharded(x, layout.mesh).local for x in parts], layout)
        found |= zip(some, [x if is_plain else Sharded(x, layout) for x in parts], strict=True)
    return found


def _in_bf16(x: Tensor) -> tuple[Tensor]:
    """The iteration is bf16's in 16 bits: fp16 could not hold a small gradient."""
    return (x.bfloat16(),)


def _orthogonalised(parts: list[Tensor], layout: Layout) -> list[Tensor]:
    if not layout.held:
        return parts
    moved = [part.to(layout.mesh.device) for part in parts]
    x = (torch.stack(moved) if moved[1:] else moved[0][None]).flatten(0, -3)
    x = on_whole(newton_schulz, x, layout, stacked=len(layout.dims) == 3)
    return list(x.to(parts[0].device).reshape(len(parts), *parts[0].shape))


def newton_schulz(x_NOI: Tensor) -> Tensor:
    """Each matrix with its singular values brought near to 1."""
    (a, b, c), tall = QUINTIC, x_NOI.shape[1] > x_NOI.shape[2]
    if fast.applies(x_NOI):
        return _in_fewer_passes(x_NOI)
    x = x_NOI.mT if tall else x_NOI
    x = _normalised(x)
    for _ in range(ROUNDS):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


def _in_fewer_passes(x_NOI: Tensor) -> Tensor:
    """The same with `a` on the small matrix's diagonal, so that the large one is never copied."""
    from fn_parallel.ops.kernels import symmetric

    (a, b, c), tall = QUINTIC, x_NOI.shape[1] > x_NOI.shape[2]
    x = _normalised(x_NOI)
    for _ in range(ROUNDS):
        if symmetric.serves(x):
            factor = symmetric.quadratic(symmetric.gram(x, tall), a, b, c)
        else:
            gram = x.mT @ x if tall else x @ x.mT
            factor = gram.baddbmm(gram, gram, beta=b, alpha=c)
            factor.diagonal(dim1=1, dim2=2).add_(a)
        x = x @ factor if tall else factor @ x
    return x


def _normalised(x_NOI: Tensor) -> Tensor:
    return x_NOI / torch.linalg.vector_norm(x_NOI, dim=(1, 2), keepdim=True).clamp(min=1e-7)
