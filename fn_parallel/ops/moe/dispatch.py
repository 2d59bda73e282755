"""Which of a rank's tokens go to which rank, in buffers whose sizes do not depend on the routing.

Under `jit` a buffer has the room times what an even routing would need, and a step that needs more
is done again. Elsewhere nothing could do it again, so the host waits for the exact counts.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fn_parallel.core import fast, recording, tape
from fn_parallel.core.collectives import all_gather, all_to_all
from fn_parallel.core.mesh import Axes

CHUNKS = 2  # of tokens: one travels while the experts work on another
SLACK = 16  # rows beyond the room, for the chance of a few tokens
MANY_TOKENS = 128  # from which compiling the routing is worth its time


class Sizes(NamedTuple):
    send: list[int]  # rows for each rank
    receive: list[int]
    pairs: int  # choices of this rank's experts, at most, among the rows that arrive
    # What an even routing would send and bring, if the sizes are capacities.
    even_send: Sequence[float] = ()
    even_pairs: float = 0.0


@dataclass(frozen=True)
class DispatchPlan:
    """A token goes to a rank once, however many of its experts are there."""

    tokens_P: Tensor  # the token in each row that is sent, rank by rank; any in a row left over
    used_P: Tensor
    rows_TM: Tensor  # each token's rows, filled up with P
    sizes: Sizes


def plans(chosen_TK: Tensor, owners: list[int], axes: Axes, x_TD: Tensor) -> list[DispatchPlan]:
    """One for each chunk of the tokens. `owners` has each expert's rank, or N for none of these."""
    device, run = chosen_TK.device, recording.current()
    owners_E = recording.to_device(torch.tensor(owners), device)
    chunks, found = chosen_TK.tensor_split(CHUNKS), []
    exact = None if run else _exact(chunks, owners_E, axes)
    all_sizes = exact or _with_room(chosen_TK, owners, axes)
    for chunk_TK, sizes in zip(chunks, all_sizes, strict=True):
        bounds = recording.to_device(torch.tensor([0, *sizes.send]).cumsum(0), device)
        even = torch.tensor([x or 1 for x in sizes.even_send], dtype=torch.float64)
        even_N = recording.to_device(even, device) if run else None
        tokens_P, used_P, rows_TM, need = fused(_rows, x_TD, axes)(
            chunk_TK, owners_E, bounds, sum(sizes.send), even_N
        )
        if need is not None:
            recording.need("experts", need)
        found.append(DispatchPlan(tokens_P, used_P, rows_TM, sizes))
    return found


def fused(fn: Callable[..., Any], x_TD: Tensor, axes: Axes) -> Callable[..., Any]:
    """`fn`, compiled if its sizes are fixed. Its many small kernels would take 5% of a layer."""
    wanted = recording.current() and fast.applies(x_TD) and len(x_TD) >= MANY_TOKENS
    return axes.mesh._compiled(fn, dynamic=False) if wanted else fn


def choices(chosen_TK: Tensor, weights_TK: Tensor, tokens_P: Tensor, used_P: Tensor) -> Tensor:
    """Each row's weights and then its experts, whose numbers are exact as floats. Or all -1."""
    both_T2K = torch.cat([weights_TK, chosen_TK.to(weights_TK.dtype)], 1)
    return torch.where(used_P[:, None], both_T2K.index_select(0, tokens_P), -1)


def report_arrivals(pairs: Tensor, plan: DispatchPlan) -> None:
    """Tell the room how many choices of this rank's experts came."""
    if plan.sizes.even_pairs:
        recording.need("experts", (pairs - SLACK) / plan.sizes.even_pairs)


def dispatch(x_TD: Tensor, plan: DispatchPlan) -> Tensor:
    """A copy of each token for each rank that it goes to. Its transpose is `combine`."""
    if fast.applies(x_TD) and len(plan.tokens_P):
        return _Rows.apply(x_TD, plan, False)
    return x_TD.index_select(0, plan.tokens_P)


def combine(y_PD: Tensor, plan: DispatchPlan) -> Tensor:
    """The sum of each token's rows. Those left over are zeros. Its transpose is `dispatch`."""
    if fast.applies(y_PD):
        return _Rows.apply(y_PD, plan, True)
    wide_PD = y_PD.to(fast.accumulation_dtype(y_PD.dtype))
    zeros_TD = wide_PD.new_zeros(len(plan.rows_TM), y_PD.shape[1])
    return zeros_TD.index_add(0, plan.tokens_P, wide_PD).to(y_PD.dtype)


def _tokens_by_rank(chosen_TK: Tensor, axes: Axes) -> list[int]:
    if chosen_TK.is_meta:
        return [len(chosen_TK)] * axes.size
    return all_gather(torch.full([1], len(chosen_TK), device=chosen_TK.device), axes).tolist()


def _with_room(chosen_TK: Tensor, owners: list[int], axes: Axes) -> list[Sizes]:
    k, run, held = chosen_TK.shape[1], recording.current(), Counter(owners)
    # The share of tokens that an even routing sends to each rank.
    all_ways = math.comb(len(owners), k)
    shares = [1 - math.comb(len(owners) - held[i], k) / all_ways for i in range(axes.size)]
    room, slack = (run.room.experts, SLACK) if run else (1, 0)

    def capacity(count: int, share: float) -> int:
        return min(count, math.ceil(room * count * share) + slack) if share else 0

    everyones, found = recording.once(lambda: _tokens_by_rank(chosen_TK, axes)), []
    for i in range(CHUNKS):
        tokens = [total // CHUNKS + (i < total % CHUNKS) for total in everyones]
        send = [capacity(tokens[axes.index], share) for share in shares]
        receive = [capacity(count, shares[axes.index]) for count in tokens]
        even_pairs = sum(tokens) * k * held[axes.index] / len(owners)
        pairs = min(sum(receive) * min(k, held[axes.index]), math.ceil(room * even_pairs) + slack)
        even_send = [tokens[axes.index] * share for share in shares]
        found.append(Sizes(send, receive, pairs, even_send, even_pairs))
    return found


def _exact(chunks: Sequence[Tensor], owners_E: Tensor, axes: Axes) -> list[Sizes] | None:
    """None in a dry run, which has no counts to read."""
    hits = [_hits(chunk_TK, owners_E, axes.size) for chunk_TK in chunks]
    mine_NC2 = torch.stack([torch.stack([x.any(2).sum(1), x.sum((1, 2))], 1) for x in hits], 1)
    theirs_NC2 = all_to_all(mine_NC2, axes, [1] * axes.size, [1] * axes.size)
    if theirs_NC2.is_meta:
        return None
    read = torch.cat([mine_NC2[..., :1], theirs_NC2], 2).permute(1, 2, 0).tolist()
    return [Sizes(send, receive, sum(pairs)) for send, receive, pairs in read]


def _hits(chosen_TK: Tensor, owners_E: Tensor, ranks: int) -> Tensor:
    """Whether each rank has each choice, as [N, T, K]."""
    return owners_E[chosen_TK] == torch.arange(ranks, device=chosen_TK.device)[:, None, None]


def _rows(
    chosen_TK: Tensor, owners_E: Tensor, bounds: Tensor, rows: int, even_N: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """A plan's three tensors, and the room that it needs. Rank i's rows start at `bounds[i]`."""
    (tokens, k), ranks = chosen_TK.shape, len(bounds) - 1
    goes_NT = _hits(chosen_TK, owners_E, ranks).any(2)
    # One scan over all ranks' tokens, which a GPU does several times as fast as one for each rank.
    before_NT = goes_NT.flatten().cumsum(0).view(ranks, tokens) - goes_NT.long()
    rows_NT = before_NT - before_NT[:, :1] + bounds[:-1, None]
    rows_NT = torch.where(goes_NT & (rows_NT < bounds[1:, None]), rows_NT, rows)
    numbers = torch.arange(max(rows, tokens), device=chosen_TK.device)
    found_P = numbers.new_full([rows + 1], -1)
    found_P = found_P.scatter(0, rows_NT.flatten(), numbers[:tokens].repeat(ranks))[:rows]
    tokens_P = torch.where(found_P < 0, numbers[:rows] % max(1, tokens), found_P)
    rows_TM = rows_NT.mT.sort(1).values[:, :k] if ranks > k else rows_NT.mT
    need = None if even_N is None else ((goes_NT.sum(1) - SLACK) / even_N).amax()
    return tokens_P, found_P >= 0, rows_TM.contiguous(), need


class _Rows(torch.autograd.Function):
    """`dispatch` or `combine` as a gather, in both directions."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, plan: DispatchPlan, summing: bool) -> Tensor:
        from fn_parallel.ops.kernels import experts

        ctx.plan, ctx.summing = plan, summing
        if summing and tape.unread():
            return x.new_empty(len(plan.rows_TM), x.shape[1])
        if summing:
            return experts.sum_rows(x.contiguous(), plan.rows_TM)
        return experts.take_rows(x.contiguous(), plan.tokens_P)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        return _Rows.apply(cotangent, ctx.plan, not ctx.summing), None, None
