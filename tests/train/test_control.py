"""Evaluation, the best checkpoint, skipped steps, trackers, and changes to a pretrained model."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import tokenizers
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file

import fn_parallel as fp
from fn_parallel import models, train
from fn_parallel.core import settings
from tests import oracle, runs
from tests.commands import cli, in_process, metrics
from tests.pool import wholes

ONE = fp.Spec(mesh={"a": 1}), fp.Mesh({"a": 1})
SPLIT = {"mesh": {"a": 2, "b": 2}, "batch": "a", "split": {"vocab": "b"}, "zero": {"stage": 3}}
HELD = [[5, 1, 9, 2], [7, 7, 3, 8, 1, 30, 4], [2, 6], [11, 12, 13]]


@pytest.fixture
def file(reference, tmp_path):
    (tmp_path / "held.jsonl").write_text("\n".join(json.dumps({"input_ids": x}) for x in HELD))
    return runs.write(tmp_path, reference("mixtral").folder)


def test_evaluate_gives_transformers_loss_and_writes_nothing(reference, file, capsys):
    module = reference("mixtral").trainee()[0]
    with oracle.float64():
        logits = torch.cat([module(torch.tensor([x])).logits[0, :-1] for x in HELD])
    expected = F.cross_entropy(logits, torch.tensor([y for x in HELD for y in x[1:]])).item()
    keys = f"eval.path={file.parent}/held.jsonl", "precision=fp64", "data.seq_len=8", "batch=1"
    assert (
        in_process("evaluate", f"model={file.parent}/model", *keys, f"out={file.parent}/out") == 0
    )
    assert float(capsys.readouterr().out.split()[-1]) == pytest.approx(expected, abs=1e-10)
    assert not (file.parent / "out").exists()
    assert in_process("train", file, keys[0], "steps=1") == 0
    assert metrics(file.parent / "out")[0]["eval_loss_before"] == pytest.approx(expected, abs=1e-10)


def test_the_best_checkpoint_is_kept_across_launches_and_exported(file):
    keys = f"eval={{path: {file.parent}/held.jsonl, every: 1}}", "checkpoint={every: 4, keep: 1}"
    for steps in 5, 8:
        assert in_process("train", file, *keys, "optimizer.lr=0.03", f"steps={steps}") == 0
    out, lines = file.parent / "out", metrics(file.parent / "out")
    lowest = min(lines, key=lambda line: line["eval_loss"])["step"]
    assert lowest not in (4, 5, 8) and runs.saved(out) == [lowest, 8]
    assert [line["step"] for line in lines if "eval_loss_before" in line] == [1]
    for step in "best", lowest:
        assert in_process("export", out, file.parent / str(step), "--step", step) == 0
    oracle.assert_same(
        *(load_file(file.parent / f"{x}/model.safetensors") for x in ("best", lowest)), 0
    )


def test_a_skipped_step_passes_over_its_rows_and_changes_nothing(file, capsys):
    keys, seen = settings.read(file) | {"steps": 4, "skip_steps": [2, 4]}, []

    def note(state, line):
        seen.append((line, wholes(state), state.opt_state[1].step))

    train.run(keys, on_step=note)
    assert [count for *_, count in seen] == [1, 1, 2, 2]
    oracle.assert_same(seen[1][1], seen[0][1], 0)
    assert in_process("train", file, "steps=3", f"out={file.parent}/all") == 0
    lines = metrics(file.parent / "out")
    assert (lines[1]["loss"], lines[1]["skipped"]) == (None, True)
    assert lines[2]["tokens"] == metrics(file.parent / "all")[2]["tokens"] != lines[0]["tokens"]
    assert in_process("train", file, "steps=6", "skip_steps=[2]") == 2
    assert "step 4, which is past" in capsys.readouterr().err
    assert in_process("train", file, "steps=6", "skip_steps=[2,4,5]") == 0
    on = "steps=8", f"resume_from={file.parent}/out", f"out={file.parent}/next"
    for step in 3, 9:
        assert in_process("train", file, *on, f"skip_steps=[{step}]") == 2
        assert "the steps are 7 to 8" in capsys.readouterr().err
    assert [in_process("train", file, *on[1:], f"steps={steps}") for steps in (7, 8)] == [0, 0]


def mark(folder, state, line):
    (folder / f"{state.params['embed'].layout.mesh.rank}-{line['step']}.seen").touch()


def test_a_run_from_python_works_in_a_thread_and_on_ranks_that_it_starts(file):
    keys, spec = settings.read(file) | {"steps": 2}, {"mesh": {"dp": 2}, "batch": "dp"}
    with ThreadPoolExecutor(1) as thread:
        thread.submit(train.run, keys | {"out": file.parent / "alone"}).result()
    with pytest.raises(fp.InputError, match="on_step cannot be copied"):
        train.run(keys, spec, lambda *_: None)
    train.run(keys, spec, partial(mark, file.parent))
    assert sorted(x.stem for x in file.parent.glob("*.seen")) == ["0-1", "0-2", "1-1", "1-2"]
    ends = [metrics(file.parent / name)[-1]["step"] for name in ("out", "alone")]
    assert ends == [2, 2]


def test_lr_scale_is_a_factor_on_some_leaves_rates(file):
    before = wholes(models.from_pretrained(file.parent / "model").load(*ONE, "fp64"))
    assert in_process("train", file, "steps=1", f"out={file.parent}/usual") == 0
    assert in_process("train", file, "steps=1", 'optimizer.lr_scale={embed: 0.25, "*.q": 0}') == 0
    usual, scaled = (runs.state(file.parent / name) for name in ("usual", "out"))
    for path, x in before.items():
        factor = 0.25 if path == "embed" else not path.endswith(".q")
        torch.testing.assert_close(
            scaled[f"params.{path}"] - x, factor * (usual[f"params.{path}"] - x)
        )


@pytest.mark.slow
def test_trackers_get_the_metrics_and_one_that_fails_ends_nothing(file):
    env = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }
    env |= {"MLFLOW_TRACKING_URI": f"file:{file.parent}/mlruns", "MLFLOW_ALLOW_FILE_STORE": "true"}
    env |= {"CUDA_VISIBLE_DEVICES": "", "WANDB_CACHE_DIR": str(file.parent / "cache")}
    assert "failed" not in cli("train", file, "steps=2", "trackers=[wandb,mlflow]", env=env).stderr
    with pytest.MonkeyPatch.context() as patch:
        for name, value in env.items():
            patch.setenv(name, value)
        assert in_process("train", file, "steps=3", "trackers=[mlflow]") == 0
        (logged,) = (file.parent / "mlruns").glob("*/*/metrics/loss")
        losses = [float(line.split()[1]) for line in logged.read_text().splitlines()]
        assert losses == [line["loss"] for line in metrics(file.parent / "out")]
        (record,) = (file.parent / "out/wandb").glob("offline-run-*/*.wandb")
        assert repr(losses[1]).encode()[:12] in record.read_bytes()
        shutil.rmtree(file.parent / "mlruns")
        assert in_process("train", file, "steps=4", "trackers=[mlflow]") == 0
    assert len(metrics(file.parent / "out")) == 4


def with_a_tokenizer(folder):
    words = {f"w{i}": i for i in range(oracle.VOCAB)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="w1").save_pretrained(
        folder
    )


def test_a_model_with_new_tokens_and_yarn_exports_for_transformers(ranks, file, capsys):
    with_a_tokenizer(file.parent / "model")
    (file.parent / "text.txt").write_text("w5 <tool> w7 </tool> w9 " * 40)
    yarn = "{rope_scaling: {rope_type: yarn, factor: 4.0, original_max_position_embeddings: 8}}"
    keys = f"data.path={file.parent}/text.txt", "new_tokens=[<tool>,</tool>]", f"config={yarn}"
    assert (
        in_process("train", file, *keys, "lora.rank=2") == 2
        and "also_train" in capsys.readouterr().err
    )
    assert in_process("train", file, keys[0], "config.rope_sclaing=1") == 2
    assert "rope_scaling" in capsys.readouterr().err
    for key, cause in {"factor": "no effect", "facter": 'mean "factor"'}.items():
        assert in_process("train", file, keys[0], f"config.rope_scaling.{key}=2") == 2
        assert cause in capsys.readouterr().err
    ranks(SPLIT, runs.trained, file, *keys, "steps=1", "skip_steps=[1]")
    table, old = (
        runs.state(file.parent / "out")["params.embed"],
        load_file(file.parent / "model/model.safetensors"),
    )
    old = old["model.embed_tokens.weight"].double()
    torch.testing.assert_close(table, torch.cat([old, old.mean(0).expand(2, -1)]))
    shutil.rmtree(file.parent / "model")
    assert in_process("train", file, *keys, "steps=3", "skip_steps=[1]") == 0
    new = file.parent / "new"
    assert in_process("export", file.parent / "out", new) == 0
    ids = transformers.AutoTokenizer.from_pretrained(new)(
        "w5 <tool> w7 </tool>" * 4, return_tensors="pt"
    ).input_ids
    assert ids[0, :4].tolist() == [5, 37, 7, 38]
    with oracle.float64(), torch.no_grad():
        theirs = transformers.AutoModelForCausalLM.from_pretrained(
            new, experts_implementation="eager"
        )
        logits = theirs(ids).logits
    rope = theirs.config.rope_parameters
    assert (rope["rope_type"], rope["rope_theta"]) == ("yarn", 1e6)
    model = models.from_pretrained(file.parent / "out")
    oracle.assert_same(
        {"": model.logits(model.load(*ONE, "fp64"), fp.data.batch(ids, *ONE))}, {"": logits}
    )


@pytest.mark.parametrize("key", ["config.rope_theta=50", "new_tokens=[<tool>]"])
def test_an_adapter_that_would_lose_a_change_to_its_base_is_refused(file, capsys, key):
    with_a_tokenizer(file.parent / "model")
    assert (
        in_process("train", file, key, "lora={rank: 2, also_train: [embed, head]}", "steps=1") == 0
    )
    assert "--adapter will be refused" in capsys.readouterr().err
    assert in_process("export", file.parent / "out", file.parent / "thin", "--adapter") == 2
    assert "Export it merged" in capsys.readouterr().err


def streamed(spec, mesh, folder, out):
    model = models.lora(models.from_pretrained(folder), 2)
    params = fp.tree_map(lambda x: x + 0.1, model.load(spec, mesh))
    model.export(params, out)
    return dict(model.tensors(params))


def test_tensors_are_an_exports_on_every_rank(ranks, reference, tmp_path):
    for got in ranks(SPLIT, streamed, reference("gpt_oss").folder, tmp_path):
        oracle.assert_same(got, load_file(tmp_path / "model.safetensors"), 0)
