"""`resume_from`, and the refusals that lead to it."""

import json
import shlex
from pathlib import Path

import pytest
import torch

import fn_parallel as fp
from fn_parallel import models
from tests import oracle, runs
from tests.commands import in_process, metrics
from tests.train.test_resume import DROPOUT, SPLIT, ZERO, after_step, contents

pytestmark = pytest.mark.slow
OWN = """\
import torch
from sizes_of_{name} import LAYERS

layers = [torch.nn.Linear(8, 8) for _ in range(LAYERS)]
model = torch.nn.Sequential(torch.nn.Embedding(37, 8), *layers, torch.nn.Linear(8, 37))
"""


@pytest.fixture
def file(tmp_path, reference, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return runs.write(tmp_path, reference("mixtral", **DROPOUT).folder)


def way_on(capsys, *words, status=2):
    """The message of a refusal, and the command that it ends with."""
    capsys.readouterr()
    assert in_process("train", *words) == status
    message, command = capsys.readouterr().err.splitlines()[-2:]
    program, *command = shlex.split(command)
    assert program == "fn-parallel"
    return message, command


def out_of(command):
    return Path(next(word for word in command if word.startswith("out="))[4:].strip('"'))


@pytest.mark.parametrize("source", ["out", "out/checkpoints/step-2"])
def test_with_no_key_changed_it_gives_the_unbroken_runs_bits(ranks, file, source):
    here = file.parent
    ranks(ZERO, runs.trained, file, f"out={here}/whole")
    ranks(ZERO, runs.trained, file, "steps=3")
    before, keys = contents(here / "out"), (f"resume_from={here / source}", f"out={here}/new")
    ranks(ZERO, runs.trained, file, *keys, "steps=5")
    assert contents(here / "out") == before
    (here / "out").rename("gone")
    ranks(ZERO, runs.trained, file, *keys)
    torch.testing.assert_close(runs.state(here / "new"), runs.state(here / "whole"), rtol=0, atol=0)
    got, expected = ([(x["step"], x["loss"]) for x in metrics(here / n)] for n in ("new", "whole"))
    assert got == expected[3 if source == "out" else 2 :]


def test_another_rate_batch_and_data_give_what_torch_optim_gives(ranks, reference, tmp_path):
    source = reference("mixtral")
    data = {name: oracle.rows(30, 8, seed)[0] for seed, name in enumerate("ab")}
    for name, rows in data.items():
        lines = [json.dumps({"input_ids": row}) for row in rows.tolist()]
        (tmp_path / f"{name}.jsonl").write_text("\n".join(lines))
    model, loss = source.trainee()
    adamw = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0)
    common = f"model={source.folder} data.seq_len=8 data.shuffle=false precision=fp64"
    common += " optimizer.weight_decay=0 optimizer.clip=null"
    # Each leg's data, first row, batch and rate. The third reads on from the second.
    legs = [("a", 0, 3, 1e-2), ("a", 6, 5, 3e-3), ("a", 16, 2, 3e-3), ("b", 0, 4, 1e-3)]
    for i, (name, first, batch, lr) in enumerate(legs):
        keys = (
            f"data.path={tmp_path}/{name}.jsonl batch={batch} optimizer.lr={lr} out={tmp_path}/{i}"
        )
        keys += f" resume_from={tmp_path}/{i - 1}" * bool(i)
        for steps in (2 * i + 1, 2 * i + 2):
            words = f"{common} {keys} steps={steps}".split()
            ranks([ZERO, SPLIT][i % 2], runs.trained, None, *words)
        adamw.param_groups[0]["lr"], expected = lr, []
        for ids in data[name][first : first + 2 * batch].split(batch):
            adamw.zero_grad()
            (value := loss(ids, ids)).backward()
            adamw.step()
            expected.append(value.item())
        assert [x["loss"] for x in metrics(tmp_path / str(i))] == pytest.approx(expected, abs=1e-9)
    weights = fp.leaves(models.from_pretrained(tmp_path / "3").params)
    got = {path: runs.state(tmp_path / "3")[f"params.{path}"] for path in list(weights)[:4]}
    oracle.assert_same(got, {path: oracle.by_path(model)[path].detach() for path in got}, 1e-8)


def test_epochs_count_the_rows_that_were_read_before(file):
    assert in_process("train", file, "steps=2", "data.pack=false") == 0  # 10 of 19 rows
    keys = "resume_from=out", "out=new", "batch=3", "epochs=1", "optimizer.decay_until=null"
    assert in_process("train", file, *keys) == 0
    assert [line["step"] for line in metrics(Path("new"))] == [3, 4, 5]


@pytest.mark.parametrize(
    "change", ["optimizer.lr=0.002", "batch=3 seed=1", "data.seq_len=16", "optimizer.betas=[0, 0]"]
)
def test_a_refused_resume_prints_a_command_that_goes_on(file, capsys, change):
    out = "out='a: #$(b) c'"
    keys = [change] if "[" in change else change.split()
    assert in_process("train", file, out, "steps=3") == 0
    message, command = way_on(capsys, file, out, "steps=3", *keys)
    assert all(f"{key.partition('=')[0]} is " in message for key in keys)
    assert in_process(*command) == 0
    assert [line["step"] for line in metrics(out_of(command))] == [4, 5, 6]


@pytest.mark.parametrize("schedule", ["cosine", "linear", "wsd"])
def test_steps_at_a_rate_of_zero_are_refused(file, capsys, schedule):
    keys = file, f"optimizer={{schedule: {schedule}, lr: 0.01}}"
    assert in_process("train", *keys, "steps=3") == 0
    message, command = way_on(capsys, *keys, "steps=6")
    assert "the rate is 0 from step 3" in message and in_process(*command) == 0
    assert [line["lr"] > 0 for line in metrics(out_of(command))] == [True, True, False]
    assert in_process("train", *keys, "steps=6", "optimizer.decay_until=3", "out=new") == 2


def test_a_step_that_diverged_prints_a_command_with_a_lower_rate(file, capsys):
    with after_step(4, lambda _, metrics: metrics["grad_norm"].fill_(torch.nan)):
        _, command = way_on(capsys, file, status=1)
    assert in_process(*command) == 0
    lines = metrics(out_of(command))
    assert lines[0]["step"] == 3 and lines[0]["lr"] < metrics(Path("out"))[2]["lr"] / 2


def test_nested_keys_are_compared_in_full(file, capsys):
    assert in_process("train", file, "steps=1", "lora={rank: 2, alpha: 4}") == 0
    message, _ = way_on(capsys, file, "lora={rank: 2, alpha: 8}", "optimizer.lr=0.02")
    assert "lora.alpha is 8.0 but was 4.0" in message and "optimizer.lr is 0.02" in message
    message, _ = way_on(capsys, file, "seed=1")
    assert "lora.rank is null but was 2" in message and "seed is 1 but was 0" in message


@pytest.mark.parametrize("change", ["optimizer.name=sgd", "trainable=[embed]", "precision=fp16"])
def test_a_state_of_another_shape_is_refused_with_a_command_that_starts_anew(file, capsys, change):
    assert in_process("train", file, "steps=1") == 0
    for keys in [change], [change, "resume_from=out", "out=new"]:
        message, command = way_on(capsys, file, "steps=2", *keys)
        assert "same shape" in message and in_process(*command) == 0
        assert metrics(out_of(command))[0]["step"] == 1


def test_starting_anew_from_fresh_weights_keeps_their_rate_and_balancing(file, capsys):
    Path("model/model.safetensors").unlink()
    keys = file, "steps=1", "optimizer={}", "moe={}"
    assert in_process("train", *keys) == 0
    _, command = way_on(capsys, *keys, "trainable=[embed]")
    assert in_process(*command) == 0
    line = metrics(out_of(command))[0]
    assert line["lr"] == 3e-4 and line["balance_loss"] > 0


def test_a_changed_resume_from_stays_in_the_command(file, capsys):
    assert (
        in_process("train", file, "steps=2", "out=a") == in_process("train", file, "steps=1") == 0
    )
    _, command = way_on(capsys, file, "steps=3", "resume_from=a")
    assert in_process(*command) == 0
    assert [line["step"] for line in metrics(out_of(command))] == [3]


def test_an_edited_model_is_refused_but_an_edited_comment_is_not(file, capsys, tmp_path):
    code, sizes = Path("mine.py"), Path(f"sizes_of_{tmp_path.name}.py")
    code.write_text(text := OWN.format(name=tmp_path.name))
    sizes.write_text("LAYERS = 2")
    keys = file, "model=mine.py", "moe={}"
    assert in_process("train", *keys, "steps=1") == 0
    code.write_bytes(f"# A comment.\n{text}".replace("\n", "\r\n").encode())
    assert in_process("train", *keys, "steps=2") == 0
    sizes.write_text("LAYERS = 2; MORE = 1")
    message, command = way_on(capsys, *keys)
    assert "mine.py has been edited" in message and in_process(*command) == 0
    code.write_text(text.replace("*layers,", "*layers, torch.nn.Identity(), layers[0],"))
    assert "same shape" in way_on(capsys, *keys)[0]
    assert in_process("train", *keys, "resume_from=out", "out=new") == 2


def test_a_source_that_is_none_or_has_all_the_steps_is_refused(file, capsys):
    assert in_process("train", file, "steps=2") == 0
    for keys, cause in [
        (["resume_from=model", "out=new"], "not a checkpoint"),
        (["resume_from=out", "out=new", "steps=2"], "at step 2"),
        (["resume_from=out"], "holds another run"),
    ]:
        assert in_process("train", file, *keys) == 2 and cause in capsys.readouterr().err
