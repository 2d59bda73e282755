"""Attention with an added gate on each head. It starts open, so the model starts as it was.

MODEL=Qwen/Qwen3-0.6B fn-parallel train model=examples/gated_attention.py data.path=...
torchrun --nproc-per-node 8 examples/gated_attention.py examples/specs/everything.yaml
"""

import os
import sys
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor

import fn_parallel as fp
from fn_parallel import models, optim, tools
from fn_parallel.models import layers


@dataclass(frozen=True)
class GatedAttention:
    old: layers.Attention

    @property
    def params(self) -> dict[str, fp.Param]:
        # A row for each head, so a spec splits it with the heads.
        gate = fp.Param((fp.Dim("heads", self.old.heads), self.old.width), 0.0)
        return self.old.params | {"gate": gate}

    def __call__(self, p: Any, x_TD: Tensor, at: layers.Context) -> tuple[Tensor, None]:
        x_BSD = self.old.rows(p, x_TD, at)
        y_BSHK = self.old.attend(p, *self.old.project(p, x_BSD, at), at)
        gate_BSH = 2 * fp.ops.linear(x_BSD, p["gate"]).sigmoid()
        return self.old.output(p, y_BSHK * gate_BSH[..., None], at), None


source = models.from_pretrained(os.environ.get("MODEL", Path(__file__).parent / "tiny-moe"))
model = source.replace("layers.*.attn", GatedAttention)

if __name__ == "__main__":
    spec, job = fp.Spec.load(sys.argv[1]), tools.Job(model, optim.adamw(1e-2))
    text, step = torch.tensor(list(" ".join(topics.values()).encode())), fp.jit(job.step)
    with fp.Mesh.open(spec.mesh) as mesh:
        state = job.start(spec, mesh)
        for rows in text[: 10 * 8 * 64].view(10, 8, 64):
            state, outcome = step(state, fp.data.batch(rows, spec, mesh))
            if mesh.rank == 0:
                print(f"step {state.step}: loss {outcome.loss.item():.4f}")
