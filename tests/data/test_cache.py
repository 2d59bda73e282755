"""Data is tokenised once, whoever asks and whatever happens meanwhile."""

import errno
import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from itertools import islice
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tokenizers

import fn_parallel as fp
from fn_parallel import models
from fn_parallel.core.errors import Failure
from fn_parallel.data import corpus
from fn_parallel.train import demo, inputs
from tests.corpora import cache, jsonl, tokens  # noqa: F401


@pytest.fixture
def text(tmp_path):
    """A file of text, in the demo's folder."""
    demo.write(tmp_path)
    return jsonl(tmp_path / "a.jsonl", [{"text": f"record {i}"} for i in range(600)])


def oracle(file):
    tokenizer = tokenizers.Tokenizer.from_file(str(file.parent / "tokenizer.json"))
    lines = file.read_text().splitlines()
    return [x for line in lines for x in [*tokenizer.encode(json.loads(line)["text"]).ids, 256]]


def read(file, seq_len=8, **options):
    """The dataset, and the stages that it took."""
    stages = set()
    options = {"tokenizer": file.parent, "progress": lambda what, _: stages.add(what)} | options
    return fp.data.read(file, seq_len, **options), stages


def test_only_what_changed_is_done_again(text, monkeypatch):
    monkeypatch.setattr(corpus, "SETTLED", -1)
    first, stages = read(text)
    assert stages == {"reading", "tokenising", "packing"} and tokens(first) == oracle(text)
    assert read(text)[1] == set()
    assert read(text, 9)[1] == read(text, pack=False)[1] == {"packing"}
    moved, stages = read(text := text.rename(text.with_name("b.jsonl")))
    assert stages == {"reading"} and moved.fingerprint == first.fingerprint

    with pytest.raises(fp.InputError, match="token id 256"):
        read(text, vocab=256)
    (text.parent / "tokenizer_config.json").write_text('{"eos_token": "!"}')
    assert tokens(read(text)[0]) == [x % 256 for x in oracle(text)]
    before = text.stat()
    text.write_text(text.read_text().replace("record", "RECORD"))
    os.utime(text, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert tokens(read(text)[0]) == [x % 256 for x in oracle(text)]


def test_a_npy_is_not_copied_and_may_move(tmp_path, cache):  # noqa: F811
    np.save(tmp_path / "a.npy", ids := np.arange(10**5) % 1000)
    assert tokens(read(tmp_path / "a.npy", 500)[0]) == ids.tolist()
    assert sum(file.stat().st_size for file in cache.glob("*/*")) < 1000 + 12 * 200
    moved = (tmp_path / "a.npy").rename(tmp_path / "b.npy")
    assert tokens(read(moved, 500)[0]) == ids.tolist()
    assert read(moved, 500, eos=249, pack=False, too_long="cut")[0].cut == 100


def zero(file):
    before = file.stat()
    with file.open("r+b") as stream:
        stream.seek(before.st_size // 2)
        stream.write(bytes(64))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_damaged_entry_is_made_again(text, cache):  # noqa: F811
    read(text)
    for damage in (Path.unlink, lambda file: os.truncate(file, 8), zero):
        for name in ("tokens", "documents", "starts", "rows", "manifest.json"):
            damage(next(cache.glob(f"[tr]*/{name}")))
            assert tokens(read(text)[0]) == oracle(text)
    for file in cache.glob("*/*"):
        file.touch()
    assert read(text)[1] <= {"reading"}


def test_damage_that_leaves_no_trace_is_found_in_its_row(text, cache):  # noqa: F811
    dataset, _ = read(text)
    zero(next(cache.glob("tokens*/tokens")))
    with pytest.raises(Failure, match="is damaged"):
        tokens(dataset)
    assert not list(cache.glob("tokens*/manifest.json")) and tokens(read(text)[0]) == oracle(text)


def test_a_file_that_changes_while_it_is_read_is_refused(text):
    def shorten(what, _):
        if what == "tokenising":
            jsonl(text, [{"text": "short"}])

    jsonl(text, [{"text": "longer"}])
    with pytest.raises(fp.InputError, match=r"a\.jsonl: it changed"):
        read(text, progress=shorten)


def test_a_full_disk_says_how_to_move_the_cache_and_leaves_nothing(text, cache):  # noqa: F811
    full = mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "No space left"))
    with full, pytest.raises(Failure, match=r"No space left.*FN_PARALLEL_CACHE"):
        read(text)
    assert not list(cache.glob("*/"))


def test_two_writers_on_a_file_system_with_no_locks_both_succeed(text, cache):  # noqa: F811
    both = threading.Barrier(2, timeout=60)

    def write(_):
        met = []

        def meet(what, _):
            if what == "tokenising" and not met:
                met.append(both.wait())

        return tokens(read(text, progress=meet)[0])

    lockless = mock.patch.object(fcntl, "flock", side_effect=OSError(errno.ENOLCK, "No locks"))
    with lockless, ThreadPoolExecutor(2) as threads:
        assert list(threads.map(write, "ab")) == [oracle(text)] * 2
    assert len(list(cache.glob("tokens*/"))) == 1


SCRIPT = """
import os, signal, sys
import fn_parallel as fp
from fn_parallel.data import corpus

def die(what, done):
    if what == "tokenising" and done > 0.5:
        os.kill(os.getpid(), signal.SIGKILL)

corpus.WORKER_BYTES = 1
options = {"tokenizer": ".", "workers": 2}
fp.data.read("a.jsonl", 8, **options)
try:
    fp.data.read("bad.jsonl", 8, **options)
except fp.InputError as error:
    print(error, flush=True)
fp.data.read("b.jsonl", 8, progress=die, **options)
"""


@pytest.mark.slow
def test_workers_keep_order_and_lines_and_a_kill_leaves_no_process_or_entry(text, cache):  # noqa: F811
    (text.parent / "bad.jsonl").write_text(text.read_text() + "{\n")
    (killed := text.with_name("b.jsonl")).write_text(text.read_text() * 2)
    # The output ends only when every process that holds it has.
    command = [sys.executable, "-c", SCRIPT]
    done = subprocess.run(command, cwd=text.parent, capture_output=True, text=True, timeout=120)
    assert done.returncode == -signal.SIGKILL, done.stderr
    assert done.stdout.startswith("bad.jsonl: line 601: not valid JSON")
    dataset, stages = read(text)
    assert "tokenising" not in stages and tokens(dataset) == oracle(text)
    assert list(cache.glob("*draft*"))
    assert tokens(read(killed)[0]) == oracle(killed) and not list(cache.glob("*draft*"))


def load(spec, mesh, files, caches, pause=0.0):
    """How often this rank tokenised, and its first steps or its refusal."""

    def write(*args, real=corpus._write):
        time.sleep(pause)
        return real(*args)

    keys = inputs.Data(path=str(files[mesh.rank]), seq_len=8)
    model = models.from_pretrained(files[0].parent)
    timeout = timedelta(seconds=pause - 1 if pause else 60)
    with (
        mock.patch.dict(os.environ, FN_PARALLEL_CACHE=str(caches[mesh.rank])),
        mock.patch.object(corpus, "_write", side_effect=write) as writes,
        fp.Mesh.open(spec.mesh, ranks=range(mesh.size), timeout=timeout) as hasty,
    ):
        try:
            dataset = inputs.load(keys, model, None, hasty)
        except fp.InputError as error:
            return writes.call_count, str(error)
    steps = islice(fp.data.batches(dataset, spec, mesh, 5, seed=1, start=3), 2)
    return writes.call_count, [batch["targets"].tolist() for batch in steps]


def test_each_cache_is_filled_once_and_every_mesh_gets_the_same_rows(ranks, text, cache):  # noqa: F811
    nodes = [cache / "a", cache / "a", cache / "b", cache / "b"]
    found = ranks({"mesh": {"dp": 2, "tp": 2}, "batch": ["dp"]}, load, [text] * 4, nodes)
    writes, rows = zip(*found, strict=True)
    assert writes[:2] == (1, 0) and sorted(writes[2:]) == [0, 1]
    steps = [first + second for first, second in zip(rows[0], rows[2], strict=True)]
    assert ranks({"mesh": {"dp": 1}}, load, [text], nodes) == [(0, steps)]
    assert rows[0] == rows[1] and rows[2] == rows[3]


def test_ranks_wait_for_tokenising_longer_than_their_timeout(ranks, text, cache):  # noqa: F811
    first, second = ranks({"mesh": {"dp": 2}}, load, [text] * 2, [cache] * 2, 4.0)
    assert (first[0], second[0]) == (1, 0) and first[1] == second[1]


def test_what_is_wrong_on_one_node_is_refused_on_all(ranks, text, cache):  # noqa: F811
    other = Path(shutil.copy(text, text.with_name("b.jsonl")))
    for line, cause in (('{"text": "more"}', "rank 1 read other data"), ("{", "line 601")):
        other.write_text(text.read_text() + line)
        found = ranks({"mesh": {"dp": 3}}, load, [text, other, text], [cache] * 3)
        assert [cause in message for _, message in found] == [True] * 3


def test_prepare_shows_progress_and_a_summary_and_leaves_nothing_to_do(text, capsys, monkeypatch):
    monkeypatch.setattr(inputs, "LINE_SECONDS", 0)
    inputs.prepare(
        inputs.Data(path=str(text), seq_len=8), models.from_pretrained(text.parent), None
    )
    *lines, summary = capsys.readouterr().out.splitlines()
    assert "tokenising the data: 100%" in lines
    assert summary.startswith(f"{len(oracle(text)):,} tokens in {-(-len(oracle(text)) // 8)} rows")
    assert read(text, vocab=257)[1] <= {"reading"}
