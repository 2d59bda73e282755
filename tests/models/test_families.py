"""Each family's configs and files mean here what they mean to transformers."""

import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import fn_parallel as fp
from fn_parallel import models
from tests import jobs, oracle
from tests.engine.test_gradients import SPECS, YARN, check
from tests.pool import wholes
from tests.storage.test_weights import SPLIT, loaded

LATER = ["gpt2", "mistral", "qwen2", "deepseek", "deepseek_v2", "deepseek_v3"]
RECENT = ["phi3", "olmo2", "olmoe", "qwen2_moe", "minimax_m2", "glm4_moe"]
SCALED = YARN | {"mscale": 0.7, "mscale_all_dim": 1.3}
LONG = {"rope_type": "longrope", "short_factor": [1.0, 1.7], "long_factor": [2.0, 9.0]}
OPTIONS = {
    "gpt2-unscaled": {"scale_attn_weights": False, "activation_function": "gelu"},
    "gpt2-by-depth": {"scale_attn_by_inverse_layer_idx": True, "tie_word_embeddings": False},
    "mixtral-window": {"sliding_window": 3},
    "qwen2-types": {"layer_types": ["sliding_attention", "full_attention"]},
    "qwen3-window": {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1},
    "qwen3_moe-window": {"use_sliding_window": True, "sliding_window": 3},
    "qwen2_moe-window": {"use_sliding_window": True, "sliding_window": 3, "qkv_bias": False},
    "phi3-long": {"head_dim": 4, "max_position_embeddings": 40, "rope_parameters": LONG}
    | {"original_max_position_embeddings": 10},
    "phi3-partial": {"partial_rotary_factor": 0.75},
    "olmoe-biased": {"attention_bias": True, "norm_topk_prob": True},
    "glm4_moe-yarn": {"rope_parameters": YARN, "use_qk_norm": False, "n_group": 3, "topk_group": 2},
    "deepseek-normalised": {"norm_topk_prob": True, "num_hidden_layers": 4, "moe_layer_freq": 2},
    "deepseek_v2-lite": {"q_lora_rank": None, "topk_method": "greedy", "norm_topk_prob": True},
    "deepseek_v2-yarn": {"rope_parameters": SCALED, "attention_bias": True, "mlp_bias": True},
    "deepseek_v3-yarn": {"rope_parameters": SCALED, "norm_topk_prob": False},
    "deepseek_v3-halves": {"rope_interleave": False, "first_k_dense_replace": 0},
}


@pytest.mark.parametrize("family", LATER + RECENT)
@pytest.mark.parametrize("spec", ["1-single", "4-tensor-on-both", "4-experts-zero1"])
def test_gradients_match_transformers(ranks, reference, spec, family):
    check(ranks, SPECS[spec], reference(family), oracle.rows(5, packed=True), micro_batches=2)


@pytest.mark.parametrize("name", OPTIONS)
def test_config_options_match_transformers(ranks, reference, name):
    model = reference(name.partition("-")[0], **OPTIONS[name])
    check(ranks, SPECS["1-single"], model, oracle.rows(3, packed=True), micro_batches=1)


def test_rows_beyond_longropes_first_context_are_refused(reference):
    folder, arrays = reference("phi3", **OPTIONS["phi3-long"]).folder, oracle.rows(1, 11)
    with pytest.raises(fp.InputError, match="10 positions of short RoPE, too few for 11"):
        jobs.gradients(fp.Spec(mesh={"a": 1}), fp.Mesh({"a": 1}), folder, arrays)


def changed(source, folder, config, change):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    before = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(before | config))
    save_file(change(load_file(source / "model.safetensors")), folder / "model.safetensors")
    return folder


def test_block_scaled_fp8_loads_and_the_prediction_layer_is_left_out(ranks, reference, tmp_path):
    source, exact = reference("deepseek_v3").folder, {}

    def quantised(tensors):
        torch.manual_seed(0)
        exact.update(tensors)
        for name in [name for name in tensors if "_proj" in name]:
            x = tensors[name] = tensors[name].to(torch.float8_e4m3fn)
            scales = torch.rand(-(-x.shape[0] // 4), -(-x.shape[1] // 5)) + 0.5
            tensors[f"{name}_scale_inv"] = scales
            exact[name] = x.float() * scales.kron(torch.ones(4, 5))[: x.shape[0], : x.shape[1]]
        return tensors | {"model.layers.3.eh_proj.weight": torch.ones(2, 2)}

    fp8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [4, 5]}}
    stored = changed(source, tmp_path / "fp8", fp8 | {"num_nextn_predict_layers": 1}, quantised)
    plain = changed(source, tmp_path / "plain", {}, lambda _: exact)
    oracle.assert_same(ranks(SPLIT, loaded, stored)[0][0], ranks(SPLIT, loaded, plain)[0][0], 0)
    notes = " ".join(models.from_pretrained(stored)._notes())
    assert "fp8" in notes and "multi-token" in notes
    changed(source, stored, {}, quantised)
    with pytest.raises(fp.InputError, match="quantization_config"):
        models.from_pretrained(stored).load(fp.Spec(mesh={"a": 1}), fp.Mesh({"a": 1}))


@pytest.mark.parametrize("family", ["gpt2", "deepseek_v2", "deepseek_v3", *RECENT])
def test_transformers_opens_an_export_and_gives_our_logits(reference, tmp_path, family):
    import transformers

    spec, mesh, arrays = fp.Spec(mesh={"a": 1}), fp.Mesh({"a": 1}), oracle.rows(2)
    model, params, batch = jobs.prepare(spec, mesh, reference(family).folder, arrays, "fp32")
    params = fp.tree_map(lambda x: x + 0.1 * x.sin(), params)
    model.export(params, tmp_path)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, experts_implementation="eager"
    )
    with torch.no_grad():
        torch.testing.assert_close(theirs(arrays[0]).logits, model.logits(params, batch))


def test_kimi_k2_is_deepseek_v3_and_exports_as_that(ranks, reference, tmp_path):
    source = reference("deepseek_v3")
    kimi = changed(source.folder, tmp_path / "kimi", {"model_type": "kimi_k2"}, dict)
    check(ranks, SPECS["1-single"], oracle.Reference(source.model, kimi), oracle.rows(3), 1)
    model = models.from_pretrained(kimi)
    model.export(model.load(fp.Spec(mesh={"a": 1}), fp.Mesh({"a": 1})), tmp_path / "new")
    config = json.loads((tmp_path / "new/config.json").read_text())
    assert (config["model_type"], *config["architectures"]) == (
        "deepseek_v3",
        "DeepseekV3ForCausalLM",
    )


@pytest.mark.parametrize("family", RECENT)
def test_a_full_size_config_has_transformers_count_of_parameters(family):
    import transformers

    config = transformers.AutoConfig.for_model(family, head_dim=128)
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    sizes = {k: getattr(config, k) for k in ("vocab_size", "hidden_size", "num_hidden_layers")}
    sizes |= {"num_attention_heads": config.num_attention_heads, "model_type": family}
    for keys in (config.to_dict(), sizes | {"head_dim": 128}):  # the second takes our defaults
        leaves = fp.leaves(models.from_config(keys).params).values()
        assert sum(math.prod(x.sizes) for x in leaves if not x.buffer) == theirs


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_masters_are_the_stored_weights_and_not_a_rounded_copy(reference, precision):
    source = reference("deepseek_v3")
    params = models.from_pretrained(source.folder).load(
        fp.Spec(mesh={"a": 1}), fp.Mesh({"a": 1}), precision
    )
    oracle.assert_same(wholes(params), oracle.by_path(source.model), 0)
