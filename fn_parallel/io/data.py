"""Training data, from files to the batch of each step. Exported as `fn_parallel.data`."""

import itertools
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fn_parallel.core import keys
from fn_parallel.core.batch import IGNORE, Batch
from fn_parallel.core.errors import InputError
from fn_parallel.core.mesh import Mesh
from fn_parallel.core.spec import Spec
from fn_parallel.io.packing import Dataset
from fn_parallel.io.records import Reader
from fn_parallel.io.tokenizer import Tokenizer

__all__ = ["Dataset", "batch", "batches", "read"]


def read(
    path: str | Path | Sequence[str | Path],
    seq_len: int,
    *,
    tokenizer: str | Path | None = None,
    vocab: int | None = None,
    pack: bool = True,
    eos: int | None = None,
) -> Dataset:
    """Rows from .txt, .npy and .jsonl files or globs. An id from `vocab` up is refused."""
    paths = [path] if isinstance(path, str | Path) else path
    reader = Reader(None if tokenizer is None else Tokenizer(tokenizer), vocab, eos)
    dataset = Dataset(reader.records(paths), seq_len, pack)
    if not len(dataset):
        raise InputError(f"{', '.join(map(str, paths))}: no tokens to train on.")
    return dataset


def batch(
    input_ids: Tensor,
    spec: Spec,
    mesh: Mesh,
    labels: Tensor | None = None,
    positions: Tensor | None = None,
    real: Tensor | None = None,
) -> Batch:
    """A step's rows for a language model. Every rank passes all of them, as [rows, positions].

    `labels` line up with the ids and are shifted here, as in transformers; -100 is no target.
    A position of 0 starts a document. `real` is False at padding, which must end its row.
    The batch has the arrays "tokens", "targets", "positions" and "real".
    """
    if (ids := torch.as_tensor(input_ids)).is_floating_point():
        raise InputError(f"input_ids must be integers, not {ids.dtype}.")
    ids = ids.cpu().long()
    if ids.ndim != 2 or any(
        x is not None and x.shape != ids.shape for x in (labels, positions, real)
    ):
        raise InputError("input_ids must be [rows, positions], and the other arrays of its shape.")
    labels = ids if labels is None else labels.cpu().long()
    real = torch.ones_like(ids, dtype=torch.bool) if real is None else real.cpu().bool()
    if (real[:, 1:] & ~real[:, :-1]).any():
        raise InputError("padding must come at the end of its row: pad on the right.")
    if positions is None:
        positions = torch.arange(ids.shape[1]).expand_as(ids)
    positions = positions.cpu().long().contiguous()
    following = labels.masked_fill((positions == 0) | ~real, IGNORE)[:, 1:]
    targets = F.pad(following, (0, 1), value=IGNORE)
    arrays = {"tokens": ids, "targets": targets, "positions": positions, "real": real}
    return Batch(arrays, spec.row_axes(mesh), targets=int((targets != IGNORE).sum()))


def batches(
    data: Dataset | Tensor,
    spec: Spec,
    mesh: Mesh,
    rows: int,
    *,
    seed: int | None = None,
    start: int = 0,
) -> Iterator[Batch]:
    """The batch of each step after `start`, for ever, from a dataset or from [rows, positions] ids.

    Rows come in order, or with a `seed` shuffled anew each epoch, and the same on every mesh.
    """
    if rows < 1 or not len(data):
        raise InputError("a step needs at least one row.")
    for chosen in schedule(len(data), rows, seed, start):
        ids, *rest = data.take(chosen) if isinstance(data, Dataset) else (data[chosen],)
        yield batch(ids, spec, mesh, *rest)


def schedule(size: int, rows: int, seed: int | None, start: int = 0) -> Iterator[list[int]]:
    """The numbers of each step's rows."""

    @lru_cache(maxsize=2)
    def order(epoch: int) -> np.ndarray:
        if seed is None:
            return np.arange(size)
        key = keys.fold_in(keys.fold_in(keys.key(seed), "shuffle"), epoch)
        return keys.fold_in(key, torch.arange(size)).argsort().numpy()

    for first in itertools.count(start * rows, rows):
        yield [int(order(row // size)[row % size]) for row in range(first, first + rows)]
