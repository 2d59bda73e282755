"""Drawing continuations of prompts, a token at a time."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fn_parallel import Batch, InputError, Spec, all_gather, fold_in, gather, key, leaves, uniform
from fn_parallel.core import recording
from fn_parallel.core.trees import Tree

MAX_NEW_TOKENS = 2**20  # the cache is made for all of them at once


class Sample(NamedTuple):
    """New tokens, and each one's log-probability before any temperature or `top_p`."""

    tokens: list[int]
    log_probs: list[float]


@dataclass(frozen=True)
class Sampling:
    limit: int
    temperature: float
    top_p: float
    seed: int
    stop: Collection[int]

    def __post_init__(self) -> None:
        if not (0 <= self.limit <= MAX_NEW_TOKENS and 0 <= self.temperature < math.inf):
            raise InputError(
                f"temperature must be finite and 0 or more, and max_new_tokens from 0 to "
                f"{MAX_NEW_TOKENS}."
            )
        if not 0 < self.top_p <= 1:
            raise InputError(f"top_p must be above 0 and at most 1, not {self.top_p}.")

    def chosen(self, logits_BV: Tensor, keys_B1: Tensor) -> Tensor:
        if not self.temperature:
            return logits_BV.argmax(1, keepdim=True)
        # The best after Gumbel noise is a draw from the softmax.
        noise_BV = uniform(keys_B1, torch.arange(logits_BV.shape[1], device=logits_BV.device))
        scores_BV = logits_BV - self.temperature * (-noise_BV.log()).log()
        if self.top_p < 1:
            shares_BV, order_BV = (
                (logits_BV / self.temperature).softmax(1).sort(dim=1, descending=True, stable=True)
            )
            beyond_BV = shares_BV.cumsum(1) - shares_BV >= self.top_p
            scores_BV = scores_BV.masked_fill(beyond_BV.scatter(1, order_BV, beyond_BV), -torch.inf)
        return scores_BV.argmax(1, keepdim=True)


def as_ids(prompts: Sequence[Sequence[int]], times: int) -> list[list[int]]:
    ids = [[int(token) for token in prompt] for prompt in prompts for _ in range(times)]
    if not ids or not all(ids):
        raise InputError(
            "there must be a prompt and a sample, and each prompt needs at least one token."
        )
    return ids


@torch.no_grad()
def sample(
    next_logits: Callable[[Tree, Batch], Tensor],
    cached: bool,
    p: Tree,
    prompts: list[list[int]],
    spec: Spec,
    how: Sampling,
) -> list[Sample]:
    """Unless `cached`, each new token runs the whole rows again."""
    layout = next(x.layout for x in leaves(p).values() if not x.layout.buffer)
    axes = spec.row_axes(layout.mesh)
    if layout.zero < 3 and layout.offload != "all":
        p = gather(p)  # once, where the spec allows a rank to hold all its slices
    ends_B1, mine = torch.tensor([[len(prompt)] for prompt in prompts]), axes.span(len(prompts))
    rows_BS = torch.nn.utils.rnn.pad_sequence([torch.tensor(x) for x in prompts], True)
    rows_BS = torch.nn.functional.pad(rows_BS, (0, how.limit))
    numbers_B1 = torch.arange(mine.start, mine.stop)[:, None]
    keys_B1 = recording.to_device(fold_in(key(how.seed), numbers_B1), layout.mesh.device)
    results = [Sample([], []) for _ in prompts]
    for step in range(how.limit):
        if not (going := [i for i, (x, _) in enumerate(results) if not (x and x[-1] in how.stop)]):
            break
        everywhere_BS = torch.arange(int(ends_B1.max())).repeat(len(prompts), 1)
        positions_BS = ends_B1 - 1 if cached and step else everywhere_BS
        arrays = {"tokens": rows_BS.gather(1, positions_BS), "real": positions_BS < ends_B1}
        logits_BV = next_logits(p, Batch(arrays | {"positions": positions_BS}, axes)).double()
        new_B1 = how.chosen(logits_BV, fold_in(keys_B1, step))
        both_B2 = torch.cat([new_B1.double(), logits_BV.log_softmax(1).gather(1, new_B1)], 1)
        both_B2 = all_gather(both_B2, axes, 0, len(prompts)).cpu()
        rows_BS.scatter_(1, ends_B1, both_B2[:, :1].long())
        ends_B1, found = ends_B1 + 1, both_B2.tolist()
        for i in going:
            results[i].tokens.append(int(found[i][0]))
            results[i].log_probs.append(found[i][1])
    return results
