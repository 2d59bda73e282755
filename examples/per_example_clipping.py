"""Training on the mean of the examples' gradients, each clipped on its own.

torchrun --nproc-per-node 4 examples/per_example_clipping.py examples/specs/expert_parallel.yaml
"""

import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor

import fn_parallel as fp
from fn_parallel import models, optim

LIMIT = 4.0
spec = fp.Spec.load(sys.argv[1])
model, tx = models.from_pretrained(Path(__file__).parent / "tiny-moe"), optim.adamw(1e-2)
steps = torch.tensor(list(" ".join(topics.values()).encode())[: 8 * 4 * 32]).view(8, 4, 32)

with fp.Mesh.open(spec.mesh) as mesh:

    def clipped(params: Any, row: Tensor) -> tuple[Tensor, Tensor, Any]:
        """One example is a batch of one row, for the whole mesh."""
        batch = fp.data.batch(row[None], spec, mesh)
        (loss, _), grads = fp.value_and_grad(model.loss)(params, batch)
        norm = fp.global_norm(grads)
        return loss, norm, fp.tree_map(lambda x: x * (LIMIT / norm).clamp(max=1), grads)

    @fp.jit
    def step(state: Any, rows: Tensor) -> tuple[Any, Tensor, Tensor]:
        params, opt_state = state
        losses, norms, each = torch.vmap(clipped, in_dims=(None, 0))(params, rows)
        updates, opt_state = tx.update(fp.tree_map(lambda x: x.mean(0), each), opt_state, params)
        return (optim.apply_updates(params, updates), opt_state), losses.mean(), norms

    params = model.load(spec, mesh)
    state = params, tx.init(params)
    for number, rows in enumerate(steps, 1):
        state, loss, norms = step(state, rows)
        if mesh.rank == 0:
            print(f"step {number}: loss {loss:.4f}, {(norms > LIMIT).sum()} examples clipped")
