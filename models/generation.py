"""Drawing continuations of prompts, a token at a time."""

import math
import operator
from collections import abc
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import count, islice
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fn_parallel import (
    Axes,
    Batch,
    InputError,
    Spec,
    all_gather,
    fold_in,
    gather,
    jit,
    key,
    leaves,
    uniform,
)
from fn_parallel.core import recording
from fn_parallel.core.trees import Tree
from fn_parallel.ops.attention.cache import Cache

MAX_NEW_TOKENS = 2**20  # the cache is made for all of them at once
AHEAD = 8  # tokens that a GPU draws before the host reads any, so that the two work side by side


class Generator(NamedTuple):
    """`next_logits(weights, batch)` is [this rank's rows, V], at each row's last real token.

    With no `caches`, each new token runs the whole rows again.
    """

    next_logits: Callable[[Tree, Batch], Tensor]
    caches: list[Cache]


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
        if self.top_p != 1 and not self.temperature:
            raise InputError("top_p has no effect at temperature 0, which is greedy. Raise that.")
        if not 0 < self.top_p <= 1:
            raise InputError(f"top_p must be above 0 and at most 1, not {self.top_p}.")

    def ends(self, sample: Sample) -> bool:
        return bool(sample.tokens) and sample.tokens[-1] in self.stop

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


def token_ids(given: Any, name: str) -> list[int]:
    try:
        return [operator.index(token) for token in given]
    except TypeError:
        raise InputError(f"{name} must be a list of token ids, not {given!r:.60}.") from None


def as_ids(prompts: Sequence[Sequence[int]], times: int) -> list[list[int]]:
    ids = [token_ids(prompt, "each prompt") for prompt in prompts for _ in range(times)]
    if not ids or not all(ids):
        raise InputError(
            "there must be a prompt and a sample, and each prompt needs at least one token."
        )
    return ids


@torch.no_grad()
def sample(
    generator: Generator, p: Tree, prompts: list[list[int]], spec: Spec, how: Sampling
) -> list[Sample]:
    layout = next(x.layout for x in leaves(p).values() if not x.layout.buffer)
    if layout.zero < 3 and layout.offload != "all":
        p = gather(p)  # once, where the spec allows a rank to hold all its slices
    drawing = _Drawing(generator, spec.row_axes(layout.mesh), how)
    results = [Sample([], []) for _ in prompts]
    ahead = AHEAD if generator.caches and layout.mesh.device.type == "cuda" else 1
    with closing(drawing.steps(p, prompts)) as endless:
        steps = islice(endless, how.limit)
        while not all(map(how.ends, results)) and (drawn := list(islice(steps, ahead))):
            for result, found in zip(results, torch.stack(drawn, 1).tolist(), strict=True):
                for token, log_prob in found:
                    if not how.ends(result):
                        result.tokens.append(int(token))
                        result.log_probs.append(log_prob)
    return results


@dataclass(frozen=True)
class _Drawing:
    generator: Generator
    axes: Axes  # that split the rows
    how: Sampling

    def steps(self, p: Tree, prompts: list[list[int]]) -> abc.Generator[Tensor, None, None]:
        """Without end, each row's next token and its log-probability."""
        rows_BS = pad_sequence([torch.tensor(x) for x in prompts], batch_first=True)
        ends_B1, mine = torch.tensor([[len(x)] for x in prompts]), self.axes.span(len(prompts))
        keys_B1 = fold_in(key(self.how.seed), torch.arange(mine.start, mine.stop)[:, None])
        keys_B1 = recording.to_device(keys_B1, self.axes.mesh.device)
        for step in count():
            positions_BS = torch.arange(rows_BS.shape[1]).repeat(len(prompts), 1)
            real_BS = positions_BS < ends_B1 + step
            found_B2 = self._next(p, rows_BS, positions_BS, real_BS, fold_in(keys_B1, step))
            yield found_B2
            new_B1 = found_B2[:, :1].long()
            if self.generator.caches:
                yield from self._cached_steps(p, new_B1, ends_B1.to(new_B1.device), keys_B1)
            rows_BS = F.pad(rows_BS, (0, 1)).scatter(1, ends_B1 + step, new_B1.cpu())

    def _cached_steps(
        self, p: Tree, new_B1: Tensor, at_B1: Tensor, keys_B1: Tensor
    ) -> Iterator[Tensor]:
        record = jit(self._cached_step, donate=None, fallback=True)
        states = [cache.state for cache in self.generator.caches]
        try:
            for step in count(1):
                states, found_B2 = record(p, states, new_B1, at_B1, fold_in(keys_B1, step))
                new_B1, at_B1 = found_B2[:, :1].long(), at_B1 + 1
                yield found_B2
        finally:
            record.clear()

    def _cached_step(
        self, p: Tree, states: Any, new_B1: Tensor, at_B1: Tensor, keys_B1: Tensor
    ) -> tuple[Any, Tensor]:
        for cache, state in zip(self.generator.caches, states, strict=True):
            cache.state = state
        found_B2 = self._next(p, new_B1, at_B1, at_B1 >= 0, keys_B1)
        return [cache.state for cache in self.generator.caches], found_B2

    def _next(
        self, p: Tree, tokens_BS: Tensor, positions_BS: Tensor, real_BS: Tensor, keys_B1: Tensor
    ) -> Tensor:
        """[all rows, 2]: a token and its log-probability."""
        batch = Batch({"tokens": tokens_BS, "positions": positions_BS, "real": real_BS}, self.axes)
        logits_BV = self.generator.next_logits(p, batch).double()
        new_B1 = self.how.chosen(logits_BV, keys_B1)
        both_B2 = torch.cat([new_B1.double(), logits_BV.log_softmax(1).gather(1, new_B1)], 1)
        return all_gather(both_B2, self.axes, 0, len(tokens_BS))
