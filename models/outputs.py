"""What a decoder gives for a batch: its loss, or a result for each position."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fn_parallel import Batch, InputError, Layout, all_gather, leaves, ops, psum
from fn_parallel.core import fast, nodes, transfers
from fn_parallel.core.batch import IGNORE
from fn_parallel.data.rows import counts, local_tokens
from fn_parallel.engine.workspace import LazyWeight
from fn_parallel.models import mtp
from fn_parallel.models.balancing import Balancing, penalties
from fn_parallel.models.decoder import Decoder, Params
from fn_parallel.models.layers import Context
from fn_parallel.models.layers.moe import Routing
from fn_parallel.models.objective import Objective
from fn_parallel.ops.attention.cache import Cache
from fn_parallel.ops.head import capped


class StatsShapes(NamedTuple):
    """What a layer's stats hold. A stage that does not run it reports zeros of the same shapes."""

    experts: tuple[int, ...] = ()  # in each MoE within it
    others: Mapping[str, tuple[torch.Size, bool]] = {}  # by path: a shape, and whether of floats

    @classmethod
    def of(cls, stats: Any) -> "StatsShapes":
        routings, others = split_stats(stats)
        kinds = {path: (x.shape, x.is_floating_point()) for path, x in others.items()}
        return cls(tuple(x.load_BE.shape[1] for x in routings), kinds)


def split_stats(stats: Any) -> tuple[list[Routing], dict[str, Tensor]]:
    """The MoE layers' routing, and all the other stats by path."""
    found, structure = nodes.flatten(stats, lambda x: isinstance(x, Routing))
    routings = [x for x in found if isinstance(x, Routing)]
    rest = [None if isinstance(x, Routing) else x for x in found]
    named = leaves(structure.unflatten(rest)) if any(x is not None for x in rest) else {}
    return routings, {path: torch.as_tensor(x) for path, x in named.items() if x is not None}


def loss(
    decoder: Decoder,
    shapes: Mapping[str, StatsShapes],
    b: Balancing,
    mtp_weight: float,
    objective: Objective | None,
    p: Params,
    batch: Batch,
    key: Tensor | None,
) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    balancing = bool(b.balance or b.z_loss) and any(x.experts for x in shapes.values())
    at = decoder.context(batch, p["embed"].layout.dtype, balancing)
    x_TD, stats = decoder.hidden_states(p, batch, at, key)
    targets_T, positions = local_tokens(batch, "targets", IGNORE), at.sequence.axes
    total = ahead = targets_T.new_zeros((), dtype=fast.accumulation_dtype(p["embed"].layout.dtype))
    count, own = (targets_T != IGNORE).sum(), dict[str, Tensor]()
    if objective:
        objective = objective.with_fixed_count() if balancing or mtp_weight else objective
        total, count, own = _by_objective(decoder, objective, p, x_TD, batch, at, total)
    elif x_TD is not None:
        total = ops.cross_entropy(x_TD, decoder.head(p), targets_T, at.axes, decoder.logit_cap)
    if mtp_weight and x_TD is not None:
        ahead, more = mtp.loss(decoder, p, x_TD, batch, at, key)
        stats |= more
    routings, aux = _statistics(stats, shapes, at, total, bool(p["embed"].layout.pipeline))
    if balancing or mtp_weight:
        # The step's sum is divided by its count, and the terms are means already.
        targets, real_tokens = counts(batch, total)
        divisor = objective.step_count(batch, total) if objective else targets
        means = {"objective" if objective else "cross_entropy": total / divisor}
        if mtp_weight:
            means["mtp_loss"] = ahead / targets
            total = total + mtp_weight * ahead * (divisor / targets)
        if balancing:
            terms = penalties(routings, b.balance_over, batch) if routings else total.new_zeros(2)
            means["balance_loss"], means["z_loss"] = balance, z = terms / real_tokens
            total = total + (b.balance * balance + b.z_loss * z) * divisor
        aux |= zip(means, psum(torch.stack(list(means.values())), positions), strict=True)
    return total, count, own | aux


def _by_objective(
    decoder: Decoder,
    objective: Objective,
    p: Params,
    x_TD: Tensor | None,
    batch: Batch,
    at: Context,
    zero: Tensor,
) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """All the ranks that split a row's positions give it the whole row, and the first counts it."""
    rows, length = batch.host("targets").shape
    if x_TD is None:  # for an aux of the same keys as the last stage's
        _, count, aux = objective(zero.new_zeros(rows, length), batch)
        return zero, count * 0, {name: torch.zeros_like(x) for name, x in aux.items()}
    targets_T = local_tokens(batch, "targets", IGNORE)
    values_T = objective.of_tokens(x_TD, decoder.head(p), targets_T, at.axes, decoder.logit_cap)
    total, count, aux = objective(at.whole_rows(values_T)[:, :length], batch)
    is_first = at.sequence.axes.index == 0
    # Every rank must take the way back through the head, though its sum may be a constant.
    return total * is_first + 0 * values_T[:0].sum(), count * is_first, aux


def _statistics(
    stats: Mapping[str, Any],
    shapes: Mapping[str, StatsShapes],
    at: Context,
    like: Tensor,
    pipelined: bool,
) -> tuple[list[Routing], dict[str, Tensor]]:
    """The routing of the layers that ran here, and an aux that has the same keys on every stage."""
    routings, loads, aux = [], [], {}
    for name, expected in shapes.items():
        here, others = split_stats(stats.get(name))
        routings += here
        loads += [routing.load_BE.sum(0) for routing in here]
        if stats.get(name) is None:
            loads += [like.new_zeros(count, dtype=torch.int64) for count in expected.experts]
        kinds = StatsShapes.of(others).others if others else {}
        if pipelined and not kinds.items() <= expected.others.items():
            raise InputError(f"under a pipeline, {name} must give the same stats at every call.")
        for path, (shape, floats) in {**expected.others, **kinds}.items():
            dtype = like.dtype if floats else torch.int64
            x = others[path] if path in others else like.new_zeros(shape)
            aux[f"{name}.{path}".removesuffix(".")] = x.to(like.device, dtype)
    aux |= {"expert_load": torch.stack(loads)} if loads else {}
    return routings, {name: psum(x, at.sequence.axes) for name, x in aux.items()}


def hidden(decoder: Decoder, p: Params, batch: Batch, key: Tensor | None) -> Tensor:
    found = _whole_rows(decoder, p, batch, key, lambda x_TD, at: x_TD)
    shape = *batch.host("tokens").shape, decoder.width
    return on_every_stage(found, shape, p["embed"].layout.dtype, p["embed"].layout)


def log_probs(decoder: Decoder, p: Params, batch: Batch, key: Tensor | None) -> Tensor:
    def of_targets(x_TD: Tensor, at: Context) -> Tensor:
        targets_T = local_tokens(batch, "targets", IGNORE)
        return ops.log_probs(x_TD, decoder.head(p), targets_T, at.axes, decoder.logit_cap)

    found, layout = _whole_rows(decoder, p, batch, key, of_targets), p["embed"].layout
    dtype = fast.accumulation_dtype(layout.dtype)
    return on_every_stage(found, batch.host("tokens").shape, dtype, layout)


def logits(decoder: Decoder, p: Params, batch: Batch) -> Tensor:
    found = _whole_rows(decoder, p, batch, None, lambda x_TD, at: x_TD)
    return read_out(decoder, p, found, batch.host("tokens").shape)


def read_out(decoder: Decoder, p: Params, x: Tensor | None, shape: Sequence[int]) -> Tensor:
    """The logits of hidden states [*shape, D], which only the last stage has."""
    if x is not None:
        head = decoder.head(p)
        x = all_gather(ops.linear(x, head), head.axes("vocab"), len(shape), decoder.vocab)
        x = capped(x, decoder.logit_cap)
    return on_every_stage(x, (*shape, decoder.vocab), p["embed"].layout.dtype, p["embed"].layout)


def on_every_stage(
    x: Tensor | None, shape: Sequence[int], dtype: torch.dtype, layout: Layout
) -> Tensor:
    x = torch.empty(shape, dtype=dtype, device=layout.mesh.device) if x is None else x
    if not layout.pipeline:
        return x
    return transfers.broadcast(x.contiguous(), layout.stages, layout.stages.size - 1).wait()


def _whole_rows(
    decoder: Decoder,
    p: Params,
    batch: Batch,
    key: Tensor | None,
    of_tokens: Callable[[Tensor, Context], Tensor],
) -> Tensor | None:
    if p["embed"].layout.pipeline and isinstance(p["embed"].value, LazyWeight):
        raise InputError(
            "under a pipeline, logits have no gradient, nor have `hidden` and `log_probs`. Use a "
            "spec without one."
        )
    at = decoder.context(batch, p["embed"].layout.dtype)
    x_TD, _ = decoder.hidden_states(p, batch, at, key)
    if x_TD is None:
        return None
    return at.whole_rows(of_tokens(x_TD, at))[:, : batch.host("tokens").shape[1]]


def next_logits(decoder: Decoder, caches: list[Cache], p: Params, batch: Batch) -> Tensor:
    """[B, V], at the last real token of each of this rank's rows."""
    real_BS, at = batch.host("real"), decoder.context(batch, p["embed"].layout.dtype)
    with torch.compiler.set_stance("force_eager"):  # compiling would outlast most generations
        x_TD, _ = decoder.hidden_states(p, batch, at, caches=caches)
    last_B = (
        torch.arange(len(real_BS), device=real_BS.device) * real_BS.shape[1] + real_BS.sum(1) - 1
    )
    return read_out(decoder, p, None if x_TD is None else x_TD[last_B], [len(real_BS)])
