"""fn-parallel, through the same public step that a user writes."""

from typing import Any

import torch
from torch import Tensor

import fn_parallel as fp
from benchmarks import workloads
from benchmarks.configs import INIT_STD
from benchmarks.ranks import LinkedMesh, LoneMesh
from benchmarks.workloads import Step, Workload
from fn_parallel import models, optim, tools
from fn_parallel.core.room import FIRST

ALONE = fp.Spec(mesh={"dp": 1})


def spec_of(workload: Workload) -> fp.Spec:
    return fp.Spec.from_dict({"mesh": {"dp": 1}} | workload.spec)


def _lion(lr: float, betas: tuple[float, float], _: float, decay: float) -> optim.Transformation:
    """As a user would write it."""

    def rule(grad: Tensor, weight: Tensor, slots: Any, step: Tensor, decays: bool) -> Any:
        direction, mu = (slots[0].lerp(grad, 1 - beta) for beta in betas)
        return -lr / 10 * (direction.sign() + decay * decays * weight), (mu,)

    return optim.leafwise(rule, ["mu"])


def _cross_entropy(log_probs_BS: Tensor, batch: fp.Batch) -> tuple[Tensor, Tensor, None]:
    return -log_probs_BS.sum(), (batch["targets"] >= 0).sum(), None


def job_of(workload: Workload, rows: int) -> tools.Job:
    model = models.from_config(workload.config)
    descend: Any = {"adamw": optim.adamw, "muon": optim.muon, "lion": _lion}[workload.optimizer]
    tx = optim.chain(
        optim.clip_by_global_norm(workloads.CLIP_NORM),
        descend(workloads.LEARNING_RATE, workloads.BETAS, workloads.EPS, workloads.WEIGHT_DECAY),
    )
    model = models.lora(model, workloads.LORA_RANK) if workload.lora else model
    model = model.with_objective(_cross_entropy) if workload.objective else model
    return tools.Job(model, tx, workload.precision, workload.batch // rows)


def planned_gib(workload: Workload, rows: int, expert_room: float | None) -> float:
    """The peak that `plan` predicts."""
    shape = workload.batch * workload.ranks, workload.seq_len
    job, room = job_of(workload, rows), expert_room or FIRST
    return tools.plan(job, spec_of(workload), shape, expert_room=room).ranks[0].peak / 2**30


def build(workload: Workload, rows: int) -> Step:
    spec, job = spec_of(workload), job_of(workload, rows)
    device = torch.empty(0, device=workload.device).device
    mesh = (LinkedMesh if workload.links else LoneMesh)(spec.mesh, 0, device)  # type: ignore[arg-type]
    state = job.start(spec, mesh)
    embed = next(x for path, x in fp.leaves(state.params).items() if "embed" in path)
    embed.local.mul_(workload.embedding_std / INIT_STD)
    for path, leaf in fp.leaves(state.params).items():
        if path.endswith("mlp.gate.weight"):  # ERNIE's router, whose zeros would tie all experts
            leaf.local.normal_(std=INIT_STD)

    @fp.jit
    def train_step(state: fp.State, batch: fp.Batch) -> tuple[fp.State, Tensor, Tensor]:
        state, outcome = job.step(state, batch)
        return state, outcome.loss, outcome.norm

    # A row's last position has a target, as it has for the peers; `fp.data.batch` gives it none.
    positions, counted = (
        torch.tensor(x).repeat(job.micro_batches * mesh.size, 1)
        for x in (workload.positions(rows), workload.counted(rows))
    )
    fixed, targets = {"positions": positions, "real": positions >= 0}, int(counted.sum())

    def step(tokens: Tensor) -> tuple[Tensor, Tensor]:
        nonlocal state
        arrays = {"tokens": tokens[:, :-1], "targets": tokens[:, 1:].where(counted, -100)} | fixed
        state, loss, norm = train_step(state, fp.Batch(arrays, spec.row_axes(mesh), targets))
        vars(step)["expert_room"] = train_step.expert_room
        return loss, norm

    return step
