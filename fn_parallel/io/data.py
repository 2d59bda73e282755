"""Training data, from files to the batch of each step. Exported as `fn_parallel.data`."""

import itertools
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fn_parallel.core import keys
from fn_parallel.core.batch import Batch
from fn_parallel.core.errors import InputError
from fn_parallel.core.mesh import Mesh
from fn_parallel.core.spec import Spec
from fn_parallel.io.batch import batch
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
