"""Taking each token to the ranks that hold its experts, and back."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fn_parallel.core import fast, recording, sums, tape
from fn_parallel.core.collectives import (
    AS_IT_IS,
    Encoding,
    all_gather,
    gather_tokens,
    pad,
    reduce_scatter,
    scatter_tokens,
    start_all_to_all,
)
from fn_parallel.core.layout import Sharded
from fn_parallel.core.mesh import Axes
from fn_parallel.ops import fp8
from fn_parallel.ops.moe import dispatch
from fn_parallel.ops.moe.experts import Activation, Experts, local_experts
from fn_parallel.ops.weights import Adapted


def routed_experts(
    x_TD: Tensor,
    chosen_TK: Tensor,
    weights_TK: Tensor,
    gate_EFD: Sharded,
    up_EFD: Sharded,
    down_EDF: Sharded,
    token_axes: Axes,
    *,
    activation: Activation = "swiglu",
    biases: Sequence[Sharded] = (),
    ends_block: bool = False,
) -> Tensor:
    """Each token's weighted sum over its chosen experts. No token is dropped.

    `x` and the result are [T, D], and `chosen` and `weights` [T, K]. `gate` and `up` are [E, F, D],
    and `down` [E, D, F]. `token_axes` are the axes that split the tokens.

    `activation` is "swiglu", "geglu" (GELU's tanh form), gpt-oss's "clamped", or a function of the
    two projections, which has no fused kernel. Any `biases` are [E, F], [E, F] and [E, D].

    Along axes that split both tokens and experts, the tokens travel. Along any other axes that
    split the weights, every rank has the tokens already, and the ranks' shares are summed.

    Pass `ends_block` if the result is only added to a block's output. A recomputation then skips
    the last matmul and the way back, and the result is garbage that nothing reads.

    >>> described = layers.MoE(8, 4, 6, layers.Router(8, 4, 2)).params["experts"]
    >>> w = fp.initialize(described, spec.resolve(described, mesh), fp.key(0))
    >>> chosen, weights = fp.ops.route(torch.randn(3, 4), 2, normalize=True)
    >>> fp.ops.routed_experts(torch.ones(3, 8), chosen, weights, *w.values(), batch.axes).shape
    torch.Size([3, 8])
    """
    experts = Experts((gate_EFD, up_EFD, down_EDF), tuple(biases), activation)
    return through(experts, x_TD, chosen_TK, weights_TK, token_axes, ends_block)


def through(
    experts: Experts,
    x_TD: Tensor,
    chosen_TK: Tensor,
    weights_TK: Tensor,
    token_axes: Axes,
    ends_block: bool = False,
) -> Tensor:
    """`routed_experts`, for experts of any form."""
    down_EDF = experts.matrices[-1]
    holders, width = down_EDF.axes("experts"), down_EDF.layout.split[2]
    travel = holders & token_axes
    x_TD, chosen_TK, weights_TK = [
        gather_tokens(x, width, token_axes) for x in (x_TD, chosen_TK, weights_TK)
    ]
    if travel.size > 1:
        y_TD = _round_trip(x_TD, chosen_TK, weights_TK, experts, travel, ends_block)
    else:
        here_TK = chosen_TK if holders.size == 1 else _here(chosen_TK, down_EDF.span("experts"))
        y_TD = local_experts(x_TD, here_TK, weights_TK, experts, chosen_TK.numel(), ends_block)
    return scatter_tokens(y_TD, (holders - travel) | width, token_axes)


@torch.compiler.disable
def _round_trip(
    x_TD: Tensor,
    chosen_TK: Tensor,
    weights_TK: Tensor,
    experts: Experts,
    axes: Axes,
    ends_block: bool,
) -> Tensor:
    down = experts.matrices[-1]
    count, mine = down.layout.shape[0], down.span("experts")
    if fast.levels("Vmap"):  # examples would send different tokens, so all send all
        longest = recording.once(lambda: max(axes.mesh.exchange(len(x_TD))))
        x, chosen, weights = (
            all_gather(pad(x, 0, longest), axes) for x in (x_TD, chosen_TK, weights_TK)
        )
        y = local_experts(x, _here(chosen, mine), weights, experts, chosen.numel())
        return reduce_scatter(y, axes)[: len(x_TD)]
    plans = dispatch.plans(chosen_TK, _owners(count, down.axes("experts"), axes), axes, x_TD)
    counts = [len(plan.rows_TM) for plan in plans]
    chunks = [x.split(counts) for x in (x_TD, chosen_TK, weights_TK)]
    tokens, cotangents = _encodings(experts)
    sent: list[list[Callable[[], Tensor]]] = []
    for plan, x, chosen, weights in zip(plans, *chunks, strict=True):
        choices = dispatch.fused(dispatch.choices, x_TD, axes)(
            chosen, weights, plan.tokens_P, plan.used_P
        )
        payload = (choices, AS_IT_IS), (dispatch.dispatch(x, plan), tokens)
        way = axes, plan.sizes.send, plan.sizes.receive
        sent.append([start_all_to_all(y, *way, values=form) for y, form in payload])
    returning: list[Callable[[], Tensor]] = []
    for plan in plans:
        # A backward pass ends with the first chunk, whose way back its weights' gradients hide.
        matrices = experts.matrices if returning else tuple(map(sums.late, experts.matrices))
        own = experts._replace(matrices=matrices)
        choices, x = [arrive() for arrive in sent.pop(0)]
        here, weights, pairs = dispatch.fused(_arrived, x_TD, axes)(choices, mine)
        dispatch.report_arrivals(pairs, plan)
        y = local_experts(x, here, weights, own, plan.sizes.pairs, ends_block)
        way = axes, plan.sizes.receive, plan.sizes.send
        with tape.only_for_the_output(ends_block):
            returning.append(start_all_to_all(y, *way, cotangents=cotangents))
    with tape.only_for_the_output(ends_block):
        both = zip(returning, plans, strict=True)
        return torch.cat([dispatch.combine(arrive(), plan) for arrive, plan in both])


def _encodings(experts: Experts) -> tuple[Encoding, Encoding]:
    """For the experts' inputs, and their outputs' gradients: fp8, if they read them only so."""
    *firsts, last = (w.layout.fp8 and not isinstance(w, Adapted) for w in experts.matrices)
    return (
        fp8.ROWS if all(firsts) else AS_IT_IS,
        fp8.ROWS if last and not experts.biases else AS_IT_IS,
    )


def _arrived(choices_P2K: Tensor, mine: range) -> tuple[Tensor, Tensor, Tensor]:
    """The rows' experts as numbered here, their weights, and how many of the experts are here."""
    weights_PK, chosen_PK = choices_P2K.chunk(2, 1)
    here_PK = _here(chosen_PK.long(), mine)
    return here_PK, weights_PK.contiguous(), (here_PK < len(mine)).sum(dtype=torch.float64)


def _owners(experts: int, holders: Axes, travel: Axes) -> list[int]:
    """For each expert, the index of its rank along `travel`, or their number if none has it."""
    reachable = {rank: index for index, rank in enumerate(travel.members())}
    ranks, share = holders.members(), -(-experts // holders.size)
    return [reachable.get(ranks[expert // share], travel.size) for expert in range(experts)]


def _here(chosen_TK: Tensor, span: range) -> Tensor:
    """Experts numbered from this rank's first, and those elsewhere as one past its last."""
    inside_TK = (chosen_TK >= span.start) & (chosen_TK < span.stop)
    return torch.where(inside_TK, chosen_TK - span.start, len(span))
