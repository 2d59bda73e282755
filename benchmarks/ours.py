"""fn-parallel, through the same public step that a user writes."""

import torch
from torch import Tensor

import fn_parallel as fp
from benchmarks import workloads
from benchmarks.workloads import Step, Workload
from fn_parallel import models, optim

ALONE = fp.Spec(mesh={"dp": 1})


def build(workload: Workload, rows: int) -> Step:
    return build_on(workload, rows, ALONE, fp.Mesh.open(ALONE.mesh, device=workload.device))


def build_on(workload: Workload, rows: int, spec: fp.Spec, mesh: fp.Mesh) -> Step:
    model = models.from_config(workload.config)
    params = model.load(spec, mesh, workload.precision)
    params.embed.local.mul_(workload.embedding_std / workloads.INIT_STD)
    tx = optim.chain(
        optim.clip_by_global_norm(workloads.CLIP_NORM),
        optim.adamw(
            workloads.LEARNING_RATE, workloads.BETAS, workloads.EPS, workloads.WEIGHT_DECAY
        ),
    )
    gradient = fp.value_and_grad(model.loss, micro_batches=workload.batch // rows)

    @fp.donate
    def train_step(state: fp.State, batch: fp.Batch) -> tuple[fp.State, Tensor]:
        (loss, _), grads = gradient(state.params, batch, fp.fold_in(state.key, state.step))
        updates, opt_state = tx.update(grads, state.opt_state, state.params)
        params = optim.apply_updates(state.params, updates)
        return fp.State(params, opt_state, state.step + 1, state.key), loss

    state = fp.State(params, tx.init(params), step=0, key=fp.key(0))
    # Every position has a target, as it has for the peers; `fp.data.batch` leaves the last none.
    positions = torch.arange(workload.seq_len).repeat(workload.batch, 1)
    fixed = {"positions": positions, "real": positions >= 0}

    def step(tokens: Tensor) -> tuple[Tensor, Tensor]:
        nonlocal state
        arrays = {"tokens": tokens[:, :-1], "targets": tokens[:, 1:]} | fixed
        batch = fp.Batch(arrays, spec.row_axes(mesh), targets=workload.tokens)
        state, loss = train_step(state, batch)
        return loss, state.opt_state[0].norm

    return step
