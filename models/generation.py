"""Logits, and generation with the same blocks over a cache of keys and values."""

from collections.abc import Callable, Collection, Sequence
from operator import itemgetter

import torch
from torch import Tensor

from fn_parallel import Axes, Batch, InputError, all_gather, fold_in, gather, ops, uniform
from fn_parallel.core import recording, transfers
from fn_parallel.engine.workspace import LazyWeight
from fn_parallel.models import decoder
from fn_parallel.models.config import Config
from fn_parallel.models.context import sequence_of
from fn_parallel.models.tree import Decoder
from fn_parallel.ops.attention.cache import Cache


def logits(c: Config, p: Decoder, batch: Batch) -> Tensor:
    """[rows, positions, vocabulary] for this rank's rows, on every stage."""
    (rows, length), sequence = batch.host("tokens").shape, sequence_of(batch)
    if p.embed.layout.pipeline and isinstance(p.embed.value, LazyWeight):
        raise InputError("under a pipeline, logits have no gradient. Use a spec without one.")

    def whole_rows(x_TD: Tensor) -> Tensor:
        padded = sequence.pad(batch.host("tokens"), 0).shape[1]
        x_BSD = x_TD.view(rows, padded // sequence.axes.size, c.hidden)
        order_S = sequence.columns(padded, sequence.axes).argsort()[:length]
        return all_gather(x_BSD, sequence.axes, 1)[:, order_S] if sequence.axes.size > 1 else x_BSD

    return _read_out(c, p, decoder.hidden_states(c, p, batch)[0], whole_rows, (rows, length))


def _read_out(
    c: Config,
    p: Decoder,
    x_TD: Tensor | None,
    pick: Callable[[Tensor], Tensor],
    shape: Sequence[int],
) -> Tensor:
    layout = p.embed.layout
    if x_TD is None:
        found = torch.empty(*shape, c.vocab, dtype=layout.dtype, device=layout.mesh.device)
    else:
        head = decoder.head(p)
        found = all_gather(ops.linear(pick(x_TD), head), head.axes("vocab"), len(shape), c.vocab)
    if layout.pipeline:
        return transfers.broadcast(found.contiguous(), layout.stages, layout.stages.size - 1).wait()
    return found


@torch.no_grad()
def generate(
    c: Config,
    p: Decoder,
    prompts: Sequence[Sequence[int]],
    axes: Axes,
    limit: int,
    temperature: float,
    key: Tensor,
    stop: Collection[int],
) -> list[list[int]]:
    device, mine = axes.mesh.device, axes.span(len(prompts))
    if p.embed.layout.zero < 3 and p.embed.layout.offload != "all":
        p = gather(p)  # once, where the spec allows a rank to hold all its slices
    ends_B = torch.tensor([len(prompt) for prompt in prompts])
    tokens_BS = torch.nn.utils.rnn.pad_sequence([torch.tensor(x) for x in prompts], True)
    positions_BS = torch.arange(tokens_BS.shape[1]).repeat(len(prompts), 1)
    caches = [Cache(tokens_BS.shape[1] + limit) for _ in p.layers]
    keys_B1 = recording.to_device(
        fold_in(key, torch.arange(mine.start, mine.stop))[:, None], device
    )
    results: list[list[int]] = [[] for _ in prompts]
    while going := [
        i for i, x in enumerate(results) if len(x) < limit and not (x and x[-1] in stop)
    ]:
        real_BS = positions_BS < ends_B[:, None]
        batch = Batch({"tokens": tokens_BS, "positions": positions_BS, "real": real_BS}, axes)
        last_B = torch.arange(len(mine)) * real_BS.shape[1] + batch.host("real").sum(1) - 1
        with torch.compiler.set_stance("force_eager"):  # no two steps have the same shapes
            x_TD, _ = decoder.hidden_states(c, p, batch, caches=caches)
        scores_BV = _read_out(c, p, x_TD, itemgetter(last_B), [len(mine)]).double()
        if temperature:  # the best after Gumbel noise is a draw from the softmax
            step = max(map(len, results))
            noise_BV = uniform(fold_in(keys_B1, step), torch.arange(c.vocab, device=device))
            scores_BV = scores_BV - temperature * (-noise_BV.log()).log()
        tokens_BS = all_gather(scores_BV.argmax(1, keepdim=True), axes, 0, len(prompts)).cpu()
        positions_BS, ends_B = ends_B[:, None], ends_B + 1
        for i in going:
            results[i].append(int(tokens_BS[i]))
    return results
