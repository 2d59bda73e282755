"""Preference tuning (DPO), with the frozen reference model on its own mesh over the same ranks.

torchrun --nproc-per-node 4 examples/dpo.py examples/specs/expert_parallel.yaml
"""

import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fn_parallel as fp
from fn_parallel import models, optim

BETA, PROMPT = 0.1, 8
spec = fp.Spec.load(sys.argv[1])
frozen_spec = fp.Spec(mesh={"tp": "auto"}, split={"heads": "tp", "expert_mlp": "tp", "vocab": "tp"})
model, tx = models.from_pretrained(Path(__file__).parent / "tiny-moe"), optim.adamw(3e-3)

# The preferred answer goes on with the text, and the rejected one has it backwards.
chosen = torch.tensor(list(" ".join(topics.values()).encode())[: 8 * 4 * 32]).view(8, 4, 32)
rejected = torch.cat([chosen[..., :PROMPT], chosen[..., PROMPT:].flip(-1)], -1)


def log_likelihoods(params: Any, batch: fp.Batch) -> Tensor:
    """Of each row's answer, on every rank."""
    return fp.all_gather(model.log_probs(params, batch).sum(1), batch.axes, size=len(batch))


def loss(params: Any, batch: fp.Batch, reference_B: Tensor) -> tuple[Tensor, int, None]:
    """Every rank returns all the pairs. That cancels between the sum and the count."""
    better, worse = (log_likelihoods(params, batch) - reference_B).chunk(2)
    return -F.logsigmoid(BETA * (better - worse)).sum(), len(better), None


@fp.jit
def step(state: Any, frozen: Any, batch: fp.Batch, frozen_batch: fp.Batch) -> tuple[Any, Tensor]:
    params, opt_state = state
    (mean, _), grads = fp.value_and_grad(loss)(params, batch, log_likelihoods(frozen, frozen_batch))
    updates, opt_state = tx.update(grads, opt_state, params)
    return (optim.apply_updates(params, updates), opt_state), mean


with fp.Mesh.open(spec.mesh) as mesh, fp.Mesh.open(frozen_spec.mesh) as frozen_mesh:
    params, frozen = model.load(spec, mesh), model.load(frozen_spec, frozen_mesh)
    state = params, tx.init(params)
    for number, ids in enumerate(torch.cat([chosen, rejected], 1), 1):
        labels = ids.masked_fill(torch.arange(ids.shape[1]) < PROMPT, -100)
        frozen_batch = fp.data.batch(ids, frozen_spec, frozen_mesh, labels)
        state, mean = step(state, frozen, fp.data.batch(ids, spec, mesh, labels), frozen_batch)
        if mesh.rank == 0:
            print(f"step {number}: loss {mean:.4f}")
