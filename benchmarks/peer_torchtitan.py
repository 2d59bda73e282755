"""torchtitan 0.4.0's models and loss, in the fastest settings found for one H100."""

from benchmarks import titan_compat  # noqa: F401

# isort: split
from itertools import cycle, islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchtitan.components.loss import ChunkedLossWrapper
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.distributed.local_compile import apply_local_compile
from torchtitan.models import llama3, qwen3
from torchtitan_recipes.overrides.fused_swiglu import FusedSwiGLU

from benchmarks import peer_training
from benchmarks.workloads import Step, Workload

FLAVORS = {"llama": (llama3, "1B"), "qwen3_moe": (qwen3, "30B-A3B")}


def build(workload: Workload, rows: int) -> Step:
    config = _model_config(workload)
    with torch.device(workload.device):
        model = config.build()
    for norm in (p for p in model.parameters() if p.ndim == 1):
        nn.init.ones_(norm)
    peer_training.set_weights(model, model.tok_embeddings.weight, workload)

    apply_local_compile(config.local_compile_regions)
    for block in model.layers.values():
        block.attention.inner_attention = CausalRows(workload.seq_len)
        if workload.is_moe:  # whole dense blocks are no faster than torchtitan's own regions
            for linear in _accumulating_linears(block):
                linear.inplace_wgrad_accum = False  # torch.compile cannot trace it
            block.compile(fullgraph=True)
    for linear in _accumulating_linears(model):
        linear.weight.grad_dtype = torch.float32  # the matmul then adds into an fp32 sum

    # One chunk is fastest. From 2^31 logits on, torchtitan's default of 8 leaves room to fit.
    logits = rows * workload.seq_len * workload.config["vocab_size"]
    head_loss = ChunkedLossWrapper.Config(num_chunks=1 if logits < 2**31 else 8).build()
    head_loss.set_lm_head(model.lm_head)
    model._skip_lm_head = True
    positions_N = torch.arange(workload.seq_len, device=workload.device).repeat(rows)

    def loss(inputs_BT: Tensor, labels_BT: Tensor) -> Tensor:
        x_ND = model(inputs_BT.flatten(), positions_N)
        share: Tensor = head_loss(x_ND, labels_BT.flatten(), workload.tokens)[0]
        return share

    return peer_training.make_step(model, loss, workload, rows)


class CausalRows(nn.Module):
    """SDPA on torchtitan's flat tokens. Its own choice, FlashAttention-3, is not in torch 2.11."""

    def __init__(self, seq_len: int) -> None:
        super().__init__()
        self.seq_len = seq_len

    def forward(self, q_NHK: Tensor, k_NHK: Tensor, v_NHK: Tensor, **unused: Any) -> Tensor:
        q_BHTK, k_BHTK, v_BHTK = self._rows(q_NHK), self._rows(k_NHK), self._rows(v_NHK)
        y_BHTK = F.scaled_dot_product_attention(
            q_BHTK, k_BHTK, v_BHTK, is_causal=True, enable_gqa=True
        )
        return y_BHTK.transpose(1, 2).flatten(0, 1)

    def _rows(self, x_NHK: Tensor) -> Tensor:
        return x_NHK.unflatten(0, (-1, self.seq_len)).transpose(1, 2)


def _model_config(workload: Workload) -> Any:
    """torchtitan's own description of the model, at the workload's depth and vocabulary."""
    family, flavor = FLAVORS[workload.config["model_type"]]
    config = family.build_model_config(
        flavor, parallelism=ParallelismConfig(), seq_len=workload.seq_len, attn_backend="flex"
    )
    vocab = workload.config["vocab_size"]
    config.vocab_size = config.tok_embeddings.num_embeddings = config.lm_head.out_features = vocab
    config.layers = list(islice(cycle(config.layers), workload.layers))
    # Its Triton SwiGLU: the default is slow under torch 2.11's Inductor.
    for layer in config.layers:
        if workload.is_moe:
            layer.feed_forward.router.aux_loss = None
            layer.feed_forward.routed_experts.activation_fn = FusedSwiGLU.Config()
        else:
            layer.feed_forward.activation_fn = FusedSwiGLU.Config()
    return config


def _accumulating_linears(root: nn.Module) -> list[Any]:
    """The layers that add each weight gradient to its running sum inside the matmul."""
    return [m for m in root.modules() if getattr(m, "inplace_wgrad_accum", False)]
