"""The top eigenvalue of a sharded MoE's Hessian, by Lanczos' iteration.

torchrun --nproc-per-node 4 examples/hessian.py examples/specs/expert_parallel.yaml
"""

import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch

import fn_parallel as fp
from fn_parallel import models

STEPS = 10
spec = fp.Spec.load(sys.argv[1])
model = models.from_pretrained(Path(__file__).parent / "tiny-moe")
rows = torch.tensor(list(" ".join(topics.values()).encode())[:256]).view(8, 32)


def mix(x: Any, y: Any, a: Any, b: Any) -> Any:
    return fp.tree_map(lambda x, y: a * x + b * y, x, y)


with fp.Mesh.open(spec.mesh) as mesh:
    params, batch = model.load(spec, mesh, "fp32"), fp.data.batch(rows, spec, mesh)
    vector = model.load(spec, mesh, "fp32", seed=1)  # random, and laid out like the weights

    def gradient(params: Any) -> Any:
        return fp.value_and_grad(model.loss)(params, batch)[1]

    # The Hessian, seen from the span of the vectors so far, is a small tridiagonal matrix.
    small, last, length = torch.zeros(STEPS + 1, STEPS + 1), vector, torch.tensor(0.0)
    vector = mix(vector, vector, 1 / fp.global_norm(vector), 0)
    for i in range(STEPS):
        product = torch.func.jvp(gradient, (params,), (vector,))[1]
        # The norm's slope along the product is that one's inner product with the unit vector.
        along = torch.func.jvp(fp.global_norm, (vector,), (product,))[1]
        rest = mix(mix(product, vector, 1, -along), last, 1, -length)
        length = fp.global_norm(rest)
        last, vector = vector, mix(rest, rest, 1 / length, 0)
        small[i, i], small[i + 1, i] = along, length
        if mesh.rank == 0:
            print(f"step {i + 1}: {torch.linalg.eigvalsh(small[: i + 1, : i + 1])[-1]:.4f}")
