"""The work that every trainer is given, and the contract of a trainer.

A trainer is a module with `build(workload: Workload, rows: int) -> Step`, where `rows` is the
number of rows in a micro-batch. A step is forward and backward with nothing recomputed and no
auxiliary loss, then clipping and AdamW.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, Self

if TYPE_CHECKING:  # the process that only starts the others does not wait for torch to load
    from torch import Tensor

# Host int64 tokens [batch, seq_len + 1] -> (mean loss, gradient norm before clipping), unsynced.
Step = Callable[["Tensor"], tuple["Tensor", "Tensor"]]

TRAINERS = {
    "fn-parallel": "benchmarks.ours",
    "transformers": "benchmarks.peer_transformers",
    "torchtitan": "benchmarks.peer_torchtitan",
}

LEARNING_RATE = 1e-6  # tiny, or steps on random tokens would skew the routing as they are timed
BETAS = (0.9, 0.95)
EPS = 1e-8
WEIGHT_DECAY = 0.01
CLIP_NORM = 1.0
INIT_STD = 0.02  # of matrices; the weights of norms are ones


@dataclass(frozen=True)
class Workload:
    config: dict[str, Any]  # a Hugging Face config.json
    seq_len: int
    batch: int  # rows in a step
    rows: int  # rows in the workload's own micro-batch
    larger_rows: tuple[int, ...] = ()  # other micro-batches that every trainer may try
    device: Literal["cuda", "cpu"] = "cuda"
    precision: Literal["bf16", "fp32"] = "bf16"  # bf16 keeps masters, sums and moments in fp32
    trainers: tuple[str, ...] = tuple(TRAINERS)

    @property
    def layers(self) -> int:
        return int(self.config["num_hidden_layers"])

    @property
    def is_moe(self) -> bool:
        return "num_experts" in self.config

    @property
    def tokens(self) -> int:
        """Tokens predicted in a step."""
        return self.batch * self.seq_len

    @property
    def embedding_std(self) -> float:
        # Beside small embeddings attention's output makes all tokens alike to the router.
        return 1.0 if self.is_moe else INIT_STD

    @property
    def matrix_params(self) -> int:
        """Parameters outside the norms."""
        c = self.config
        lookup = 0 if c["tie_word_embeddings"] else c["vocab_size"] * c["hidden_size"]
        return self._matmul_params(mlps=c.get("num_experts", 1)) + int(lookup)

    @property
    def flops_per_token(self) -> int:
        """Forward and backward, counting only the causal half of attention."""
        c = self.config
        attention = self.layers * self.seq_len * c["num_attention_heads"] * c["head_dim"]
        return 6 * (self._matmul_params(mlps=c.get("num_experts_per_tok", 1)) + int(attention))

    def with_layers(self, layers: int) -> Self:
        return replace(self, config=self.config | {"num_hidden_layers": layers})

    def _matmul_params(self, mlps: int) -> int:
        c = self.config
        attention = 2 * (c["num_attention_heads"] + c["num_key_value_heads"]) * c["head_dim"]
        mlp = 3 * c["moe_intermediate_size" if self.is_moe else "intermediate_size"]
        layer = attention + c.get("num_experts", 0) + mlps * mlp
        return int(c["hidden_size"] * (self.layers * layer + c["vocab_size"]))


# Qwen3-30B-A3B, with the depth and the vocabulary cut to fit one card: 2.63B parameters.
_QWEN3_MOE = {
    "model_type": "qwen3_moe",
    "vocab_size": 32_768,
    "hidden_size": 2048,
    "num_hidden_layers": 4,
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

# Llama-3.2-1B: 1.24B parameters.
_LLAMA = {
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
    "max_position_embeddings": 4096,
    "initializer_range": INIT_STD,
    "tie_word_embeddings": True,
}

_SMALL_MOE = _QWEN3_MOE | {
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

_NO_TORCHTITAN = ("fn-parallel", "transformers")  # it is built from its own published shapes

WORKLOADS = {
    "moe": Workload(_QWEN3_MOE, seq_len=4096, batch=16, rows=4, larger_rows=(8, 16)),
    "dense": Workload(_LLAMA, seq_len=4096, batch=16, rows=2, larger_rows=(4, 8)),
    # So little arithmetic that its first step shows how compile time grows with --layers.
    "small": Workload(_SMALL_MOE, seq_len=1024, batch=8, rows=4, trainers=_NO_TORCHTITAN),
    "cpu": Workload(
        _SMALL_MOE,
        seq_len=256,
        batch=4,
        rows=2,
        device="cpu",
        precision="fp32",
        trainers=_NO_TORCHTITAN,
    ),
}
