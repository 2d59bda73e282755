"""The loss scale, against torch's GradScaler."""

import torch

import fn_parallel as fp
from fn_parallel import optim
from tests import jobs, oracle
from tests.pool import wholes

SPEC = {"mesh": {"a": 2, "b": 2}, "batch": "a", "split": {"mlp": "b"}, "zero": {"stage": 1}}


def scaled_gradients(spec, mesh, folder, arrays, scale):
    model, params, batch = jobs.prepare(spec, mesh, folder, arrays, "fp16")

    def faint(params, batch):
        total, count, aux = model.loss(params, batch)
        return total * 2.0**-24, count, aux

    _, grads = fp.value_and_grad(faint, 2)(params, batch, loss_scale=scale)
    return {path: x * 2.0**24 for path, x in wholes(grads).items()}


def test_a_scale_saves_gradients_that_fp16_would_lose_and_is_undone_in_float32(ranks, reference):
    model, arrays = reference("llama"), oracle.rows(6)
    _, grads = model.gradients(arrays)
    for scale, lost in (None, True), (2.0**30, False):
        got = ranks(SPEC, scaled_gradients, model.folder, arrays, scale)[0]
        worst = max(oracle.relative_error(got[path], x) for path, x in grads.items())
        assert worst > 0.3 if lost else worst < 1e-2


OVERFLOWS = [False, True, True, False, False, False, False, True, False]


def steps(spec, mesh):
    described = fp.Param((fp.Dim("mlp", 2), 2), 1.0)
    w = fp.initialize(described, spec.resolve(described, mesh, torch.float16), fp.key(0))
    tx = optim.with_loss_scale(optim.adamw(0.1), initial=8.0, interval=2)

    def loss(w, overflow):
        size = 6e4 if overflow and mesh.rank == 3 else 0.5  # one slice of one replica
        return w.local.float().sum() * size, 1, None

    @fp.donate
    def step(state, overflow):
        _, grads = fp.value_and_grad(loss)(state.params, overflow, loss_scale=state.opt_state.scale)
        updates, opt_state = tx.update(grads, state.opt_state, state.params)
        return state._replace(
            params=optim.apply_updates(state.params, updates), opt_state=opt_state
        )

    state, history = jobs.start(w, tx), []
    for overflow in OVERFLOWS:
        state = step(state, overflow)
        history.append(
            (state.opt_state.skipped, state.opt_state.scale, state.params.whole().clone())
        )
    return history


def test_an_overflow_on_one_rank_is_skipped_on_all(ranks):
    w = torch.ones(2, 2, requires_grad=True)
    adamw = torch.optim.AdamW([w], 0.1, (0.9, 0.95), weight_decay=0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0, growth_interval=2)
    for overflow, *seen in zip(OVERFLOWS, *ranks(SPEC, steps), strict=True):
        adamw.zero_grad()
        scaler.scale(w.sum() * (torch.inf if overflow else 0.25)).backward()
        scaler.step(adamw)
        scaler.update()
        for skipped, scale, weight in seen:
            assert (skipped, scale) == (overflow, scaler.get_scale())
            torch.testing.assert_close(weight, w.detach())
