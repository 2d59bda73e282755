"""A dataset's first records as the model will see them."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby

from tokenizers.decoders import DecodeStream

from fn_parallel.core.batch import IGNORE
from fn_parallel.core.errors import InputError
from fn_parallel.data.corpus import RUNS_ON
from fn_parallel.data.packing import Dataset
from fn_parallel.data.pairs import Pairs
from fn_parallel.data.tokenizer import Tokenizer

OPEN, CLOSE = "\u27e6", "\u27e7"
OF_TEXT = 200  # tokens that are shown of running text


def first_records(dataset: Dataset, tokenizer: Tokenizer) -> Iterator[str]:
    """That of each weighted source, under a heading. A pair has both its answers."""
    is_pair = isinstance(dataset, Pairs)
    names = ["pair's chosen answer", "pair's rejected answer"] if is_pair else ["record"]
    for rows in dataset._rows:
        kept = (
            x for x in rows.documents if not rows.skips or x[3] == RUNS_ON or x[2] <= rows.seq_len
        )
        for name, document in zip(names, (x.tolist() for x in kept), strict=False):
            most = min(OF_TEXT, rows.seq_len) if document[3] == RUNS_ON else rows.seq_len
            ids, labels = (x.tolist() for x in rows.part(document, 0, most))
            rest = f"\n... and {document[2] - len(ids):,} more tokens" * (document[2] > len(ids))
            text = _marked(ids, labels, tokenizer)
            yield f"The first {name}, with its targets in {OPEN} {CLOSE}:\n{text}{rest}\n"


def _marked(ids: list[int], labels: list[int], tokenizer: Tokenizer) -> str:
    """With no tokenizer it is shown as ids."""
    decodes = False
    with suppress(InputError):
        decodes = tokenizer.backend is not None
    gap, stream, runs = "" if decodes else " ", DecodeStream(skip_special_tokens=False), []
    learnt = [False, *(label != IGNORE for label in labels[1:])]  # nothing predicts the first
    for is_target, run in groupby(zip(ids, learnt, strict=True), lambda pair: pair[1]):
        words = (stream.step(tokenizer.backend, x) or "" if decodes else str(x) for x, _ in run)
        text = gap.join(words)
        runs.append(OPEN + text + CLOSE if is_target else text)
    return gap.join(runs)
