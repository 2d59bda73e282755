"""A dataset's first records as the model will see them."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby

from tokenizers.decoders import DecodeStream

from fn_parallel.core.batch import IGNORE
from fn_parallel.core.errors import InputError
from fn_parallel.data.corpus import RUNS_ON
from fn_parallel.data.packing import Dataset
from fn_parallel.data.tokenizer import Tokenizer

OPEN, CLOSE = "\u27e6", "\u27e7"
OF_TEXT = 200  # tokens that are shown of running text


def first_records(dataset: Dataset, tokenizer: Tokenizer) -> Iterator[str]:
    """That of each weighted source, under a heading. With no tokenizer it is shown as ids."""
    decodes = False
    with suppress(InputError):
        decodes = tokenizer.backend is not None
    gap = "" if decodes else " "
    for rows in dataset._rows:
        kept = (
            x for x in rows.documents if not rows.skips or x[3] == RUNS_ON or x[2] <= rows.seq_len
        )
        document = next(kept).tolist()
        most = min(OF_TEXT, rows.seq_len) if document[3] == RUNS_ON else rows.seq_len
        ids, labels = (x.tolist() for x in rows.part(document, 0, most))
        stream, runs = DecodeStream(skip_special_tokens=False), []
        learnt = [False, *(label != IGNORE for label in labels[1:])]  # nothing predicts the first
        for is_target, run in groupby(zip(ids, learnt, strict=True), lambda pair: pair[1]):
            words = (stream.step(tokenizer.backend, x) or "" if decodes else str(x) for x, _ in run)
            text = gap.join(words)
            runs.append(OPEN + text + CLOSE if is_target else text)
        rest = f"\n... and {document[2] - len(ids):,} more tokens" * (document[2] > len(ids))
        yield f"The first record, with its targets in {OPEN} {CLOSE}:\n{gap.join(runs)}{rest}\n"
