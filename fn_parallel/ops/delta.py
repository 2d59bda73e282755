"""The gated delta rule, a chunk of positions at a time.

A head keeps a state M of [K, V], which is 0 at the start of a document. For each token,

    M = exp(g) * M;   M += outer(k, beta * (v - k @ M));   y = q @ M

Within a chunk that is a triangular system, so only the chunks' states are found one after another.
Shape letters: N chunks of C positions, K a key's size, V a value's.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fn_parallel.core import fast

CHUNK = 64
WIDEST = 256  # key that the kernel takes


def gated_delta(
    q_BSHK: Tensor,
    k_BSHK: Tensor,
    v_BSHV: Tensor,
    g_BSH: Tensor,
    beta_BSH: Tensor,
    positions_BS: Tensor,
    state_BHKV: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The outputs and the last state. `g`, `beta` and the states are in float32 or wider."""
    length, dtype = q_BSHK.shape[1], v_BSHV.dtype
    size = CHUNK if fast.applies(q_BSHK) else min(CHUNK, length)

    def chunks(x_BSH: Tensor) -> Tensor:
        """[B, H, N, C, ...]. What is added at the end changes no state."""
        x_BSH = F.pad(x_BSH, (0, 0) * (x_BSH.ndim - 2) + (0, -length % size))
        return x_BSH.unflatten(1, (x_BSH.shape[1] // size, size)).movedim(3, 1)

    q, k, v, g, beta = map(chunks, (q_BSHK, k_BSHK, v_BSHV, g_BSH, beta_BSH))
    # Document 0 is the one that goes on from the chunk before.
    document, decay = chunks((positions_BS == 0)[..., None]).cumsum(3), g.cumsum(3)
    order_C = torch.arange(size, device=q.device)
    seen = (document[..., None] == document[..., None, :]) & (order_C[:, None] >= order_C)
    between = torch.where(seen, decay[..., None] - decay[..., None, :], -torch.inf).exp()
    from_start, to_end = decay.exp() * (document == 0), between[..., -1, :]

    identity = torch.eye(size, dtype=g.dtype, device=g.device)
    system = torch.where(identity == 0, (k @ k.mT) * between * beta[..., None], identity)
    solver = _inverse(system, identity) * beta[..., None, :]
    u, w = solver.to(dtype) @ v, (-solver * from_start[..., None, :]).to(dtype) @ k
    if state_BHKV is None:
        state_BHKV = g.new_zeros(*q.shape[:2], k.shape[4], v.shape[4])
    carry = _Fused.apply if _fuses(k) else plain_carry
    written, states, state_BHKV = carry(
        u, w, (k * to_end[..., None]).to(dtype), from_start[..., -1], state_BHKV
    )
    y = (q * from_start[..., None]).to(dtype) @ states + ((q @ k.mT) * between).to(dtype) @ written
    return y.movedim(1, 3).flatten(1, 2)[:, :length], state_BHKV


def _inverse(lower: Tensor, identity: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(
        lower, identity.expand_as(lower), upper=False, unitriangular=True
    )


def _fuses(k: Tensor) -> bool:
    return fast.applies(k) and k.shape[-1] <= WIDEST


@torch.compiler.disable
def plain_carry(
    u: Tensor, w: Tensor, k: Tensor, decay: Tensor, state: Tensor
) -> tuple[Tensor, ...]:
    """For each chunk in turn: `x = u + w @ state`, and then `state = decay * state + k.mT @ x`.

    It gives each `x`, the state before each chunk, and the last state.
    """
    written, states = [], []
    for u_CV, w_CK, k_CK, gain in zip(*(x.unbind(2) for x in (u, w, k, decay)), strict=True):
        states.append(state.to(u.dtype))
        written.append(u_CV + w_CK @ states[-1])
        state = gain[..., None, None] * state + k_CK.mT @ written[-1]
    return torch.stack(written, 2), torch.stack(states, 2), state


@torch.library.custom_op("fn_parallel::carry", mutates_args=())
def _carry(
    u: Tensor, w: Tensor, k: Tensor, decay: Tensor, state: Tensor, added: Tensor | None
) -> list[Tensor]:
    from fn_parallel.ops.kernels import delta

    return delta.carry(u, w, k, decay, state, added)


@_carry.register_fake
def _(u: Tensor, w: Tensor, k: Tensor, decay: Tensor, state: Tensor, _: Any) -> list[Tensor]:
    states = u.new_empty(*u.shape[:3], *state.shape[2:])
    return [u.new_empty(u.shape), states, state.new_empty(state.shape)]


class _Fused(torch.autograd.Function):
    """Its transpose is the same recurrence from the other end, with `w` and `k` exchanged."""

    @staticmethod
    def forward(ctx: Any, u: Tensor, w: Tensor, k: Tensor, decay: Tensor, state: Tensor) -> Any:
        written, states, last = _carry(u, w, k, decay, state, None)
        ctx.save_for_backward(w, k, decay, written, states)
        return written, states, last

    @staticmethod
    def backward(ctx: Any, dwritten: Tensor, dstates: Tensor, dlast: Tensor) -> Any:
        fast.refuse_second_order()
        w, k, decay, written, states = ctx.saved_tensors
        du, dafter, dfirst = _carry(dwritten, k, w, decay, dlast, dstates)
        ddecay = (states.to(decay.dtype) * dafter).sum((3, 4))
        return du, du @ states.mT, written @ dafter.mT, ddecay, dfirst
