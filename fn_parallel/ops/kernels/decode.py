"""Attention of one new token a row, whose key and value it also writes to the cache."""

import triton
import triton.language as tl
from torch import Tensor

from fn_parallel.ops.kernels.tiles import launch

MOST_HEADS = 64  # query heads that one program takes


@triton.jit(do_not_specialize=["length", "window"])
def _attend(
    qs: tl.tensor,
    new_ks: tl.tensor,
    new_vs: tl.tensor,
    ks: tl.tensor,
    vs: tl.tensor,
    positions: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    length: tl.tensor,
    window: tl.tensor,
    G: tl.constexpr,
    SERVED: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    HEADS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    KEY: tl.constexpr = max(16, triton.next_power_of_2(K))
    VALUE: tl.constexpr = max(16, triton.next_power_of_2(V))
    row, group = tl.program_id(0).to(tl.int64), tl.program_id(1)
    served = tl.program_id(2) * HEADS + tl.arange(0, HEADS)
    head, real = ((row * G + group) * SERVED + served)[:, None], served[:, None] < SERVED
    i, j, at = tl.arange(0, KEY)[None, :], tl.arange(0, VALUE)[None, :], tl.load(positions + row)
    q = tl.load(qs + head * K + i, real & (i < K), 0.0)
    new_k = tl.load(new_ks + (row * G + group) * K + i, i < K, 0.0)
    new_v = tl.load(new_vs + (row * G + group) * V + j, j < V, 0.0)
    ks, vs = ks + (row * length * G + group) * K, vs + (row * length * G + group) * V
    if tl.program_id(2) == 0:
        tl.store(ks + at * G * K + i, new_k, i < K)
        tl.store(vs + at * G * V + j, new_v, j < V)

    # The softmax starts from the new key, so no program reads what another writes.
    top = tl.sum(q.to(tl.float32) * new_k, 1) * K**-0.5
    total = tl.full([HEADS], 1.0, tl.float32)
    y = tl.zeros([HEADS, VALUE], tl.float32) + new_v
    for start in range(tl.maximum(at + 1 - window, 0), at, STEP):
        s = start + tl.arange(0, STEP)
        k = tl.load(ks + s[:, None] * G * K + i, (s[:, None] < at) & (i < K), 0.0)
        v = tl.load(vs + s[:, None] * G * V + j, (s[:, None] < at) & (j < V), 0.0)
        scores = tl.where(s[None, :] < at, tl.dot(q, k.T) * K**-0.5, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        y = tl.dot(weights.to(v.dtype), v, y * fade[:, None])
        top, total = higher, total * fade + tl.sum(weights, 1)
    if sinks is not None:
        total += tl.exp(tl.load(sinks + group * SERVED + served, served < SERVED, 0.0) - top)
    tl.store(out + head * V + j, y / total[:, None], real & (j < V))


def attend(
    new: tuple[Tensor, Tensor, Tensor],
    k_BSGK: Tensor,
    v_BSGV: Tensor,
    at_B1: Tensor,
    window: int,
    sinks_H: Tensor | None,
) -> Tensor:
    """[B, 1, H, V], for the `new` query, key and value at each row's position `at`."""
    (B, S, G, K), V, H = k_BSGK.shape, v_BSGV.shape[3], new[0].shape[2]
    out_B1HV, heads = new[0].new_empty(B, 1, H, V), triton.next_power_of_2(H // G)
    heads, step = min(max(16, heads), MOST_HEADS), 64 if max(K, V) <= 128 else 32
    launch(_attend, B, G, triton.cdiv(H // G, heads))(
        *(x.contiguous() for x in new),
        *(k_BSGK, v_BSGV, at_B1.contiguous(), sinks_H, out_B1HV, S, window),
        *(G, H // G, K, V, heads, step),
        num_stages=2,
    )
    return out_B1HV
