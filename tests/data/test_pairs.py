"""A step's pairs, packed into fewer rows."""

import json
import random

import pytest

import fn_parallel as fp
from fn_parallel.data.pairs import MOST_IN_A_ROW


def read(tmp_path, lengths, seq_len, **options):
    """Pair i has the prompt [i], and answers of 1s and of 2s."""
    records = [
        {"prompt": [i], "chosen": [1] * a, "rejected": [2] * b} for i, (a, b) in enumerate(lengths)
    ]
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, records)))
    return fp.data.read(tmp_path / "pairs.jsonl", seq_len, pairs=True, **options)


def documents(arrays):
    """Each row's, as lists of ids."""
    ids, _, positions, real = arrays
    rows = [[] for _ in ids]
    for row, column in real.nonzero().tolist():
        rows[row] += [[]] * int(positions[row, column] == 0)
        rows[row][-1].append(int(ids[row, column]))
    return rows


@pytest.mark.parametrize("seed", range(20))
def test_packing_keeps_every_pair_whole_and_side_by_side(tmp_path, seed):
    draw = random.Random(seed)
    seq_len, size = draw.choice([8, 40, 300]), draw.randint(1, 70)
    lengths = [[1 + int(draw.lognormvariate(1, 1)) for _ in "ab"] for _ in range(50)]
    data = read(tmp_path, lengths, seq_len, too_long="cut")
    steps = [draw.choices(range(50), k=size) for _ in range(5)]
    groups = data.groups_for(steps[:3], size)
    for i, pairs in enumerate(steps):
        rows = documents(data.packed(pairs, groups))
        assert len(rows) == 2 * groups if i < 3 else 2 * groups <= len(rows) <= 2 * size
        assert max(map(len, rows)) <= MOST_IN_A_ROW
        sides = zip(rows[0::2], rows[1::2], strict=True)
        found = [pair for both in sides for pair in zip(*both, strict=True)]
        assert sorted(found) == sorted(
            tuple(([n] + [id] * x)[:seq_len] for id, x in zip((1, 2), lengths[n], strict=True))
            for n in pairs
        )


def test_one_long_pair_does_not_lengthen_the_others(tmp_path):
    data = read(tmp_path, [(99, 99)] + [(9, 9)] * 20, 100)
    assert data.groups_for([range(21)], 21) == 3
    assert len(data.packed(range(21), 1)[0]) == 6
