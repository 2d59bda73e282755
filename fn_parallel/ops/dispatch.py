"""Which of a rank's tokens go to which rank, in buffers whose sizes do not depend on the routing.

Under `jit` a buffer has the room times what an even routing would need, and a step that needs more
is done again. Elsewhere nothing could do it again, so the host waits for the exact counts.
"""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fn_parallel.core import fast, recording
from fn_parallel.core.collectives import all_gather, all_to_all
from fn_parallel.core.mesh import Axes

CHUNKS = 2  # of tokens: one travels while the experts work on another
SLACK = 16  # rows beyond the room, for the chance of a few tokens


class Sizes(NamedTuple):
    send: list[int]  # rows for each rank
    receive: list[int]
    pairs: int  # choices of this rank's experts, at most, among the rows that arrive


@dataclass(frozen=True)
class DispatchPlan:
    """A token goes to a rank once, however many of its experts are there."""

    tokens_P: Tensor  # the token in each row that is sent, rank by rank; any in a row left over
    used_P: Tensor
    rows_TM: Tensor  # each token's rows, filled up with P
    sizes: Sizes
    even_pairs: float  # what an even routing would bring here


def plans(chosen_TK: Tensor, owners: list[int], axes: Axes) -> list[DispatchPlan]:
    """One for each chunk of the tokens. `owners` has each expert's rank, or N for none of these."""
    device, k, run = chosen_TK.device, chosen_TK.shape[1], recording.current()
    owners_TK = recording.to_device(torch.tensor(owners), device)[chosen_TK]
    hits_NTK = owners_TK == torch.arange(axes.size, device=device)[:, None, None]
    chunks = hits_NTK.any(2).tensor_split(CHUNKS, 1)
    if run is None and not chosen_TK.is_meta:
        exact = _exact(hits_NTK, axes)
        return [_plan(goes_NT, k, sizes, 0.0) for goes_NT, sizes in zip(chunks, exact, strict=True)]
    held = Counter(owners)
    # The share of tokens that an even routing sends to each rank.
    all_ways = math.comb(len(owners), k)
    shares = [1 - math.comb(len(owners) - held[i], k) / all_ways for i in range(axes.size)]
    room, slack = (run.room.experts, SLACK) if run else (1, 0)
    everyones, found = recording.once(lambda: _tokens_by_rank(chosen_TK, axes)), []
    for i, goes_NT in enumerate(chunks):
        tokens = [total // CHUNKS + (i < total % CHUNKS) for total in everyones]

        def capacity(count: int, share: float) -> int:
            return min(count, math.ceil(room * count * share) + slack) if share else 0

        send = [capacity(tokens[axes.index], share) for share in shares]
        receive = [capacity(count, shares[axes.index]) for count in tokens]
        even_pairs = sum(tokens) * k * held[axes.index] / len(owners)
        pairs = min(sum(receive) * min(k, held[axes.index]), math.ceil(room * even_pairs) + slack)
        even_N = torch.tensor([tokens[axes.index] * x or 1 for x in shares], dtype=torch.float64)
        recording.need("experts", (goes_NT.sum(1) - slack) / recording.to_device(even_N, device))
        found.append(_plan(goes_NT, k, Sizes(send, receive, pairs), even_pairs))
    return found


def count_arrivals(here_PK: Tensor, experts: int, plan: DispatchPlan) -> None:
    """Report the room that this rank's experts needed. A choice of `experts` is none of them."""
    if plan.even_pairs:
        pairs = (here_PK < experts).sum(dtype=torch.float64)
        recording.need("experts", (pairs - SLACK) / plan.even_pairs)


def dispatch(x_TD: Tensor, plan: DispatchPlan) -> Tensor:
    """A copy of each token for each rank that it goes to. Its transpose is `combine`."""
    if fast.applies(x_TD) and len(plan.tokens_P):
        return _Rows.apply(x_TD, plan, False)
    return x_TD.index_select(0, plan.tokens_P)


def combine(y_PD: Tensor, plan: DispatchPlan) -> Tensor:
    """The sum of each token's rows. Those left over are zeros. Its transpose is `dispatch`."""
    if fast.applies(y_PD):
        return _Rows.apply(y_PD, plan, True)
    wide_PD = y_PD.to(fast.wide(y_PD.dtype))
    zeros_TD = wide_PD.new_zeros(len(plan.rows_TM), y_PD.shape[1])
    return zeros_TD.index_add(0, plan.tokens_P, wide_PD).to(y_PD.dtype)


def _tokens_by_rank(chosen_TK: Tensor, axes: Axes) -> list[int]:
    if chosen_TK.is_meta:
        return [len(chosen_TK)] * axes.size
    return all_gather(torch.full([1], len(chosen_TK), device=chosen_TK.device), axes).tolist()


def _exact(hits_NTK: Tensor, axes: Axes) -> list[Sizes]:
    counts = [(x.any(2).sum(1), x.sum((1, 2))) for x in hits_NTK.tensor_split(CHUNKS, 1)]
    mine_NC2 = torch.stack([torch.stack(both, 1) for both in counts], 1)
    theirs_NC2 = all_to_all(mine_NC2, axes, [1] * axes.size, [1] * axes.size)
    read = torch.cat([mine_NC2[..., :1], theirs_NC2], 2).permute(1, 2, 0).tolist()
    return [Sizes(send, receive, sum(pairs)) for send, receive, pairs in read]


def _plan(goes_NT: Tensor, k: int, sizes: Sizes, even_pairs: float) -> DispatchPlan:
    (ranks, tokens), rows, device = goes_NT.shape, sum(sizes.send), goes_NT.device
    bounds = recording.to_device(torch.tensor([0, *sizes.send]).cumsum(0)[:, None], device)
    # One scan over all ranks' tokens, which a GPU does several times as fast as one for each rank.
    before_NT = goes_NT.flatten().cumsum(0).view(ranks, tokens) - goes_NT.long()
    rows_NT = before_NT - before_NT[:, :1] + bounds[:-1]
    rows_NT = torch.where(goes_NT & (rows_NT < bounds[1:]), rows_NT, rows)
    numbers = torch.arange(max(rows, tokens), device=device)
    found_P = numbers.new_full([rows + 1], -1)
    found_P = found_P.scatter(0, rows_NT.flatten(), numbers[:tokens].repeat(ranks))[:rows]
    tokens_P = torch.where(found_P < 0, numbers[:rows] % max(1, tokens), found_P)
    rows_TM = rows_NT.mT.sort(1).values[:, :k] if ranks > k else rows_NT.mT
    return DispatchPlan(tokens_P, found_P >= 0, rows_TM.contiguous(), sizes, even_pairs)


class _Rows(torch.autograd.Function):
    """`dispatch` or `combine` as a gather, in both directions."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, plan: DispatchPlan, summing: bool) -> Tensor:
        from fn_parallel.ops.kernels import experts

        ctx.plan, ctx.summing = plan, summing
        if summing:
            return experts.sum_rows(x.contiguous(), plan.rows_TM)
        return experts.take_rows(x.contiguous(), plan.tokens_P)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        return _Rows.apply(cotangent, ctx.plan, not ctx.summing), None, None
