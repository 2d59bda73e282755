"""Preference tuning (DPO) as an objective of your own. `train` has it too, as `{name: dpo}`.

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
from fn_parallel import models, optim, tools

BETA, PROMPT = 0.1, 8
spec, model = fp.Spec.load(sys.argv[1]), models.from_pretrained(Path(__file__).parent / "tiny-moe")

# The preferred answer goes on with the text, and the rejected one has it backwards.
chosen = torch.tensor(list(" ".join(topics.values()).encode())[: 8 * 4 * 32]).view(8, 4, 32)
rejected = torch.cat([chosen[..., :PROMPT], chosen[..., PROMPT:].flip(-1)], -1)


def dpo(log_probs_BS: Tensor, batch: fp.Batch) -> tuple[Tensor, int, Any]:
    """A pair is a group of two rows, so no rank and no micro-batch has half of one."""
    gain_B = log_probs_BS.sum(1) - batch["at_the_start"]
    return -F.logsigmoid(BETA * (gain_B[0::2] - gain_B[1::2])).sum(), len(gain_B) // 2, None


job = tools.Job(model.with_objective(dpo), optim.adamw(3e-3), micro_batches=2)
step = fp.jit(job.step)

with fp.Mesh.open(spec.mesh) as mesh:
    state, start = job.start(spec, mesh), model.load(spec, mesh)
    for number, ids in enumerate(torch.stack([chosen, rejected], 2).flatten(1, 2), 1):
        labels = ids.masked_fill(torch.arange(ids.shape[1]) < PROMPT, -100)
        plain = fp.data.batch(ids, spec, mesh, labels)
        start_B = fp.all_gather(model.log_probs(start, plain).sum(1), plain.axes, size=len(ids))
        batch = fp.data.batch(ids, spec, mesh, labels, arrays={"at_the_start": start_B}, group=2)
        state, outcome = step(state, batch)
        if mesh.rank == 0:
            print(f"step {number}: loss {outcome.loss:.4f}")
