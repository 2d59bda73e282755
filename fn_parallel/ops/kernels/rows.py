"""Moving rows between token order and expert order. Both directions are gathers."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fn_parallel.ops.kernels.tiles import launch

# Each expert's rows are padded to whole tiles, so that no tile of a matmul spans two experts.
TILE = 128


class Layout(NamedTuple):
    """Where the (token, expert) pairs lie among R rows sorted by expert. All int32.

    Rows from `starts[-1]` on are unused: no kernel reads or writes their activations.
    """

    starts: Tensor  # each expert's first row, then the end of the last expert's rows
    owners: Tensor  # each tile's expert, or -1 if it is unused
    tokens_R: Tensor  # each row's token, or -1 for padding
    pairs_R: Tensor  # each row's t * K + k, or -1 for padding
    slots_TK: Tensor  # each pair's row, or R if its expert is elsewhere


def empty_layout(experts_TK: Tensor, experts: int, pairs: int) -> Layout:
    """A layout with room for any routing of at most `pairs` pairs."""
    tiles = (pairs + experts * (TILE - 1)) // TILE
    shapes = (experts + 1,), (tiles,), (tiles * TILE,), (tiles * TILE,), experts_TK.shape
    return Layout(*(experts_TK.new_empty(shape, dtype=torch.int32) for shape in shapes))


@triton.jit
def _lay_out(
    order: tl.tensor,
    bounds: tl.tensor,
    starts: tl.tensor,
    owners: tl.tensor,
    tokens: tl.tensor,
    pairs: tl.tensor,
    slots: tl.tensor,
    E: tl.constexpr,
    K: tl.constexpr,
    LANES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    tile = tl.program_id(0)
    e = tl.arange(0, LANES)
    first = tl.load(bounds + e, e < E, 0)
    last = tl.load(bounds + e + 1, e < E, 0)
    padded = tl.cdiv(last - first, TILE) * TILE
    start = tl.cumsum(padded, 0) - padded
    if tile == 0:
        # The minimum keeps every kernel inside its buffers even if there are too many pairs.
        tl.store(starts + e, tl.minimum(start, tl.num_programs(0) * TILE), e <= E)

    mine = (start <= tile * TILE) & (tile * TILE < start + padded)
    tl.store(owners + tile, tl.max(tl.where(mine, e, -1)))
    row = tile * TILE + tl.arange(0, TILE)
    rank = row + tl.sum(tl.where(mine, first - start, 0))
    real = rank < tl.sum(tl.where(mine, last, 0))
    pair = tl.load(order + rank, real, -1).to(tl.int32)
    tl.store(pairs + row, pair)
    tl.store(tokens + row, tl.where(real, pair // K, -1))
    tl.store(slots + pair, row, real)


def lay_out(experts_TK: Tensor, layout: Layout) -> None:
    """Fill `layout` by sorting the pairs by expert, leaving out those whose expert is E."""
    experts = len(layout.starts) - 1
    # A radix sort makes one pass for each byte of its keys.
    narrow = torch.uint8 if experts < 2**8 else torch.int16 if experts < 2**15 else torch.int32
    keys, order = experts_TK.to(narrow).flatten().sort(stable=True)
    ids = torch.arange(experts + 1, dtype=narrow, device=keys.device)
    bounds = torch.searchsorted(keys, ids, out_int32=True)
    layout.slots_TK.fill_(len(layout.tokens_R))
    lanes = triton.next_power_of_2(experts + 1)
    launch(_lay_out, len(layout.owners))(
        order, bounds, *layout, experts, experts_TK.shape[1], lanes, TILE
    )


@triton.jit(do_not_specialize=["length"])
def _sum_rows(
    x: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    length: tl.tensor,
    K: tl.constexpr,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    blocks: tl.constexpr = (D + BLOCK - 1) // BLOCK
    t = (tl.program_id(0) // blocks).to(tl.int64)
    d = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for k in tl.static_range(K):
        slot = tl.load(slots + t * K + k).to(tl.int64)
        total += tl.load(x + slot * D + d, d < tl.where(slot < length, D, 0), 0.0).to(tl.float32)
    tl.store(out + t * D + d, total, d < D)


def sum_rows(x_PD: Tensor, slots_TK: Tensor) -> Tensor:
    """`out[t] = sum(x[slots[t]])`, summed in float32. A slot past the end adds nothing."""
    (T, K), D = slots_TK.shape, x_PD.shape[1]
    out_TD = x_PD.new_empty(T, D)
    block = min(triton.next_power_of_2(D), 2048)
    launch(_sum_rows, T * triton.cdiv(D, block))(
        x_PD.contiguous(), slots_TK.contiguous(), out_TD, len(x_PD), K, D, block
    )
    return out_TD


def take_rows(x_TD: Tensor, index_P: Tensor) -> Tensor:
    """`x[index]`. Torch's own kernel already runs at the speed of memory."""
    return x_TD.index_select(0, index_P)
