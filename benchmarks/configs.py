"""The models of the benchmarks, as Hugging Face configs."""

from typing import Any

INIT_STD = 0.02  # of matrices; the weights of norms are ones

LLAMA_1B: dict[str, Any] = {  # Llama-3.2-1B
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "intermediate_size": 8192,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "rope_theta": 500_000.0,
    "max_position_embeddings": 8192,
    "initializer_range": INIT_STD,
    "tie_word_embeddings": True,
}

LLAMA_8B = LLAMA_1B | {  # Llama-3-8B
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "head_dim": 128,
    "intermediate_size": 14_336,
    "tie_word_embeddings": False,
}

QWEN3_SMALL = LLAMA_1B | {  # Qwen3-0.6B
    "model_type": "qwen3",
    "vocab_size": 151_936,
    "hidden_size": 1024,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "head_dim": 128,
    "intermediate_size": 3072,
}

QWEN3_MOE: dict[str, Any] = {  # Qwen3-30B-A3B
    "model_type": "qwen3_moe",
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "router_aux_loss_coef": 0.0,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 1_000_000.0,
    "max_position_embeddings": 4096,
    "initializer_range": INIT_STD,
    "tie_word_embeddings": False,
}

# Cut to fit one card: 2.63B parameters.
CUT_MOE = QWEN3_MOE | {"vocab_size": 32_768, "num_hidden_layers": 4}

SMALL_MOE = CUT_MOE | {
    "vocab_size": 4096,
    "hidden_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "intermediate_size": 512,
    "moe_intermediate_size": 128,
    "num_experts": 16,
    "num_experts_per_tok": 4,
}

CUT_LATENT: dict[str, Any] = {  # DeepSeek-V2-Lite, with 5 layers and a smaller vocabulary
    "model_type": "deepseek_v2",
    "vocab_size": 32_768,
    "hidden_size": 2048,
    "num_hidden_layers": 5,
    "first_k_dense_replace": 1,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": None,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "intermediate_size": 10_944,
    "moe_intermediate_size": 1408,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "num_experts_per_tok": 6,
    "topk_method": "greedy",
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.0,
    "max_position_embeddings": 4096,
    "initializer_range": INIT_STD,
    "tie_word_embeddings": False,
}

CUT_GPT_OSS: dict[str, Any] = {  # gpt-oss-20b, with 2 layers and a smaller vocabulary
    "model_type": "gpt_oss",
    "vocab_size": 32_768,
    "hidden_size": 2880,
    "num_hidden_layers": 2,
    "num_attention_heads": 64,
    "num_local_experts": 32,
}

CUT_HYBRID: dict[
    str, Any
] = {  # Qwen3.5-35B-A3B, with 4 layers, half its experts, and that vocabulary
    "model_type": "qwen3_5_moe_text",
    "vocab_size": 32_768,
    "hidden_size": 2048,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "num_experts": 128,
}

CUT_ERNIE: dict[str, Any] = {  # ERNIE-4.5-21B-A3B, with 3 layers and that vocabulary
    "model_type": "ernie4_5_moe",
    "vocab_size": 32_768,
    "num_hidden_layers": 3,
    "tie_word_embeddings": False,  # the benchmark's large embeddings would make absurd logits
}
