"""A run's `data` keys, and the rows that they give."""

import math
import os
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from typing import Annotated

import rich.progress
from msgspec import Meta

import fn_parallel as fp
from fn_parallel import InputError, models
from fn_parallel.core.errors import printable
from fn_parallel.core.settings import Settings, Text, Whole
from fn_parallel.data import cache, preview
from fn_parallel.data.corpus import Progress
from fn_parallel.data.loading import schedule
from fn_parallel.data.packing import Pack, TooLong
from fn_parallel.data.sources import Source
from fn_parallel.data.tokenizer import Tokenizer

CHECKED_ROWS = 2**24  # how far ahead a step with no targets is looked for: some seconds' work
LINE_SECONDS = 5.0  # between plain lines of progress
BEAT_SECONDS = 0.5  # between the words of a busy rank to those that wait for it

Paths = Text | Source | Annotated[list[Text | Source], Meta(min_length=1)]


class Data(Settings, frozen=True):
    path: Paths
    seq_len: Annotated[int, Meta(ge=2)] = 1024
    pack: Pack | None = None
    too_long: TooLong | None = None
    shuffle: bool = True
    eos: Whole | None = None


def load(
    keys: Data, model: models.Model, tokenizer: str | None, mesh: fp.Mesh, pairs: bool = False
) -> fp.data.Dataset:
    """The rows, on every rank. All ranks must call it."""
    # Rank 0 goes first. A rank that then sees no cache fills its own, under that cache's lock.
    for my_turn in (mesh.rank == 0, mesh.rank != 0):
        with mesh.agree(), _in_touch(mesh) as check:
            if my_turn:
                dataset = _read(keys, model, tokenizer, pairs, check)
    for rank, fingerprint in enumerate(found := mesh.exchange(dataset.fingerprint)):
        if fingerprint != found[0]:
            raise InputError(
                f"rank {rank} read other data than rank 0. "
                "Give every node the same files and the same tokenizer."
            )
    return dataset


def prepare(keys: Data, model: models.Model, tokenizer: str | None, pairs: bool = False) -> None:
    """The `prepare` command."""
    dataset = _read(keys, model, tokenizer, pairs)
    for shown in preview.first_records(dataset, Tokenizer(tokenizer or model._folder)):
        print(printable(shown))
    padding = (positions := (rows := len(dataset) * (1 + pairs)) * keys.seq_len) - dataset.tokens
    found = (
        f"{len(dataset):,} pairs, with {dataset.targets:,} targets"  # packed a step at a time
        if pairs and keys.pack
        else f"{rows:,} rows of {keys.seq_len}, with {dataset.targets:,} targets and "
        f"{padding:,} of padding ({padding / positions:.1%})"
    )
    print(f"{dataset.tokens:,} tokens in {found}. Ready in {printable(str(cache.root()))}")
    for note in notes(dataset) + context_notes(keys, model):
        print(f"Note: {note}", file=sys.stderr)


def context_notes(keys: Data, model: models.Model) -> list[str]:
    config = model.hf_config.get("text_config") or model.hf_config
    context = config.get("max_position_embeddings") or config.get("n_positions") or math.inf
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if "yarn" in (rope.get("rope_type"), rope.get("type")):  # which configs may leave it short of
        original = rope.get("original_max_position_embeddings") or 0
        context = max(context, int(original * (rope.get("factor") or 1)))
    note = f"data.seq_len ({keys.seq_len:,}) is beyond the model's context of {context:,} tokens."
    return [note] * (keys.seq_len > context)


def notes(dataset: fp.data.Dataset) -> list[str]:
    """A sentence for each way in which records were cut, skipped or shortened."""
    counts = {
        "cut to data.seq_len": dataset.cut,
        "skipped: longer than data.seq_len": dataset._over - dataset.cut,
        "skipped: empty, or with no turn of the assistant": dataset._empty,
    }
    found = [
        f"{count:,} {'record was' if count == 1 else 'records were'} {what}."
        for what, count in counts.items()
        if count
    ]
    turns = f"{dataset._dropped:,} earlier turn{'s' * (dataset._dropped != 1)}"
    return found + [f"the chat template drops the reasoning of {turns}."] * bool(dataset._dropped)


def check_targets(
    dataset: fp.data.Dataset,
    batch: int,
    steps: range,
    seed: int | None,
    skip: int,
    left_out: Collection[int] = (),
) -> None:
    """Refuse now a run that would stop at a step with no targets, and lose the steps before it."""
    idle = dataset.without_targets()
    steps = steps[: CHECKED_ROWS // batch + 1 if idle else 0]
    for step, rows in zip(steps, schedule(dataset, batch, seed, skip), strict=False):
        if idle.issuperset(rows) and step not in left_out:
            raise InputError(
                f"step {step} has no targets: every label in its rows is -100 or starts a "
                "document. Remove such records, or raise batch or data.seq_len."
            )


def _read(
    keys: Data,
    model: models.Model,
    tokenizer: str | None,
    pairs: bool,
    check: Callable[[], None] = lambda: None,
) -> fp.data.Dataset:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    with _progress(check) as progress:
        return fp.data.read(
            keys.path,
            keys.seq_len,
            tokenizer=tokenizer or model._folder,
            vocab=model.vocab,
            pack=True if keys.pack is None else keys.pack,
            too_long=keys.too_long,
            eos=keys.eos,
            pairs=pairs,
            workers=cores or 1,
            progress=progress,
        )


@contextmanager
def _in_touch(mesh: fp.Mesh) -> Iterator[Callable[[], None]]:
    """Wait for every rank's body, however long: a thread keeps each single wait short.

    The body must not use the mesh. It gets a function that ends it if another rank has failed.
    """
    over, state = threading.Event(), "failed"

    def beat() -> None:
        states = {"busy"}
        while "busy" in states and "failed" not in states:
            states = set(mesh.exchange(state if over.wait(BEAT_SECONDS) else "busy"))

    def check() -> None:
        if beating.done():
            raise CancelledError

    with ThreadPoolExecutor(1) as thread, suppress(CancelledError):
        beating = thread.submit(beat)
        try:
            yield check
            state = "done"
        finally:
            over.set()
    beating.result()


@contextmanager
def _progress(check: Callable[[], None]) -> Iterator[Progress]:
    """A bar on a terminal, else plain lines. Quick work shows nothing."""
    bar, shown = rich.progress.Progress(transient=True), time.monotonic()
    tasks: dict[str, rich.progress.TaskID] = {}

    def show(what: str, done: float) -> None:
        nonlocal shown
        check()
        waited = time.monotonic() - shown
        if sys.stdout.isatty() and waited > 0.2:
            if not tasks:
                stack.enter_context(bar)
            if what not in tasks:
                tasks[what] = bar.add_task(what, total=1)
            for name, task in tasks.items():
                bar.update(task, visible=name == what)
            bar.update(tasks[what], completed=min(done, 0.999))  # the next source may need it
        elif waited >= LINE_SECONDS:
            print(f"{what} the data: {done:.0%}", flush=True)
            shown = time.monotonic()

    with ExitStack() as stack:
        yield show
