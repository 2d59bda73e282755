"""An ordinary nn.Module under ZeRO-3, with its blocks gathered one at a time.

torchrun --nproc-per-node 4 examples/own_module.py examples/specs/zero3.yaml

The file is also a model for the commands: fn-parallel train model=examples/own_module.py ...
"""

import sys
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn

import fn_parallel as fp
from fn_parallel import models, optim, tools


class Language(nn.Module):
    """From token ids to logits, which is what the default loss expects."""

    def __init__(self, vocab: int = 256, hidden: int = 32) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(vocab, hidden), nn.Linear(hidden, vocab, bias=False)
        self.embed.weight = self.head.weight  # one leaf
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(hidden, 4, 64, dropout=0.0, batch_first=True)
            for _ in range(2)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        x, length = self.embed(tokens), tokens.shape[1]
        later = torch.ones(length, length, dtype=torch.bool, device=x.device).triu(1)
        for layer in self.layers:
            x = layer(x, later, is_causal=True)
        return self.head(x)


torch.manual_seed(0)  # every rank must build the same weights
model = models.from_module(Language())

if __name__ == "__main__":
    spec, job = fp.Spec.load(sys.argv[1]), tools.Job(model, optim.adamw(1e-2))
    rows = torch.tensor(list(" ".join(topics.values()).encode())[: 2**16]).view(-1, 64)
    with fp.Mesh.open(spec.mesh) as mesh:
        state, step = job.start(spec, mesh), fp.jit(job.step)
        for _, batch in zip(range(10), fp.data.batches(rows, spec, mesh, 16, seed=0), strict=False):
            state, outcome = step(state, batch)
            if mesh.rank == 0:
                print(f"step {state.step}: loss {outcome.loss:.4f}")
