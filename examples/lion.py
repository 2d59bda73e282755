"""An optimizer of your own: Lion for the blocks, and AdamW for the rest, in one fused pass.

torchrun --nproc-per-node 8 examples/lion.py examples/specs/everything.yaml
"""

import sys
from pydoc_data.topics import topics

import torch
from torch import Tensor

import fn_parallel as fp
from fn_parallel import models, optim, tools

rate = optim.schedule("cosine", 3e-3, warmup=2, decay_until=12)


def lion(
    grad: Tensor, weight: Tensor, slots: tuple[Tensor, ...], step: Tensor, decay: bool
) -> tuple[Tensor, tuple[Tensor]]:
    (mu,) = slots
    direction = mu.lerp(grad, 0.1).sign()
    return -rate(step) * (direction + 0.1 * decay * weight), (mu.lerp(grad, 0.01),)


by_leaf = optim.by_leaf({"layers.*": optim.leafwise(lion, ["mu"]), "*": optim.adamw(1e-2)})
sizes = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
counts = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 4}
model = models.from_config({"model_type": "mixtral"} | sizes | counts)
job = tools.Job(model, optim.chain(optim.clip_by_global_norm(1.0), by_leaf))
text = torch.tensor(list(" ".join(topics.values()).encode()))

spec, step = fp.Spec.load(sys.argv[1]), fp.jit(job.step)
with fp.Mesh.open(spec.mesh) as mesh:
    state = job.start(spec, mesh)
    for rows in text[: 12 * 8 * 64].view(12, 8, 64):
        state, outcome = step(state, fp.data.batch(rows, spec, mesh))
        if mesh.rank == 0:
            print(f"step {state.step}: loss {outcome.loss.item():.4f}")
