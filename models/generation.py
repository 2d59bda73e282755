"""Generation with the blocks that train, over a cache of keys and values."""

import math
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from fn_parallel import Batch, InputError, Spec, all_gather, fold_in, gather, leaves, uniform
from fn_parallel.core import recording
from fn_parallel.models.decoder import Decoder, Params
from fn_parallel.models.outputs import read_out
from fn_parallel.ops.attention.cache import Cache

MAX_NEW_TOKENS = 2**20  # the cache is made for all of them at once


def checked(prompts: Sequence[Sequence[int]], limit: int, temperature: float) -> list[list[int]]:
    ids = [[int(token) for token in prompt] for prompt in prompts]
    if not ids or not all(ids):
        raise InputError("there must be a prompt, and each needs at least one token.")
    if not (0 <= limit <= MAX_NEW_TOKENS and 0 <= temperature < math.inf):
        raise InputError(
            f"temperature must be finite and 0 or more, and max_new_tokens from 0 to "
            f"{MAX_NEW_TOKENS}."
        )
    return ids


@torch.no_grad()
def generate(
    next_logits: Callable[[Params, Batch], Tensor],
    p: Params,
    prompts: Sequence[Sequence[int]],
    spec: Spec,
    limit: int,
    temperature: float,
    key: Tensor,
    stop: Collection[int],
    cached: bool,
) -> list[list[int]]:
    """Unless `cached`, each new token runs the whole rows again."""
    layout = next(x.layout for x in leaves(p).values() if not x.layout.buffer)
    axes = spec.row_axes(layout.mesh)
    device, mine = layout.mesh.device, axes.span(len(prompts))
    if layout.zero < 3 and layout.offload != "all":
        p = gather(p)  # once, where the spec allows a rank to hold all its slices
    ends_B1 = torch.tensor([[len(prompt)] for prompt in prompts])
    rows_BS = torch.nn.utils.rnn.pad_sequence([torch.tensor(x) for x in prompts], True)
    rows_BS = torch.nn.functional.pad(rows_BS, (0, limit))
    numbers_B1 = torch.arange(mine.start, mine.stop)[:, None]
    keys_B1 = recording.to_device(fold_in(key, numbers_B1), device)
    results: list[list[int]] = [[] for _ in prompts]
    for step in range(limit):
        if not (going := [i for i, x in enumerate(results) if not (x and x[-1] in stop)]):
            break
        everywhere_BS = torch.arange(int(ends_B1.max())).repeat(len(prompts), 1)
        positions_BS = ends_B1 - 1 if cached and step else everywhere_BS
        arrays = {"tokens": rows_BS.gather(1, positions_BS), "real": positions_BS < ends_B1}
        batch = Batch(arrays | {"positions": positions_BS}, axes)
        scores_BV = next_logits(p, batch).double()
        if temperature:  # the best after Gumbel noise is a draw from the softmax
            noise_BV = uniform(
                fold_in(keys_B1, step), torch.arange(scores_BV.shape[1], device=device)
            )
            scores_BV = scores_BV - temperature * (-noise_BV.log()).log()
        new_B1 = all_gather(scores_BV.argmax(1, keepdim=True), axes, 0, len(prompts)).cpu()
        rows_BS.scatter_(1, ends_B1, new_B1)
        ends_B1 = ends_B1 + 1
        for i in going:
            results[i].append(int(new_B1[i]))
    return results


def decoder_logits(decoder: Decoder, caches: list[Cache], p: Params, batch: Batch) -> Tensor:
    """[B, V], at the last real token of each of this rank's rows."""
    real_BS, at = batch.host("real"), decoder.context(batch, p["embed"].layout.dtype)
    with torch.compiler.set_stance("force_eager"):  # no two steps have the same shapes
        x_TD, _ = decoder.hidden_states(p, batch, at, caches=caches)
    last_B = torch.arange(len(real_BS)) * real_BS.shape[1] + real_BS.sum(1) - 1
    return read_out(decoder, p, None if x_TD is None else x_TD[last_B], [len(real_BS)])
