"""Files become the rows, positions and targets that the manual describes."""

import json
import random
from itertools import islice

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import tokenizers
import torch
from tokenizers import pre_tokenizers as splitters

import fn_parallel as fp
from fn_parallel.data import corpus, formats
from fn_parallel.data.loading import schedule
from fn_parallel.data.tokenizer import Tokenizer
from fn_parallel.engine.micro_batches import MicroBatches
from fn_parallel.train import demo
from fn_parallel.train.inputs import check_targets, notes
from tests.corpora import MESH, SMOLLM2, SMOLLM3, SPEC, X, arrays, cache, jsonl, tokens  # noqa: F401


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
    packed = fp.data.read(jsonl(tmp_path / "a.jsonl", records), 4, too_long="cut")
    assert packed.cut == 1
    assert arrays(packed)[:2] == [
        [[1, 2, 3, 4], [5, 6, 7, 0], [1, 2, 3, 4]],
        [[2, X, 4, X], [X, 7, X, X], [2, 3, 4, X]],
    ]
    single = arrays(fp.data.read(tmp_path / "a.jsonl", 3, pack=False, too_long="cut"))[0]
    assert single == [[1, 2, 0], [3, 4, 0], [5, 6, 7], [1, 2, 3]]


@pytest.mark.parametrize("seed", range(30))
def test_packing_keeps_every_token_in_order_and_knows_its_idle_rows(tmp_path, seed, monkeypatch):
    monkeypatch.setattr(corpus, "BLOCK", 4)
    rng, files, expected = random.Random(seed), [], []
    length = rng.randint(2, 6)
    for i in range(rng.randint(1, 6)):
        if rng.random() < 0.5:
            ids = rng.choices(range(1, 4), k=rng.randint(1, 15))
            np.save(file := tmp_path / f"{i}.npy", ids)
        else:
            ids = rng.choices(range(1, 4), k=rng.randint(1, length))
            labels = [rng.choice([X, token]) for token in ids]
            file = jsonl(tmp_path / f"{i}.jsonl", [{"input_ids": ids, "labels": labels}])
        files, expected = [*files, file], expected + ids
    dataset = fp.data.read(files, length, eos=3)
    rows, targets, _ = arrays(dataset)
    assert [token for row in rows for token in row if token] == expected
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
        ("a.jsonl", b'{"content": "a"}', 'line 1: .* has content.*"field"'),
        ("a.jsonl", b'{"text": 1}', "line 1: .* must be a string"),
        ("a.jsonl", b'{"text": "a", "labels": [1]}', '"labels" would be ignored'),
        ("a.jsonl", b'{"input_ids": [1]}\n\n{"text": "\xe9"}', "not UTF-8"),
        ("a.jsonl", '{"text": "a"}'.encode("utf-16-le"), "line 1: not valid JSON"),
        ("a.parquet", b"PAR1 cut short", "not a readable Parquet"),
        ("a.jsonl", b'{"input_ids": [1, 2], "label": [-100, 2]}', '"label" would be ignored'),
        ("a.jsonl", b"\n", "no tokens"),
        ("a.txt", "a\né".encode("latin-1"), "not UTF-8"),
        ("a.xlsx", b"1,2", "must end in"),
        ("a.npy", np.array([{}]), "not a .npy array"),
        ("a.npy", np.ones((2, 2, 2), int), "flat or in rows"),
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


def parquet(path, records):
    table = pyarrow.Table.from_struct_array(pyarrow.array(records))
    pyarrow.parquet.write_table(table, path, row_group_size=2)
    return path


@pytest.mark.parametrize("save", [jsonl, parquet])
def test_records_of_each_kind_share_a_file_and_the_skipped_are_counted(tmp_path, save):
    demo.write(tmp_path)
    a, b = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode("ab").ids
    records = [{"text": "ab", "id": 7}, {"text": ""}, {"input_ids": []}]
    records += [{"input_ids": [1, 2, 3, 4, 5], "labels": [X, X, 9, 4, 5]}]
    file = save(tmp_path / f"a.{save.__name__}", records)
    dataset = fp.data.read(file, 4, tokenizer=tmp_path, too_long="cut")
    assert arrays(dataset)[:2] == [[[a, b, 256, 0], [1, 2, 3, 4]], [[b, 256, X, X], [X, 9, 4, X]]]
    assert notes(dataset) == [
        "1 record was cut to data.seq_len.",
        "2 records were skipped: empty, or with no turn of the assistant.",
    ]
    with pytest.raises(fp.InputError, match=r"a\.\w+: (line|row) 5: expected a value for"):
        fp.data.read(save(file, [*records, {"text": None}]), 4, tokenizer=tmp_path)


@pytest.mark.parametrize("save", [jsonl, parquet])
def test_field_names_the_key_to_read(tmp_path, save):
    demo.write(tmp_path)
    file = save(tmp_path / f"a.{save.__name__}", [{"text": "no", "body": "yes", "ids": [1, 2]}])
    (tmp_path / "a.txt").write_text("yes")

    def read(path, field):
        return tokens(fp.data.read({"path": path, "field": field}, 4, tokenizer=tmp_path))

    assert read(file, "body") == read(tmp_path / "a.txt", None) != read(file, None)
    assert read(file, "ids") == [1, 2]
    with pytest.raises(fp.InputError, match=r"bdy.*text, body, ids"):
        read(file, "bdy")
    with pytest.raises(fp.InputError, match='"field" would be ignored'):
        read(tmp_path / "a.txt", "body")


@pytest.mark.parametrize("kind", ["gpt2", "llama", "qwen", "prefix space", "rstrip", "metaspace"])
@pytest.mark.hub
def test_a_text_read_in_pieces_has_the_tokens_of_the_whole(tmp_path, monkeypatch, kind):
    whole, eos = Tokenizer(SMOLLM2).backend, 2
    if kind in ("llama", "qwen"):  # SmolLM3 has Llama 3's pattern, and Qwen's takes single digits
        about = json.loads((Tokenizer(SMOLLM3).folder / "tokenizer.json").read_bytes())
        pattern = about["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"]
        words = tokenizers.Regex(pattern.replace("{1,3}", "") if kind == "qwen" else pattern)
        whole.pre_tokenizer = splitters.Sequence(
            [splitters.Split(words, "isolated"), splitters.ByteLevel(False, use_regex=False)]
        )
    if kind == "llama":
        whole.post_processor = tokenizers.processors.TemplateProcessing(
            single="<s> $A <t>", special_tokens=[("<s>", 5), ("<t>", 6)]
        )
    elif kind == "qwen":
        whole.normalizer = tokenizers.normalizers.NFC()
    elif kind == "prefix space":
        whole.pre_tokenizer = splitters.ByteLevel(add_prefix_space=True)
    elif kind == "rstrip":
        whole.add_tokens([tokenizers.AddedToken("the", rstrip=True)])
    elif kind == "metaspace":
        whole.pre_tokenizer = splitters.Metaspace("Ġ", split=False)
    whole.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text(json.dumps({"eos_token_id": eos}))
    words = [*"   \n\n\t.'_a1²\u0301\xa0\u3002\uff0c中文😀", "the", "'s", "234", "<|im_end|>"]
    text = "".join(random.Random(0).choices(words, k=8000)) + "."
    (tmp_path / "a.txt").write_bytes(text.replace("\n", "\r\n").encode())
    monkeypatch.setattr(formats, "PIECE", 8)
    found = tokens(fp.data.read(tmp_path / "a.txt", 99, tokenizer=tmp_path))
    assert found == [*whole.encode(text).ids, eos]
    # The limit is on a piece, so only a tokenizer that must have the whole text meets it.
    monkeypatch.setattr("fn_parallel.data.tokenizer.MAX_TEXT", 1000)
    (tmp_path / "a.txt").write_text("word " * 300)
    if kind in ("gpt2", "llama", "qwen"):
        assert len(fp.data.read(tmp_path / "a.txt", 99, tokenizer=tmp_path)) == 4
    else:
        with pytest.raises(fp.InputError, match="over 1,000 bytes"):
            fp.data.read(tmp_path / "a.txt", 99, tokenizer=tmp_path)


def mix(folder, sizes, weights):
    """Each row holds its source's number and its own."""
    for i, size in enumerate(sizes):
        np.save(folder / f"{i}.npy", np.array([[i, row] for row in range(size)]).ravel())
    given = [{"path": folder / f"{i}.npy", "weight": weight} for i, weight in enumerate(weights)]
    return fp.data.read(given, 2)


@pytest.mark.parametrize("seed", range(10))
def test_a_mix_gives_each_source_its_share_and_each_row_once_a_round(tmp_path, seed):
    rng = random.Random(seed)
    sizes = [rng.randint(6, 12) for _ in range(rng.randint(1, 4))]
    weights = [rng.choice([0.7, 1, 1.5, 3]) for _ in sizes]
    dataset = mix(tmp_path, sizes, weights)

    def rows(batch, steps, **options):
        batches = islice(fp.data.batches(dataset, SPEC, MESH, batch, **options), steps)
        return [row for batch in batches for row in batch["tokens"].tolist()]

    every = [[i, row] for i, size in enumerate(sizes) for row in range(size)]
    assert dataset.take(range(len(dataset)))[0].tolist() == every
    drawn = rows(7, 60, seed=seed)
    assert drawn == rows(3, 140, seed=seed) and drawn[7 * 41 :] == rows(7, 19, seed=seed, start=41)
    assert len(rows(7, 1, seed=seed, start=2**40)) == 7  # nothing is replayed
    for i, size in enumerate(sizes):
        counts = np.cumsum([source == i for source, _ in drawn])
        exact = np.arange(1, 421) * weights[i] / sum(weights)
        assert abs(counts - exact).max() <= len(sizes) / 2
        own = [row for source, row in drawn if source == i]
        first, second = own[:size], own[size : 2 * size]
        assert sorted(first) == sorted(second) == [*range(size)] and first != second
        assert [row for source, row in rows(420, 1) if source == i][:size] == [*range(size)]


def test_weights_are_for_every_source_or_none_and_a_misspelt_key_is_refused(tmp_path):
    with pytest.raises(fp.InputError, match='every source of the data a "weight"'):
        mix(tmp_path, [1, 1], [2, None])
    with pytest.raises(fp.InputError, match=r"weight: expected .* > 0"):
        mix(tmp_path, [1, 1], [2, 0])
    with pytest.raises(fp.InputError, match='Did you mean "weight"'):
        fp.data.read({"path": tmp_path / "0.npy", "wieght": 1}, 2)


def test_the_step_of_a_mix_that_has_no_targets_is_found_ahead(tmp_path):
    good = jsonl(tmp_path / "a.jsonl", [{"input_ids": [1, 2]}])
    idle = jsonl(tmp_path / "b.jsonl", [{"input_ids": [1, 2], "labels": [X, X]}])
    dataset = fp.data.read([{"path": good, "weight": 9}, {"path": idle, "weight": 1}], 2)
    batches = fp.data.batches(dataset, SPEC, MESH, 1)
    step = next(step for step, batch in enumerate(batches, 1) if not batch.targets)
    check_targets(dataset, 1, range(1, step), None, 0)
    with pytest.raises(fp.InputError, match=f"step {step} has no targets"):
        check_targets(dataset, 1, range(1, step + 1), None, 0)


def test_the_fingerprint_changes_when_the_rows_do_and_only_then(tmp_path):
    rng, seen = random.Random(0), []
    for i in range(80):
        documents = [[rng.choice([1, 1, 1, 2]), 3][rng.random() < 0.2 :] for _ in range(2)]
        if rng.random() < 0.3:
            np.save(file := tmp_path / f"{i}.npy", np.concatenate(documents).astype("u2"))
        else:
            records = [{"input_ids": ids} for ids in documents]
            records[0]["labels"] = [rng.choice([x, x, X]) for x in documents[0]]
            file = jsonl(tmp_path / f"{i}.jsonl", records)
        dataset = fp.data.read(file, rng.choice([2, 3]), eos=3, pack=rng.random() < 0.7)
        seen.append((dataset.fingerprint, repr(arrays(dataset))))
    fingerprints, rows = zip(*seen, strict=True)
    assert 10 < len(set(fingerprints)) == len(set(rows)) == len(set(seen)) < 60
    same, scaled, other = (mix(tmp_path, [2, 2], w) for w in ([1, 3], [0.1, 0.3], [3, 1]))
    assert same.fingerprint == scaled.fingerprint != other.fingerprint


def test_a_shuffle_is_the_order_of_each_rows_key_and_takes_only_its_own_memory():
    key = fp.fold_in(fp.fold_in(fp.key(3), "shuffle"), 0)
    expected = fp.fold_in(key, torch.arange(10**5)).argsort().tolist()
    with torch.profiler.profile(profile_memory=True) as profiler:
        assert next(schedule(10**5, 10**5, seed=3)) == expected
    made = [event.self_cpu_memory_usage for event in profiler.events()]
    assert sum(size >= 8 * 10**5 for size in made) == 1


@pytest.mark.parametrize("seed", range(10))
def test_a_rank_that_builds_only_its_own_rows_has_the_same_micro_batches(tmp_path, seed):
    rng = random.Random(seed)
    size, rows, parts = rng.randint(1, 5), rng.randint(1, 13), rng.randint(1, 5)
    records = [{"input_ids": rng.choices(range(9), k=rng.randint(1, 4))} for _ in range(30)]
    dataset = fp.data.read(jsonl(tmp_path / "a.jsonl", records), 4)
    spec, built = fp.Spec(mesh={"a": size}, batch=["a"]), 0
    for mesh in (fp.Mesh(spec.mesh, rank) for rank in range(size)):
        own, whole = (
            next(fp.data.batches(dataset, spec, mesh, rows, seed=seed, micro_batches=x))
            for x in (parts, None)
        )
        built += len(own.arrays["tokens"])
        assert own.targets == (whole.arrays["targets"] != X).sum()
        assert own.real_tokens == whole.arrays["real"].sum()
        for a, b in zip(*(MicroBatches(x, parts).all() for x in (own, whole)), strict=True):
            assert (len(a), a.first_row) == (len(b), b.first_row)
            assert all(a[name].equal(b[name]) for name in b.arrays)
    assert built == rows
    halves = next(fp.data.batches(dataset, spec, mesh, 4, micro_batches=2))
    for misuse in (lambda: halves["tokens"], lambda: MicroBatches(halves, 4)):
        with pytest.raises(fp.InputError, match="built for micro-batches of 2 rows"):
            misuse()
