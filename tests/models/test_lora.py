"""LoRA, against peft."""

import pytest
import torch

import fn_parallel as fp
from fn_parallel import models, optim
from tests import jobs, oracle, runs
from tests.commands import in_process
from tests.draws import draw
from tests.pool import wholes

pytestmark = pytest.mark.slow
ARRAYS = oracle.rows(5)
SPLIT = {
    "mesh": {"a": 2, "b": 2},
    "batch": "a",
    "split": {"experts": "a", "heads": "b", "mlp": "b", "expert_mlp": "b"},
    "zero": {"stage": 3},
}


def trained(spec, mesh, folder, out=None, targets=None):
    model = models.lora(models.from_pretrained(folder), 3, 5.0, targets)
    tx, batch = optim.adamw(0.05, eps=1e-4), fp.data.batch(ARRAYS[0], spec, mesh, *ARRAYS[1:])
    state = jobs.start(optim.train_only(model.load(spec, mesh, "fp64"), "*"), tx)
    before, losses = wholes(state.params), []
    for _ in range(2):
        state, loss = jobs.make_step(model, tx, 2)(state, batch)
        losses.append(loss)
    if out:
        model.export(state.params, out / "merged", torch.float64)
        model.export(state.params, out / "adapter", torch.float64, adapter=True)
    after = wholes(state.params)
    moved = {path for path in after if not after[path].equal(before[path])}
    assert moved == set(state.opt_state.mu) == {path for path in after if "_lora_" in path}
    return losses, after, fp.all_gather(model.logits(state.params, batch), batch.axes, 0, 5)


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("llama", None),
        ("gpt2", ["*.attn.[qv]", "*.down"]),
        ("mixtral", None),
        ("qwen3_moe", ["layers.1.moe.experts.up", "*.attn.o"]),
        ("qwen2_moe", ["*router"]),
        ("gpt_oss", ["*.router", "*.attn.o"]),
        ("deepseek_v3", None),
        ("phi3", ["*.attn.[kq]", "*.mlp.up"]),
        ("qwen2_moe", None),
        ("gpt_oss", None),
        ("qwen3_next", None),
        ("gemma4_text", None),
    ],
)
@pytest.mark.gpu
def test_both_exports_give_the_trained_logits(ranks, reference, tmp_path, family, targets):
    import peft
    import transformers

    base = reference(family)
    losses, _, logits = ranks(SPLIT, trained, base.folder, tmp_path, targets)[0]
    assert abs(losses[0] - base.gradients(ARRAYS)[0]) < 1e-10 and losses[1] < losses[0]
    load, options = transformers.AutoModelForCausalLM.from_pretrained, {"dtype": torch.float64}
    options["experts_implementation"] = "eager"
    merged = load(tmp_path / "merged", **options)
    adapted = peft.PeftModel.from_pretrained(load(base.folder, **options), tmp_path / "adapter")
    for model in merged, adapted:  # transformers' norms and angles are float32
        torch.testing.assert_close(model(ARRAYS[0]).logits, logits, rtol=0, atol=1e-4)
    assert (load(base.folder, **options)(ARRAYS[0]).logits - logits).abs().max() > 0.1


@pytest.mark.parametrize("seed", range(3))
def test_every_mesh_trains_the_same_adapters(ranks, reference, seed):
    family, config, spec, *_ = draw(3000 + seed)
    folder = reference(family, **config).folder
    ((_, expected, _),) = ranks({"mesh": {"a": 1}}, trained, folder)
    oracle.assert_same(ranks(spec, trained, folder)[0][1], expected)


def test_a_run_with_lora_and_muon_resumes_exports_and_reopens(ranks, reference, tmp_path, capsys):
    file, out = runs.write(tmp_path, reference("mixtral").folder), tmp_path / "out"
    keys = "lora.rank=2", "optimizer.name=muon", "steps=4"
    ranks({"mesh": {"a": 1}}, runs.trained, file, *keys, f"out={tmp_path}/whole")
    ranks(SPLIT, runs.trained, file, *keys[:2], "steps=2")
    assert in_process("train", file, *keys[1:]) == 2 and "lora.rank is" in capsys.readouterr().err
    assert in_process("train", file, *keys) == 0
    runs.assert_same(out, tmp_path / "whole", 1e-9)
    assert in_process("export", out, tmp_path / "merged", "--dtype", "master") == 0
    assert in_process("export", out, tmp_path / "adapter", "--adapter") == 0
    assert (tmp_path / "adapter/adapter_model.safetensors").exists()
    spec, mesh = fp.Spec(mesh={"a": 1}), fp.Mesh({"a": 1})
    batch = fp.data.batch(ARRAYS[0], spec, mesh)
    opened = [models.from_pretrained(folder) for folder in (out, tmp_path / "merged")]
    torch.testing.assert_close(*[m.logits(m.load(spec, mesh, "fp64"), batch) for m in opened])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"rank": 0}, "rank from 1"),
        ({"targets": "head"}, "but embeddings and heads"),
        ({"targets": "q"}, "no leaf"),
    ],
)
def test_what_cannot_be_adapted_is_refused(reference, options, cause):
    with pytest.raises(fp.InputError, match=cause):
        models.lora(models.from_pretrained(reference("llama").folder), **options)
