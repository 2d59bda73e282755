"""The two matmuls of a dense MLP that have SwiGLU as their last step, for Hopper.

Tensors are contiguous, 16-byte aligned and in 16 bits, with D and F multiples of 8.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from fn_parallel.ops.kernels.tiles import (
    Tiling,
    blocks,
    ends,
    halves,
    launch,
    place,
    processors,
    sigmoid,
    stacked,
    term,
)

TILE, FORWARD_BAND, BACKWARD_BAND = tl.constexpr(128), 8, 16
TILING = Tiling(width=256, depth=64, stages=4, warps=8)


@triton.jit(do_not_specialize=["tokens", "swapped"])
def _hidden(
    x0: tl.tensor_descriptor,
    w0: tl.tensor_descriptor,
    x1: tl.tensor_descriptor,  # or None
    w1: tl.tensor_descriptor,
    gate_up: tl.tensor_descriptor,  # or None
    hidden: tl.tensor_descriptor,
    tokens: tl.tensor,
    swapped: tl.tensor,
    ENDS: tl.constexpr,
    F: tl.constexpr,
    BAND: tl.constexpr,
) -> None:
    HALF: tl.constexpr = w0.block_shape[1]
    DEPTH: tl.constexpr = w0.block_shape[2]
    across: tl.constexpr = (F + HALF - 1) // HALF
    down = tl.cdiv(tokens, TILE)
    for index in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
        m, n = place(index, down, across, BAND)
        total = tl.zeros([TILE, 2 * HALF], tl.float32)
        for step in range(0, ENDS[len(ENDS) - 1], DEPTH):
            x, w, d = term((x0, x1), (w0, w1), step, ENDS)
            both = w.load([0, n * HALF, d]).reshape(2 * HALF, DEPTH)
            total = tl.dot(x.load([m * TILE, d]), both.T, total)
        first, second = halves(total)
        if gate_up is not None:
            gate_up.store([swapped, m * TILE, n * HALF], first.to(x0.dtype).reshape(1, TILE, HALF))
        product = first * second * sigmoid(tl.where(swapped == 0, first, second))
        if gate_up is not None:
            gate_up.store(
                [1 - swapped, m * TILE, n * HALF], second.to(x0.dtype).reshape(1, TILE, HALF)
            )
        hidden.store([0, m * TILE, n * HALF], product.to(x0.dtype).reshape(1, TILE, HALF))


def forward(
    x_TD: Tensor, gate_FD: Tensor, up_FD: Tensor, adapter: Sequence[Tensor] = (), keep: bool = True
) -> tuple[Tensor, Tensor]:
    """`silu(gate) * up`, and the two projections, or without `keep` none.

    An `adapter` is [T, rank] and [2, F, rank], from whose product the projections' sums start.
    """
    T, F, (width, depth, stages, warps) = len(x_TD), len(gate_FD), TILING
    w, swapped = stacked(gate_FD, up_FD, [2, width // 2, depth])
    factors = [blocks(x_TD, TILE.value, depth), w, None, None]
    if adapter:
        b = blocks(adapter[1].flip(0) if swapped else adapter[1], 2, width // 2, depth)
        factors = [blocks(adapter[0], TILE.value, depth), b, *factors[:2]]
    hidden_TF, gate_up_2TF = x_TD.new_empty(T, F), x_TD.new_empty(2 * keep, T, F)
    # With blocks of one shape, the three stores share their shared memory.
    outputs = [
        blocks(y, TILE.value, width // 2) if len(y) else None
        for y in (gate_up_2TF, hidden_TF[None])
    ]
    launch(_hidden, processors(x_TD.device))(
        *(*factors, *outputs, T, swapped, ends([*adapter[:1], x_TD], depth), F, FORWARD_BAND),
        num_stages=stages,
        num_warps=warps,
    )
    return hidden_TF, gate_up_2TF


@triton.jit
def _read(at: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """What is used once leaves L2 first, so that the matmul's operands stay."""
    return tl.load(at, inside, eviction_policy="evict_first")


@triton.jit
def _write(at: tl.tensor, x: tl.tensor, inside: tl.tensor) -> None:
    tl.store(at, x, inside, eviction_policy="evict_first")


@triton.jit(do_not_specialize=["tokens"])
def _projection_gradients(
    dy: tl.tensor_descriptor,
    w: tl.tensor_descriptor,
    gates: tl.tensor,
    ups: tl.tensor,
    dgates: tl.tensor,
    dups: tl.tensor,
    hidden: tl.tensor,  # or None
    tokens: tl.tensor,
    D: tl.constexpr,
    F: tl.constexpr,
    BAND: tl.constexpr,
) -> None:
    DEPTH: tl.constexpr = w.block_shape[0]
    WIDTH: tl.constexpr = w.block_shape[1]
    PART: tl.constexpr = WIDTH // 4
    across: tl.constexpr = (F + WIDTH - 1) // WIDTH
    down = tl.cdiv(tokens, TILE)
    for index in range(tl.program_id(0), down * across, tl.num_programs(0)):
        m, n = place(index, down, across, BAND)
        t, f = tl.arange(0, TILE)[:, None], tl.arange(0, PART)[None, :]
        corner, at = tl.cast(m * TILE, tl.int64) * F + n * WIDTH, t * F + f
        rows, room = t < tokens - m * TILE, F - n * WIDTH if F % WIDTH else WIDTH
        next_gate = _read(gates + corner + at, rows & (f < room))
        next_up = _read(ups + corner + at, rows & (f < room))
        total = tl.zeros([TILE, WIDTH], tl.float32)
        for d in range(0, D, DEPTH):
            total = tl.dot(dy.load([m * TILE, d]), w.load([d, n * WIDTH]), total)
        # A quarter at a time, to fit in registers, with the next one's loads already under way.
        left, right = halves(total.to(dy.dtype))
        parts = halves(left) + halves(right)
        for i in tl.static_range(4):
            gate, up = next_gate.to(tl.float32), next_up.to(tl.float32)
            if i < 3:
                ahead = rows & (f + (i + 1) * PART < room)
                next_gate = _read(gates + corner + (i + 1) * PART + at, ahead)
                next_up = _read(ups + corner + (i + 1) * PART + at, ahead)
            dhidden, s, inside = parts[i].to(tl.float32), sigmoid(gate), f + i * PART < room
            dgate = dhidden * up * (s + gate * s * (1 - s))
            _write(dgates + corner + i * PART + at, dgate, rows & inside)
            _write(dups + corner + i * PART + at, dhidden * (gate * s), rows & inside)
            if hidden is not None:
                _write(hidden + corner + i * PART + at, gate * s * up, rows & inside)


def backward(dy_TD: Tensor, down_DF: Tensor, gate_up_2TF: Tensor, again: bool) -> Tensor:
    """The gradients of the two projections; and after them, with `again`, `silu(gate) * up`."""
    (D, F), (width, depth, stages, warps) = down_DF.shape, TILING
    out = gate_up_2TF.new_empty(2 + again, len(dy_TD), F)
    launch(_projection_gradients, processors(dy_TD.device))(
        *(blocks(dy_TD, TILE.value, depth), blocks(down_DF, depth, width)),
        *(*gate_up_2TF, out[0], out[1], out[2] if again else None, len(dy_TD)),
        *(D, F, BACKWARD_BAND),
        num_stages=stages,
        num_warps=warps,
    )
    return out
