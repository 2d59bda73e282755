"""A run removes and replaces only what it wrote, shares its folder with none, and leaks nothing."""

import errno
import os
import signal
import stat
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

import fn_parallel as fp
from fn_parallel.data import cache
from fn_parallel.train import lock
from tests import runs
from tests.commands import ROOT, in_process
from tests.train.test_resume import DAMAGE, after_step, contents

NO_FLOCK = mock.patch("fcntl.flock", side_effect=OSError(errno.ENOSYS, "no locks here"))


@pytest.fixture
def file(tmp_path, reference, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return runs.write(tmp_path, reference("mixtral").folder)


def write(name, text="mine"):
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def test_keep_holds_until_it_is_given_again(file):
    every, out = "checkpoint.every=1", Path("out")
    assert in_process("train", file, every, "steps=2") == 0
    with after_step(3, lambda *_: 1 / 0):  # this launch saves nothing
        assert in_process("train", file, every, "checkpoint.keep=100") == 1
    assert in_process("train", file, every, "steps=7") == 0 and runs.saved(out) == [*range(1, 8)]
    assert in_process("train", file, "checkpoint.keep=2") == 0 and runs.saved(out) == [7, 8]


def test_a_users_files_outlive_the_checkpoint_that_they_are_in(file):
    assert in_process("train", file, "steps=4", "checkpoint.keep=2") == 0
    mine = [write(f"out/checkpoints/step-2/{x}") for x in ("notes.txt", "model/card.md", "hf/x")]
    assert in_process("train", file, "steps=6") == 0
    assert contents(Path("out/checkpoints/step-2")) == dict.fromkeys(mine, b"mine")
    for _ in range(2):
        mine.append(write("out/checkpoints/step-6/notes.txt"))
        DAMAGE["a bit"](Path("out/checkpoints/step-6"))
        assert in_process("train", file, "steps=6") == 0
    assert len(list(Path("out").glob("checkpoints/step-6.damaged*/notes.txt"))) == 2
    assert runs.saved(Path("out")) == [4, 6]


@pytest.mark.parametrize("used", [False, True], ids=["a new out", "a run's out"])
@pytest.mark.parametrize("name", ["metrics.jsonl", "done", "spec.yaml", "checkpoints/step-4/x"])
def test_another_programs_files_in_out_are_refused(file, capsys, name, used):
    assert not used or in_process("train", file, "steps=1") == 0
    write(f"out/{name}", '{"step": 1, "loss": 2.0}\n')
    before = contents(Path("out"))
    assert in_process("train", file) == 2 and contents(Path("out")) == before
    assert name.removesuffix("/x") in capsys.readouterr().err


def test_the_demo_keeps_a_users_files_and_make_demo_a_users_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mine = write("runs/demo/demo/config.json")
    assert in_process("train", "steps=1") == 2
    write(".venv/bin/fn-parallel", '#!/bin/sh\necho "$@"').chmod(0o755)
    make = "make", "-s", "-f", ROOT / "Makefile", "-o", ".venv/.installed", "demo"
    assert subprocess.check_output(make, text=True).split()[-1] == "out=runs/demo-2"
    assert mine.read_text() == "mine"


def test_without_flock_a_second_run_is_refused_and_the_first_goes_on(file, capsys, monkeypatch):
    monkeypatch.setattr(lock, "SILENT_SECONDS", 3.0)
    second = []
    with NO_FLOCK, after_step(1, lambda *_: second.append(in_process("train", file))):
        assert in_process("train", file, "steps=2") == 0
    assert second == [2] and "another run is writing" in capsys.readouterr().err
    assert not list(Path("out").glob(".lease*"))


HOLDER = """
import errno, fcntl, pathlib, socket, sys
from fn_parallel.train import lock

def refuse(*_):
    raise OSError(errno.ENOSYS, "no locks here")

fcntl.flock, socket.gethostname, lock.SILENT_SECONDS = refuse, lambda: "far", 3.0
with lock.holding(pathlib.Path(sys.argv[1])):
    print(flush=True)
    sys.stdin.read()
"""


@pytest.mark.slow
def test_a_lease_holds_while_its_run_lives_on_any_machine(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "SILENT_SECONDS", 3.0)
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", HOLDER, tmp_path], **pipes) as far, NO_FLOCK:
        far.stdout.readline()
        with pytest.raises(fp.InputError, match="another run"), lock.holding(tmp_path):
            pass
        far.send_signal(signal.SIGSTOP)
        try:
            with lock.holding(tmp_path):
                far.send_signal(signal.SIGCONT)
                assert far.wait(60) == 1 and b"another run took over" in far.stderr.read()
        finally:
            far.kill()


def test_a_lease_that_a_kill_left_empty_is_taken(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "SILENT_SECONDS", 3.0)
    (tmp_path / ".lease").touch()
    with lock.holding(tmp_path):
        assert (tmp_path / ".lease").stat().st_size


def test_the_cache_is_private_and_folders_keep_their_modes(file, monkeypatch):
    old = write(f"shared/tokens-v1-0/{cache.MANIFEST}", "{}").parent
    for name, bits in ("shared", 0o755), (old, 0o755), ("hf", 0o710):
        Path(name).mkdir(exist_ok=True)
        os.chmod(name, bits)
    monkeypatch.setenv("FN_PARALLEL_CACHE", str(file.parent / "shared"))
    assert in_process("train", file, "steps=1") == in_process("export", "out", "hf") == 0
    entries = [x for x in Path("shared").iterdir() if x.is_dir()]
    assert len(entries) > 2 and {mode(x) for x in entries} == {0o700}
    assert {mode(x) for x in Path("shared").glob("*/tokens")} == {0o600}
    assert (mode("shared"), mode("hf")) == (0o755, 0o710)
