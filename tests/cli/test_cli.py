"""`train` and `export`, from files to files."""

import json
import shutil
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import fn_parallel as fp
from fn_parallel import models
from fn_parallel.train import start
from fn_parallel.train.out import claim
from tests import oracle
from tests.commands import ROOT, cli, in_process, metrics, torchrun

pytestmark = pytest.mark.slow
SPECS = ROOT / "examples" / "specs"
RUN = """\
model: model
data: {path: rows.jsonl, seq_len: 9, pack: false, shuffle: false}
steps: 3
batch: 5
micro_batches: 2
precision: fp64
optimizer: {lr: 1e-2, warmup: 2}
out: out
"""


@pytest.fixture
def job(tmp_path, reference, monkeypatch):
    """A working directory with a model, seven records and a run file."""
    shutil.copytree(reference("mixtral").folder, tmp_path / "model")
    ids, labels, _ = oracle.rows(7)
    records = [
        {"input_ids": a.tolist(), "labels": b.tolist()} for a, b in zip(ids, labels, strict=True)
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, records)))
    (tmp_path / "run.yaml").write_text(RUN)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def expected_run(reference):
    model, loss = reference("mixtral").trainee()
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer, lines = torch.optim.AdamW(groups, betas=(0.9, 0.95)), []
    for step, lr in enumerate([0.005, 0.01, 0.01]):
        ids, labels, _ = (x[torch.arange(5 * step, 5 * step + 5) % 7] for x in oracle.rows(7))
        optimizer.zero_grad()
        (value := loss(ids, labels)).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for group in optimizer.param_groups:
            group["lr"] = lr
        optimizer.step()
        line = {"step": step + 1, "loss": value.item(), "grad_norm": norm.item(), "lr": lr}
        lines.append(line | {"tokens": int((labels[:, 1:] != -100).sum())})
    return model, lines


def assert_metrics(out, expected):
    got = [{key: line[key] for key in expected[0]} for line in metrics(out)]
    assert got == [pytest.approx(line, abs=1e-10) for line in expected]


def test_a_run_on_its_own_ranks_matches_transformers_and_exports_to_it(job, reference):
    import transformers

    model, lines = expected_run(reference)
    done = cli("train", "run.yaml", "--spec", SPECS / "everything.yaml")
    assert "step 3/3  loss" in done.stdout and "tokens/s" in done.stdout
    assert_metrics(job / "out", lines)
    assert (job / "out" / "done").exists()

    shutil.rmtree(job / "model")  # a checkpoint stands alone
    assert in_process("export", "out", "hf", "--dtype", "master") == 0
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(
        "hf", output_loading_info=True
    )
    assert not any(report.values())
    oracle.assert_same(oracle.by_path(loaded), oracle.by_path(model), 1e-9)
    assert "model.layers.0.block_sparse_moe.experts.5.w3.weight" in load_file(
        "hf/model.safetensors"
    )
    assert in_process("export", "out", "default") == 0
    assert {x.dtype for x in load_file("default/model.safetensors").values()} == {torch.float64}


def test_a_run_joins_torchrun_and_its_resolved_files_repeat_it(job, reference):
    torchrun(3, "-m", "fn_parallel", "train", "run.yaml")
    assert_metrics(job / "out", expected_run(reference)[1])
    cli("train", "out/run.yaml", "--spec", "out/spec.yaml", "out=again")
    assert [line["loss"] for line in metrics(job / "again")] == [
        line["loss"] for line in metrics(job / "out")
    ]


def test_a_run_starts_from_anothers_checkpoint_and_never_overwrites_one(job, capsys):
    assert in_process("train", "run.yaml", "epochs=2") == 0
    before = metrics(job / "out")
    assert len(before) == 3
    assert in_process("train", "run.yaml") == 0 and "has all 3 steps" in capsys.readouterr().out
    assert metrics(job / "out") == before
    assert in_process("train", "run.yaml", "model=out", "out=next") == 0
    assert metrics(job / "next")[0]["loss"] < before[0]["loss"] - 0.1
    assert in_process("export", "out", "model") == 2
    assert in_process("export", "out", "hf", "--step", "2") == 2
    assert "no step 2, only 3" in capsys.readouterr().err


def test_the_demo_learns_with_nothing_to_download_and_starves_no_expert(tmp_path):
    assert in_process("train", f"out={tmp_path}") == 0
    losses = [line["loss"] for line in metrics(tmp_path)]
    assert losses[0] == pytest.approx(np.log(257), abs=0.1) and losses[-1] < 3.3
    assert in_process("prepare", f"out={tmp_path}") == 0
    model, spec, mesh = models.from_pretrained(tmp_path), fp.Spec(mesh={"a": 1}), fp.Mesh({"a": 1})
    rows = fp.data.read(tmp_path / "demo/topics.txt", 128, tokenizer=tmp_path / "demo")
    batch = next(fp.data.batches(rows, spec, mesh, 64, seed=1))
    load = fp.evaluate(model.loss)(model.load(spec, mesh), batch)[1]["expert_load"]
    assert load.min() > 0.25 * load.double().mean()


def test_the_hand_written_step_learns():
    script = ROOT / "examples" / "train_step.py"
    lines = torchrun(4, script, SPECS / "expert_parallel.yaml").stdout.splitlines()
    losses = [float(line.split()[-1]) for line in lines if line.startswith("step")]
    assert len(losses) == 20 and losses[-1] < losses[0] - 1.5


def test_a_run_that_diverges_stops_and_saves_nothing(job, capsys):
    assert in_process("train", "run.yaml", "precision=fp32", "optimizer.lr=1e30") == 1
    assert "diverged" in capsys.readouterr().err
    assert not list((job / "out" / "checkpoints").iterdir())


def test_a_second_run_on_an_out_in_use_is_refused(job, capsys):
    with claim(job / "out", fp.Mesh()):
        assert in_process("train", "run.yaml") == 2
    assert "another run" in capsys.readouterr().err


def test_a_checkpoint_has_the_config_that_the_run_began_with(job):
    def step_that_removes_the_model(*args, make=start.loop):
        shutil.rmtree(job / "model")
        return make(*args)

    config = (job / "model/config.json").read_bytes()
    with mock.patch.object(start, "loop", step_that_removes_the_model):
        assert in_process("train", "run.yaml") == 0
    assert (job / "out/checkpoints/step-3/model/config.json").read_bytes() == config


def config(**changes):
    def change(job):
        file = job / "model" / "config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | changes))

    return change


def write(name, text):
    return lambda job: (job / name).write_text(text)


def drop_tensor(job):
    file = job / "model" / "model.safetensors"
    save_file({k: x for k, x in load_file(file).items() if "experts.4.w2" not in k}, file)


def spec(text):
    return write("spec.yaml", text), ["--spec", "spec.yaml"]


BAD = {
    "misspelt": (None, ["optimizer.warmpu=3"], 'key "optimizer.warmpu"', 'mean "warmup"'),
    "repeated": (write("run.yaml", RUN + "steps: 4\n"), [], "run.yaml: line 9", '"steps"'),
    "repeated override": (None, ["steps=1", "steps=2"], "given twice"),
    "wrong type": (None, ["batch=many"], "batch: expected"),
    "no such choice": (None, ["precision=int8"], "precision", "fp64, fp32, bf16, fp16, fp8."),
    "no such time": (None, ["time_limit=3 hours"], "time_limit", "3h50m"),
    "no eval data": (None, ["eval.path=held.jsonl"], "held.jsonl: no such file"),
    "own files": (None, ["out=."], "overwrite your run.yaml"),
    "rope without a type": (config(rope_scaling={"factor": 4}), [], 'no "rope_type"'),
    "huge": (None, ["batch=99999999"], "the limit"),
    "no run file": (lambda job: (job / "run.yaml").unlink(), [], "run.yaml: No such file"),
    "no data": (None, ["data.path=*.txt"], "*.txt: no such file"),
    "no tokenizer": (write("a.txt", "words"), ["data.path=a.txt"], "a.txt", "tokenizer.json"),
    "no leaf": (None, ["trainable=[layers.*.mlp.*]"], "matches no leaf"),
    "unknown axis": (*spec("mesh: {tp: 1}\nsplit: {heads: pt}"), "spec.yaml", 'axis "pt"', '"tp"'),
    "token": (write("rows.jsonl", '\n{"input_ids": [1, 37]}'), [], "rows.jsonl: line 2", "id 37"),
    "no targets": (write("rows.jsonl", '{"input_ids": [1]}'), [], "step 1 has no targets"),
    "missing tensor": (drop_tensor, [], "experts.4.w2.weight", "missing"),
    "spare tensor": (config(num_hidden_layers=1), [], "no place for", "model.layers.1."),
    "wrong shape": (config(vocab_size=40), [], "embed_tokens", "[40, 24]"),
    "model type": (config(model_type="mixtrall"), [], "config.json", 'mean "mixtral"'),
    "rope type": (config(rope_scaling={"type": "dynamic"}), [], "dynamic", "llama3, yarn"),
    "activation": (config(hidden_act="gelu"), [], "hidden_act", "gelu"),
    "window": (config(sliding_window=0), [], "sliding_window"),
    "dropout": (config(attention_dropout=1.5), [], "attention_dropout"),
    "cut short": (write("model/model.safetensors", "x" * 20), [], "model.safetensors: damaged"),
    "pickle": (
        lambda job: (job / "model/model.safetensors").rename(job / "model/pytorch_model.bin"),
        [],
        "never pickles",
    ),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_input_exits_2_with_one_message_naming_the_cause(job, capsys, name):
    spoil, args, *causes = BAD[name]
    if spoil:
        spoil(job)
    capsys.readouterr()
    assert in_process("train", "run.yaml", *args) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert all(cause in message for cause in causes), message


def test_a_refusal_on_several_ranks_is_still_one_message(job):
    rule = "leaves: {'*.experts.*': {replicated: [dp, ep]}}"
    (job / "spec.yaml").write_text((SPECS / "expert_parallel.yaml").read_text() + rule)
    (message,) = cli("train", "run.yaml", "--spec", "spec.yaml", status=2).stderr.splitlines()
    assert "spec.yaml" in message and "replicated over [dp]" in message


def test_a_mesh_that_does_not_fit_torchruns_ranks_is_refused(job):
    args = "-m", "fn_parallel", "train", "run.yaml", "--spec", SPECS / "expert_parallel.yaml"
    stderr = torchrun(2, *args, status=1).stderr  # torchrun's own status for any failed rank
    assert stderr.count("needs 4 ranks, but the job has 2") == 1 and "exitcode  : 2" in stderr
