"""Reading files into a dataset, and drawing the rows of each step."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor

from fn_parallel.core import keys
from fn_parallel.core.batch import Batch, Held
from fn_parallel.core.errors import InputError
from fn_parallel.core.mesh import Mesh
from fn_parallel.core.settings import convert
from fn_parallel.core.spec import Spec
from fn_parallel.data.corpus import Progress, tokenise
from fn_parallel.data.packing import Dataset, Pack, TooLong
from fn_parallel.data.pairs import Packing, Pairs
from fn_parallel.data.records import Reader
from fn_parallel.data.rows import batch
from fn_parallel.data.sources import Source, files
from fn_parallel.data.tokenizer import Tokenizer

Given = str | Path | Mapping[str, Any] | Source


def read(
    path: Given | Sequence[Given],
    seq_len: int,
    *,
    tokenizer: str | Path | None = None,
    vocab: int | None = None,
    pack: Pack = True,
    too_long: TooLong | None = None,
    eos: int | None = None,
    pairs: bool = False,
    workers: int = 1,
    progress: Progress = lambda what, done: None,
) -> Dataset:
    """Rows from files, folders, globs, hub datasets, or mappings with a "path": see docs/data.md.

    Each row has `seq_len` tokens. With `pack`, several documents share one: in file order, or if it
    is "tight" fitted to fill it. `tokenizer` is a hub id or a folder, and `eos` the id that ends
    the documents of a flat .npy file. An id from `vocab` up is refused.

    Text runs on from row to row. A chat or a record of ids that is longer than a row is refused,
    unless `too_long` is "cut" or "skip".

    With `pairs`, records have a prompt, a chosen and a rejected answer. The dataset then counts
    those, and each gives a group of two rows, whatever `pack` is.

    What the cache lacks is tokenised, in up to `workers` processes. More than one needs the
    script's `if __name__ == "__main__":`. `progress` is told the stage and the fraction done.

    >>> file = folder / f"ids-{mesh.rank}.jsonl"
    >>> _ = file.write_text('{"input_ids": [1, 2, 3]}\\n' * 4)
    >>> len(fp.data.read(file, seq_len=6))
    2
    """
    given = listed(path)
    if seq_len < 1 or not given:
        raise InputError("rows need a file, and a seq_len of at least 1.")
    if pack not in (True, False, "tight"):
        raise InputError(f'pack is True, False or "tight", not "{pack}".')
    if too_long not in (None, *get_args(TooLong)):
        raise InputError(f'too_long is "refuse", "cut" or "skip", not "{too_long}".')
    if len({source.weight is None for source in given}) > 1:
        raise InputError('give every source of the data a "weight", or none.')
    groups = [[source] for source in given] if given[0].weight else [given]
    found = [[file for source in group for file in files(source)] for group in groups]
    reader, mix = Reader(Tokenizer(tokenizer), vocab, pairs), []
    for group, members in zip(groups, found, strict=True):
        corpus = tokenise(members, reader, eos, workers, progress)
        if not corpus.documents:
            names = ", ".join(source.path for source in group)
            why = ": its records are empty, or have no turn of the assistant" * bool(corpus.skipped)
            raise InputError(f"{names}: no tokens to train on{why}.")
        mix.append((corpus, group[0].weight or 1))
    if pairs:
        return Pairs(mix, seq_len, too_long or "refuse", progress)
    return Dataset(mix, seq_len, pack, too_long or "refuse", progress)


def batches(
    data: Dataset | Tensor,
    spec: Spec,
    mesh: Mesh,
    rows: int,
    *,
    seed: int | None = None,
    start: int = 0,
    skip: int = 0,
    micro_batches: int | None = None,
) -> Iterator[Batch]:
    """The batch of each step after `start`, for ever, from a dataset or from [rows, positions] ids.

    `rows` counts those of a step, on all ranks together.

    Rows come in order, or with a `seed` shuffled anew each epoch, and the same on every mesh. In a
    mix, each source gives its share of them and goes round on its own. `skip` passes over that many
    more rows, such as those read with another size of batch.

    Given the step's `micro_batches`, a rank builds only its own rows of a dataset, so its cost does
    not grow with the mesh. Such a batch is for a built-in model's loss, in that many parts.

    >>> steps = fp.data.batches(torch.arange(64).view(8, 8), spec, mesh, rows=4, seed=0)
    >>> next(steps)["tokens"].shape
    torch.Size([2, 8])
    """
    if rows < 1 or not len(data):
        raise InputError("a step needs at least one row.")
    source = data if isinstance(data, Dataset) else len(data)
    for chosen in schedule(source, rows, seed, start * rows + skip):
        if isinstance(data, Dataset):
            yield batch_of(data, chosen, spec, mesh, micro_batches)
        else:
            yield batch(data[chosen], spec, mesh)


def batch_of(
    data: Dataset,
    rows: Sequence[int],
    spec: Spec,
    mesh: Mesh,
    micro_batches: int | None,
    packing: Packing | None = None,
) -> Batch:
    if isinstance(data, Pairs):
        (ids, *rest), swapped = data.packed(rows, packing) if packing else (data.take(rows), None)
        arrays = None if swapped is None else {"swapped": swapped}
        return batch(ids, spec, mesh, *rest, arrays=arrays, group=2)
    held, axes = Held.of(len(rows), micro_batches) if micro_batches else None, spec.row_axes(mesh)
    ids, *rest = data.take([rows[i] for i in held.own(axes)] if held else rows)
    targets, real_tokens = data._counts(rows)
    built = batch(ids, spec, mesh, *rest)
    return replace(built, targets=targets, real_tokens=real_tokens, held=held)


def schedule(
    data: Dataset | int, rows: int, seed: int | None, skip: int = 0
) -> Iterator[list[int]]:
    """The numbers of each step's rows, in a dataset or in that many rows, after `skip` draws."""
    sizes, shares = ([data], [Fraction(1)]) if isinstance(data, int) else data._mix
    firsts = [0, *itertools.accumulate(sizes)]
    parts = [(share / sum(shares[i:])).as_integer_ratio() for i, share in enumerate(shares)]
    orders: dict[int, tuple[int, np.ndarray]] = {}

    def draw(n: int) -> int:
        # Each source takes evenly spaced draws, of those that the sources before it leave.
        for source, (part, whole) in enumerate(parts):  # noqa: B007
            taken, rest = divmod(n * part + whole // 2, whole)
            if rest + part >= whole:
                break
            n -= taken
        epoch, row = divmod(taken, sizes[source])
        if seed is None:
            return firsts[source] + row
        if source not in orders or orders[source][0] != epoch:
            key = keys.fold_in(keys.fold_in(keys.key(seed), "shuffle"), epoch)
            orders.pop(source, None)  # before the next takes its memory
            orders[source] = epoch, _shuffled(key, firsts[source], sizes[source])
        return int(orders[source][1][row])

    for first in itertools.count(skip, rows):
        yield [draw(n) for n in range(first, first + rows)]


def _shuffled(key: Tensor, first: int, count: int) -> np.ndarray:
    """Some numbers in the order of their random keys, in no more memory than the result's."""
    numbers = torch.arange(first, first + count)
    for block in numbers.split(2**15):
        block.copy_(keys.fold_in(key, block))
    numbers.numpy().sort()
    for block in numbers.split(2**15):
        block.copy_(keys.folded_in(key, block))
    return numbers.numpy()


def listed(path: Given | Sequence[Given]) -> list[Source]:
    entries = [path] if isinstance(path, str | Path | Mapping | Source) else path
    return [_source(entry) for entry in entries]


def _source(given: Given) -> Source:
    if isinstance(given, Mapping):
        return convert({k: str(v) if isinstance(v, Path) else v for k, v in given.items()}, Source)
    return given if isinstance(given, Source) else Source(path=str(given))
