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
from tests.engine.test_composition import CASES
from tests.engine.test_gradients import SPECS, YARN, check
from tests.pool import wholes
from tests.storage.test_weights import SPLIT, loaded

ONE = fp.Spec(mesh={"a": 1}), fp.Mesh({"a": 1})
LATER = ["gpt2", "mistral", "qwen2", "deepseek", "deepseek_v2", "deepseek_v3"]
RECENT = ["phi3", "olmo2", "olmoe", "qwen2_moe", "minimax_m2", "glm4_moe", *oracle.CUT_UP]
SCALED = YARN | {"mscale": 0.7, "mscale_all_dim": 1.3}
LONG = {"rope_type": "longrope", "short_factor": [1.0, 1.7], "long_factor": [2.0, 9.0]}
GEMMA4_MOE = {
    "enable_moe_block": True,
    "num_experts": 5,
    "top_k_experts": 2,
    "attention_k_eq_v": True,
}
GEMMA4_MOE |= {
    "moe_intermediate_size": 11,
    "num_global_key_value_heads": 1,
    "hidden_size_per_layer_input": 0,
}
GEMMA4_SHARING = {"num_hidden_layers": 5, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
GEMMA4_SHARING |= {
    "layer_types": [
        "sliding_attention",
        "full_attention",
        "sliding_attention",
        "sliding_attention",
        "full_attention",
    ]
}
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
    "gemma3_text-capped": {"final_logit_softcapping": 0.7, "attention_bias": True}
    | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 30.0},
    "gemma4_text-sparse": GEMMA4_MOE,
    "gemma4_text-sharing": GEMMA4_SHARING,
    "qwen3_next-dense": {"mlp_only_layers": [1], "attention_bias": True, "norm_topk_prob": False},
    "qwen3_5_text-one-tap": {"linear_conv_kernel_dim": 1, "linear_num_value_heads": 3},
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


def test_block_scaled_fp8_loads(ranks, reference, tmp_path):
    source, exact = reference("deepseek_v3").folder, {}

    def quantised(tensors):
        torch.manual_seed(0)
        tensors["model.layers.3.eh_proj.weight"] = torch.randn(6, 7)  # which is only carried
        exact.update(tensors)
        for name in [name for name in tensors if "_proj" in name]:
            x = tensors[name] = tensors[name].to(torch.float8_e4m3fn)
            scales = torch.rand(-(-x.shape[0] // 4), -(-x.shape[1] // 5)) + 0.5
            tensors[f"{name}_scale_inv"] = scales
            exact[name] = x.float() * scales.kron(torch.ones(4, 5))[: x.shape[0], : x.shape[1]]
        return tensors

    fp8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [4, 5]}}
    stored = changed(source, tmp_path / "fp8", fp8 | {"num_nextn_predict_layers": 1}, quantised)
    plain = changed(source, tmp_path / "plain", {"num_nextn_predict_layers": 1}, lambda _: exact)
    oracle.assert_same(ranks(SPLIT, loaded, stored)[0][0], ranks(SPLIT, loaded, plain)[0][0], 0)
    model = models.from_pretrained(stored)
    assert "fp8" in " ".join(model._notes())
    model.export(model.load(*ONE), tmp_path / "export")
    exported = load_file(tmp_path / "export/model.safetensors")
    torch.testing.assert_close(exported, exact, rtol=0, atol=0)
    changed(source, stored, {}, quantised)
    with pytest.raises(fp.InputError, match="quantization_config"):
        models.from_pretrained(stored).load(fp.Spec(mesh={"a": 1}), fp.Mesh({"a": 1}))


def test_fp8_with_one_scale_for_a_matrix_loads(reference, tmp_path):
    source, exact = reference("ministral3").folder, {}

    def quantised(tensors):
        exact.update(tensors)
        for i, name in enumerate([name for name in tensors if "_proj" in name]):
            x = tensors[name] = tensors[name].to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"], exact[name] = torch.tensor(i + 1.0), x.float() * (i + 1)
            tensors[name.replace("weight", "activation_scale")] = torch.tensor(2.0)
        return tensors

    fp8 = {"quant_method": "fp8", "weight_block_size": None, "activation_scheme": "static"}
    stored = changed(source, tmp_path / "fp8", {"quantization_config": fp8}, quantised)
    plain = changed(source, tmp_path / "plain", {}, lambda _: exact)
    oracle.assert_same(*(wholes(models.from_pretrained(x).load(*ONE)) for x in (stored, plain)), 0)


def test_minimaxs_own_key_for_rope_is_honoured_and_exported_for_transformers(
    ranks, reference, tmp_path
):
    import transformers

    source, keys = reference("minimax_m2"), {"partial_rotary_factor": None, "rotary_dim": 4}
    theirs = changed(source.folder, tmp_path / "own", keys | {"rope_parameters": None}, dict)
    check(ranks, SPECS["1-single"], oracle.Reference(source.model, theirs), oracle.rows(3), 1)
    (model := models.from_pretrained(theirs)).export(model.load(*ONE), tmp_path / "new")
    exported = transformers.AutoConfig.from_pretrained(tmp_path / "new")
    assert exported.rope_parameters == source.model.config.rope_parameters


def test_mxfp4_is_read_as_transformers_reads_it(ranks, reference, tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    source, exact = reference("gpt_oss", hidden_size=96, intermediate_size=64).folder, {}

    def quantised(tensors):
        torch.manual_seed(0)
        exact.update(tensors)
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(name).shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(120, 130, blocks.shape[:3], dtype=torch.uint8)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            exact[name] = convert_moe_packed_tensors(blocks, scales)
        return tensors

    mxfp4 = {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": []}}
    stored = changed(source, tmp_path / "mxfp4", mxfp4, quantised)
    plain = changed(source, tmp_path / "plain", {}, lambda _: exact)
    spec = {"mesh": {"a": 2, "b": 3}, "split": {"experts": "a", "expert_mlp": "b"}}
    oracle.assert_same(ranks(spec, loaded, stored)[0][0], ranks(spec, loaded, plain)[0][0], 0)


@pytest.mark.parametrize(
    "name", ["qwen3_next-dense", "gemma4_text-sharing", "gemma4_text-sparse", "gpt_oss"]
)
@pytest.mark.parametrize("spec", ["8-three-ways", "4-1f1b-all_to_all"])
@pytest.mark.slow
def test_the_newer_layers_take_split_positions_and_pipelines(ranks, reference, spec, name):
    model = reference(name.partition("-")[0], **OPTIONS.get(name, {}))
    check(ranks, CASES[spec], model, oracle.rows(3, 13, packed=True), micro_batches=2)


def test_the_delta_rule_goes_on_from_chunk_to_chunk(ranks, reference):
    ids, labels, positions = oracle.rows(3, 150, packed=True)
    positions[0] = torch.cat([torch.arange(n) for n in (64, 1, 70, 15)])
    check(ranks, SPECS["1-single"], reference("qwen3_5_text"), (ids, labels, positions), 1)


@pytest.mark.parametrize("family", ["gpt2", "deepseek_v2", "deepseek_v3", *RECENT])
def test_transformers_opens_an_export_and_gives_our_logits(reference, tmp_path, family):
    import transformers

    spec, mesh, arrays = fp.Spec(mesh={"a": 1}), fp.Mesh({"a": 1}), oracle.rows(2)
    model, params, batch = jobs.prepare(spec, mesh, reference(family).folder, arrays)
    params = fp.tree_map(lambda x: x + 0.1 * x.sin(), params)
    model.export(params, tmp_path)
    with oracle.float64(), torch.no_grad():
        theirs = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path, experts_implementation="eager"
        )(arrays[0])
    oracle.assert_same({"logits": model.logits(params, batch)}, {"logits": theirs.logits})


@pytest.mark.slow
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
