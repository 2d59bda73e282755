"""How much of a validation set is also training data."""

from collections.abc import Iterator

import numpy as np

from fn_parallel.data.packing import Dataset, Rows

MOST_TOKENS = 2**28  # searching these takes some seconds
SAMPLE = 4096  # held-out records from each source


def shared_fraction(held: Dataset, trained: Dataset) -> float:
    """Of the held-out records, those with a training record's ids. Huge data is not searched."""
    if max(held.tokens, trained.tokens) > MOST_TOKENS:
        return 0.0
    sample = [
        ids
        for rows in held._rows
        for ids in _ids(rows, rows.documents[:: -(-len(rows.documents) // SAMPLE)])
    ]
    unseen, lengths = set(sample), [len(ids) // 4 for ids in sample]
    for rows in trained._rows:
        unseen.difference_update(_ids(rows, rows.documents[np.isin(rows.documents[:, 2], lengths)]))
    return sum(ids not in unseen for ids in sample) / len(sample)


def _ids(rows: Rows, documents: np.ndarray) -> Iterator[bytes]:
    for document in map(np.ndarray.tolist, documents):
        yield rows.part(document, 0, document[2])[0].astype("<i4").tobytes()
