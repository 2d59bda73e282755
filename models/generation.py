"""Generation with the blocks that train, over a cache of keys and values."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from fn_parallel import Axes, Batch, all_gather, fold_in, gather, uniform
from fn_parallel.core import recording
from fn_parallel.models.decoder import Decoder, Params
from fn_parallel.models.outputs import read_out
from fn_parallel.ops.attention.cache import Cache


@torch.no_grad()
def generate(
    decoder: Decoder,
    p: Params,
    prompts: Sequence[Sequence[int]],
    axes: Axes,
    limit: int,
    temperature: float,
    key: Tensor,
    stop: Collection[int],
    cached: bool,
) -> list[list[int]]:
    """Unless `cached`, each new token runs the whole rows again."""
    device, mine, layout = axes.mesh.device, axes.span(len(prompts)), p["embed"].layout
    if layout.zero < 3 and layout.offload != "all":
        p = gather(p)  # once, where the spec allows a rank to hold all its slices
    ends_B1 = torch.tensor([[len(prompt)] for prompt in prompts])
    rows_BS = torch.nn.utils.rnn.pad_sequence([torch.tensor(x) for x in prompts], True)
    caches = [Cache(rows_BS.shape[1] + limit) for _ in decoder.layers] if cached else []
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
        scores_BV = _next_logits(decoder, p, batch, caches).double()
        if temperature:  # the best after Gumbel noise is a draw from the softmax
            noise_BV = uniform(fold_in(keys_B1, step), torch.arange(decoder.vocab, device=device))
            scores_BV = scores_BV - temperature * (-noise_BV.log()).log()
        new_B1 = all_gather(scores_BV.argmax(1, keepdim=True), axes, 0, len(prompts)).cpu()
        rows_BS.scatter_(1, ends_B1, new_B1)
        ends_B1 = ends_B1 + 1
        for i in going:
            results[i].append(int(new_B1[i]))
    return results


def _next_logits(decoder: Decoder, p: Params, batch: Batch, caches: list[Cache]) -> Tensor:
    """[B, V], at the last real token of each of this rank's rows."""
    real_BS, at = batch.host("real"), decoder.context(batch, p["embed"].layout.dtype)
    with torch.compiler.set_stance("force_eager"):  # no two steps have the same shapes
        x_TD, _ = decoder.hidden_states(p, batch, at, caches=caches)
    last_B = torch.arange(len(real_BS)) * real_BS.shape[1] + real_BS.sum(1) - 1
    return read_out(decoder, p, None if x_TD is None else x_TD[last_B], [len(real_BS)])
