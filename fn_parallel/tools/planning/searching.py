"""The specs that fit some GPUs, best first, under the model of compute and links stated here."""

import heapq
import math
from collections.abc import Callable, Iterator
from itertools import count, product
from typing import Any

import fn_parallel as fp
from fn_parallel import InputError
from fn_parallel.core.mesh import fit
from fn_parallel.core.spec import MAX_RANKS
from fn_parallel.tools.planning.costs import Cost, Plan, plan, state_bytes
from fn_parallel.tools.planning.dry import DryMesh
from fn_parallel.tools.planning.estimates import Estimator
from fn_parallel.train.job import Job

NODE = 8  # GPUs, in consecutive ranks
FLOPS = 500e12  # a second, in matmuls and attention
INSIDE, BETWEEN, TO_HOST = 300e9, 40e9, 25e9  # bytes a second from one GPU
LATENCY = 20e-6  # of a collective
HEADROOM = 0.9  # of the memory; the rest is for CUDA, NCCL and fragments
MARGIN = 1.03  # by which an estimate may be over the memory, and its spec still be planned
BLOCKS = 200  # in all the plans that are listed of a deep model, which bounds the search's time
# Each saves more memory than the one before, and costs more time.
SAVINGS: list[dict[str, Any]] = [
    {"zero": {"stage": 1}},
    {"zero": {"stage": 3}},
    {"zero": {"stage": 1}, "remat": "full"},
    {"zero": {"stage": 3}, "remat": "full"},
    {"zero": {"stage": 3}, "remat": "full", "offload": "optimizer"},
]


def search(
    job: Job,
    batch: tuple[int, int],
    gpus: int,
    memory: int,
    progress: Callable[[float], None] = lambda done: None,
) -> list[tuple[float, Plan]]:
    """The seconds a step and the plan of each mesh that fits `memory` bytes a GPU, fastest first.

    `batch` is a step's rows and positions. `progress` is told the fraction that is done.

    Each mesh gets the first way of saving memory that is enough. Of a deep built-in model only the
    fastest few are listed. See docs/verify-and-plan.md.

    >>> job = tools.Job(model, optim.adamw(1e-3))
    >>> [(seconds, planned)] = tools.search(job, (4, 6), gpus=1, memory=2**30)
    >>> planned.spec.mesh
    {'dp': 1}
    """
    if not 1 <= gpus <= MAX_RANKS:
        raise InputError(f"the number of GPUs must be from 1 to {MAX_RANKS}.")
    estimator, room = Estimator.of(job, batch), HEADROOM * memory
    wanted = max(3, BLOCKS // estimator.blocks) if estimator else math.inf
    # Each mesh's tries get slower, and the try that looks fastest of all is always taken further.
    meshes = list(_meshes(job, batch, gpus))
    waiting = [(0.0, i, _tries(job, batch, x, room, estimator)) for i, x in enumerate(meshes)]
    found: list[tuple[float, Plan]] = []
    for turn in count():
        if not waiting or len(found) >= wanted:
            break
        progress(max(len(found) / wanted, turn / (turn + 2 * len(waiting))))
        _, i, tries = heapq.heappop(waiting)
        if isinstance(result := next(tries, None), Plan):
            found.append((seconds(result, job.micro_batches), result))
        elif result is not None:
            heapq.heappush(waiting, (result, i, tries))
    return sorted(found, key=lambda pair: pair[0])


def _tries(
    job: Job, batch: tuple[int, int], mesh: dict[str, Any], room: float, estimator: Estimator | None
) -> Iterator[float | Plan]:
    """The estimated seconds of each way to save memory, and last the first plan that fits."""
    # With no recomputation, which no ZeRO stage changes.
    activations = estimator.least_activations(fp.Spec.from_dict(mesh)) if estimator else 0
    for saving in SAVINGS:
        spec = fp.Spec.from_dict(mesh | saving)
        state = estimator.state_bytes(spec) if estimator else state_bytes(job, spec)
        if state + ("remat" not in saving) * activations > MARGIN * room:
            continue
        for planned in estimator.plans(spec) if estimator else ():
            yield seconds(planned, job.micro_batches)
        if not estimator or planned.ranks[0].peak <= MARGIN * room:
            planned = plan(job, spec, batch)
            if planned.ranks[0].peak <= room:
                yield planned
        activations = planned.ranks[0].memory["activations"]


def seconds(planned: Plan, micro_batches: int) -> float:
    """The slowest stage's time, with the pipeline's filling and draining."""
    mesh, pipeline = fp.Mesh(planned.spec.mesh), planned.spec.pipeline  # type: ignore[arg-type]
    stages = mesh.shape[pipeline.axis] if pipeline else 1

    def on(cost: Cost) -> float:
        lanes = {"model": 0.0, "state": 0.0}
        for flow in cost.traffic:
            inside = max(mesh.axes(*flow.axes.split(", ")).members()) < NODE
            lanes[flow.lane] += flow.calls * LATENCY + flow.bytes / (INSIDE if inside else BETWEEN)
        busy = (cost.flops / FLOPS + lanes["model"]) * (1 + (stages - 1) / micro_batches)
        return max(busy, lanes["state"]) + cost.host / TO_HOST

    return max(map(on, planned.ranks))


def _meshes(job: Job, batch: tuple[int, int], gpus: int) -> Iterator[dict[str, Any]]:
    """Heads within a node, experts within one or over all rows, and positions for spare ranks."""
    params = fp.leaves(job.model.params)
    sizes = {dim.name: dim.size for x in params.values() for dim in x.dims if not dim.even}
    rows = -(-batch[0] // job.micro_batches)
    for pp, tp in product((1, 2, 4, 8, 16), (1, 2, 4, 8)):
        if gpus % (pp * tp) or tp > sizes.get("heads", 1) or pp > job.micro_batches:
            continue
        rest = gpus // (pp * tp)
        dp = max(n for n in range(1, min(rows, rest) + 1) if rest % n == 0)
        widest = math.gcd(dp, sizes.get("experts", 1))
        for ep in sorted({1, math.gcd(widest, NODE // tp), widest}):
            spec = {
                "mesh": {"pp": pp, "dp": dp // ep, "ep": ep, "cp": rest // dp, "tp": tp},
                "batch": ["dp", "ep"],
                "sequence": {"cp": "all_to_all", "tp": "gather"},
                "split": {"experts": "ep"}
                | dict.fromkeys(["heads", "mlp", "vocab", "expert_mlp"], "tp"),
                "pipeline": {"axis": "pp"} if pp > 1 else None,
            }
            if _accepted(job, spec := _without_unit_axes(spec)):
                yield spec


def _without_unit_axes(spec: dict[str, Any]) -> dict[str, Any]:
    mesh = {name: size for name, size in spec["mesh"].items() if size > 1} or {"dp": 1}
    return spec | {
        "mesh": mesh,
        "batch": [axis for axis in spec["batch"] if axis in mesh],
        "sequence": {axis: how for axis, how in spec["sequence"].items() if axis in mesh},
        "split": {name: axis for name, axis in spec["split"].items() if axis in mesh},
    }


def _accepted(job: Job, keys: dict[str, Any]) -> bool:
    try:
        spec = fp.Spec.from_dict(keys)
        job.model._layouts(spec, DryMesh(fit(spec.mesh, spec.min_ranks), 0, {}), job.precision)
    except InputError:
        return False
    return True
