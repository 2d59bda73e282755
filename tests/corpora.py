"""Small data files, and a cache for them that is not the user's."""

import json

import pytest

import fn_parallel as fp

SMOLLM2, SMOLLM3 = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM3-3B"
SPEC, MESH = fp.Spec(mesh={"a": 1}), fp.Mesh({"a": 1})
X = -100


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """A test module that imports this gets an empty cache for each test."""
    monkeypatch.setenv("FN_PARALLEL_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
    return folder


def arrays(dataset):
    batch = next(fp.data.batches(dataset, SPEC, MESH, len(dataset)))
    return [batch[name].tolist() for name in ("tokens", "targets", "positions")]


def jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def tokens(dataset):
    ids, _, _, real = dataset.take(range(len(dataset)))
    return ids[real].tolist()
