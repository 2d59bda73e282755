"""Vision towers and layers of multi-token prediction: carried to the export, or trained."""

import copy
import json
import shutil

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpLayer

import fn_parallel as fp
from fn_parallel import models, optim
from fn_parallel.train.export import export
from tests import jobs, oracle, runs
from tests.commands import metrics
from tests.engine.test_composition import CASES
from tests.engine.test_gradients import SPECS
from tests.pool import wholes

ONE = fp.Spec(mesh={"a": 1}), fp.Mesh({"a": 1})
SEEING = {"hidden_size": 16, "intermediate_size": 8}
HEADS = SEEING | {"num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 8}
QWEN = SEEING | {"depth": 1, "num_heads": 2, "out_hidden_size": 24}
TOWERS = {
    "gemma3": ("gemma3_text", HEADS | {"image_size": 8, "patch_size": 4}),
    "gemma4": ("gemma4_text", HEADS | {"num_key_value_heads": 2, "position_embedding_size": 4}),
    "mistral3": ("ministral3", HEADS),
    "qwen3_5": ("qwen3_5_text", QWEN),
    "qwen3_5_moe": ("qwen3_5_moe_text", QWEN),
}


def with_a_tower(kind, folder):
    text, vision = copy.deepcopy(TOWERS[kind])
    text = copy.deepcopy(oracle.TINY | oracle.FAMILIES[text] | {"model_type": text})
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision)
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text("{}")
    return folder


def is_seeing(name):
    return "language_model" not in name and "lm_head" not in name


@pytest.mark.parametrize("kind", TOWERS)
def test_a_run_trains_the_text_and_exports_the_rest_with_no_source(tmp_path, kind):
    source = with_a_tower(kind, tmp_path / "source")
    file, before = runs.write(tmp_path, source), load_file(source / "model.safetensors")
    for steps in 1, 2:
        runs.trained(*ONE, file, f"steps={steps}", "moe={}", "checkpoint.keep=1")
        shutil.rmtree(tmp_path / "model", ignore_errors=True)
    export(tmp_path / "out", tmp_path / "export", None, None)
    after = load_file(tmp_path / "export/model.safetensors")
    assert after.keys() == before.keys() and (tmp_path / "export/preprocessor_config.json").exists()
    assert any(map(is_seeing, before))
    for name in (name for name in before if "layer_scalar" not in name):
        assert after[name].equal(before[name].to(after[name])) == is_seeing(name), name
    model, ids = models.from_pretrained(tmp_path / "out"), oracle.rows(2)[0]
    with oracle.float64(), torch.no_grad():
        theirs = transformers.AutoModelForImageTextToText.from_pretrained(
            tmp_path / "export", experts_implementation="eager"
        )(input_ids=ids)
    ours = model.logits(model.load(*ONE, "fp64"), fp.data.batch(ids, *ONE))
    oracle.assert_same({"logits": ours}, {"logits": theirs.logits})


def test_a_users_own_step_leaves_the_tower_of_a_module_as_it_is(tmp_path):
    module = transformers.AutoModelForImageTextToText.from_pretrained(
        with_a_tower("mistral3", tmp_path)
    )
    model, tx = models.from_module(module), optim.adamw(0.1, weight_decay=0.5)
    state = jobs.start(model.load(*ONE, "fp64"), tx)
    after, _ = jobs.make_step(model, tx)(state, fp.data.batch(oracle.rows(2)[0], *ONE))
    assert any(map(is_seeing, state.params))
    for path, leaf in state.params.items():
        assert after.params[path].local.equal(leaf.local) == is_seeing(path), path


def test_fresh_weights_have_no_tower_and_export_as_the_text_model(tmp_path):
    config = json.loads((with_a_tower("mistral3", tmp_path) / "config.json").read_text())
    model = models.from_config(config)
    model.export(model.load(*ONE), tmp_path / "export")
    theirs, found = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "export", output_loading_info=True
    )
    assert type(theirs).__name__ == "Ministral3ForCausalLM" and not any(found.values())


def lookaheads(source, family, folder):
    """transformers' own layers, and the source's files with them under its makers' names."""
    module, is_qwen = source.model.model, family.startswith("qwen")
    depth, first = (1, 1) if is_qwen else (2, 2)
    kinds = type(module.layers[-1]), type(module.norm)
    layers = torch.nn.ModuleList(MtpLayer(module.config, *kinds, first) for _ in range(depth))
    for name, x in layers.named_parameters():
        x.data.normal_(float("norm" in name), 0.2)
    shutil.copytree(source.folder, folder)
    tensors = load_file(folder / "model.safetensors") | as_stored(layers, is_qwen, lambda x: x)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config |= {} if is_qwen else {"num_nextn_predict_layers": depth, "num_mtp_layers": depth}
    (folder / "config.json").write_text(json.dumps(config))
    return layers.double()


def as_stored(layers, is_qwen, pick):
    names = {"mtp_block.": "", "post_norm": "shared_head.norm"}
    if is_qwen:
        names = {"mtp_block": "layers.0", "post_norm": "norm", "eh_proj": "fc"}
        names |= {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden"}
    found = {}
    for i, layer in enumerate(layers):
        for name, x in layer.state_dict(keep_vars=True).items():
            for theirs, stored in names.items():
                name = name.replace(theirs, stored)
            found[f"{'mtp' if is_qwen else f'model.layers.{3 + i}'}.{name}"] = pick(x).detach()
    return found


def their_loss(module, layers, arrays):
    """Depth k predicts token i + k + 1 from what depth k - 1 gave at i, and token i + k."""
    ids, labels, positions = arrays
    starts, totals = (positions.flatten() == 0).nonzero()[1:, 0].tolist(), torch.zeros(2).double()
    for x, y in zip(*(z.flatten().tensor_split(starts) for z in (ids, labels)), strict=True):
        h = module.model(x[None], use_cache=False).last_hidden_state
        for k, layer in enumerate([None, *layers][: len(x) - 1]):
            if k:
                e, at = module.model.embed_tokens(x[None, k:]), torch.arange(k, len(x))[None]
                h = layer(e, h[:, :-1], module.model.rotary_emb(e, at), None, at, None)
            term = F.cross_entropy(module.lm_head(h)[0, :-1], y[k + 1 :], reduction="sum")
            totals = totals + term * torch.tensor([k == 0, (k > 0) / len(layers)])
    return totals / (labels[positions > 0] >= 0).sum()


def mtp_gradients(spec, mesh, folder, arrays):
    model = models.from_pretrained(folder).with_mtp(0.3)
    params, batch = (
        model.load(spec, mesh, "fp64"),
        fp.data.batch(arrays[0], spec, mesh, *arrays[1:]),
    )
    (loss, aux), grads = fp.value_and_grad(model.loss, 2)(params, batch)
    return wholes(grads) | {"loss": loss, "ahead": aux["mtp_loss"], "main": aux["cross_entropy"]}


@pytest.mark.slow
@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_next"])
def test_multi_token_prediction_is_transformers_layers_under_any_spec(
    ranks, reference, tmp_path, family
):
    source, arrays = reference(family), oracle.rows(5, 11, packed=True)
    layers, (module, _) = lookaheads(source, family, tmp_path / "model"), source.trainee()
    with oracle.float64():
        main, ahead = their_loss(module, layers, arrays)
    (loss := main + 0.3 * ahead).backward()

    def gradient(x):
        return torch.zeros_like(x) if x.grad is None else x.grad

    folder = shutil.copytree(tmp_path / "model", tmp_path / "gradient")
    tensors = {name: gradient(x) for name, x in module.state_dict(keep_vars=True).items()}
    save_file(tensors | as_stored(layers, "qwen" in family, gradient), folder / "model.safetensors")
    expected = wholes(models.from_pretrained(folder).with_mtp(1).load(*ONE, "fp64"))
    expected |= {"loss": loss.detach(), "ahead": ahead.detach(), "main": main.detach()}
    for spec in SPECS["4-tensor-zero3"], CASES["4-interleaved-zero3"], CASES["3-ring"]:
        for got in ranks(spec, mtp_gradients, tmp_path / "model", arrays):
            oracle.assert_same(got, expected)


@pytest.mark.parametrize("weight", [0, 0.3])
def test_a_runs_export_has_those_layers_carried_or_trained(reference, tmp_path, weight):
    lookaheads(reference("deepseek_v3"), "deepseek_v3", source := tmp_path / "source")
    file = runs.write(tmp_path, source)
    for steps in 1, 2:
        runs.trained(*ONE, file, f"steps={steps}", f"mtp={weight}", "moe.bias_rate=0.01")
        shutil.rmtree(tmp_path / "model", ignore_errors=True)
    assert ("mtp_loss" in metrics(tmp_path / "out")[-1]) == bool(weight)
    export(tmp_path / "out", tmp_path / "export", None, None)
    before, after, saved = (
        wholes(models.from_pretrained(x).with_mtp(1).load(*ONE, "fp64"))
        for x in (source, tmp_path / "export", tmp_path / "out")
    )
    oracle.assert_same(after, saved, 0)
    ahead = [path for path in before if path.startswith("mtp.")]
    assert {after[path].equal(before[path]) for path in ahead} == {not weight}
    copied = load_file(tmp_path / "export/model.safetensors").get(
        "model.layers.4.embed_tokens.weight"
    )
    assert copied.equal(after["embed"]) if weight else copied is None


def test_layers_that_were_trained_stand_still_in_a_later_run_without_mtp(reference, tmp_path):
    lookaheads(reference("deepseek_v3"), "deepseek_v3", tmp_path / "source")
    file, keys = runs.write(tmp_path, tmp_path / "source"), ["steps=1", f"out={tmp_path}/later"]
    runs.trained(*ONE, file, "steps=1", "mtp=0.3", "lora.rank=2")
    runs.trained(*ONE, file, *keys, f"model={tmp_path}/out")
    before, after = (runs.state(tmp_path / name) for name in ("out", "later"))
    moved = {path for path in before if "params." in path and not before[path].equal(after[path])}
    assert moved and not any("mtp" in path for path in moved)
    assert len(metrics(tmp_path / "later")[0]["expert_load"]) == 2
    export(tmp_path / "out", tmp_path / "adapter", None, None, adapter=True)


def test_mtp_is_refused_where_there_are_no_such_layers(reference):
    with pytest.raises(fp.InputError, match="no layers of multi-token"):
        models.from_pretrained(reference("llama").folder).with_mtp(0.1)
    with pytest.raises(fp.InputError, match="weights have no layers of multi-token"):
        models.from_pretrained(reference("qwen3_next").folder).with_mtp(0.1).load(*ONE)
