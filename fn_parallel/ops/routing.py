"""Taking each token to the ranks that hold its experts, and back."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import comb
from typing import Any

import torch
from torch import Tensor

from fn_parallel.core import fast
from fn_parallel.core.collectives import (
    all_gather,
    all_to_all,
    collect,
    pad,
    reduce_scatter,
    spread,
    start_all_to_all,
)
from fn_parallel.core.layout import Sharded
from fn_parallel.core.mesh import Axes
from fn_parallel.ops.experts import local_experts

CHUNKS = 2  # of tokens: one travels while the experts work on the other


def routed_experts(
    x_TD: Tensor,
    chosen_TK: Tensor,
    weights_TK: Tensor,
    gate_EFD: Sharded,
    up_EFD: Sharded,
    down_EDF: Sharded,
    token_axes: Axes,
) -> Tensor:
    """Each token's weighted sum over its chosen SwiGLU experts. No token is dropped.

    Along axes that split both tokens and experts, the tokens travel. Along any other axes that
    split the weights, every rank has the tokens already, and the ranks' shares are summed.
    """
    matrices, holders = (gate_EFD, up_EFD, down_EDF), down_EDF.axes("experts")
    travel, width = holders & token_axes, down_EDF.axes("expert_mlp")
    x_TD, chosen_TK, weights_TK = [
        spread(x, width, token_axes) for x in (x_TD, chosen_TK, weights_TK)
    ]
    if travel.size > 1:
        y_TD = _round_trip(x_TD, chosen_TK, weights_TK, matrices, travel)
    else:
        here_TK = chosen_TK if holders.size == 1 else _here(chosen_TK, down_EDF.span("experts"))
        y_TD = local_experts(x_TD, here_TK, weights_TK, matrices, chosen_TK.numel())
    return collect(y_TD, (holders - travel) | width, token_axes)


@dataclass(frozen=True)
class Itinerary:
    """Which tokens go to which of N ranks. A token goes once, however many experts it has there."""

    tokens_P: Tensor  # the token in each row that is sent, rank by rank
    rows_TM: Tensor  # each token's rows, filled up with P
    send: list[int]
    receive: list[int]
    pairs: int  # choices of this rank's experts among the rows that arrive


def dispatch(x_TD: Tensor, plan: Itinerary) -> Tensor:
    """A copy of each token for each rank that it goes to. Its transpose is `combine`."""
    if fast.applies(x_TD) and len(plan.tokens_P):
        return _Rows.apply(x_TD, plan, False)
    return x_TD.index_select(0, plan.tokens_P)


def combine(y_PD: Tensor, plan: Itinerary) -> Tensor:
    """The sum of each token's rows. Its transpose is `dispatch`."""
    if fast.applies(y_PD):
        return _Rows.apply(y_PD, plan, True)
    wide_PD = y_PD.to(fast.wide(y_PD.dtype))
    zeros_TD = wide_PD.new_zeros(len(plan.rows_TM), y_PD.shape[1])
    return zeros_TD.index_add(0, plan.tokens_P, wide_PD).to(y_PD.dtype)


@torch.compiler.disable
def _round_trip(
    x_TD: Tensor, chosen_TK: Tensor, weights_TK: Tensor, matrices: Sequence[Sharded], axes: Axes
) -> Tensor:
    down = matrices[-1]
    if fast.levels("Vmap"):  # examples would send different numbers of tokens, so all send all
        longest = max(axes.mesh.exchange(len(x_TD)))
        x, chosen, weights = (
            all_gather(pad(x, 0, longest), axes) for x in (x_TD, chosen_TK, weights_TK)
        )
        y = local_experts(x, _here(chosen, down.span("experts")), weights, matrices, chosen.numel())
        return reduce_scatter(y, axes)[: len(x_TD)]
    plans = _plan(chosen_TK, _owners(down.layout.shape[0], down.axes("experts"), axes), axes)
    # An expert's number is exact as a float, and so rides with its weight.
    choices_T2K = torch.cat([weights_TK, chosen_TK.to(weights_TK.dtype)], 1)
    sizes = [len(plan.rows_TM) for plan in plans]
    outward: list[list[Callable[[], Tensor]]] = []
    for plan, x, choices in zip(plans, x_TD.split(sizes), choices_T2K.split(sizes), strict=True):
        cargo = choices.index_select(0, plan.tokens_P), dispatch(x, plan)
        outward.append([start_all_to_all(y, axes, plan.send, plan.receive) for y in cargo])
    homeward = []
    for plan in plans:
        choices, x = [arrive() for arrive in outward.pop(0)]
        weights, chosen = choices.chunk(2, 1)
        here = _here(chosen.long(), down.span("experts"))
        y = local_experts(x, here, weights, matrices, plan.pairs)
        homeward.append(start_all_to_all(y, axes, plan.receive, plan.send))
    return torch.cat(
        [combine(arrive(), plan) for arrive, plan in zip(homeward, plans, strict=True)]
    )


def _plan(chosen_TK: Tensor, owners: list[int], axes: Axes) -> list[Itinerary]:
    """One for each chunk of the tokens. This is the layer's one wait for the GPU."""
    ranks, owners_E = axes.size, fast.to_device(torch.tensor(owners), chosen_TK.device)
    chunks = owners_E[chosen_TK].tensor_split(CHUNKS)
    choices = [
        owner_TK.new_zeros(len(owner_TK), ranks + 1)
        .scatter_add(1, owner_TK, torch.ones_like(owner_TK))[:, :ranks]
        .mT
        for owner_TK in chunks
    ]
    mine_NC2 = torch.stack([torch.stack([(c > 0).sum(1), c.sum(1)], 1) for c in choices], 1)
    theirs_NC2 = all_to_all(mine_NC2, axes, [1] * ranks, [1] * ranks)
    if chosen_TK.is_meta:
        counts = [_even(len(chunk), chosen_TK.shape[1], owners, axes) for chunk in chunks]
    else:
        counts = torch.cat([mine_NC2[..., :1], theirs_NC2], 2).permute(1, 2, 0).tolist()
    plans = []
    for owner_TK, choices_NT, (send, receive, pairs) in zip(chunks, choices, counts, strict=True):
        goes, rows = (choices_NT > 0).flatten(), sum(send)
        tokens_P = goes.byte().argsort(stable=True, descending=True)[:rows] % max(1, len(owner_TK))
        rows_TN = torch.where(goes, goes.cumsum(0) - 1, rows).view(choices_NT.shape).mT
        if ranks > owner_TK.shape[1]:
            rows_TN = rows_TN.sort(1).values[:, : owner_TK.shape[1]]
        plans.append(Itinerary(tokens_P, rows_TN.contiguous(), send, receive, sum(pairs)))
    return plans


def _even(tokens: int, k: int, owners: list[int], axes: Axes) -> list[list[int]]:
    """With no data, the expected counts if each rank has as many tokens, and they choose evenly."""
    held, experts = Counter(owners), len(owners)
    missed = [comb(experts - held[rank], k) / comb(experts, k) for rank in range(axes.size)]
    send, pairs = [round(tokens * (1 - x)) for x in missed], tokens * k * held[axes.index] / experts
    return [send, [send[axes.index]] * axes.size, [round(pairs * axes.size)]]


def _owners(experts: int, holders: Axes, travel: Axes) -> list[int]:
    """For each expert, the index of its rank along `travel`, or their number if none has it."""
    reachable = {rank: index for index, rank in enumerate(travel.members())}
    ranks, share = holders.members(), -(-experts // holders.size)
    return [reachable.get(ranks[expert // share], travel.size) for expert in range(experts)]


def _here(chosen_TK: Tensor, span: range) -> Tensor:
    """Experts numbered from this rank's first, and those elsewhere as one past its last."""
    inside_TK = (chosen_TK >= span.start) & (chosen_TK < span.stop)
    return torch.where(inside_TK, chosen_TK - span.start, len(span))


class _Rows(torch.autograd.Function):
    """`dispatch` or `combine` as a gather, in both directions."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, plan: Itinerary, summing: bool) -> Tensor:
        from fn_parallel.ops.kernels import experts

        ctx.plan, ctx.summing = plan, summing
        if summing:
            return experts.sum_rows(x.contiguous(), plan.rows_TM)
        return experts.take_rows(x.contiguous(), plan.tokens_P)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        return _Rows.apply(cotangent, ctx.plan, not ctx.summing), None, None
