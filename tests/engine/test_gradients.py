"""Every spec gives one device's numbers: float64 against transformers, leaf by leaf."""

from fnmatch import fnmatch

import pytest

from tests import jobs, oracle

TENSOR = {"heads": "b", "mlp": "b", "vocab": "b", "expert_mlp": "b"}
TWO, FOUR, EIGHT = {"a": 2}, {"a": 2, "b": 2}, {"a": 2, "b": 2, "c": 2}
SPECS = {
    "1-single": {"mesh": {"a": 1}},
    "3-zero2": {"mesh": {"a": 3}, "batch": "a", "zero": {"stage": 2}},
    "4-data": {"mesh": FOUR, "batch": ["a", "b"]},
    "4-zero3-over-some": {"mesh": FOUR, "batch": ["a", "b"], "zero": {"stage": 3, "over": ["b"]}},
    "4-experts-zero1": {
        "mesh": FOUR,
        "batch": ["a", "b"],
        "split": {"experts": "b"},
        "zero": {"stage": 1},
    },
    "4-experts-empty-rank": {"mesh": FOUR, "batch": ["a", "b"], "split": {"experts": ["a", "b"]}},
    "4-tensor-zero3": {"mesh": FOUR, "batch": "a", "split": TENSOR, "zero": {"stage": 3}},
    "4-tensor-on-both": {"mesh": FOUR, "split": dict.fromkeys(TENSOR, ("a", "b"))},
    "4-experts-on-rows-and-heads": {
        "mesh": FOUR,
        "batch": "a",
        "split": {"experts": ["a", "b"], "heads": "b"},
    },
    "4-unnamed-axis": {"mesh": FOUR, "batch": "b", "zero": {"stage": 2}},
    "4-tensor-on-row-axis": {"mesh": FOUR, "batch": ["a", "b"], "split": TENSOR},
    "4-rules": {
        "mesh": FOUR,
        "batch": "a",
        "split": TENSOR,
        "leaves": {
            "layers.0.attn.o": {"split": {}, "replicated": ["a", "b"]},
            "layers.1.*": {"split": {"experts": "a", "heads": "b"}},
            "embed": {"split": {}},
        },
    },
    "8-everything": {
        "mesh": EIGHT,
        "batch": ["a", "c"],
        "split": TENSOR | {"experts": "c"},
        "zero": {"stage": 3},
    },
    "8-more-ranks-than-rows": {
        "mesh": {"a": 2, "c": 4},
        "batch": ["a", "c"],
        "split": {"experts": "c"},
        "zero": {"stage": 2},
    },
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
CONFIGS = {
    "tied": ("llama", {"tie_word_embeddings": True, "pad_token_id": 3}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "nine-heads": (
        "llama",
        {"hidden_size": 18, "num_attention_heads": 9, "num_key_value_heads": 3},
    ),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0}}),
    "llama3": ("llama", {"rope_parameters": LLAMA3 | {"rope_theta": 50.0}}),
    "yarn": ("llama", {"rope_parameters": YARN | {"rope_theta": 50.0, "beta_fast": 4}}),
    "yarn-mscale": (
        "qwen3",
        {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.3, "truncate": False}},
    ),
    "dense-first": ("qwen3_moe", {"mlp_only_layers": [0], "norm_topk_prob": True}),
    "sparse-step": ("qwen3_moe", {"num_hidden_layers": 3, "decoder_sparse_step": 2}),
}


def check(ranks, spec, model, arrays, micro_batches):
    loss, grads = model.gradients(arrays)
    for got in ranks(spec, jobs.gradients, model.folder, arrays, micro_batches):
        oracle.assert_same(got["grads"], grads)
        oracle.assert_same({"loss": got["loss"]}, {"loss": loss})
        oracle.assert_same(got["norms"], {p: oracle.norm(grads, p) for p in got["norms"]})
        for load in got["aux"].get("expert_load", []):
            config = model.model.config
            top_k = getattr(config, "top_k_experts", None) or config.num_experts_per_tok
            assert load.sum() == arrays[0].numel() * top_k


@pytest.mark.parametrize("family", ["llama", "qwen3", "mixtral", "qwen3_moe"])
@pytest.mark.parametrize("spec", SPECS)
def test_gradients_match_transformers(ranks, reference, spec, family):
    check(ranks, SPECS[spec], reference(family), oracle.rows(7), micro_batches=2)


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.slow
def test_config_options_match_transformers(ranks, reference, name):
    family, config = CONFIGS[name]
    arrays = oracle.rows(3, packed=True)
    check(ranks, SPECS["4-tensor-zero3"], reference(family, **config), arrays, micro_batches=1)


@pytest.mark.parametrize("trainable", ["layers.1.moe.experts.down", "layers.*.attn.k", "head"])
@pytest.mark.parametrize("spec", ["4-experts-empty-rank", "4-tensor-on-both", "4-tensor-zero3"])
def test_frozen_leaves_get_zero_and_stay_out_of_the_norm(ranks, reference, spec, trainable):

    model, arrays = reference("qwen3_moe"), oracle.rows(3)
    grads = {p: x * fnmatch(p, trainable) for p, x in model.gradients(arrays)[1].items()}
    for got in ranks(SPECS[spec], jobs.gradients, model.folder, arrays, 2, "fp64", trainable):
        oracle.assert_same(got["grads"], grads)
        assert abs(got["norms"][2] - oracle.norm(grads)) < 1e-10
