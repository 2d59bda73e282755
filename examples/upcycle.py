"""A dense model as the start of an MoE, with a copy of each MLP for every expert.

torchrun --nproc-per-node 4 examples/upcycle.py examples/specs/expert_parallel.yaml
Set MODEL to a Llama of yours. For `train`, set `model = upcycled(...)` in a file.
"""

import os
import sys
import tempfile
from pydoc_data.topics import topics

import torch

import fn_parallel as fp
from fn_parallel import models, optim, tools


def upcycled(dense: models.Model, experts: int = 4, top_k: int = 2) -> models.Model:
    """A token's weights add up to 1, so with any router it computes what the dense one does."""

    def path_there(path: str) -> str | None:
        return None if path.endswith(".router") else path.replace(".moe.experts.", ".mlp.")

    sparse = {"model_type": "mixtral", "num_local_experts": experts, "num_experts_per_tok": top_k}
    defaults = {"rope_theta": 10_000.0, "rms_norm_eps": 1e-6}  # Llama's, where Mixtral's differ
    return models.from_config({**defaults, **dense.hf_config, **sparse}).starting_from(
        dense, path_there
    )


def main(spec: fp.Spec, mesh: fp.Mesh, name: str) -> None:
    dense = models.from_pretrained(name)
    job = tools.Job(upcycled(dense), optim.adamw(3e-3))
    ids = torch.tensor(list(" ".join(topics.values()).encode())[: 8 * 32]).view(8, 32)
    batch, state, step = fp.data.batch(ids, spec, mesh), job.start(spec, mesh), fp.jit(job.step)
    before, _ = fp.evaluate(dense.loss)(dense.load(spec, mesh), batch)
    if mesh.rank == 0:
        print(f"dense: loss {before:.4f}")
    for number in range(1, 9):
        state, outcome = step(state, batch)
        if mesh.rank == 0:
            print(f"step {number}: loss {outcome.loss:.4f}")


if __name__ == "__main__":
    spec = fp.Spec.load(sys.argv[1])
    with fp.Mesh.open(spec.mesh) as mesh, tempfile.TemporaryDirectory() as folder:
        if "MODEL" not in os.environ:  # each rank makes the same tiny one
            sizes = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 64}
            sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
            tiny = models.from_config({"model_type": "llama", **sizes})
            tiny.export(tiny.load(fp.Spec(mesh={"one": 1}), fp.Mesh({"one": 1})), folder)
        main(spec, mesh, os.environ.get("MODEL", folder))
