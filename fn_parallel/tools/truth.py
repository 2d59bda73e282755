"""The truth: a job's steps in float64 on one device, kept on disk."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

import fn_parallel as fp
from fn_parallel.core import transfers
from fn_parallel.tools.hard import Arrays, batch_of
from fn_parallel.tools.job import Job, Outcome
from fn_parallel.tools.near_ties import Recording

ALONE = fp.Spec(mesh={"one": 1})
Check = Callable[[Job, fp.State, fp.Batch, Outcome], Outcome]


def record(
    job: Job, steps: Sequence[Arrays], device: torch.device, folder: Path, other: Check | None
) -> None:
    """Write each step's loss, norm, gradient and routing, and the weights that it leads to.

    Weights are rounded to the job's masters, so that every run can start each step from the same.
    `other` replaces a step's outcome with that of another implementation.
    """
    master = torch.float64 if job.precision == "fp64" else torch.float32
    job, mesh = replace(job, precision="fp64"), fp.Mesh(ALONE.mesh, device=device)  # type: ignore[arg-type]

    def rounded(state: fp.State, first: bool) -> dict[str, Tensor]:
        named = fp.leaves(state.params).items()
        moving = {p: x.local for p, x in named if first or x.layout.trainable or x.layout.buffer}
        return {f"weight {p}": x.copy_(x.to(master)).to("cpu", master) for p, x in moving.items()}

    state = job.start(ALONE, mesh)
    save_file(rounded(state, first=True), folder / "0")
    for number, arrays in enumerate(steps, 1):
        batch = batch_of(arrays, ALONE, mesh)
        with Recording() as recording:
            after, outcome = job.step(state, batch)
        outcome, state = other(job, state, batch, outcome) if other else outcome, after
        found = {f"routes {kind}": rows for kind, rows in recording.routes().items()}
        found |= {"loss": outcome.loss.cpu(), "norm": outcome.norm.cpu()}
        for path, grad in fp.leaves(outcome.grads).items():
            if grad.layout.trainable:
                found[f"gradient {path}"] = grad.local.cpu().contiguous()
        save_file(found | rounded(state, first=False), folder / str(number))


@dataclass(frozen=True)
class Truth:
    """What `record` wrote. Only the mesh's first rank reads the folder."""

    folder: Path | None

    def names(self, step: int, kind: str) -> list[str]:
        return [name for name in self._open(step).keys() if name.startswith(kind)]  # noqa: SIM118

    def read(self, step: int, name: str) -> Tensor:
        return self._open(step).get_tensor(name).double()

    def weight(self, step: int, path: str) -> Tensor:
        """After a step. A frozen one is kept only once."""
        name = f"weight {path}"
        return self.read(step if name in self.names(step, name) else 0, name)

    def shared(self, step: int, kind: str, mesh: fp.Mesh) -> Iterator[tuple[str, Tensor]]:
        """The tensors of a kind, one at a time and on every rank."""
        names = self.names(step, kind) if mesh.rank == 0 else []
        shapes = {name: self._open(step).get_slice(name).get_shape() for name in names}
        for name, shape in mesh.exchange(shapes)[0].items():
            x = self.read(step, name) if mesh.rank == 0 else torch.empty(shape, dtype=torch.float64)
            x = x.to(mesh.device)
            x = transfers.broadcast(x, mesh.all, 0).wait() if mesh.size > 1 else x
            yield name.removeprefix(f"{kind} "), x

    def _open(self, step: int) -> Any:
        assert self.folder is not None
        return safe_open(self.folder / str(step), framework="pt")
