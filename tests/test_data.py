"""Files become the rows, positions and targets that the manual describes."""

import json
import random
from itertools import islice

import numpy as np
import pytest
import torch

import fn_parallel as fp
from fn_parallel.cli import demo

SPEC, MESH = fp.Spec(mesh={"a": 1}), fp.Mesh({"a": 1})
X = -100


def arrays(dataset):
    batch = next(fp.data.batches(dataset, SPEC, MESH, len(dataset)))
    return [batch[name].tolist() for name in ("tokens", "targets", "positions")]


def jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def test_npy_documents_run_on_and_nothing_crosses_between_them(tmp_path):
    np.save(tmp_path / "a.npy", np.array([1, 2, 9, 3, 4, 5, 6, 9, 7, 8], np.uint16))
    assert arrays(fp.data.read(tmp_path / "a.npy", 4, eos=9)) == [
        [[1, 2, 9, 3], [4, 5, 6, 9], [7, 8, 0, 0]],
        [[2, 9, X, X], [5, 6, 9, X], [8, X, X, X]],
        [[0, 1, 2, 0], [0, 1, 2, 3], [0, 1, 2, 3]],
    ]


def test_a_record_that_does_not_fit_starts_a_row_and_is_cut_only_beyond_one(tmp_path):
    records = [[1, 2], [3, 4], [5, 6, 7], [1, 2, 3, 4, 5]]
    records = [{"input_ids": ids} for ids in records]
    records[2]["labels"] = [X, X, 7]
    packed = fp.data.read(jsonl(tmp_path / "a.jsonl", records), 4)
    assert packed.cut == 1
    assert arrays(packed)[:2] == [
        [[1, 2, 3, 4], [5, 6, 7, 0], [1, 2, 3, 4]],
        [[2, X, 4, X], [X, 7, X, X], [2, 3, 4, X]],
    ]
    single = arrays(fp.data.read(tmp_path / "a.jsonl", 3, pack=False))[0]
    assert single == [[1, 2, 0], [3, 4, 0], [5, 6, 7], [1, 2, 3]]


@pytest.mark.parametrize("seed", range(30))
def test_packing_keeps_every_token_in_order_and_knows_its_idle_rows(tmp_path, seed):
    rng, files, tokens = random.Random(seed), [], []
    length = rng.randint(2, 6)
    for i in range(rng.randint(1, 6)):
        if rng.random() < 0.5:
            ids = rng.choices(range(1, 4), k=rng.randint(1, 15))
            np.save(file := tmp_path / f"{i}.npy", ids)
        else:
            ids = rng.choices(range(1, 4), k=rng.randint(1, length))
            labels = [rng.choice([X, token]) for token in ids]
            file = jsonl(tmp_path / f"{i}.jsonl", [{"input_ids": ids, "labels": labels}])
        files, tokens = [*files, file], tokens + ids
    dataset = fp.data.read(files, length, eos=3)
    rows, targets, _ = arrays(dataset)
    assert [token for row in rows for token in row if token] == tokens
    assert dataset.without_targets() == {i for i, row in enumerate(targets) if set(row) == {X}}


def test_text_gets_one_eos_however_the_file_was_saved(tmp_path):
    demo.write(tmp_path)
    (tmp_path / "a.txt").write_bytes("é\nb".encode())
    (tmp_path / "b.txt").write_bytes(b"\xef\xbb\xbf" + f"é\r\nb{demo.EOS}".encode())
    jsonl(tmp_path / "c.jsonl", [{"text": "é\nb"}])
    names = "a.txt", "b.txt", "c.jsonl"
    first, *others = [arrays(fp.data.read(tmp_path / n, 6, tokenizer=tmp_path)) for n in names]
    assert others == [first] * 2 and first[1][0][3:] == [256, X, X]


def test_jsonl_may_have_a_bom_crlf_blank_lines_and_padding(tmp_path):
    text = (
        '\ufeff{"input_ids": [1, 2]}\r\n\r\n{"input_ids": [0, 3, 4], "attention_mask": [0, 1, 1]}'
    )
    (tmp_path / "a.jsonl").write_bytes(text.encode())
    assert arrays(fp.data.read(tmp_path / "*.jsonl", 4))[0] == [[1, 2, 3, 4]]


def test_steps_go_round_the_data_and_each_epoch_is_shuffled_anew():
    def rows(**options):
        steps = fp.data.batches(torch.arange(10).repeat(2, 1).T, SPEC, MESH, 4, **options)
        return [row for batch in islice(steps, 5) for row in batch["tokens"][:, 0].tolist()]

    assert rows() == [*range(10)] * 2
    first, second = rows(seed=1)[:10], rows(seed=1)[10:]
    assert sorted(first) == sorted(second) == [*range(10)] and first != second
    assert rows(seed=1, start=2)[:12] == rows(seed=1)[8:] != rows(seed=2)[8:]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", b'{"input_ids": [1]}\n{"input_ids": [1,', "line 2: not valid JSON"),
        ("a.jsonl", b'{"input_ids": [1.5]}', "whole numbers"),
        ("a.jsonl", b'{"input_ids": [1, 2], "labels": [1]}', "line up"),
        ("a.jsonl", b'{"input_ids": [1, 2], "labels": [1, -1]}', "label -1"),
        ("a.jsonl", b'{"input_ids": [1], "input_ids": [2]}', "repeated"),
        ("a.jsonl", b'{"messages": []}', "not supported yet"),
        ("a.jsonl", b'{"input_ids": [1, 2], "label": [-100, 2]}', '"label" would be ignored'),
        ("a.jsonl", b"\n", "no tokens"),
        ("a.txt", "é".encode("latin-1"), "not UTF-8"),
        ("a.csv", b"1,2", "must end in"),
        ("a.npy", np.array([{}]), "not a .npy array"),
        ("a.npy", np.ones((2, 2), int), "flat array"),
        ("a.npy", np.array([1, 10]), "token id 10"),
    ],
)
def test_a_bad_file_is_refused_by_name_and_cause(tmp_path, name, content, cause):
    file = tmp_path / name
    file.write_bytes(content) if isinstance(content, bytes) else np.save(file, content)
    with pytest.raises(fp.InputError, match=f"{name}: .*{cause}"):
        fp.data.read(file, 4, vocab=10)


def test_padding_on_the_left_is_refused():
    ids = torch.tensor([[0, 1, 2]])
    with pytest.raises(fp.InputError, match="pad on the right"):
        fp.data.batch(ids, SPEC, MESH, real=ids > 0)
