"""The gated delta rule's pass over the chunks. A program keeps some columns of a head's state."""

import triton
import triton.language as tl
from torch import Tensor

from fn_parallel.ops.kernels.tiles import launch

COLUMNS = 32


@triton.jit(do_not_specialize=["chunks"])
def _carry(
    us: tl.tensor,
    ws: tl.tensor,
    ks: tl.tensor,
    decays: tl.tensor,
    first: tl.tensor,
    added: tl.tensor,
    written: tl.tensor,
    states: tl.tensor,
    last: tl.tensor,
    chunks: tl.tensor,
    C: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    head = tl.program_id(0).to(tl.int64)
    position, key = tl.arange(0, C)[:, None], tl.arange(0, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    cell, inside = key[:, None] * V + column, (key[:, None] < K) & (column < V)
    state = tl.load(first + head * K * V + cell, inside, 0.0)
    for step in range(chunks):
        chunk = head * chunks + (step if added is None else chunks - 1 - step)
        keys, values = (
            (chunk * C + position) * K + key[None, :],
            (chunk * C + position) * V + column,
        )
        w, k = tl.load(ws + keys, key[None, :] < K, 0.0), tl.load(ks + keys, key[None, :] < K, 0.0)
        before = state.to(w.dtype)
        tl.store(states + chunk * K * V + cell, before, inside)
        x = tl.dot(w, before, tl.load(us + values, column < V, 0.0).to(tl.float32)).to(w.dtype)
        tl.store(written + values, x, column < V)
        state = tl.dot(k.T, x, state * tl.load(decays + chunk))
        if added is not None:
            state += tl.load(added + chunk * K * V + cell, inside, 0.0)
    tl.store(last + head * K * V + cell, state, inside)


def carry(
    u: Tensor, w: Tensor, k: Tensor, decay: Tensor, state: Tensor, added: Tensor | None
) -> list[Tensor]:
    """As `plain_carry`. With `added`, it goes backwards, and adds that to each next state."""
    (B, H, N, C, V), K = u.shape, k.shape[4]
    given = [x if x is None else x.contiguous() for x in (u, w, k, decay, state, added)]
    found = [u.new_empty(u.shape), u.new_empty(B, H, N, K, V), state.new_empty(state.shape)]
    rows = max(16, triton.next_power_of_2(K))
    launch(_carry, B * H, triton.cdiv(V, COLUMNS))(
        *given, *found, N, C, K, V, rows, COLUMNS, num_stages=2 if rows <= 128 else 1
    )
    return found
