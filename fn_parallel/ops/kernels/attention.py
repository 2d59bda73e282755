"""Attention in which each query sees one run of the keys, and a later query no earlier run.

That covers documents, windows, gathered keys and the hops of a ring. Tiles outside the runs are
skipped. The backward pass is one kernel for the queries and one for the keys, with no atomics, so
its bits are the same each time. All tensors are contiguous.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fn_parallel.core import fast, keys
from fn_parallel.ops.attention.masked import Sight
from fn_parallel.ops.kernels.tiles import launch

LOG2_E = tl.constexpr(1.4426950408889634)
LENGTHS = ["queries", "keys", "threshold"]  # that must not compile a kernel anew


class Tiling(NamedTuple):
    """A program owns `rows` queries (or keys), and meets `step` of the others at a time."""

    rows: int
    step: int
    stages: int
    warps: int


# For the output, the queries' gradient and the keys', by the widest head that they serve.
HOPPER = {
    64: (Tiling(128, 64, 3, 8), Tiling(64, 64, 3, 4), Tiling(64, 64, 3, 4)),
    128: (Tiling(128, 128, 3, 8), Tiling(128, 64, 3, 8), Tiling(64, 32, 3, 4)),
    256: (Tiling(128, 64, 2, 8), Tiling(128, 32, 2, 8), Tiling(128, 32, 2, 8)),
}
WIDE_VALUES = Tiling(64, 64, 2, 8)  # for the keys' gradient, which would otherwise spill
PORTABLE = (Tiling(32, 32, 2, 4),) * 3  # under 99 KiB of shared memory


@triton.jit
def _tile(
    x: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    head: tl.tensor,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to some positions of one head in this program's row, and which of them exist."""
    WIDTH: tl.constexpr = max(16, triton.next_power_of_2(SIZE))
    i, d = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    x += ((tl.program_id(2).to(tl.int64) * length + start) * HEADS + head) * SIZE
    return x + (i * (HEADS * SIZE) + d), (i < length - start) & ((d < SIZE) | (SIZE == WIDTH))


@triton.jit
def _load(
    x: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    head: tl.tensor,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    at, inside = _tile(x, start, length, head, ROWS, HEADS, SIZE)
    return tl.load(at, inside, 0.0)


@triton.jit
def _runs(runs: tl.tensor, own: tl.tensor, length: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    at = runs + 2 * (tl.program_id(2).to(tl.int64) * length + tl.minimum(own, length - 1))
    return tl.load(at), tl.load(at + 1)


@triton.jit
def _masked(scores: tl.tensor, other: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    seen = (low[:, None] <= other[None, :]) & (other[None, :] < high[:, None])
    return tl.where(seen, scores, float("-inf"))


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x += 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


@triton.jit
def _kept(
    dropout: tl.tuple,
    threshold: tl.tensor,
    head: tl.tensor,
    i: tl.tensor,
    queries: tl.tensor,
    j: tl.tensor,
    keys: tl.tensor,
) -> tl.tensor:
    """The draws of `core.keys.dropout` for queries i and keys j, in the head of all rows' heads."""
    seeds, query_columns, key_columns = dropout
    query = tl.load(query_columns + i, i < queries, 0).to(tl.uint64)
    key = tl.load(key_columns + j, j < keys, 0).to(tl.uint64)
    draw = _mix(_mix((query << 32) + key) ^ tl.load(seeds + head).to(tl.uint64, bitcast=True))
    return draw.to(tl.int64, bitcast=True) >= threshold


@triton.jit(do_not_specialize=LENGTHS)
def _output(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    runs: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    dropout: tl.tuple,  # or None
    threshold: tl.tensor,
    gain: tl.tensor,
    H: tl.constexpr,
    G: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    SCALE: tl.constexpr = K**-0.5 * LOG2_E
    start, h = (tl.num_programs(0) - 1 - tl.program_id(0)) * ROWS, tl.program_id(1)  # longest first
    i, head = start + tl.arange(0, ROWS), tl.program_id(2).to(tl.int64) * H + h
    low, high = _runs(runs, i, queries)
    common_low, common_high = tl.max(low), tl.min(high)
    query = _load(q, start, queries, h, ROWS, H, K)
    at, inside = _tile(out, start, queries, h, ROWS, H, V)
    # Finite, so that a query that sees none of these keys gives them no weight and no NaN.
    top = tl.full([ROWS], -1e30, tl.float32)
    total, values = tl.zeros([ROWS], tl.float32), tl.zeros(at.shape, tl.float32)
    for n in range(tl.min(low), tl.max(high), STEP):
        j = n + tl.arange(0, STEP)
        scores = tl.dot(query, _load(k, n, keys, h // (H // G), STEP, G, K).T)
        if n < common_low or n + STEP > common_high:
            scores = _masked(scores, j, low, high)
        new_top = tl.maximum(top, tl.max(scores, 1) * SCALE)
        p, fade = tl.exp2(scores * SCALE - new_top[:, None]), tl.exp2(top - new_top)
        total, top = total * fade + tl.sum(p, 1), new_top
        if dropout is not None:
            p = tl.where(_kept(dropout, threshold, head, i[:, None], queries, j[None], keys), p, 0)
        value = _load(v, n, keys, h // (H // G), STEP, G, V)
        values = tl.dot(p.to(value.dtype), value, values * fade[:, None])
    total = tl.where(total == 0, 1, total)
    tl.store(at, values * (gain / total)[:, None], inside)
    tl.store(lse + head * queries + i, (top + tl.log2(total)) / LOG2_E, i < queries)


@triton.jit(do_not_specialize=LENGTHS)
def _query_gradient(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    dout: tl.tensor,
    means: tl.tensor,
    dq: tl.tensor,
    runs: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    dropout: tl.tuple,  # or None
    threshold: tl.tensor,
    gain: tl.tensor,
    H: tl.constexpr,
    G: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """It also writes `means`: each query's mean, under its weights, of their gradients."""
    SCALE: tl.constexpr = K**-0.5 * LOG2_E
    start, h = (tl.num_programs(0) - 1 - tl.program_id(0)) * ROWS, tl.program_id(1)
    i, head = start + tl.arange(0, ROWS), tl.program_id(2).to(tl.int64) * H + h
    low, high = _runs(runs, i, queries)
    common_low, common_high = tl.max(low), tl.min(high)
    query, dy = _load(q, start, queries, h, ROWS, H, K), _load(dout, start, queries, h, ROWS, H, V)
    mean = tl.sum(dy.to(tl.float32) * _load(out, start, queries, h, ROWS, H, V).to(tl.float32), 1)
    tl.store(means + head * queries + i, mean, i < queries)
    top = tl.load(lse + head * queries + i, i < queries, 0.0) * LOG2_E
    total = tl.zeros(query.shape, tl.float32)
    for n in range(tl.min(low), tl.max(high), STEP):
        j, key = n + tl.arange(0, STEP), _load(k, n, keys, h // (H // G), STEP, G, K)
        scores = tl.dot(query, key.T)
        dp = tl.dot(dy, _load(v, n, keys, h // (H // G), STEP, G, V).T)
        if n < common_low or n + STEP > common_high:
            scores = _masked(scores, j, low, high)
        if dropout is not None:
            kept = _kept(dropout, threshold, head, i[:, None], queries, j[None], keys)
            dp = tl.where(kept, dp * gain, 0)
        dscores = tl.exp2(scores * SCALE - top[:, None]) * (dp - mean[:, None])
        total = tl.dot(dscores.to(key.dtype), key, total)
    at, inside = _tile(dq, start, queries, h, ROWS, H, K)
    tl.store(at, total * K**-0.5, inside)


@triton.jit(do_not_specialize=LENGTHS)
def _key_gradient(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    lse: tl.tensor,
    dout: tl.tensor,
    means: tl.tensor,
    dk: tl.tensor,
    dv: tl.tensor,
    runs: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    dropout: tl.tuple,  # or None
    threshold: tl.tensor,
    gain: tl.tensor,
    H: tl.constexpr,
    G: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Here `runs` are of the queries that see each key, and the scores have a row for each key."""
    SCALE: tl.constexpr = K**-0.5 * LOG2_E
    start, g = tl.program_id(0) * ROWS, tl.program_id(1)
    j = start + tl.arange(0, ROWS)
    low, high = _runs(runs, j, keys)
    common_low, common_high, first = tl.max(low), tl.min(high), tl.min(low)
    key, value = _load(k, start, keys, g, ROWS, G, K), _load(v, start, keys, g, ROWS, G, V)
    dkey, dvalue = tl.zeros(key.shape, tl.float32), tl.zeros(value.shape, tl.float32)
    for turn in range(tl.cdiv(tl.max(high) - first, STEP) * (H // G)):
        n, h = first + turn // (H // G) * STEP, g * (H // G) + turn % (H // G)
        i, head = n + tl.arange(0, STEP), tl.program_id(2).to(tl.int64) * H + h
        query, dy = _load(q, n, queries, h, STEP, H, K), _load(dout, n, queries, h, STEP, H, V)
        top = tl.load(lse + head * queries + i, i < queries, 0.0) * LOG2_E
        mean = tl.load(means + head * queries + i, i < queries, 0.0)
        scores, dp = tl.dot(key, query.T), tl.dot(value, dy.T)
        if n < common_low or n + STEP > common_high:
            scores = _masked(scores, i, low, high)
        p = tl.exp2(scores * SCALE - top[None, :])
        weights = p
        if dropout is not None:
            kept = _kept(dropout, threshold, head, i[None], queries, j[:, None], keys)
            weights, dp = tl.where(kept, p, 0), tl.where(kept, dp * gain, 0)
        dvalue = tl.dot(weights.to(dy.dtype), dy, dvalue)
        dkey = tl.dot((p * (dp - mean[None, :])).to(query.dtype), query, dkey)
    at, inside = _tile(dk, start, keys, g, ROWS, G, K)
    tl.store(at, dkey * K**-0.5, inside)
    at_value, inside_value = _tile(dv, start, keys, g, ROWS, G, V)
    tl.store(at_value, dvalue * gain, inside_value)


def forward(
    q: Tensor, k: Tensor, v: Tensor, sight: Sight, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The output in `dtype`, and the scores' logsumexp as [B, H, S]. `sight` is on the device."""
    B, S, H, _ = q.shape
    out = q.new_empty(B, S, H, v.shape[3], dtype=dtype)
    lse = q.new_empty(B, H, S, dtype=torch.float32)
    _launch(0, q, k, v, sight, out, lse, _seen(sight))
    return out, lse


def backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, sight: Sight
) -> list[Tensor]:
    """The gradients, in the dtype of `out`. That and `lse` may be over more keys than are here."""
    dq, dk, dv = (torch.empty_like(x, dtype=out.dtype) for x in (q, k, v))
    seen_BS2, means = _seen(sight), torch.empty_like(lse)
    _launch(1, q, k, v, sight, out, lse, dout, means, dq, seen_BS2)
    indices = torch.arange(k.shape[1], dtype=torch.int32, device=k.device).repeat(2, len(k), 1)
    ends_2BS = seen_BS2.movedim(2, 0).flip(0).contiguous()
    seers_2BS = torch.searchsorted(ends_2BS, indices, right=True, out_int32=True)
    _launch(2, q, k, v, sight, lse, dout, means, dk, dv, seers_2BS.movedim(0, 2).contiguous())
    return [dq, dk, dv]


def _seen(sight: Sight) -> Tensor:
    """[B, S, 2]: where each query's run of keys starts and ends."""
    columns_BS2 = torch.stack([sight.first_BS, sight.queries_BS + 1], 2)
    return torch.searchsorted(sight.keys_S, columns_BS2, out_int32=True)


def _launch(which: int, q: Tensor, k: Tensor, v: Tensor, sight: Sight, *tensors: Tensor) -> None:
    (B, queries, H, K), (_, length, G, V) = q.shape, v.shape
    widest = max(64, triton.next_power_of_2(max(K, V)))
    hopper = WIDE_VALUES if which == 2 and V > 128 else HOPPER[widest][which]
    rows, step, stages, warps = hopper if fast.hopper(q.device) else PORTABLE[which]
    grid = (triton.cdiv(length, rows), G, B) if which == 2 else (triton.cdiv(queries, rows), H, B)
    rate, seeds = sight.dropout or (0.0, None)
    dropout = None if seeds is None else (seeds.contiguous(), sight.queries_BS[0], sight.keys_S)
    launch((_output, _query_gradient, _key_gradient)[which], *grid)(
        *(q, k, v, *tensors, queries, length),
        *(dropout, keys.threshold(rate), 1 / (1 - rate)),
        *(H, G, K, V, rows, step),
        num_stages=stages,
        num_warps=warps,
    )
