"""Stray files, edits by hand, odd names and numbers, and a machine that lacks something."""

import errno
import json
import mmap
import os
import shutil
from contextlib import chdir
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

import fn_parallel as fp
from fn_parallel import models
from fn_parallel.cli import report
from fn_parallel.core import host
from fn_parallel.launch import failure
from fn_parallel.storage import checkpoint, durable, shards
from fn_parallel.train import out as outs
from fn_parallel.train import run_file, start
from fn_parallel.train.progress import progress
from tests import jobs, runs
from tests.commands import in_process, metrics
from tests.pool import wholes

ZERO = {"mesh": {"dp": 4}, "batch": "dp", "zero": {"stage": 3}}


@pytest.fixture
def out(tmp_path, reference, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs.write(tmp_path, reference("mixtral").folder)
    return tmp_path / "out"


def test_only_a_checkpoints_listed_files_are_read(out):
    assert in_process("train", "run.yaml", "steps=2", "checkpoint.keep=1") == 0
    expected, folder = runs.state(out), out / "checkpoints/step-2"
    own = folder / "shard-00001-00001.safetensors"
    where = {path: {"saved_offsets": [0] * x.ndim} for path, x in load_file(own).items()}
    zeros = {path: torch.zeros_like(x) for path, x in load_file(own).items()}
    save_file(
        zeros, stray := folder / "shard-00002-00001.safetensors", {shards.WHERE: json.dumps(where)}
    )
    for name in (f"._{own.name}", "._checkpoint.json", "model/._config.json", "../._step-2"):
        (folder / name).write_bytes(b"\0\5\x16\7")
    torch.testing.assert_close(runs.state(out), expected, rtol=0, atol=0)
    assert in_process("export", out, "new") == 0
    assert load_file("new/model.safetensors")["lm_head.weight"].equal(expected["params.head"])
    stray.unlink()
    (stray := folder / "model/chat_template.jinja").touch()
    assert in_process("export", out, "other") == 2
    stray.unlink()
    assert in_process("train", "run.yaml", "steps=4") == 0 and not folder.exists()


def opened_to_load(spec, mesh, source, folder):
    params = models.from_pretrained(source).load(spec, mesh)
    fp.save(params, folder)
    with mock.patch.object(shards, "safe_open", wraps=shards.safe_open) as opening:
        torch.testing.assert_close(wholes(fp.load(params, folder)), wholes(params), rtol=0, atol=0)
    return {call.args[0].name for call in opening.call_args_list}


def test_a_rank_opens_only_the_shards_that_it_needs(ranks, reference, tmp_path):
    found = ranks(ZERO, opened_to_load, reference("llama").folder, tmp_path / "saved")
    assert found == [{f"shard-{rank + 1:05}-00001.safetensors"} for rank in range(4)]


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.replace("\n", "\n\n", 1),
        lambda text: "\ufeff" + text.replace("\n", "\r\n").rstrip(),
        lambda text: text.replace("\n", "\n\0\0\0", 1) + '{"step": 5, "lo',
    ],
    ids=["blank line", "windows", "crash"],
)
def test_no_line_of_metrics_is_lost_to_an_edit(out, edit):
    assert in_process("train", "run.yaml", "steps=4") == 0
    before, file = metrics(out), out / "metrics.jsonl"
    file.write_bytes(edit(file.read_text()).encode())
    assert len(report.draw([out]).axes[0].lines[0].get_xdata()) == 4
    assert in_process("train", "run.yaml", "steps=5") == 0
    assert metrics(out)[:4] == before and len(metrics(out)) == 5


def test_a_last_update_that_overflows_is_not_saved(out, capsys):
    keys = "optimizer={name: sgd, lr: 1e30, weight_decay: 1e10}", "precision=fp32", "steps=1"
    assert in_process("train", "run.yaml", *keys) == 1
    assert "step 1 diverged: its update left" in capsys.readouterr().err
    assert not runs.saved(out) and not (out / "done").exists()


@pytest.mark.parametrize(
    "text", ["2026-12-26", "o/exp #2", "007", "1e3", "true", "a: b", "[v2]/a", "@a", "*a", "---"]
)
def test_a_key_that_takes_text_gets_it_as_typed(tmp_path, text):
    keys = "model", "data.path", "out"
    run = run_file.read(None, [f"{key}={text}" for key in keys])
    assert (run.model, run.data.path, run.out) == (text,) * 3
    if text[0].isdigit():
        (tmp_path / "a.yaml").write_text(f"model: {text}\ndata: {{path: [{text}]}}\nseed: 7")
        run = run_file.read(tmp_path / "a.yaml", [])
        assert (run.model, run.data.path, run.seed) == (text, [text], 7)


def test_other_values_are_still_yaml():
    words = "model='a b'", "data.path=[a, {path: b}]", "tokenizer=null", "time_limit=90"
    run = run_file.read(None, words)
    assert (run.model, run.data.path[1].path, run.tokenizer, run.time_limit) == (
        "a b",
        "b",
        None,
        90,
    )


@pytest.mark.parametrize("key", ["objects", "array", "a`b - at c", "\x1b[2J"])
def test_an_unknown_key_is_shown_as_typed(out, capsys, key):
    assert in_process("train", "run.yaml", f"{key}=1") == 2
    said = capsys.readouterr().err
    assert f"unknown key {json.dumps(key)}" in said and "\x1b" not in said


def test_a_report_shows_names_as_typed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["lr_$LR_$BS", "cost $5 or $6", "_base"]
    for name in names:
        Path(name).mkdir()
        Path(name, "metrics.jsonl").write_text('{"step": 1, "loss": 2}\n')
    with mock.patch.dict("matplotlib.rcParams", {"svg.fonttype": "none"}):
        assert in_process("report", *names, "-o", "a.svg") == 0
    assert all(f">{name}<" in Path("a.svg").read_text() for name in names)


def test_any_time_left_can_be_shown(capsys):
    with progress(0, 10**12) as show:
        show(dict.fromkeys(["step", "loss", "grad_norm", "tokens_per_second"], 1) | {"seconds": 99})
    assert "over 100 years left" in capsys.readouterr().out


@pytest.mark.parametrize("command", ["train", "export"])
def test_a_model_too_large_for_the_host_gets_a_plain_message(out, capsys, command):
    assert in_process("train", "run.yaml", "steps=1") == 0
    words = ["run.yaml"] if command == "train" else [out, "new"]
    with mock.patch.object(checkpoint.Reader, "fill", lambda *_: torch.empty(2**60).dim()):
        assert in_process(command, *words) == 1
    said = capsys.readouterr().err
    assert "ran out of host memory" in said and "Traceback" not in said


def test_no_compiler_gets_a_plain_message(tmp_path, monkeypatch):
    from triton.runtime import build

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    with pytest.raises(RuntimeError) as error:
        build.compile_module_from_src("int a;", "a")
    assert failure.explain(error.value, 0) == (
        1,
        f"rank 0 could not compile. {failure.COMPILER_HINT}",
    )


def test_memory_is_pinned_without_huge_pages():
    class Refusing(mmap.mmap):
        def madvise(self, *_):
            raise OSError(errno.EINVAL, "Invalid argument")

    with (
        mock.patch.object(mmap, "mmap", Refusing),
        mock.patch.object(torch, "cuda"),
        mock.patch.object(host, "_unpin"),
    ):
        assert host.pinned([2, 3], torch.float32, torch.device("cuda")).shape == (2, 3)


def test_deterministic_fixes_nccls_algorithm():
    with mock.patch.dict(os.environ, NCCL_ALGO="NVLS"), start._deterministic():
        assert (os.environ["NCCL_ALGO"], os.environ["NCCL_NVLS_ENABLE"]) == ("Ring", "0")


def trained_in_its_own_folder(spec, mesh, folder):
    (own := folder / f"machine-{mesh.rank // 2}").mkdir(exist_ok=True)
    with chdir(own), mock.patch.object(outs, "SHARING_SECONDS", 0):
        return jobs.refusal(lambda: runs.trained(spec, mesh, folder / "run.yaml", "out=out"))


def test_an_out_that_the_machines_do_not_share_is_refused_before_any_step(ranks, out):
    found = ranks(ZERO, trained_in_its_own_folder, out.parent)
    assert all(
        "out: rank 2, on " in message and "all machines share" in message for message in found
    )
    assert not list(out.parent.glob("machine-*/out/metrics.jsonl"))


def looked_up(spec, mesh, folder):
    """The drafts' names, and whether this rank asked for the folder before it was there."""
    drafts = []
    for _ in range(2):
        watching = mock.patch.object(Path, "exists", autospec=True, side_effect=os.path.exists)
        with watching as exists, durable.creating(folder, mesh) as draft:
            drafts.append(draft.name)
        mesh.exchange(None)
        if mesh.rank == 0:
            shutil.rmtree(folder)
    return drafts, mock.call(folder) in exists.call_args_list


def test_no_machine_can_remember_a_name_that_a_save_will_change(ranks, tmp_path):
    (drafts, _), other = ranks({"mesh": {"a": 2}}, looked_up, tmp_path / "saved")
    assert other == (drafts, False) and drafts[0] != drafts[1]


def test_a_rename_that_nfs_did_and_then_denied_counts(tmp_path):
    def twice(draft, path):
        os.rename(draft, path)
        os.rename(draft, path)

    with mock.patch.object(Path, "rename", twice):
        durable.write(tmp_path / "a", [b"whole"])
    assert os.listdir(tmp_path) == ["a"] and (tmp_path / "a").read_bytes() == b"whole"
