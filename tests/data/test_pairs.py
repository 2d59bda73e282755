"""A step's pairs, packed into fewer rows."""

import json
import math
import random
from functools import partial
from types import SimpleNamespace

import pytest

import fn_parallel as fp
from fn_parallel.data import pairs
from fn_parallel.train import trainer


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


@pytest.mark.parametrize("seed", range(30))
def test_packing_keeps_every_pair_whole_and_side_by_side(tmp_path, seed, monkeypatch):
    draw = random.Random(seed)
    seq_len, size, ranks = draw.choice([8, 40, 300]), draw.randint(1, 70), draw.randint(1, 3)
    longest = draw.choice([None, lambda _: seq_len, lambda n: seq_len * min(3, size // n)])
    monkeypatch.setattr(pairs, "LENGTH_STEP", 4)
    monkeypatch.setattr(pairs, "WORTH_A_LENGTH", 1)
    lengths = [[1 + int(draw.lognormvariate(1, 1)) for _ in "ab"] for _ in range(50)]
    data = read(tmp_path, lengths, seq_len, too_long="cut")
    steps = [draw.choices(range(50), k=size) for _ in range(5)]
    packing = data.packing_for(steps[:3], size, ranks, longest)
    assert packing.groups % ranks == 0 or packing.groups == size
    for i, step in enumerate(steps):
        arrays, swapped = data.packed(step, packing)
        rows, (count, length) = documents(arrays), arrays[0].shape
        if i < 3:
            assert count == 2 * packing.groups and length in packing.lengths
        assert count <= 2 * size and arrays[2].max() < seq_len
        assert length <= longest(count // 2) if longest else length == seq_len
        assert max(map(len, rows)) <= pairs.MOST_IN_A_ROW
        found = [
            pair[::-1] if swapped[row, slot] else pair
            for row in range(0, count, 2)
            for slot, pair in enumerate(zip(*rows[row : row + 2], strict=True))
        ]
        assert sorted(found) == sorted(
            tuple(([n] + [id] * x)[:seq_len] for id, x in zip((1, 2), lengths[n], strict=True))
            for n in step
        )


def test_one_long_pair_does_not_lengthen_the_others(tmp_path):
    data = read(tmp_path, [(99, 99)] + [(9, 9)] * 20, 100)
    assert data.packing_for([range(21)], 21).groups == 3
    assert len(data.packed(range(21), data.packing_for([range(1)], 21))[0][0]) == 6


def test_rows_fill_evenly_though_the_chosen_answers_are_the_longer(tmp_path):
    data = read(tmp_path, [(191, 63)] * 4, 512)
    assert data.packing_for([range(4)], 4, 1, lambda _: 512)[:2] == (1, (512,))


def test_one_full_step_lengthens_the_others_only_in_a_short_run(tmp_path, monkeypatch):
    data = read(tmp_path, [(999, 999)] * 2 + [(49, 49)] * 18, 1000)
    steps = [[i, i + 1] for i in range(0, 20, 2)]
    assert data.packing_for(steps, 2, 1, lambda n: 2000 // n)[:2] == (2, (1000,))
    monkeypatch.setattr(pairs, "WORTH_A_LENGTH", 30_000)
    packing = data.packing_for(steps, 2, 1, lambda n: 2000 // n)
    assert [data.packed(x, packing)[0][0].shape for x in steps[:2]] == [(2, 2000), (2, 128)]


@pytest.mark.parametrize("seed", range(30))
def test_long_rows_never_cost_a_rank_more_tokens_or_micro_batches(tmp_path, seed, monkeypatch):
    draw, seq_len = random.Random(seed), 32
    size, ranks, parts = draw.choice([3, 5, 12, 40]), draw.choice([1, 2, 8]), draw.randint(1, 2)
    monkeypatch.setattr(pairs, "LENGTH_STEP", 2)
    monkeypatch.setattr(trainer, "LONG_ROW", 2 * seq_len)
    least = draw.choice([4, 16, 31])
    data = read(tmp_path, [[draw.randint(least, 31) for _ in "ab"] for _ in range(50)], seq_len)
    run = SimpleNamespace(batch=size, micro_batches=parts, data=SimpleNamespace(seq_len=seq_len))
    steps = [draw.choices(range(50), k=size) for _ in range(6)]
    packing = data.packing_for(steps[:3], size, ranks, partial(trainer._longest_row, run, ranks))

    def tokens(groups, length, parts):
        return math.ceil(math.ceil(groups / parts) / ranks) * length

    for step in steps:
        count, length = data.packed(step, packing)[0][0].shape
        assert tokens(count // 2, length, parts) <= tokens(size, seq_len, parts)
    assert tokens(packing.groups, packing.lengths[0], 1) <= tokens(size, seq_len, 1)
