"""A run's `data` keys, and the rows that they give."""

from itertools import islice
from typing import Annotated

from msgspec import Meta

import fn_parallel as fp
from fn_parallel import InputError, models
from fn_parallel.core.settings import Settings, Text, Whole
from fn_parallel.io.data import schedule

CHECKED_ROWS = 2**24  # how far ahead a step with no targets is looked for: some seconds' work

Paths = Text | Annotated[list[Text], Meta(min_length=1)]


class Data(Settings, frozen=True):
    path: Paths
    seq_len: Annotated[int, Meta(ge=2)] = 1024
    pack: bool = True
    shuffle: bool = True
    eos: Whole | None = None


def load(keys: Data, model: models.Model, tokenizer: str | None, mesh: fp.Mesh) -> fp.data.Dataset:
    """The rows, on every rank. All ranks must call it."""
    with mesh.agree():
        return _read(keys, model, tokenizer)


def prepare(keys: Data, model: models.Model, tokenizer: str | None) -> None:
    """The `prepare` command."""
    dataset = _read(keys, model, tokenizer)
    print(f"{len(dataset):,} rows of {dataset.seq_len} tokens.", *notes(dataset))


def notes(dataset: fp.data.Dataset) -> list[str]:
    """A sentence for each way in which records were cut or skipped."""
    return [f"{dataset.cut:,} records were cut to data.seq_len."] * bool(dataset.cut)


def check_targets(dataset: fp.data.Dataset, batch: int, steps: int, seed: int | None) -> None:
    """Refuse now a run that would stop at a step with no targets, and lose the steps before it."""
    idle = dataset.without_targets()
    steps = min(steps, CHECKED_ROWS // batch + 1) if idle else 0
    for step, rows in enumerate(islice(schedule(len(dataset), batch, seed), steps), 1):
        if idle.issuperset(rows):
            raise InputError(
                f"step {step} has no targets: every label in its rows is -100 or starts a "
                "document. Remove such records, or raise batch or data.seq_len."
            )


def _read(keys: Data, model: models.Model, tokenizer: str | None) -> fp.data.Dataset:
    return fp.data.read(
        keys.path,
        keys.seq_len,
        tokenizer=tokenizer or model._folder,
        vocab=model.hf_config["vocab_size"],
        pack=keys.pack,
        eos=keys.eos,
    )
