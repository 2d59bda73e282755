"""Weights, tokenizers and code that have the right shapes, and do not belong together."""

import json
import shutil
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import fn_parallel as fp
from benchmarks import families
from fn_parallel import models, train
from fn_parallel.core import settings
from fn_parallel.core.errors import Failure
from fn_parallel.storage.checkpoint import Saving
from fn_parallel.train import run_file, start
from tests import runs
from tests.commands import in_process, metrics
from tests.models.test_carried import is_seeing, with_a_tower
from tests.train.test_control import HELD, with_a_tokenizer


@pytest.fixture
def file(reference, tmp_path):
    (tmp_path / "held.jsonl").write_text("\n".join(json.dumps({"input_ids": x}) for x in HELD))
    found = runs.write(tmp_path, reference("mixtral").folder)
    with_a_tokenizer(tmp_path / "model")
    return found


def refusal(capsys, *words):
    assert in_process(*words) == 2
    return capsys.readouterr().err


def with_two_words_swapped(folder):
    other = shutil.copytree(folder, folder.with_name("other"))
    about = json.loads((other / "tokenizer.json").read_text())
    about["model"]["vocab"] |= {"w5": 6, "w6": 5}
    (other / "tokenizer.json").write_text(json.dumps(about))
    return other


def test_resume_from_keeps_the_checkpoints_tower_and_base_whatever_the_model(tmp_path, capsys):
    file = runs.write(tmp_path, with_a_tower("mistral3", tmp_path / "source"))
    first = load_file(tmp_path / "model/model.safetensors")
    save_file({n: -x for n, x in first.items()}, tmp_path / "source/model.safetensors")
    keys = "moe={}", "lora.rank=2"
    assert in_process("train", file, *keys, "steps=1") == 0
    on = f"resume_from={tmp_path}/out", f"out={tmp_path}/next", f"model={tmp_path}/source"
    assert in_process("train", file, *keys, *on, "steps=2") == 0
    assert "the weights are those of" in capsys.readouterr().err
    assert in_process("export", tmp_path / "next", tmp_path / "thin", "--adapter") == 0
    about = json.loads((tmp_path / "thin/adapter_config.json").read_text())
    assert about["base_model_name_or_path"] == str(tmp_path / "model")
    assert in_process("export", tmp_path / "next", tmp_path / "whole") == 0
    found = load_file(tmp_path / "whole/model.safetensors")
    assert all(found[name].equal(first[name]) for name in filter(is_seeing, first))


def test_a_token_keeps_its_id(file, capsys):
    out, tokens = file.parent / "out", "new_tokens=[<a>,<b>]"
    assert in_process("train", file, tokens, "steps=1") == 0
    on = "train", file, f"resume_from={out}", f"out={file.parent}/next", "steps=2"
    assert "must begin with" in refusal(capsys, *on, "new_tokens=[<b>,<a>]")
    other = with_two_words_swapped(file.parent / "model")
    assert 'id 5 is "w6"' in refusal(capsys, *on, tokens, f"tokenizer={other}")
    assert in_process(*on, tokens) == 0


def test_a_config_that_leaves_out_trained_weights_is_refused(file):
    assert in_process("train", file, "steps=1") == 0
    for config in {"tie_word_embeddings": True}, {"num_hidden_layers": 1}:
        with pytest.raises(fp.InputError, match="has no place"):
            models.from_pretrained(file.parent / "out", config=config)


def test_a_teacher_has_the_students_tokens_and_keeps_its_config(file, capsys):
    teacher = with_two_words_swapped(file.parent / "model")
    keys = "train", file, f"objective={{name: distill, teacher: {teacher}}}"
    assert "another tokenizer" in refusal(capsys, *keys)
    shutil.copy(file.parent / "model/tokenizer.json", teacher)
    assert in_process(*keys, "steps=1") == 0
    (teacher / "model.safetensors").unlink()
    assert "has no weights" in refusal(capsys, *keys, f"out={file.parent}/anew")
    assert in_process(*keys, "steps=2") == 0
    config = json.loads((teacher / "config.json").read_text())
    (teacher / "config.json").write_text(json.dumps(config | {"num_experts_per_tok": 1}))
    assert "num_experts_per_tok is 1" in refusal(capsys, *keys, "steps=3")


def test_new_tokens_need_trained_rows_through_transformers_too(file, capsys):
    families.save_random("granite", folder := file.parent / "granite")
    with_a_tokenizer(folder)
    keys = "train", file, f"model={folder}", "moe={}", "new_tokens=[<a>]", "lora.rank=2", "steps=1"
    mend = refusal(capsys, *keys).split()[-1].removesuffix(".")
    assert mend == "lora.also_train=[model.embed_tokens.weight,lm_head.weight]"
    assert in_process(*keys, mend) == 0


def test_evaluate_finds_its_run_however_the_path_is_written(file, capsys):
    held = f"eval.path={file.parent}/held.jsonl"
    assert in_process("train", file, held, "steps=1") == 0
    assert in_process("evaluate", file, held, f"model={file.parent}/./model/") == 0
    loss = float(capsys.readouterr().out.split()[-1])
    assert loss == pytest.approx(metrics(file.parent / "out")[0]["eval_loss"], abs=1e-12)


def test_evaluate_refuses_a_model_whose_code_was_edited(file, capsys):
    code = f"from fn_parallel import models\nmodel = models.from_pretrained('{file.parent}/model')"
    (mine := file.parent / "mine.py").write_text(code)
    keys = file, f"eval.path={file.parent}/held.jsonl", f"model={mine}", "steps=1"
    assert in_process("train", *keys) == 0
    mine.write_text(code + ".balanced(0.5)")
    assert "has been edited" in refusal(capsys, "evaluate", *keys)


def test_the_best_on_other_held_out_rows_is_kept(file, capsys):
    keys = f"eval={{path: {file.parent}/held.jsonl, every: 1}}", "checkpoint={every: 4, keep: 1}"
    assert in_process("train", file, *keys, "optimizer.lr=0.03") == 0
    lowest, last = runs.saved(file.parent / "out")
    best = f"resume_from={file.parent}/out/checkpoints/step-{lowest}", f"out={file.parent}/next"
    assert in_process("train", file, *keys, *best) == 0
    assert in_process("export", file.parent / "next", file.parent / "worse", "--step", "best") == 0
    assert "began with are better" in capsys.readouterr().err
    assert in_process("train", file, *keys, "optimizer.lr=0.03", "eval.rows=1", "steps=9") == 0
    assert runs.saved(file.parent / "out") == [lowest, 9] and last == 8


def test_each_run_in_a_process_imports_its_own_helpers(file):
    losses = []
    for name, scale in ("first", 1), ("second", 100), ("second", 3):
        (folder := file.parent / name).mkdir(exist_ok=True)
        (folder / "scaling.py").write_text(f"SCALE = {scale}")
        (folder / "loss.py").write_text(
            "from scaling import SCALE\nobjective = lambda x, _: (SCALE * x.sum(), len(x), None)"
        )
        keys = {"objective": folder / "loss.py", "out": folder / str(scale), "steps": np.int64(1)}
        train.run(settings.read(file) | keys)
        losses.append(metrics(keys["out"])[0]["loss"] / scale)
    assert losses == pytest.approx([losses[0]] * 3)


def test_the_files_of_one_run_share_their_helpers(file):
    (losses := file.parent / "losses").mkdir()
    (file.parent / "weighting.py").write_text("SCALE = 1")
    (file.parent / "mine.py").write_text(
        "import weighting\nfrom fn_parallel import models\nweighting.SCALE = 0\n"
        f"model = models.from_pretrained('{file.parent}/model')"
    )
    (losses / "loss.py").write_text(
        "from weighting import SCALE\nobjective = lambda x, _: (SCALE * x.sum(), len(x), None)"
    )
    keys = {"model": file.parent / "mine.py", "objective": losses / "loss.py", "steps": 1}
    train.run(settings.read(file) | keys)
    assert metrics(file.parent / "out")[0]["loss"] == 0


def test_a_rate_that_an_optimizers_file_ignores_is_refused(file, capsys):
    (tx := file.parent / "tx.py").write_text(
        "from fn_parallel import optim\noptimizer = lambda schedule: optim.sgd(0.1)"
    )
    assert "optimizer.lr has no effect" in refusal(capsys, "train", file, f"optimizer.name={tx}")
    assert in_process("train", file, f"optimizer={{name: {tx}}}", "steps=1") == 0
    assert in_process("train", file.parent / "out/run.yaml", f"out={file.parent}/again") == 0


def stop_on_the_last_rank(error, state, line):
    """From the first call on, a save ends only when it is waited for."""
    Saving.done, mesh = lambda x: x._work is None, state.params["embed"].layout.mesh
    if line["step"] == 3 and mesh.rank == mesh.size - 1:
        raise error


@pytest.mark.parametrize("ranks, error", [(1, StopIteration), (1, SystemExit), (2, StopIteration)])
def test_an_exception_in_on_step_loses_no_save(file, monkeypatch, ranks, error):
    monkeypatch.setattr(Saving, "done", Saving.done)  # to be put back
    with pytest.raises(error if ranks == 1 else Failure):
        train.run(
            file, {"mesh": {"dp": ranks}, "batch": "dp"}, partial(stop_on_the_last_rank, error)
        )
    assert runs.saved(file.parent / "out") == [2]


def called_back_on_rank_0(spec, mesh, file):
    seen, run = [], run_file.read(file, [])
    note = None if mesh.rank else lambda state, line: seen.append(line["step"])
    with mock.patch.object(Saving, "done", lambda x: x._work is None):
        start.train(run, spec, mesh, on_step=note)
    return seen


def test_on_step_may_be_given_to_one_rank_alone(ranks, file):
    found = ranks({"mesh": {"a": 2}, "batch": "a"}, called_back_on_rank_0, file)
    assert found == [[*range(1, 9)], []] and runs.saved(file.parent / "out")[-1] == 8


def by_row(spec, mesh, rows, micro_batches):
    def loss(params, batch):
        return params["w"].local * batch["x"].sum(), 1, {"each": batch["x"]}

    params = models.from_function({"w": fp.Param((), 1.0)}, loss).load(spec, mesh)
    with pytest.raises(fp.InputError, match=r'"each" .* Sum it over the rows'):
        batch = fp.Batch({"x": torch.ones(rows)}, spec.row_axes(mesh))
        fp.value_and_grad(loss, micro_batches)(params, batch)


@pytest.mark.parametrize(("rows", "micro_batches"), [(5, 1), (7, 2)])
def test_an_aux_whose_shape_follows_the_rows_is_refused_on_every_rank(ranks, rows, micro_batches):
    ranks({"mesh": {"a": 2}, "batch": "a"}, by_row, rows, micro_batches)
