"""Each tutorial's `sh` blocks run as written, and give what the page promises."""

import json
import math
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.commands import ON_CPU, ROOT, cli, in_process, metrics

pytestmark = pytest.mark.slow
COMMAND = re.compile(r"[^\n]*<<'END'\n.*?\nEND$|[^\n]+", re.DOTALL | re.MULTILINE)


def commands(page):
    text = (ROOT / "docs/tutorials" / page).read_text()
    script = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL))
    return COMMAND.findall(script.replace("\\\n", ""))


def run(command, capsys):
    """What a command prints. Where it can, it runs in this process, which saves the imports."""
    if not command.startswith("fn-parallel "):
        path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
        done = subprocess.run(
            ["bash", "-ec", command], env=os.environ | ON_CPU | path, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout
    args = shlex.split(command)[1:]
    if "--spec" in args and args[0] != "plan":
        done = cli(*args)
        return done.stdout + done.stderr
    capsys.readouterr()
    status, printed = in_process(*args), capsys.readouterr()
    assert status == 0, printed.err
    return printed.out if args[0] == "generate" else printed.err + printed.out


@pytest.fixture
def follow(tmp_path, monkeypatch, capsys):
    """`follow(page)` runs a page, and gives `printed(words)`: the output of each such command."""

    def follow(page):
        outputs = [(command, run(command, capsys)) for command in commands(page)]
        return lambda words: [text for command, text in outputs if command.startswith(words)]

    monkeypatch.chdir(tmp_path)
    yield follow
    shutil.rmtree(tmp_path)  # pytest would keep gigabytes of checkpoints


def last_number(text):
    return float(text.split()[-1])


@pytest.mark.hub
def test_the_fine_tune_learns_its_answers_in_full_and_with_lora(follow):
    printed = follow("fine-tune.md")
    assert (
        "assistant\n⟦I am Pip, the ferry's assistant.<|im_end|>⟧" in printed("fn-parallel prep")[0]
    )
    full, lora = metrics(Path("runs/full")), metrics(Path("runs/lora"))
    before = full[0]["eval_loss_before"]
    assert lora[0]["eval_loss_before"] == pytest.approx(before, rel=1e-4)
    assert max(full[-1]["eval_loss"], lora[-1]["eval_loss"]) < before / 4
    assert "2,442,240 trainable" in printed("fn-parallel train")[1]
    assert printed("fn-parallel generate") == ["A ticket costs four shells.\n"] * 2
    adapter = json.loads(Path("pip-adapter/adapter_config.json").read_text())
    assert adapter["base_model_name_or_path"] == "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert printed("python ask.py") == ["I am Pip, the ferry's assistant.\n"]


def test_the_moe_learns_resumes_under_a_verified_spec_and_fits_the_cluster(follow):
    printed = follow("pretrain-moe.md")
    lines, (alone, split) = metrics(Path("runs/moe")), printed("fn-parallel train")
    assert [line["step"] for line in lines] == list(range(1, 56))
    assert lines[0]["loss"] == pytest.approx(math.log(256), abs=0.1)
    assert max(line["loss"] for line in lines[49:]) < 4
    assert lines[-1]["eval_loss"] < 4 < lines[0]["eval_loss_before"]
    assert [1 <= load <= 2 for load in json.loads(*printed("tail"))["expert_load"]] == [True] * 2
    assert "moe.balance 0.01" in alone
    assert "ep.yaml: passed" in printed("fn-parallel verify")[0]
    assert "resumed after step 50" in split and "mesh ep 2" in split
    peak = re.search(r"\| peak +\| ([\d.]+) GiB", *printed("fn-parallel plan"))
    assert float(peak[1]) < 0.9 * 80


@pytest.mark.hub
def test_dpo_raises_the_margin_and_ends_the_apology(follow):
    printed = follow("dpo.md")
    first, middle, last = metrics(Path("runs/dpo"))
    assert first["loss"] == pytest.approx(math.log(2)) and first["loss"] > last["loss"]
    assert 0 == first["margin"] < middle["margin"] < last["margin"]
    assert (first["accuracy"], last["accuracy"]) == (0, 1)
    assert "step 3  accuracy 1.00" in printed("python show.py")[0]
    assert last_number(*printed("fn-parallel evaluate")) < 0.6
    before, after = printed("fn-parallel generate")
    assert before.startswith("I'm sorry") and after == "Yes, I can count.\n"


@pytest.mark.hub
def test_the_changed_layer_starts_at_the_same_loss_trains_and_passes_under_tp(follow):
    printed = follow("change-a-layer.md")
    original, lines = last_number(*printed("fn-parallel evaluate")), metrics(Path("runs/gated"))
    assert lines[0]["eval_loss_before"] == pytest.approx(original, rel=1e-5)
    assert lines[-1]["eval_loss"] < original - 0.1
    (trained,) = printed("fn-parallel train")
    assert ": layers.*.attn.gate.\n" in trained and "155,520 trainable" in trained
    assert "tp.yaml: passed" in printed("fn-parallel verify")[0]
