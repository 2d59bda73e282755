"""What a block knows beside its weights: of its tokens, and of its place among the layers."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fn_parallel import Axes, Batch, fold_in
from fn_parallel.core import keys, recording
from fn_parallel.core.sequence import Sequence
from fn_parallel.models.config import Config
from fn_parallel.ops.attention.cache import Cache


@dataclass(frozen=True)
class Context:
    """This rank's T tokens: `columns_S` of each of its rows."""

    positions_BS: Tensor  # of whole rows, left where the batch has them
    columns_S: Tensor
    angles: tuple[Tensor, Tensor] | None  # RoPE's cosines and sines, for whole rows
    real_T: Tensor
    sequence: Sequence
    axes: Axes  # that split the tokens, by rows or by positions
    balancing: bool  # whether routers' statistics are wanted for a loss


@dataclass(frozen=True)
class Place:
    window: int | None
    score_gain: float
    keys_B: Tensor | None  # for dropout, one for each row
    cache: Cache | None = None


def context_of(c: Config, batch: Batch, dtype: torch.dtype, balancing: bool) -> Context:
    device, sequence = batch.axes.mesh.device, sequence_of(batch)
    positions_BS, angles = sequence.pad(batch.host("positions"), 1), None
    if c.rope:
        size = c.latent.rotary_dim if c.latent else c.head_dim
        angles = c.rope.tables(recording.to_device(positions_BS, device), size, dtype)
    columns_S = recording.to_device(sequence.columns(positions_BS.shape[1]), device)
    real_T, axes = own(batch, "real", False), batch.axes | sequence.axes
    return Context(positions_BS, columns_S, angles, real_T, sequence, axes, balancing)


def sequence_of(batch: Batch) -> Sequence:
    return batch.sequence or Sequence.whole(batch.axes.mesh)


def own(batch: Batch, name: str, fill: int) -> Tensor:
    """An array's values at this rank's tokens, with `fill` where a row was padded to split it."""
    x_BS = sequence_of(batch).local_positions(batch.host(name), fill)
    return recording.to_device(x_BS, batch.axes.mesh.device).flatten()


def row_keys(c: Config, batch: Batch, key: Tensor | None) -> list[Tensor | None]:
    """For each layer and then the embedding, a key for each row, by its place in the step."""
    if key is None or not any(vars(c.dropout).values()):
        return [None] * (c.layers + 1)
    rows = batch.axes.span(len(batch))
    keys_B = fold_in(key, batch.first_row + torch.arange(rows.start, rows.stop))
    keys_LB = fold_in(keys_B, torch.arange(c.layers + 1)[:, None])
    return list(recording.to_device(keys_LB, batch.axes.mesh.device))


def dropout(x_TD: Tensor, rate: float, keys_B: Tensor | None, use: int, at: Context) -> Tensor:
    """An element's fate depends on its row, column and feature, and so not on the mesh."""
    if keys_B is None or not rate:
        return x_TD
    keys_T1 = fold_in(fold_in(keys_B, -1 - use)[:, None], at.columns_S).view(len(x_TD), 1)
    return keys.dropout(x_TD, rate, keys_T1, torch.arange(x_TD.shape[1], device=x_TD.device))
