"""A pretrained MoE with another router, which scores experts by cosine similarity.

MODEL=Qwen/Qwen3-30B-A3B fn-parallel train model=examples/other_router.py data.path=... --spec ...
torchrun --nproc-per-node 8 examples/other_router.py examples/specs/everything.yaml
"""

import os
import sys
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fn_parallel as fp
from fn_parallel import models, optim, tools
from fn_parallel.models import layers


@dataclass(frozen=True)
class CosineRouter:
    old: layers.Router

    @property
    def params(self) -> dict[str, fp.Param]:
        # "router" keeps its path and shape, so it is read from the source. The rest is drawn.
        return self.old.params | {"sharpness": fp.Param((), 4.0, decay=False)}

    def __call__(self, p: Any, x_TD: Tensor, at: layers.Context) -> tuple[layers.Choices, None]:
        wide = torch.promote_types(x_TD.dtype, torch.float32)
        cosines_TE = F.normalize(x_TD.to(wide)) @ F.normalize(p["router"].local.to(wide)).mT
        logits_TE = p["sharpness"].local * cosines_TE
        experts_TK, weights_TK = fp.ops.route(logits_TE, self.old.top_k, normalize=True)
        return layers.Choices(experts_TK, weights_TK, logits_TE), None


source = models.from_pretrained(os.environ.get("MODEL", Path(__file__).parent / "tiny-moe"))
model = source.replace("layers.*.moe.router", CosineRouter)

if __name__ == "__main__":
    spec, job = fp.Spec.load(sys.argv[1]), tools.Job(model.balanced(0.01), optim.adamw(1e-2))
    text, step = torch.tensor(list(" ".join(topics.values()).encode())), fp.jit(job.step)
    with fp.Mesh.open(spec.mesh) as mesh:
        state = job.start(spec, mesh)
        for rows in text[: 10 * 8 * 64].view(10, 8, 64):
            state, outcome = step(state, fp.data.batch(rows, spec, mesh))
            if mesh.rank == 0:
                print(f"step {state.step}: loss {outcome.loss.item():.4f}")
