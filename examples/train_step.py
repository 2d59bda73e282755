"""A training step written by hand. It names no axis, and is the same under every spec.

torchrun --nproc-per-node 4 examples/train_step.py examples/specs/expert_parallel.yaml
"""

import sys
from pydoc_data.topics import topics

import torch

import fn_parallel as fp
from fn_parallel import models, optim

spec = fp.Spec.load(sys.argv[1])
# For real weights: models.from_pretrained("HuggingFaceTB/SmolLM2-135M"), and fp.data.read.
model = models.from_config(
    {
        "model_type": "mixtral",
        "vocab_size": 256,
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_local_experts": 4,
    }
)
tx = optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(1e-2))
text = torch.tensor(list(" ".join(topics.values()).encode()))
tokens = text[: len(text) // 64 * 64].view(-1, 64)


@fp.jit  # recorded once and replayed; the new state takes the old one's memory
def step(state: fp.State, batch: fp.Batch) -> tuple[fp.State, torch.Tensor]:
    key = fp.fold_in(state.key, state.step)
    (loss, _), grads = fp.value_and_grad(model.loss, micro_batches=2)(state.params, batch, key)
    updates, opt_state = tx.update(grads, state.opt_state, state.params)
    params = optim.apply_updates(state.params, updates)
    return fp.State(params, opt_state, state.step + 1, state.key), loss


with fp.Mesh.open(spec.mesh) as mesh:
    params = model.load(spec, mesh)
    state = fp.State(params, tx.init(params), step=0, key=fp.key(0))
    for batch in fp.data.batches(tokens, spec, mesh, rows=16, seed=0):
        state, loss = step(state, batch)
        if mesh.rank == 0:
            print(f"step {state.step}: loss {loss.item():.4f}")
        if state.step == 20:
            break
