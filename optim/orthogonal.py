"""Muon: momentum, orthogonalised whole matrix by whole matrix."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fn_parallel.core import fast
from fn_parallel.core.errors import InputError
from fn_parallel.core.layout import Layout, Sharded, as_sharded, mesh_of
from fn_parallel.core.params import zeros_like
from fn_parallel.core.trees import Tree, hidden_matrices, leaves, select, with_leaves
from fn_parallel.engine.fusion import elementwise
from fn_parallel.optim.schedules import Schedule
from fn_parallel.optim.transforms import AdamState, Transformation, adamw, trainable
from fn_parallel.optim.whole import on_whole, rounds

QUINTIC, ROUNDS = (3.4445, -4.775, 2.0315), 5  # the Newton-Schulz iteration of torch.optim.Muon


class MuonState(NamedTuple):
    velocity: dict[str, Any]  # by path, for the matrices
    adamw: AdamState  # for the other leaves


def muon(
    lr: float | Schedule,
    betas: tuple[float, float] = (0.9, 0.95),
    eps: float = 1e-8,
    weight_decay: float = 0.1,
    momentum: float = 0.95,
    matrices: str | Sequence[str] | None = None,
) -> Transformation:
    """Muon with Nesterov momentum and AdamW's update size, and `adamw` for the other leaves.

    `matrices` are patterns over leaf paths, by default the blocks' matrices other than routers.
    A leaf of three dimensions is a stack of matrices. One rank orthogonalises each matrix.
    """
    rest = adamw(lr, betas, eps, weight_decay)

    def init(params: Tree) -> MuonState:
        named, mesh = trainable(params), mesh_of(leaves(params))
        dims = {path: as_sharded(x, mesh).layout.dims for path, x in leaves(params).items()}
        chosen = hidden_matrices(dims) if matrices is None else select(matrices, dims, "matrices")
        own = {path: x for path, x in named.items() if path in chosen and len(dims[path]) in (2, 3)}
        if not own:
            raise InputError("Muon has no matrix to train. Use AdamW, or name its `matrices`.")
        others = {path: leaf for path, leaf in named.items() if path not in own}
        return MuonState(zeros_like(own), rest.init(others))

    def update(grads: Tree, state: MuonState, params: Tree) -> tuple[Tree, MuonState]:
        named, weights, mesh = trainable(grads), leaves(params), mesh_of(leaves(params))
        others = {path: grad for path, grad in named.items() if path not in state.velocity}
        updates, adam = rest.update(others, state.adamw, params)
        rate, velocity = lr(adam.step) if callable(lr) else lr, {}
        alike: dict[tuple[Layout, Any], list[str]] = {}
        for path in state.velocity:
            layout = as_sharded(weights[path], mesh).layout
            alike.setdefault((layout, layout.settings), []).append(path)
        decay = {flag: -rate * weight_decay * flag for flag in (False, True)}
        for (layout, _), paths in alike.items():
            scalars = momentum, -rate * 0.2 * max(layout.shape[-2:]) ** 0.5, decay[layout.decay]
            rule = _nesterov_in_bf16 if layout.dtype.itemsize == 2 else _nesterov
            for some in rounds(paths, layout, stacked=len(layout.dims) == 3):
                moving = {path: (named[path], state.velocity[path]) for path in some}
                ahead = [elementwise(rule, both, momentum)[0] for both in moving.values()]
                steps = _orthogonalised([as_sharded(x, mesh).local for x in ahead], layout)
                del ahead
                for path, x in zip(some, steps, strict=True):
                    step = Sharded(x, layout) if isinstance(weights[path], Sharded) else x
                    operands = *moving[path], weights[path], step
                    results = elementwise(_descend, operands, *scalars, results=2)
                    updates[path], velocity[path] = results
        velocity = {path: velocity[path] for path in state.velocity}
        return with_leaves(grads, updates), MuonState(velocity, adam)

    return Transformation(init, update)


def _nesterov(grad: Tensor, velocity: Tensor, momentum: Any) -> tuple[Tensor]:
    return (grad.lerp(velocity.lerp(grad, 1 - momentum), momentum),)


def _nesterov_in_bf16(grad: Tensor, velocity: Tensor, momentum: Any) -> tuple[Tensor]:
    """The iteration is bf16's in 16 bits: fp16 could not hold a small gradient."""
    return (_nesterov(grad, velocity, momentum)[0].bfloat16(),)


def _descend(
    grad: Tensor, velocity: Tensor, weight: Tensor, step: Tensor, *numbers: Any
) -> tuple[Tensor, Tensor]:
    """The velocity is made again here, so that it can take the old one's memory."""
    momentum, size, decay = numbers
    return weight * decay + step.to(weight.dtype) * size, velocity.lerp(grad, 1 - momentum)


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
