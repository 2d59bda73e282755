"""Frozen weights, adapters in 16 bits, leaves trained beside them, and peft's own folders."""

import json
import shutil
from unittest import mock

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import fn_parallel as fp
from fn_parallel import models, optim, tools
from fn_parallel.core import fast
from fn_parallel.storage import checkpoint
from fn_parallel.train.export import export
from tests import oracle, runs
from tests.engine.test_fast_path import MOE
from tests.pool import wholes

ONE = fp.Spec(mesh={"a": 1}), fp.Mesh({"a": 1})
SPLIT = {"mesh": {"a": 2}, "batch": "a", "split": {"experts": "a"}, "zero": {"stage": 3}}
IDS = oracle.rows(3)[0]


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")


def in_bf16(source, folder):
    """But for its last norm, whatever its config says."""
    shutil.copytree(source, folder)
    tensors = load_file(source / "model.safetensors")
    tensors = {n: x if n == "model.norm.weight" else x.bfloat16() for n, x in tensors.items()}
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("keys", [["lora.rank=2"], ["trainable=[layers.1.attn.*]"]])
@pytest.mark.slow
def test_a_run_keeps_frozen_weights_as_read_and_writes_them_once(ranks, reference, tmp_path, keys):
    source = in_bf16(reference("mixtral").folder, tmp_path / "source")
    file, out = runs.write(tmp_path, source), tmp_path / "out"
    ranks(SPLIT, runs.trained, file, *keys, "steps=6", f"out={tmp_path}/whole")
    ranks(SPLIT, runs.trained, file, *keys, "steps=4")
    first, second = (sorted(x.glob("*frozen*")) for x in checkpoint.of_run(out).values())
    assert len(first) == 2 and all(a.samefile(b) for a, b in zip(first, second, strict=True))
    shutil.rmtree(tmp_path / "model")
    shutil.rmtree(first[0].parent)
    runs.trained(*ONE, file, *keys, "steps=6")
    runs.assert_same(out, tmp_path / "whole", 1e-10)
    state, before = runs.state(out), load_file(source / "model.safetensors")
    assert state["params.norm"].equal(before["model.norm.weight"])
    assert state["params.layers.0.moe.experts.up"].dtype == torch.bfloat16
    export(out, tmp_path / "export", None, None)
    after = load_file(tmp_path / "export/model.safetensors")
    assert after["lm_head.weight"].equal(before["lm_head.weight"].double())


def test_a_frozen_shard_that_was_lost_or_changed_is_written_again(reference, tmp_path):
    params, frozen = (
        models.lora(models.from_pretrained(reference("llama").folder)).load(*ONE),
        checkpoint.Frozen(),
    )
    for step, mishap in enumerate([lambda x: x.write_text("x"), lambda x: x.unlink(), str]):
        checkpoint.save_again(params, tmp_path / str(step), {}, False, frozen)
        oracle.assert_same(wholes(fp.load(params, tmp_path / str(step))), wholes(params), 0)
        mishap(next((tmp_path / str(step)).glob("*frozen*")))


@pytest.mark.parametrize(("dtype", "size"), [("bfloat16", 2), ("float32", 4)])
@pytest.mark.slow
def test_a_plan_holds_a_frozen_weight_once(dtype, size):
    config = {"model_type": "llama", "vocab_size": 8, "hidden_size": 1024, "dtype": dtype}
    model = models.from_config(config | {"num_hidden_layers": 16, "num_attention_heads": 8})
    stored = size * sum(torch.Size(x.sizes).numel() for x in fp.leaves(model.params).values())
    job = tools.Job(models.lora(model, 1), optim.adamw(0.1), "bf16", 2)
    assert stored < tools.plan(job, ONE[0], (2, 8)).ranks[0].peak < 1.12 * stored


@pytest.mark.gpu
@pytest.mark.parametrize("as_module", [False, True])
def test_an_adapter_far_below_its_weights_rounding_keeps_its_effect(reference, as_module):
    """Where the matrix itself gives 0, so that the adapter's effect is all of the result."""
    torch.manual_seed(0)
    x = torch.randn(9, 24).repeat(1, 2).half()
    weight = torch.cat([w := torch.randn(3, 32, 24).half().float(), -w], 2)
    mesh = fp.Mesh(
        {"a": 1},
        device=torch.empty(0, device="cuda" if torch.cuda.is_available() else "cpu").device,
    )
    if as_module:
        linear = torch.nn.Sequential(torch.nn.Linear(48, 32, bias=False))
        linear[0].weight.data = weight[0]
        base = models.from_module(linear, lambda call, batch: (call(batch["x"]), 1, None))
    else:

        def loss(p, batch, key):
            w, chosen = fp.gather(p["layers"][0]["moe"]["experts"]), torch.arange(9)[:, None] % 3
            ones = torch.ones(9, 1, device=mesh.device)
            return (
                fp.ops.routed_experts(
                    batch["x"], chosen.to(ones.device), ones, *w.values(), batch.axes
                ),
                1,
                None,
            )

        experts = models.from_pretrained(reference("qwen3_moe", **MOE).folder).params["layers"][0][
            "moe"
        ]["experts"]
        base = models.from_function({"layers": [{"moe": {"experts": experts}}]}, loss)
    model, found = models.lora(base, 8, targets="0.weight" if as_module else "*.up"), []
    for precision in "fp64", "fp16":
        params = model.load(ONE[0], mesh, precision)
        for path in (path for path in params if path.endswith("_lora_b")):
            params[path].local.fill_(1e-3)
            params[path.removesuffix("_lora_b")].local.copy_(weight[0] if as_module else weight)
        batch = fp.Batch({"x": x.to(params[path].layout.dtype)}, mesh.axes())
        with mock.patch.object(fast, "on_gpu", lambda x: x.itemsize == 2), torch.no_grad():
            found.append(model.loss(params, batch)[0])
    assert oracle.relative_error(found[1], found[0]) < 1e-2


def moved(params):
    return {
        p: fp.tree_map(lambda x: x + torch.randn_like(x) / 9, x) if x.layout.trainable else x
        for p, x in params.items()
    }


@pytest.mark.parametrize("family", ["llama", "phi3", "qwen3_moe"])
def test_leaves_trained_beside_adapters_go_to_peft_and_come_back(reference, tmp_path, family):
    source = reference(family, tie_word_embeddings=family == "llama").folder
    model = models.lora(
        models.from_pretrained(source), 2, 3.0, also_train=["embed", "head", "norm"]
    )
    params, batch = moved(model.load(*ONE)), fp.data.batch(IDS, *ONE)
    assert params["embed"].layout.trainable and not params["layers.0.attn_norm"].layout.trainable
    model.export(params, tmp_path, adapter=True)
    theirs = peft.PeftModel.from_pretrained(load(source), tmp_path)
    torch.testing.assert_close(theirs(IDS).logits, model.logits(params, batch), atol=1e-4, rtol=0)
    again = models.from_pretrained(tmp_path)
    oracle.assert_same(wholes(again.load(*ONE)), wholes(params), 0)
    assert again._about() == model._about()


ADAPTERS = {
    "llama": {
        "target_modules": "all-linear",
        "rank_pattern": {"v_proj": 5},
        "alpha_pattern": {"o_proj": 2},
    },
    "phi3": {"target_modules": ["qkv_proj"], "use_rslora": True, "modules_to_save": ["lm_head"]},
    "gpt2": {"target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True},
    "qwen3_moe": {"target_modules": "all-linear", "modules_to_save": ["embed_tokens"]},
    "mixtral": {
        "target_modules": [],
        "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
    },
}


def adapter(source, folder, **options):
    config = peft.LoraConfig(r=3, lora_alpha=7, init_lora_weights=False, **options)
    theirs = peft.get_peft_model(load(source), config)
    for x in (x for x in theirs.parameters() if x.requires_grad):
        x.data += torch.randn_like(x) / 9
    theirs.save_pretrained(folder, save_embedding_layers="embed" in str(options))
    return theirs.eval()


@pytest.mark.parametrize("family", ADAPTERS)
def test_a_folder_of_pefts_is_trained_on_and_exported_as_one(reference, tmp_path, family):
    theirs = adapter(source := reference(family).folder, tmp_path / "peft", **ADAPTERS[family])
    model, batch = models.from_pretrained(tmp_path / "peft"), fp.data.batch(IDS, *ONE)
    torch.testing.assert_close(
        model.logits(model.load(*ONE), batch), theirs(IDS).logits, atol=1e-4, rtol=0
    )
    runs.trained(
        *ONE, runs.write(tmp_path, tmp_path / "peft"), "steps=1", "moe={}", "precision=fp32"
    )
    export(tmp_path / "out", tmp_path / "again", None, None, adapter=True)
    model = models.from_pretrained(tmp_path / "out")
    ours, again = (
        model.logits(model.load(*ONE), batch),
        peft.PeftModel.from_pretrained(load(source), tmp_path / "again"),
    )
    torch.testing.assert_close(again(IDS).logits, ours, atol=1e-4, rtol=0)
    assert not ours.allclose(theirs(IDS).logits, atol=1e-3)


@pytest.mark.parametrize(
    "change",
    [
        {"use_dora": True},
        {"lora_dropout": 0.1},
        {"bias": "all"},
        {"init_lora_weights": "pissa"},
        {"peft_type": "IA3"},
    ],
)
def test_an_option_that_we_lack_is_refused_by_name(reference, tmp_path, change):
    adapter(reference("llama").folder, tmp_path, target_modules=["q_proj"])
    file = tmp_path / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(fp.InputError, match=next(iter(change))):
        models.from_pretrained(tmp_path)
