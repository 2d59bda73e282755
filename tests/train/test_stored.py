"""What release 0.1.0 (9e7e05a) stored goes on as it was.

format-1 is its checkpoint of COMMAND after one step on two ZeRO ranks. format-1-run has that
run's data, and the metrics of its four steps unbroken.
"""

import json
import shlex
import shutil
from pathlib import Path

import pytest

import fn_parallel as fp
from fn_parallel.core import settings
from fn_parallel.train import run_file
from tests.commands import ROOT, in_process, metrics

# Today this would be balanced, and refused for a long record and for an idle key.
COMMAND = shlex.split(
    "train model=tiny data.path=ids.jsonl data.seq_len=4 batch=2 precision=fp64 "
    "optimizer.clip=null optimizer.momentum=0.5 out=out"
)
STORED = ROOT / "tests/format-1"
UNBROKEN = metrics(ROOT / "tests/format-1-run")


@pytest.fixture(autouse=True)
def stopped(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(STORED, "out/checkpoints/step-1")
    shutil.copytree(STORED / "model", "tiny")
    shutil.copy(ROOT / "tests/format-1-run/ids.jsonl", ".")
    for name in ("run.yaml", "spec.yaml"):
        shutil.copy(STORED / name, "out")
    Path("out/metrics.jsonl").write_text(json.dumps(UNBROKEN[0]) + "\n")


def assert_unbroken(out, first=1):
    for line, expected in zip(metrics(Path(out)), UNBROKEN[first - 1 :], strict=True):
        assert line.keys() >= expected.keys()
        for key in ("step", "loss", "grad_norm", "lr", "tokens"):
            assert line[key] == pytest.approx(expected[key], rel=1e-10)


@pytest.mark.parametrize("words", [COMMAND, ["train", "out/run.yaml"]])
def test_it_goes_on_with_that_releases_numbers_through_any_number_of_stops(words):
    assert in_process(*words, "steps=2") == in_process(*words, "steps=4") == 0
    assert_unbroken("out")
    assert {settings.format_of(x) for x in Path("out").glob("*.yaml")} == {settings.FORMAT}


def test_one_whose_rows_a_fix_has_changed_says_so_and_how_to_go_on(capsys):
    records = map(json.loads, Path("ids.jsonl").read_text().splitlines())
    masked = [x | {"completion_mask": [i > 1 for i in range(len(x["input_ids"]))]} for x in records]
    Path("ids.jsonl").write_text("\n".join(map(json.dumps, masked)))  # which that release ignored
    assert in_process(*COMMAND, "steps=4") == 2
    said = capsys.readouterr().err
    assert "this release reads it into other rows" in said and "resume_from=" in said
    assert in_process(*shlex.split(said.splitlines()[-1])[1:]) == 0


def test_so_it_does_under_resume_from():
    assert in_process(*COMMAND[:-1], "out=new", "resume_from=out", "steps=4") == 0
    assert_unbroken("new", first=2)


def test_its_run_file_repeats_it_and_its_spec_loads():
    assert in_process("train", STORED / "run.yaml", "steps=4", "out=new") == 2  # for momentum
    again = "train", STORED / "run.yaml", "steps=4", "out=new", "optimizer.momentum=0"
    assert in_process(*again) == 0
    assert_unbroken("new")
    assert fp.Spec.load(STORED / "spec.yaml").zero.stage == 1


@pytest.mark.parametrize("name", ["run.yaml", "spec.yaml"])
def test_a_later_format_is_refused(name):
    text = (STORED / name).read_text().replace("parallel.", "parallel. Format version 3.", 1)
    Path(name).write_text(text)
    with pytest.raises(fp.InputError, match=r"format 3.*Upgrade"):
        run_file.read(Path(name), []) if name == "run.yaml" else fp.Spec.load(name)
