"""A decoder: an embedding, blocks, a norm and a head. With no axes, it is the one-device model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fn_parallel import Batch, Dim, Sharded, gather, ops, scan
from fn_parallel.core import recording
from fn_parallel.data.rows import local_tokens, sequence_of
from fn_parallel.models.layers import Block, Context, Layer, Rotary
from fn_parallel.models.layers.layer import call, walk
from fn_parallel.models.layers.leaves import matrix
from fn_parallel.ops.attention.cache import Cache

Params = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Decoder:
    vocab: int
    width: int
    layers: tuple[Layer, ...]
    norm: Layer
    tied: bool  # the head is the embedding
    std: float
    padding_token: int | None = None  # whose row of the embedding gets no gradient from lookups
    learned_positions: int | None = None  # the size of their table, in a model with no RoPE
    most_positions: int | None = None  # for which its RoPE is right
    dropout: float = 0.0  # on the embeddings
    embedding_gain: float = 1.0
    logit_cap: float | None = None
    mtp: tuple[Layer, ...] = ()  # each predicts one token further ahead

    @property
    def stream(self) -> int:
        """The features that go from block to block. The first `width` are the residual."""
        return self.width

    @property
    def params(self) -> Params:
        """In the order of their use, from which a pipeline knows each leaf's stage."""
        vocab, table = Dim("vocab", self.vocab), self.learned_positions
        return {
            "embed": matrix(self.std, vocab, self.width, tied=self.tied or bool(self.mtp)),
            **({"positions": matrix(self.std, table, self.width)} if table else {}),
            "layers": tuple(layer.params for layer in self.layers),
            "norm": self.norm.params,
            **({} if self.tied else {"head": matrix(self.std, vocab, self.width)}),
            **({"mtp": tuple(layer.params for layer in self.mtp)} if self.mtp else {}),
        }

    @cached_property
    def rotaries(self) -> set[Rotary]:
        found = (getattr(layer, "rotary", None) for _, layer in walk(self))
        return {rotary for rotary in found if isinstance(rotary, Rotary)}

    def context(self, batch: Batch, dtype: torch.dtype, balancing: bool = False) -> Context:
        device, sequence = batch.axes.mesh.device, sequence_of(batch)
        row_positions_BS = sequence.pad(batch.host("positions"), 1)
        whole_BS = recording.to_device(row_positions_BS, device)
        if whole_BS.is_cuda and torch.are_deterministic_algorithms_enabled():
            # As under `jit`. Inductor takes all that follows from a host tensor to be unaligned,
            # so the block's reductions would add in another order.
            row_positions_BS = whole_BS
        columns_S = recording.to_device(sequence.columns(whole_BS.shape[1]), device)
        rotaries = sorted(self.rotaries, key=lambda rotary: rotary.name)
        return Context(
            positions=whole_BS if sequence.axes.size == 1 else whole_BS[:, columns_S],
            real=local_tokens(batch, "real", False),
            axes=batch.axes | sequence.axes,
            sequence=sequence,
            columns_S=columns_S,
            row_positions_BS=row_positions_BS,
            angles={rotary.name: rotary.angles(whole_BS, dtype) for rotary in rotaries},
            balancing=balancing,
        )

    def embed(self, p: Params, tokens_T: Tensor, at: Context) -> Tensor:
        x_TD = ops.embedding(tokens_T, gather(p["embed"]), self.padding_token, at.axes)
        if self.embedding_gain != 1:  # rounded to the weights' type, as in the model's training
            x_TD = x_TD * x_TD.new_full((), self.embedding_gain)
        if self.learned_positions:
            x_TD = x_TD + ops.embedding(at.positions.flatten(), gather(p["positions"]))
        return x_TD

    def hidden_states(
        self,
        p: Params,
        batch: Batch,
        at: Context,
        key: Tensor | None = None,
        caches: Sequence[Cache] = (),
    ) -> tuple[Tensor | None, dict[str, Any]]:
        """The normed output, and the stats by path. Each is None where it is on another stage."""
        *seeds, first_seeds, last_seeds = seeds_of(batch, key, len(self.layers) + 2)

        def embed() -> Tensor:
            x_TD = self.embed(p, local_tokens(batch, "tokens", 0), at)
            return replace(at, seeds=first_seeds).dropout(x_TD, self.dropout)

        layers = []
        for i, layer in enumerate(self.layers):
            cache, ends_block = caches[i] if caches else None, type(layer) is Block
            here = replace(at, seeds=seeds[i], cache=cache, ends_block=ends_block)
            layers.append((p["layers"][i], Call(layer, here)))
        x_TD, found = scan(run_layer, layers, embed)
        stats = {f"layers.{i}": each for i, each in enumerate(found)} | {"norm": None}
        if x_TD is not None:
            x_TD = x_TD if self.stream == self.width else x_TD[:, : self.width]
            x_TD, stats["norm"] = call(
                "norm", self.norm, gather(p["norm"]), x_TD, replace(at, seeds=last_seeds)
            )
        return x_TD, stats

    def head(self, p: Params) -> Sharded:
        return gather(p["embed" if self.tied else "head"])


@dataclass(frozen=True)
class Call:
    """No pytree, so that `scan` looks for weights in neither field."""

    layer: Layer
    at: Context


def run_layer(both: tuple[Any, Call], x_TD: Tensor) -> tuple[Tensor, Any]:
    p, place = both
    return place.layer(p, x_TD, place.at)


def seeds_of(batch: Batch, key: Tensor | None, count: int) -> list[Any]:
    """`Context.seeds` for some blocks. Their numbers are tensors, so one graph serves them all."""
    if key is None:
        return [None] * count
    rows, device = batch.own(), batch.axes.mesh.device
    key = recording.to_device(torch.as_tensor(key), device)
    rows_B = batch.first_row + torch.arange(rows.start, rows.stop, device=device)
    return [(key, rows_B, number) for number in torch.arange(count, device=device).unbind()]
