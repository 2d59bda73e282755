"""A model of your own, with a router that picks experts by cosine similarity.

torchrun --nproc-per-node 4 examples/custom_router.py examples/specs/expert_parallel.yaml

The file is also a model for the commands: fn-parallel train model=examples/custom_router.py ...
"""

import sys
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fn_parallel as fp
from fn_parallel import models, optim, tools

VOCAB, HIDDEN, EXPERTS, WIDTH = 256, 32, fp.Dim("experts", 6), fp.Dim("expert_mlp", 32)


def matrix(*shape: int | fp.Dim) -> fp.Param:
    return fp.Param(shape, lambda key, positions: 0.1 * fp.normal(key, positions))


LAYER = {
    "router": matrix(EXPERTS.size, HIDDEN),  # a plain size, so every rank has all of it
    "gate": matrix(EXPERTS, WIDTH, HIDDEN),
    "up": matrix(EXPERTS, WIDTH, HIDDEN),
    "down": matrix(EXPERTS, HIDDEN, WIDTH),
}


def block(p: dict[str, fp.Sharded], x_TD: Tensor, token_axes: fp.Axes) -> tuple[Tensor, None]:
    wide = torch.promote_types(x_TD.dtype, torch.float32)
    cosines_TE = F.normalize(x_TD.to(wide)) @ F.normalize(p["router"].local.to(wide)).mT
    best_TK, chosen_TK = cosines_TE.topk(2)
    weights_TK = (4 * best_TK).softmax(1)
    # Taking each token to its experts' ranks and back is not the router's concern.
    experts = p["gate"], p["up"], p["down"]
    return x_TD + fp.ops.routed_experts(x_TD, chosen_TK, weights_TK, *experts, token_axes), None


def loss(params: Any, batch: fp.Batch, key: Tensor | None) -> tuple[Tensor, Tensor, None]:
    table, targets_T = fp.gather(params["embed"]), batch["targets"].flatten()
    x_TD = fp.ops.embedding(batch["tokens"].flatten(), table)
    x_TD, _ = fp.scan(block, params["layers"], x_TD, batch.axes)
    return fp.ops.cross_entropy(x_TD, table, targets_T), (targets_T != -100).sum(), None


described = {"embed": matrix(fp.Dim("vocab", VOCAB), HIDDEN), "layers": [LAYER] * 2}
model = models.from_function(described, loss, vocab=VOCAB)

if __name__ == "__main__":
    spec, job = fp.Spec.load(sys.argv[1]), tools.Job(model, optim.adamw(2e-2))
    rows = torch.tensor(list(" ".join(topics.values()).encode())[: 2**16]).view(-1, 64)
    with fp.Mesh.open(spec.mesh) as mesh:
        state = job.start(spec, mesh)
        for _, batch in zip(range(10), fp.data.batches(rows, spec, mesh, 16, seed=0), strict=False):
            state, outcome = job.step(state, batch)
            if mesh.rank == 0:
                print(f"step {state.step}: loss {outcome.loss:.4f}")
