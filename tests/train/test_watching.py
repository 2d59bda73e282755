"""Held-out loss, TensorBoard and the report."""

import json
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fn_parallel.cli import report
from fn_parallel.train.metrics import Log
from tests import oracle, runs
from tests.commands import in_process, metrics

SPLIT = {"mesh": {"dp": 2, "tp": 2}, "batch": "dp", "split": {"heads": "tp"}, "zero": {"stage": 3}}


@pytest.fixture
def file(tmp_path, reference, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return runs.write(tmp_path, reference("mixtral").folder)


@pytest.mark.parametrize("rows", [None, 3])
@pytest.mark.slow
def test_eval_loss_counts_each_held_out_target_once(ranks, reference, file, rows):
    ids, labels, _ = oracle.rows(7)
    held = file.parent / "held.jsonl"
    pairs = zip(ids.tolist(), labels.tolist(), strict=True)
    held.write_text("\n".join(json.dumps({"input_ids": a, "labels": b}) for a, b in pairs))
    keys = f"eval={{path: {held}, every: 2, rows: {json.dumps(rows)}}}", "data.pack=false"
    still = "optimizer.lr=0", "optimizer.min_lr=0"  # so the weights stay the reference's
    ranks(SPLIT, runs.trained, file, *keys, *still, "steps=3")
    expected = reference("mixtral").trainee()[1](ids[:rows], labels[:rows]).item()
    losses = [line.get("eval_loss") for line in metrics(file.parent / "out")]
    assert losses == [None, *[pytest.approx(expected, rel=0, abs=1e-10)] * 2]


def test_eval_changes_no_weight_and_data_with_no_targets_is_refused(file, capsys):
    assert in_process("train", file, "steps=3", "out=plain") == 0
    # Near enough to the training records for its loss to fall.
    Path("held.jsonl").write_text(Path("rows.jsonl").read_text().replace("]", ", 1]"))
    assert in_process("train", file, "steps=3", "eval={path: held.jsonl, every: 1}") == 0
    torch.testing.assert_close(runs.state(Path("out")), runs.state(Path("plain")), rtol=0, atol=0)
    first, second, third = (line["eval_loss"] for line in metrics(Path("out")))
    assert first > second > third
    Path("idle.jsonl").write_text('{"input_ids": [1, 2], "labels": [-100, -100]}')
    assert in_process("train", file, "eval.path=idle.jsonl") == 2
    assert "targets" in capsys.readouterr().err


def test_tensorboard_has_each_step_once_after_a_restart(file):
    assert in_process("train", file, "steps=3", "tensorboard=true") == 0
    Path("out/checkpoints/step-3").rename("lost")
    assert in_process("train", file, "steps=5", "tensorboard=true") == 0
    events = EventAccumulator("out/tensorboard").Reload().Scalars("loss")
    expected = [(line["step"], pytest.approx(line["loss"])) for line in metrics(Path("out"))]
    assert [(event.step, event.value) for event in events] == expected and len(expected) == 5


def test_the_report_draws_several_runs(file, capsys):
    Path("held.jsonl").write_text('{"input_ids": [1, 2, 3]}')
    assert in_process("train", file, "steps=3", "eval={path: held.jsonl, every: 2}") == 0
    Path("other").mkdir()
    log = Log(Path("other"), 0, tensorboard=True)
    for step, norm in enumerate([2.0, torch.inf], 1):
        line = {"step": step, "loss": 4.0, "grad_norm": norm, "tokens_per_second": 9.0}
        log.write(line | {"expert_load": [1.5, step]})
    log.close()
    assert metrics(Path("other"))[1]["grad_norm"] is None

    loss, norm, speed, load = report.draw([Path("out"), Path("other")]).axes
    assert list(loss.lines[0].get_ydata()) == [line["loss"] for line in metrics(Path("out"))]
    assert list(loss.lines[1].get_xdata()) == [2, 3]
    assert norm.lines[1].get_ydata()[0] == 2 and list(speed.lines[1].get_ydata()) == [9, 9]
    assert list(load.lines[1].get_ydata()) == [1.5, 2]

    assert in_process("report", "out", "other") == 0
    assert Path("out/report.png").read_bytes().startswith(b"\x89PNG")
    assert in_process("report", "out", "-o", "picture.txt") == in_process("report", "model") == 2
    assert "model/metrics.jsonl: No such file" in capsys.readouterr().err
