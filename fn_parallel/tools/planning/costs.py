"""A job's layouts, memory and traffic, from its real step run without data."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import torch
from torch import Tensor

import fn_parallel as fp
from fn_parallel import InputError
from fn_parallel.core import recording
from fn_parallel.core.layout import Pipeline
from fn_parallel.core.mesh import fit
from fn_parallel.core.resolve import declared
from fn_parallel.core.room import FIRST, Room
from fn_parallel.core.settings import blame
from fn_parallel.core.spec_keys import Rule
from fn_parallel.core.trees import select
from fn_parallel.engine import donation
from fn_parallel.engine.fusion import Pending, peek
from fn_parallel.tools.planning.dry import DryMesh, Traffic
from fn_parallel.tools.planning.meter import Meter
from fn_parallel.tools.verifying.trial import Step
from fn_parallel.train.job import Job

PURPOSES = "weights", "gradients", "optimizer", "activations", "buffers"
Rows = tuple[int, ...] | Mapping[str, Tensor]


@dataclass(frozen=True)
class Leaf:
    shape: tuple[int, ...]
    split: dict[str, list[str]]  # the axes that cut each named dimension
    stages: list[int]
    replicated: list[str]  # the axes along which ranks compute with the same slice
    stored: list[str]  # those of them that keep it in parts between steps
    copies: int  # of each part, over the whole mesh
    norm_weight: float
    trainable: bool


@dataclass(frozen=True)
class Flow:
    """What one rank sends in a step. On the "state" lane it runs beside the compute."""

    axes: str
    collective: str
    lane: str
    calls: int
    bytes: int


@dataclass(frozen=True)
class Cost:
    """A step on one rank, which has the largest slices of its stage."""

    rank: int
    stage: int
    peak: int  # bytes on the GPU
    memory: dict[str, int]  # by purpose, at that moment
    host: int  # bytes that are offloaded, at their most
    flops: int
    traffic: list[Flow]


@dataclass(frozen=True)
class Plan:
    """`spec` is resolved, with each leaf's `replicated` declared. `ranks` has the worst first."""

    spec: fp.Spec
    precision: str
    leaves: dict[str, Leaf]
    ranks: list[Cost]  # one for each kind of stage
    expert_room: float | None  # None unless tokens travel in buffers of a fixed capacity
    notes: list[str]  # whose code the model runs, and the splits that only repeat work


def plan(
    job: Job,
    spec: fp.Spec,
    batch: Rows | Tensor,
    *,
    gpus: int | None = None,
    step: Step = Job.step,
    expert_room: float = FIRST,
) -> Plan:
    """What a step costs on GPUs. It starts no ranks and reads no weights.

    `batch` is the rows and positions of a step's token ids, or a batch as `verify` takes one.
    `gpus` gives an "auto" axis its size. The step is taken to run under `fp.jit`, where split
    experts have `expert_room` times the buffers that an even routing needs.

    >>> planned = tools.plan(tools.Job(model, optim.adamw(1e-3)), spec, (4, 6))
    >>> [flow.collective for flow in planned.ranks[0].traffic if flow.lane == "state"]
    ['all_reduce']
    """
    if not 1 <= expert_room < math.inf:
        raise InputError(f"the experts' room must be 1 or more, not {expert_room}.")
    job = replace(job, precision=job.precision or "bf16")
    ids: Any = batch.get("input_ids") if isinstance(batch, Mapping) else batch
    rows: Any = batch if ids is None else tuple(getattr(ids, "shape", ids))
    with blame(spec.source):
        shape = fit(spec.mesh, gpus or spec.min_ranks)
    first = DryMesh(shape, 0, {})
    layouts = fp.leaves(job.model._layouts(spec, first, job.precision))
    kinds: dict[Any, int] = {}
    for stage, rank in enumerate(next(iter(layouts.values())).stages.members()):
        here = [
            (re.sub(r"\d+", "", p), x.dims, x.split)
            for p, x in layouts.items()
            if stage in x.holders
        ]
        # Of stages that hold the same, the first has the most micro-batches under way.
        kinds.setdefault(tuple(here), rank)
    room = Room(expert_room)
    meshes = [DryMesh(shape, rank, first.headers) for rank in kinds.values()]
    costs = sorted((_cost(job, step, spec, x, rows, room) for x in meshes), key=lambda x: -x.peak)
    chosen = select(job.trainable, layouts, "trainable")
    leaves = {path: _leaf(x, x.trainable and path in chosen) for path, x in layouts.items()}
    claims = declared(spec, fp.leaves(job.model.params), first)
    rules = {
        pattern: Rule(split=split, replicated=axes) for pattern, (split, axes) in claims.items()
    }
    resolved = msgspec.structs.replace(spec, mesh=dict(shape), leaves=rules)
    notes = [*filter(None, [job.model._route()]), *job.model._repeats(spec, first)]
    routed = expert_room if room.routes else None
    return Plan(resolved, str(job.precision), leaves, costs, routed, notes)


def state_bytes(job: Job, spec: fp.Spec) -> int:
    """What the first rank's GPU holds between steps. It takes no dry run."""
    if spec.offload != "none":
        return 0
    state = job._blank(spec, DryMesh(fit(spec.mesh, spec.min_ranks), 0, {}))
    return sum(x.local.nbytes for x in fp.leaves(state).values() if isinstance(x, fp.Sharded))


def _leaf(layout: fp.Layout, trainable: bool) -> Leaf:
    cuts = zip(layout.dims, layout.split, strict=True)
    copies = layout.copies.size * len(layout.holders)
    return Leaf(
        layout.shape,
        {str(dim.name): list(axes.names) for dim, axes in cuts if axes.names},
        layout.holders,
        list(layout.replicas.names),
        list(layout.stored.names),
        copies,
        1 / copies if trainable else 0.0,
        trainable,
    )


def _cost(job: Job, step: Step, spec: fp.Spec, mesh: DryMesh, batch: Rows, room: Room) -> Cost:
    """Micro-batches past those that fill a pipeline add no memory, and each costs as the second."""
    rows = batch[0] if isinstance(batch, tuple) else len(next(iter(batch.values())))
    if rows < 1:
        raise InputError("a step needs at least one row.")
    size = -(-rows // job._group // job.micro_batches) * job._group
    count = -(-rows // size)
    runs: list[tuple[Traffic, int]] = []
    with mesh.metering() as meter:
        state = job._blank(spec, mesh)
        layout = next(iter(fp.leaves(state.params).values())).layout
        enough = min(count, _filling(layout.pipeline))
        # The first step also leaves the state as every later one finds it.
        for parts in (1, *([2] if 2 < enough < count else []), enough):
            mesh.traffic = {}
            if layout.pipeline:
                sizes = [min(size, rows - i * size) for i in range(parts)]
                mesh.expect(layout.pipeline, sizes, job.reference is not None)
            _label(meter, state)
            meter.reset()
            part = _batch(batch, min(rows, parts * size), spec, mesh)
            run = recording.Run(room) if spec.offload == "none" else None
            if run:  # as under `jit`, where no block stays gathered between micro-batches
                part = replace(part, arrays=fp.tree_map(lambda x: x.to("meta"), dict(part.arrays)))
            with recording.running(run):
                args = step, replace(job, micro_batches=parts), state, part
                state = donation.begin(_state_alone, 2, args, {}).finish()
            room.routes |= bool(run and "experts" in run.needs)
            del run, args
            runs.append((mesh.traffic, meter.flops))
    (one, one_flops), (two, two_flops), (last, flops), more = *runs[:2], runs[-1], count - enough
    traffic = [
        Flow(
            *key,
            *(
                round(x + more * (b - a))
                for x, a, b in zip(sent, one.get(key, (0, 0)), two[key], strict=True)
            ),
        )
        for key, sent in sorted(last.items())
    ]
    memory = {purpose: meter.peak[purpose] for purpose in PURPOSES}
    flops += more * (two_flops - one_flops)
    return Cost(mesh.rank, layout.stages.index, meter.most, memory, meter.host, flops, traffic)


def _filling(pipeline: Pipeline | None) -> int:
    """Micro-batches enough for this stage to hold the most that it ever will."""
    if pipeline is None:
        return 2
    stages, before = pipeline.axes.size, pipeline.axes.index
    by_schedule = {"1f1b": stages - before, "zero_bubble": stages, "interleaved": 2 * stages}
    return by_schedule[pipeline.schedule] + 1


def _state_alone(step: Step, job: Job, state: fp.State, batch: fp.Batch) -> fp.State:
    return step(job, state, batch)[0]


def _label(meter: Meter, state: fp.State) -> None:
    weights = state.params, getattr(state, "reference", ())
    for purpose, tree in ("weights", weights), ("optimizer", state.opt_state):
        for leaf in fp.leaves(tree).values():
            if isinstance(leaf, fp.Sharded):
                meter.label(peek(leaf), purpose)
                if isinstance(leaf.value, Pending) and leaf.value.working is not None:
                    meter.label(leaf.value.working, purpose)


def _batch(batch: Rows, rows: int, spec: fp.Spec, mesh: fp.Mesh) -> fp.Batch:
    if not isinstance(batch, tuple):
        return fp.Batch({name: x[:rows] for name, x in batch.items()}, spec.row_axes(mesh))
    one = fp.data.batch(torch.zeros(1, batch[1], dtype=torch.int64), spec, mesh)
    arrays = {name: x.expand(rows, -1) for name, x in one.arrays.items()}
    tokens = math.prod(arrays["tokens"].shape)
    return replace(one, arrays=arrays, targets=tokens - rows, real_tokens=tokens)
