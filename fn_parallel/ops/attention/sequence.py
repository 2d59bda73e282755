"""Attention over rows whose positions are split."""

import torch
from torch import Tensor

from fn_parallel.core import fast, recording
from fn_parallel.core.collectives import all_gather, all_to_all
from fn_parallel.core.mesh import Axes
from fn_parallel.core.sequence import Sequence
from fn_parallel.ops.attention import ring
from fn_parallel.ops.attention.causal import Mask, attend


@torch.compiler.disable
def split_attention(
    qkv: tuple[Tensor, Tensor, Tensor],
    mask: Mask,
    sequence: Sequence,
    joined: Axes,
    sinks_H: Tensor | None = None,
) -> Tensor:
    """The output for the tokens of `qkv`: this rank's, already gathered along `joined`."""
    (q, k, v), swap, heads = qkv, sequence.all_to_all, qkv[0].shape[2]
    shares = _shares(heads, swap)
    if swap.size > 1:  # from all heads of some positions to some heads of all their positions
        serving = [key_heads(share, heads // max(1, k.shape[2])) for share in shares]
        kv = _to_heads(torch.cat([k, v], -1), serving, swap)
        q, (k, v) = _to_heads(q, shares, swap), kv.split([k.shape[3], v.shape[3]], -1)
        mine = swap.span(heads)
        sinks_H = None if sinks_H is None else sinks_H[mine.start : mine.stop]
        if mask.seeds_BH is not None:
            mask = mask._replace(seeds_BH=mask.seeds_BH[:, mine.start : mine.stop])
    rest, length = sequence.gather - joined, mask.positions_BS.shape[1]
    if rest.size > 1 or sequence.ring.size > 1:
        k, v = (all_gather(x, rest, 1) for x in (k, v))
        keys_S = sequence.columns(length, joined, swap, rest, sequence.ring)
        keys_NS, order_NS = keys_S.view(sequence.ring.size, -1).sort()
        with recording.unwatched():  # columns depend on the shapes alone
            in_order = keys_NS.flatten().equal(keys_S)
        if not in_order:  # the order is the same all round a ring
            k, v = (x.index_select(1, recording.to_device(order_NS[0], x.device)) for x in (k, v))
        queries_S = sequence.columns(length, joined, swap)
        mask = mask._replace(queries_S=queries_S, keys_S=keys_NS.flatten())
    if sequence.ring.size == 1 or fast.transformed():
        k, v = (all_gather(x, sequence.ring, 1) for x in (k, v))
        out = attend(q, k, v, mask, sinks_H)
    else:
        out = ring.attention(q, k, v, mask, sequence.ring, sinks_H)
    return _to_positions(out, shares, swap) if swap.size > 1 else out


@torch.compiler.disable
def to_whole_rows(x_BSHK: Tensor, sequence: Sequence, joined: Axes) -> Tensor:
    """From all heads of this rank's positions, gathered along `joined`, to some of whole rows.

    The heads are this rank's span along the sequence's other axes.
    """
    swap = sequence.axes - joined
    if swap.size > 1:
        x_BSHK = _to_heads(x_BSHK, _shares(x_BSHK.shape[2], swap), swap)
    order_S = sequence.columns(x_BSHK.shape[1], joined, swap).argsort()
    return x_BSHK[:, recording.to_device(order_S, x_BSHK.device)]


@torch.compiler.disable
def from_whole_rows(y_BSHK: Tensor, heads: int, sequence: Sequence, joined: Axes) -> Tensor:
    """The way back from `to_whole_rows`, which was given so many `heads`."""
    swap = sequence.axes - joined
    columns_S = sequence.columns(y_BSHK.shape[1], joined, swap)
    y_BSHK = y_BSHK[:, recording.to_device(columns_S, y_BSHK.device)]
    return _to_positions(y_BSHK, _shares(heads, swap), swap) if swap.size > 1 else y_BSHK


def _shares(heads: int, axes: Axes) -> list[list[int]]:
    return [list(axes.span(heads, index)) for index in range(axes.size)]


def key_heads(queries: list[int], group: int) -> list[int]:
    """The key heads for some query heads: each once if they serve evenly, else one for each."""
    wanted = [head // group for head in queries]
    even = all(wanted.count(head) == wanted.count(wanted[0]) for head in wanted)
    return list(range(wanted[0], wanted[-1] + 1)) if wanted and even else wanted


def take_heads(x_BSHK: Tensor, heads: list[int]) -> Tensor:
    start = heads[0] if heads else 0
    if heads == list(range(start, start + len(heads))):
        return x_BSHK[:, :, start : start + len(heads)]
    return torch.stack([x_BSHK[:, :, head] for head in heads], 2)


def _to_heads(x_BSHK: Tensor, heads: list[list[int]], axes: Axes) -> Tensor:
    mine = len(heads[axes.index])
    x_HBSK = take_heads(x_BSHK, [head for share in heads for head in share]).movedim(2, 0)
    x_HBSK = all_to_all(x_HBSK, axes, [len(share) for share in heads], [mine] * axes.size)
    return x_HBSK.unflatten(0, (axes.size, mine)).permute(2, 0, 3, 1, 4).flatten(1, 2)


def _to_positions(x_BSHK: Tensor, heads: list[list[int]], axes: Axes) -> Tensor:
    x_BNSHK = x_BSHK.unflatten(1, (axes.size, x_BSHK.shape[1] // axes.size))
    x_HBSK = x_BNSHK.permute(1, 3, 0, 2, 4).flatten(0, 1)
    counts = [len(share) for share in heads]
    return all_to_all(x_HBSK, axes, [x_BSHK.shape[2]] * axes.size, counts).movedim(0, 2)
