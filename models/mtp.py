"""The loss of multi-token prediction, as DeepSeek-V3 defines it."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fn_parallel import Batch, ops
from fn_parallel.core.batch import IGNORE
from fn_parallel.data.rows import local_tokens
from fn_parallel.engine.blocks import run_blocks
from fn_parallel.models.decoder import Call, Decoder, Params, run_layer, seeds_of
from fn_parallel.models.layers import Context


def loss(
    decoder: Decoder, p: Params, x_TD: Tensor, batch: Batch, at: Context, key: Tensor | None
) -> tuple[Tensor, dict[str, Any]]:
    """The mean over the depths of their summed cross-entropy, and their stats by path."""
    seeds = seeds_of(batch, key, len(decoder.layers) + 2 + len(decoder.mtp))[-len(decoder.mtp) :]
    totals, stats = [], {}
    for i, layer in enumerate(decoder.mtp):
        batch = _one_on(batch)
        following_TD = decoder.embed(p, local_tokens(batch, "tokens", 0), at)
        real_T = local_tokens(batch, "real", False)
        here = replace(at, real=real_T, seeds=seeds[i], following_TD=following_TD)
        x_TD, (stats[f"mtp.{i}"],) = run_blocks(run_layer, [(p["mtp"][i], Call(layer, here))], x_TD)
        targets_T = local_tokens(batch, "targets", IGNORE)
        totals.append(
            ops.cross_entropy(x_TD, decoder.head(p), targets_T, at.axes, decoder.logit_cap)
        )
    return torch.stack(totals).mean(), stats


def _one_on(batch: Batch) -> Batch:
    """Each position gets the token and the target of the next in its document, or padding."""
    arrays = dict(batch.arrays)
    inside_BS = F.pad(arrays["positions"][:, 1:] != 0, (0, 1))
    for name, fill in ("tokens", 0), ("targets", IGNORE), ("real", False):
        arrays[name] = arrays[name].roll(-1, 1).masked_fill(~inside_BS, fill)
    return replace(batch, arrays=arrays)
