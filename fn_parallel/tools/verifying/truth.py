"""The truth: a job's steps in float64 on one device, kept on disk."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

import fn_parallel as fp
from fn_parallel import _torch, optim
from fn_parallel.core import fast, nodes, transfers
from fn_parallel.models.precisions import PRECISIONS
from fn_parallel.tools.verifying.hard_batches import Arrays, batch_of
from fn_parallel.tools.verifying.near_ties import Recording
from fn_parallel.train.job import Job, Outcome

ALONE = fp.Spec(mesh={"one": 1})
Check = Callable[[Job, fp.State, fp.Batch, Outcome], Outcome]


class _Widening(_torch.DispatchMode):
    """Whatever is made in one of these types is float64 instead, in backward passes too."""

    def __init__(self, dtypes: set[torch.dtype]) -> None:
        super().__init__()
        self.dtypes = dtypes

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widen(x: Any) -> Any:
            if isinstance(x, Tensor):
                return x.double() if x.dtype in self.dtypes else x
            return torch.float64 if isinstance(x, torch.dtype) and x in self.dtypes else x

        if func.namespace != "aten" or func.is_view or _torch.schema(func).is_mutable:
            return func(*args, **kwargs or {})  # a copy would lose the write
        if func is torch.ops.aten.new_empty.default and args[0].dtype in self.dtypes:
            return func(*args, **kwargs or {})  # `deepcopy` gives it the constant's own storage
        if torch.Tag.nondeterministic_seeded not in func.tags:  # draws depend on their type
            args, kwargs = nodes.map_trees(widen, (args, kwargs))
        return nodes.map_trees(widen, func(*args, **kwargs or {}))


@contextmanager
def widening(precision: str | None) -> Iterator[None]:
    """For running in float64 a job of a narrower precision, whose code may name its types.

    A `.float()` that widens bf16 would narrow float64, and its rounding would pass for a fault.
    """
    if (dtype := PRECISIONS[precision or ""]) == torch.float64:
        yield
        return
    # Without the stance, what the user has compiled would stay eager in the later passes too.
    with torch.compiler.set_stance("force_eager"), _Widening({dtype, torch.float32}):
        yield


def in_float64(job: Job) -> Job:
    """The same job in fp64. Its steps are to be taken under `widening`, as its optimizer is."""

    def widened(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            with widening(job.precision):
                return function(*args)

        return call

    optimizer = optim.Transformation(widened(job.optimizer.init), widened(job.optimizer.update))
    return replace(job, precision="fp64", optimizer=optimizer)


def record(
    job: Job, steps: Sequence[Arrays], device: torch.device, folder: Path, other: Check | None
) -> None:
    """Write each step's loss, norm, gradient and routing, and the weights that it leads to.

    Weights are rounded to the job's masters, so that every run can start each step from the same.
    `other` replaces a step's outcome with that of another implementation.
    """
    precision, master = job.precision, fast.accumulation_dtype(PRECISIONS[job.precision or ""])
    job, mesh = in_float64(job), fp.Mesh(ALONE.mesh, device=device)  # type: ignore[arg-type]

    def rounded(state: fp.State, first: bool) -> dict[str, Tensor]:
        named = fp.leaves(state.params).items()
        moving = {p: x.local for p, x in named if first or x.layout.trainable or x.layout.buffer}
        return {f"weight {p}": x.copy_(x.to(master)).to("cpu", master) for p, x in moving.items()}

    state = job.start(ALONE, mesh)
    save_file(rounded(state, first=True), folder / "0")
    for number, arrays in enumerate(steps, 1):
        batch = batch_of(arrays, ALONE, mesh)
        with Recording() as recording, widening(precision):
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
    precision: str  # of the job that it was recorded for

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
