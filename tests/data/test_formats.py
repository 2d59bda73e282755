"""Every format gives the rows of the equivalent .jsonl, however it was saved."""

import csv
import gzip
import io
import json
import random
import struct
import sys
import tracemalloc

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import fn_parallel as fp
from fn_parallel.data import formats
from fn_parallel.train import demo
from tests.corpora import X, arrays, cache, jsonl, tokens  # noqa: F401

WORDS = ["a", " b", ",", "\t", '"', "\n", "é", "007", "NA", "null", "{", "]", "\\"]


def cells(records, delimiter=","):
    writer = csv.DictWriter(text := io.StringIO(), records[0], delimiter=delimiter)
    writer.writeheader()
    for record in records:
        writer.writerow({k: json.dumps(x) if type(x) is list else x for k, x in record.items()})
    return text.getvalue().replace("\r\n", "\n")


TEXTS = {
    "jsonl": lambda records: "".join(json.dumps(x) + "\n" for x in records),
    "json": lambda records: json.dumps(records, indent=1, ensure_ascii=False),
    "lines.json": lambda records: "\n".join(map(json.dumps, records)),
    "csv": cells,
    "tsv": lambda records: cells(records, "\t"),
}


def zstd(content):
    return pyarrow.compress(content, "zstd", asbytes=True)


def save_table(path, records, writer):
    table = pyarrow.Table.from_pylist(records)
    with writer(path, table.schema) as file:
        file.write_table(table)


def some_records(rng, shape):
    def text():
        return "x" + "".join(rng.choices(WORDS, k=rng.randint(0, 5)))

    def ids():
        mask = rng.choices([0, 1], k=rng.randint(1, 5))
        return {"input_ids": rng.choices(range(99), k=len(mask)), "completion_mask": mask}

    make = {"text": lambda: {"text": text()}, "ids": ids}
    make["pair"] = lambda: {"prompt": text(), "completion": text()}
    return [{"id": i, **make[shape](), "source": text()} for i in range(40)]


@pytest.fixture
def read(tmp_path_factory):
    demo.write(folder := tmp_path_factory.mktemp("model"))
    return lambda path, **options: fp.data.read(path, 48, tokenizer=folder, **options)


@pytest.mark.parametrize("shape", ["text", "ids", "pair"])
def test_each_format_gives_the_rows_of_the_jsonl(tmp_path, read, monkeypatch, shape):
    monkeypatch.setattr(formats, "PIECE", 7)
    records = some_records(random.Random(0), shape)
    for suffix, write in TEXTS.items():
        content = write(records).encode()
        (tmp_path / f"a.{suffix}").write_bytes(content)
        (tmp_path / f"a.{suffix}.gz").write_bytes(gzip.compress(content))
        (tmp_path / f"a.{suffix}.zst").write_bytes(zstd(content[:9]) + zstd(content[9:]))
        windows = b"\xef\xbb\xbf\r\n" + content.replace(b"\n", b"\r\n") + b"\r\n\r\n"
        (tmp_path / f"b.{suffix.upper()}").write_bytes(windows)
    save_table(tmp_path / "a.parquet", records, pyarrow.parquet.ParquetWriter)
    save_table(tmp_path / "a.arrow", records, pyarrow.ipc.new_stream)
    save_table(tmp_path / "b.arrow", records, pyarrow.ipc.new_file)
    found = {file.name: read(file).fingerprint for file in tmp_path.iterdir()}
    assert found == dict.fromkeys(found, found["a.jsonl"]) and len(found) == 23


@pytest.mark.parametrize("order", "CF")
def test_each_row_of_a_npy_is_a_record(tmp_path, read, order):
    rows = np.arange(1, 61, dtype="u2").reshape(3, 20)
    np.save(tmp_path / "a.npy", np.asarray(rows, order=order))
    same = jsonl(tmp_path / "a.jsonl", [{"input_ids": row} for row in rows.tolist()])
    assert arrays(read(tmp_path / "a.npy")) == arrays(read(same))
    with pytest.raises(fp.InputError, match="3 of 3 records are longer"):
        fp.data.read(tmp_path / "a.npy", 19)


def megatron(prefix, documents, code=8, dtype="<u2"):
    """As Megatron-LM's IndexedDatasetBuilder lays it out. A document is a list of sequences."""
    sequences = [x for document in documents for x in document]
    lengths = np.array([len(x) for x in sequences], "<i4")
    pointers = (np.cumsum(lengths) - lengths).astype("<i8") * np.dtype(dtype).itemsize
    firsts = np.cumsum([0, *map(len, documents)]).astype("<i8")
    head = b"MMIDIDX\x00\x00" + struct.pack("<QBQQ", 1, code, len(lengths), len(firsts))
    prefix.with_suffix(".idx").write_bytes(b"".join([head, lengths, pointers, firsts]))
    prefix.with_suffix(".bin").write_bytes(np.concatenate(sequences).astype(dtype))


@pytest.mark.parametrize(("code", "dtype"), [(8, "<u2"), (4, "<i4")])
def test_megatrons_files_are_running_text_read_in_place(tmp_path, cache, code, dtype):  # noqa: F811
    megatron(tmp_path / "a", [[[1, 2], [3]], [], [[4, 5, 6, 7]], [[8]]], code, dtype)
    for name in ("a.idx", "a.bin", "a", "a.*", ""):
        assert arrays(fp.data.read(tmp_path / name, 5))[:2] == [
            [[1, 2, 3, 4, 5], [6, 7, 8, 0, 0]],
            [[2, 3, X, 5, X], [7, X, X, X, X]],
        ]
    assert not next(cache.glob("tokens*/tokens")).stat().st_size
    with (tmp_path / "a.bin").open("r+b") as file:
        file.write(b"\x09")
    assert tokens(fp.data.read(tmp_path / "a.idx", 5))[0] == 9
    (tmp_path / "a.bin").write_bytes(b"\0" * 6)
    with pytest.raises(fp.InputError, match=r"a\.idx: it describes \d+ bytes, but its .bin has 6"):
        fp.data.read(tmp_path / "a.idx", 5)


def test_a_folder_gives_its_data_files_by_name_and_a_name_that_exists_is_no_glob(tmp_path):
    names = "set[v2]/b.jsonl", "set[v2]/a.jsonl", "set[v2]/c/d.jsonl", "set2/a.jsonl"
    for i, name in enumerate([*names, "set[v2]/._a.jsonl", "set[v2]/cache-0123456789abcdef.arrow"]):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        jsonl(tmp_path / name, [{"input_ids": [i, i]}])
    (tmp_path / "set[v2]/README.txt").write_text("about")

    def read(name):
        return tokens(fp.data.read(tmp_path / name, 2))[::2]

    assert read("set[v2]") == read("set[v2]/**/*.jsonl") == [1, 0, 2]
    assert (read("set[v2]/*.jsonl"), read("set[23]/*.jsonl")) == ([1, 0], [3])
    (tmp_path / "set2/b.jsonl.xz").touch()
    with pytest.raises(fp.InputError, match=r"b\.jsonl\.xz: data files must end in"):
        read("set2")
    (tmp_path / "set[v2]/c/validation-0.jsonl").touch()
    with pytest.raises(fp.InputError, match="held-out data, c/validation-0"):
        read("set[v2]")


@pytest.mark.slow
def test_a_hub_dataset_is_read_through_the_datasets_library(tmp_path, read, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "kept")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)  # the library takes a folder for the repository of its name
    (repository := tmp_path / "owner/name").mkdir(parents=True)
    records = some_records(random.Random(1), "pair")
    for split, some in {"train": records[:30], "test": records[30:]}.items():
        jsonl(repository / f"{split}.jsonl", some)
    path = "hf://datasets/owner/name"
    for split, some in {
        None: records[:30],
        "test": records[30:],
        "train[2:5]": records[2:5],
    }.items():
        expected = arrays(read(jsonl(tmp_path / "a.jsonl", some)))
        assert arrays(read({"path": path, "split": split})) == expected
    with pytest.raises(fp.InputError, match=r"owner/name: .*'tset'|\"tset\".*train"):
        read({"path": path, "split": "tset"})
    with pytest.raises(fp.InputError, match='"split" is only for a path that starts with hf:'):
        read({"path": "a.jsonl", "split": "train"})


@pytest.mark.parametrize(
    ("name", "module", "extra"),
    [("a.txt.zst", "pyarrow", "parquet"), ("hf://datasets/a/b", "datasets", "datasets")],
)
def test_a_missing_extra_is_named(tmp_path, monkeypatch, name, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt.zst").touch()
    with pytest.raises(fp.InputError, match=rf"pip install 'fn-parallel\[{extra}\]'"):
        fp.data.read(name, 4)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", b'[{"text": "a"},\n{"text": "b"}', "line 2: the file ends before its array"),
        ("a.json", b'[{"text": "a"},\n\n{"text": b}]', "line 3: not valid JSON"),
        ("a.json", b'[{"text": "a"}\n{"text": "b"}]', r"line 2: expected , or \]"),
        ("a.json", b'[{"text": "a"}] [', "expected the end of the file"),
        ("a.json", b'["a"]', "must be a JSON object"),
        ("a.json", b'[\n{"text": "a", "text": "b"}]', "line 2: .*repeated"),
        ("a.json", b'{"data": [{"text": "a"}]}', "the record has data"),
        ("a.csv", b"id;text\n1;a", "line 1 must name the columns, with commas.* has id;text"),
        ("a.csv", b'text\n"a\nb"\nc, d', "line 4: 2 cells for 1 columns"),
        ("a.csv", b'text,id\n"a,1\nb,2', "line 2: unexpected end of data"),
        ("a.csv", b",text,\n0,a, b", "line 2: a cell is in a column with no name"),
        ("a.csv", b"prompt,completion\na,", "line 2: expected a value"),
        ("a.csv", b"text,text\na,b", '"text" is repeated'),
        ("a.tsv", b"instruction\tInput\toutput\na\tb\tc", '"Input" would be ignored'),
        ("a.csv", b"input_ids\n[1 2]", 'line 2: "input_ids": not valid JSON'),
        ("a.csv", b"text,weight\na, .5", '"weight" would be ignored'),
        ("a.txt.gz", gzip.compress(b"a b" * 99)[:-9], "damaged or cut short"),
        ("a.txt.gz", b"plain", "Not a gzipped file"),
        ("a.txt.zst", zstd(b"a b" * 99)[:-3], "Truncated"),
        ("a.arrow", b"ARROW1 and no more", "not a readable Arrow file"),
        ("a.parquet.gz", b"", "may be compressed"),
        ("a.idx", b"", r"must be beside it, in a\.bin"),
        ("a.jsonl", b'{"text": "a", "\\u001b[2J_mask": [1]}', r'"\\u001b\[2J_mask" would be'),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_bad_file_is_refused_by_line_and_cause(tmp_path, read, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(fp.InputError, match=f"{name}: .*{cause}"):
        read(tmp_path / name)


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.txt.zst", "a.parquet", "b.parquet"])
def test_a_small_file_that_unpacks_without_bound_is_refused_before_any_of_it_is_kept(
    tmp_path, read, name
):
    block = b'{"text": "' + b"a " * 2**21 + b'"}\n'
    if name.endswith(".parquet"):
        column = pyarrow.DictionaryArray.from_arrays([0] * 256, [block.decode()])
        nested = pyarrow.ListArray.from_arrays([0, 256], column)  # all in one row
        table = pyarrow.table({"text": column if name == "a.parquet" else nested})
        pyarrow.parquet.write_table(table, tmp_path / name, compression="zstd", store_schema=False)
    else:
        (tmp_path / name).write_bytes((gzip.compress if "gz" in name else zstd)(block) * 256)
    tracemalloc.start()
    with pytest.raises(fp.InputError, match="unpacks to over 256 MiB and over 200 times"):
        read(tmp_path / name)
    assert tracemalloc.get_traced_memory()[1] < 2**24
    tracemalloc.stop()


@pytest.mark.parametrize("suffix", [*TEXTS, "parquet"])
def test_a_long_text_is_tokenised_in_pieces_and_a_record_has_a_limit(
    tmp_path, read, monkeypatch, suffix
):
    def save(text):
        if suffix == "parquet":
            save_table(tmp_path / "a.parquet", [{"text": text}], pyarrow.parquet.ParquetWriter)
        else:
            (tmp_path / f"a.{suffix}").write_text(TEXTS[suffix]([{"text": text}]))
        return tmp_path / f"a.{suffix}"

    for name in ("formats.PIECE", "records.PIECE"):
        monkeypatch.setattr(f"fn_parallel.data.{name}", 16)
    monkeypatch.setattr("fn_parallel.data.tokenizer.MAX_TEXT", 100)
    monkeypatch.setattr(formats, "MAX_RECORD", 1000)
    assert read(save("word " * 100)).tokens == 501
    with pytest.raises(fp.InputError, match="over 100 bytes with no place"):
        read(save("a" * 200))
    with pytest.raises(fp.InputError, match=f"(line|row) .: {formats.TOO_LONG}"):
        read(save("word " * 300))
