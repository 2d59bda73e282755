"""Each feature's short causal filter, within documents. Tensors are contiguous."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fn_parallel.ops.kernels.tiles import launch

ROWS, COLUMNS, TILES = tl.constexpr(16), tl.constexpr(128), tl.constexpr(16)


@triton.jit(do_not_specialize=["length"])
def _filter(
    source: tl.tensor,
    weights: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    x: tl.tensor,
    dweights: tl.tensor,
    length: tl.tensor,
    D: tl.constexpr,
    W: tl.constexpr,
) -> None:
    """With `x` it is the backward pass: the source is the cotangent, and the filter is mirrored."""
    d = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    row, first = tl.program_id(0).to(tl.int64) * length, tl.program_id(1) * TILES * ROWS
    sums = (
        tl.zeros([ROWS, COLUMNS], tl.float32),
    ) * W  # each tap takes the first, and puts it last
    for top in range(first, tl.minimum(first + TILES * ROWS, length), ROWS):
        s = top + tl.arange(0, ROWS)[:, None]
        here, inside = (row + s) * D + d, s < length
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        if x is not None:
            own = tl.load(x + here, inside & (d < D), 0.0).to(tl.float32)
        for apart in tl.static_range(W):
            other = s - apart if x is None else s + apart
            if apart > 0:
                inside &= (other >= 0) & (other < length)
                later = other + 1 if x is None else other
                inside &= tl.load(positions + row + later, inside, 0) != 0
            term = tl.load(source + (row + other) * D + d, inside & (d < D), 0.0).to(tl.float32)
            total += term * tl.load(weights + d * W + (W - 1 - apart), d < D, 0.0)
            if x is not None:
                sums = sums[1:] + (sums[0] + term * own,)  # noqa: RUF005  (no unpacking in Triton)
        tl.store(out + here, total, (s < length) & (d < D))
    if x is not None:
        part = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
        for apart in tl.static_range(W):
            found = tl.sum(sums[apart], 0, keep_dims=True)
            tl.store(dweights + (part * D + d) * W + (W - 1 - apart), found, d < D)


def apply(
    source_BSD: Tensor, weight_DW: Tensor, positions_BS: Tensor, x_BSD: Tensor | None
) -> list[Tensor]:
    """The filter's output. Given its input `x` too, both gradients for the cotangent `source`."""
    (B, S, D), W = source_BSD.shape, weight_DW.shape[1]
    out_BSD, parts = source_BSD.new_empty(B, S, D), triton.cdiv(S, TILES.value * ROWS.value)
    dweights = None if x_BSD is None else x_BSD.new_empty(B * parts, D, W, dtype=torch.float32)
    launch(_filter, B, parts, triton.cdiv(D, COLUMNS.value))(
        source_BSD, weight_DW, positions_BS, out_BSD, x_BSD, dweights, S, D, W
    )
    return [out_BSD] if dweights is None else [out_BSD, dweights.sum(0).to(weight_DW.dtype)]
