"""Any model of transformers, shrunk by the names of its config's keys."""

import copy
import re
from typing import Any

import transformers

VOCAB, WIDTH, HEADS, LAYERS, EXPERTS = 97, 32, 4, 4, 6
HEAD = WIDTH // HEADS
# The first pattern that matches a key sets its number.
SIZES = {
    r"(pad|bos|eos|sep|cls|decoder_start)_token_id": 2,
    r".*_token_(id|index)|vocab_offset": VOCAB - 1,
    r".*vocab.*": VOCAB,
    r"(n|num)(_hidden|_decoder|_encoder)?_layers?|(de|en)coder_layers|num_blocks|depth": LAYERS,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts": 2,
    r"(n|num|moe_num)(_routed|_local)?_experts": EXPERTS,
    r"n_groups?|topk_group|first_k_dense_replace|num_dense_layers|n_shared_experts": 1,
    r"qk_(nope|rope)_head_dim|rotary_dim": HEAD // 2,
    r".*(head_dim|headdim|head_size|d_head|dim_head|kv_channels)": HEAD,
    r"mamba_(n|num)_heads": 2 * HEADS,
    r".*(heads|n_head|num_query_groups)": HEADS,
    r"mamba_d_ssm|attention_hidden_size": 2 * WIDTH,
    r"hidden_size(_global)?|d_model|n_embd|emb(edding)?_(dim|size)|input_size|lru_width": WIDTH,
    r"(word_embed_proj|(in|out)put_embedding|out_hidden|backbone_hidden)_(dim|size)": WIDTH,
    r".*(intermediate|ffn|feed_forward|mlp)_?.*(size|dim|mlp)|dff|dim_ff|d_inner": 24,
    r".*(rank|d_state|state_size|embed_dim|per_layer_input|router_hidden_size|chunk_size)": 8,
    r"sliding_window(_size)?|window_size|attention_window_size|local_attention": 4,
    r"(original_)?max_position_embeddings|n_positions|n_ctx|max_seq_len|context_length": 64,
}
# What those rules get wrong.
LATENT = {"head_dim": HEAD // 2}
SPARSE = {"n_routed_experts": EXPERTS, "n_shared_experts": 1, "num_experts_per_tok": 2}
SHARED_BLOCKS = {
    "layers_block_type": ["linear_attention", "hybrid"] * 2,
    "n_mamba_heads": 2 * HEADS,
}
SHARED_BLOCKS |= {"attention_head_dim": 2 * HEAD, "hybrid_layer_ids": [1, 3]}
INDEXED = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": HEAD}
INDEXED |= {"indexer_budget": 4, "indexer_compress_ratio": 2}
GEMMA3N = {"activation_sparsity_pattern": [0.95, 0.95, 0.0, 0.0], "num_kv_shared_layers": 0}
OWN: dict[str, dict[str, Any]] = {
    **dict.fromkeys(["axk1", "deepseek_v3", "youtu"], LATENT),
    **{kind: {"head_dim": HEAD} for kind in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    **dict.fromkeys(["deepseek_v2", "dots1"], SPARSE),
    **dict.fromkeys(["zamba", "zamba2"], SHARED_BLOCKS),
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [1, 1, 2],
            }
        }
    },
    "dbrx": {"attn_config": {"clip_qkv": 8.0, "rope_theta": 1e4}},
    "gemma4": {
        "vision_config": {
            "hidden_size": WIDTH,
            "intermediate_size": 24,
            "num_hidden_layers": 1,
            "head_dim": HEAD,
            "position_embedding_size": 8,
        }
    },
    "gemma3n": {"text_config": GEMMA3N},
    "gemma3n_text": GEMMA3N,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    **{kind: {"layer_types": ["conv", "full_attention"] * 2} for kind in ("lfm2", "lfm2_moe")},
    "minimax_m3_vl_text": {"layer_types": ["full_attention", "minimax_m3_sparse"] * 2},
    "longcat_flash": LATENT | {"zero_expert_num": 2, "num_layers": 2},
    "mamba2": {"num_heads": 2 * HEADS},
    "mimo_v2_flash": {"head_dim": 12, "num_key_value_heads": 2},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp": {"text_config": INDEXED},
    "qwen4_exp_text": INDEXED,
    "reformer": {
        "axial_pos_embds_dim": [8, 24],
        "axial_pos_shape": [8, 8],
        "attn_layers": ["local"] * 2,
    },
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny(kind: str) -> Any:
    usual = transformers.CONFIG_MAPPING[kind]
    return usual(**_merged(_shrunk(usual().to_dict()), copy.deepcopy(OWN.get(kind, {}))))


def _merged(config: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    for key, x in own.items():
        is_inner = key.endswith("_config") and isinstance(config.get(key), dict) and x
        config[key] = _merged(config[key], x) if is_inner else x
    return config


def _shrunk(config: dict[str, Any]) -> dict[str, Any]:
    found = {}
    for key, x in config.items():
        size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, key)), None)
        if key in ("per_layer_config", "_name_or_path", "output_attentions", "attention_layers"):
            continue
        if isinstance(x, dict) and key.endswith("_config"):
            x = _shrunk(x)
        elif (
            isinstance(x, list)
            and key.endswith(("types", "type", "_per_layer", "layer_rope_theta", "no_rope_layers"))
            and key != "attention_types"
        ):
            x = _some_of_each(x)
        elif size and not isinstance(x, bool) and isinstance(x, int | list) and x:
            x = min(size, x) if "token" in key and isinstance(x, int) and "per" not in key else size
        elif isinstance(x, float) and re.search(r"drop|jitter|noise", key):
            x = 0.0
        found[key] = x
    found |= {"is_decoder": True} if "is_decoder" in found else {}
    return found | ({"is_encoder_decoder": False} if found.get("is_encoder_decoder") else {})


def _some_of_each(kinds: list[Any]) -> list[Any]:
    distinct = list(dict.fromkeys(kinds))
    return (distinct[:1] * LAYERS + distinct)[-LAYERS:] if kinds else kinds
