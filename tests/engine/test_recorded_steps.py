"""A training step has the same numbers recorded and not, whatever changes from step to step."""

from contextlib import ExitStack, nullcontext
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import fn_parallel as fp
from fn_parallel import models, optim, tools
from fn_parallel.core import room
from fn_parallel.engine.jit import jitted
from fn_parallel.train.start import _deterministic
from tests import jobs, oracle
from tests.pool import wholes
from tests.replays import Operators, replaying

pytestmark = pytest.mark.slow
GPU = torch.cuda.is_available()
LENGTH, VOCAB = 128, 512
MOE = oracle.TINY | {
    "model_type": "qwen3_moe",
    "vocab_size": VOCAB,
    "hidden_size": 48,
    "num_attention_heads": 2,
    "head_dim": 16,
    "num_hidden_layers": 2,
    "moe_intermediate_size": 32,
    "num_experts": 8,
    "num_experts_per_tok": 1,
    "attention_dropout": 0.1,
    "initializer_range": 0.005,  # so that attention does not make all tokens alike to the router
}
ALONE = {"mesh": {"a": 1}}
EXPERTS = {"mesh": {"a": 4}, "batch": "a", "split": {"experts": "a"}, "zero": {"stage": 3}}
STAGES = {
    "mesh": {"a": 2, "b": 2},
    "batch": "a",
    "split": {"experts": "a"},
    "pipeline": {"axis": "b", "schedule": "zero_bubble"},
    "zero": {"stage": 1},
}
RING = {
    "mesh": {"a": 2, "b": 2},
    "sequence": {"a": "ring"},
    "split": dict.fromkeys(["heads", "vocab", "expert_mlp"], "b"),
    "remat": "selective",
}
RATE = optim.schedule("cosine", 1e-4, warmup=3, min_lr=1e-5, decay_until=9)
OPTIMIZERS = {"adamw": optim.adamw(RATE), "muon": optim.muon(RATE), "sgd": optim.sgd(RATE, 0.9)}


def job_of(precision, optimizer="adamw", lora=False):
    model = models.from_config(MOE).balanced(0.01, z_loss=0.001)
    tx = optim.chain(optim.clip_by_global_norm(1.0), OPTIMIZERS[optimizer])
    return tools.Job(models.lora(model, 2) if lora else model, tx, precision, micro_batches=4)


def batch_at(step, spec, mesh, length=LENGTH, alike=False):
    """Documents, targets and padding change. Tokens that are `alike` all choose one expert."""
    ids, labels, positions = oracle.rows(15, length, step, VOCAB, packed=step > 0)
    real = torch.arange(length) < length - step * torch.arange(15)[:, None] % 5
    return fp.data.batch(ids * (not alike), spec, mesh, labels, positions, real)


def outcome(job):
    def step(state, batch):
        after, found = job.step(state, batch)
        return after, {"loss": found.loss, "norm": found.norm, "targets": batch.targets} | found.aux

    return step


def trained(spec, mesh, folder, recorded, *choices):
    job, seen, rooms = job_of(*choices), [], []
    wrap = fp.jit if recorded else fp.donate
    mean = fp.evaluate(job.model.loss, 2)
    step, evaluate = wrap(outcome(job)), fp.jit(mean, None) if recorded else mean
    with ExitStack() as stack:
        stack.enter_context(_deterministic())
        stack.enter_context(mock.patch("fn_parallel.ops.moe.dispatch.SLACK", 0))
        if mesh.size == 1:
            stack.enter_context(replaying())
        state = job.start(spec, mesh)
        for i in range(9):
            if i == 3 and job.precision == "fp16":  # this step overflows, and the next does not
                state = state._replace(opt_state=state.opt_state._replace(scale=2.0**40))
            if i == 4 and job.precision == "fp16":
                assert state.opt_state.skipped is True
                state = state._replace(opt_state=state.opt_state._replace(scale=2.0**8))
            if i == 7:
                fp.save(state, path := folder / str(recorded))
                state = fp.load(job.start(spec, mesh), path)
            state, metrics = step(state, batch_at(i, spec, mesh, alike=i == 5))
            if i % 3 == 2:
                metrics["held out"] = evaluate(state.params, batch_at(20 + i, spec, mesh))[0]
            seen.append(metrics)
            rooms.append(getattr(step, "expert_room", None))
    numbers = {path: x for path, x in fp.leaves(state).items() if not isinstance(x, fp.Sharded)}
    return (seen, wholes(state), numbers), rooms, getattr(step, "recordings", None)


HALF = "bf16" if GPU else "fp32"


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("spec", "choices"),
    [
        (ALONE, [HALF]),
        (ALONE, ["fp64", "sgd"]),
        (ALONE, ["fp32", "muon", True]),
        pytest.param(EXPERTS | {"remat": "full"}, ["fp16"], marks=pytest.mark.longest),
        pytest.param(STAGES, [HALF, "muon"], marks=pytest.mark.longest),
        pytest.param(RING, [HALF, "sgd", True], marks=pytest.mark.longest),
    ],
    ids=["alone", "fp64", "muon-lora", "experts-fp16", "stages-muon", "ring-lora"],
)
def test_recorded_and_unrecorded_steps_give_the_same_bits(ranks, tmp_path, spec, choices):
    recorded, plain = (ranks(spec, trained, tmp_path, x, *choices) for x in (True, False))
    for (got, rooms, recordings), (expected, *_) in zip(recorded, plain, strict=True):
        torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)
        if "experts" in spec.get("split", {}):
            assert rooms == recorded[0][1] and rooms[5] > rooms[4]
        else:
            assert recordings == 1


def counted(spec, mesh, recorded):
    """The first rank counts FLOPs before the step is recorded, and once it is replayed."""
    job, losses, flops = job_of(HALF), [], []
    step = (fp.jit if recorded else fp.donate)(outcome(job))
    with _deterministic(), replaying() if mesh.size == 1 else nullcontext():
        state = job.start(spec, mesh)
        for i in range(7):
            batch, counts = batch_at(i, spec, mesh), i in (0, 1, 5) and mesh.rank == 0
            with FlopCounterMode(display=False) if counts else nullcontext() as counter:
                state, metrics = step(state, batch)
            losses.append(metrics["loss"])
            flops += [counter.get_total_flops()] if counts else []
    assert not recorded or step.recordings == 1
    return losses, wholes(state), flops


@pytest.mark.gpu
@pytest.mark.parametrize("size", [1, 2])
def test_a_flop_counter_counts_the_same_recorded_and_not(ranks, size):
    spec = {"mesh": {"a": size}, "batch": "a", "zero": {"stage": 1}}
    got, expected = (ranks(spec, counted, x) for x in (True, False))
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
    assert min(got[0][2]) > 0


def trimmed_under_a_mode(spec, mesh):
    job, ids = job_of("fp32"), oracle.rows(4, 24, 0, VOCAB)[0]
    params, mean = job.start(spec, mesh).params, fp.evaluate(job.model.loss)

    def loss(params, ids, length):
        return mean(params, fp.data.batch(ids[:, : int(length)], spec, mesh))[0]

    steps = fp.jit(loss, None, fallback=True), loss
    with FlopCounterMode(display=False):
        return [[step(params, ids, length) for length in (16, 8, 24)] for step in steps]


def test_a_step_falls_back_under_a_mode_too(ranks):
    for got, expected in ranks({"mesh": {"a": 2}, "pipeline": {"axis": "a"}}, trimmed_under_a_mode):
        assert got == expected


def operators_of_two_steps(spec, mesh, planted):
    job, logs = job_of("fp32"), []
    if planted:  # a rate that Python's count of the steps sets
        job = replace(job, optimizer=optim.adamw(lambda _: 0.1 / (1 + len(logs))))
    step, state = fp.jit(outcome(job)), job.start(spec, mesh)
    step._room.experts = 8
    original = jitted.Trace

    class Logged(original):
        def __init__(self, *args):
            logs.append(Operators())
            with logs[-1]:
                super().__init__(*args)

        def finish(self):
            with logs[-1]:
                super().finish()

    with (
        mock.patch.object(jitted, "Trace", Logged),
        mock.patch.object(jitted.graphs, "available", lambda _: False),
        mock.patch.object(jitted.Watch, "found"),  # this test must not lean on that check
    ):
        for i in range(3):
            state, _ = step(state, batch_at(i, spec, mesh))
    return logs[1].described(), logs[2].described()


@pytest.mark.parametrize("spec", [ALONE, EXPERTS, STAGES, RING])
def test_steps_on_other_data_issue_the_same_operators_with_the_same_arguments(ranks, spec):
    for one, other in ranks(spec, operators_of_two_steps, False):
        assert len(one) > 100 and one == other


def test_that_check_sees_a_stale_number(ranks):
    ((one, other),) = ranks(ALONE, operators_of_two_steps, True)
    assert one != other


def refused(spec, mesh):
    job = job_of("fp32")
    step, state, found = fp.jit(outcome(job)), job.start(spec, mesh), []
    ids = oracle.rows(8, LENGTH)[0]
    for _ in range(3):
        before = wholes(state)
        for bad in (ids, torch.full_like(ids, -100)), (ids + 10**6 * (ids == 3), ids):
            batch = fp.data.batch(bad[0], spec, mesh, bad[1])
            found.append(jobs.refusal(lambda: step(state, batch)))  # noqa: B023
        torch.testing.assert_close(wholes(state), before, rtol=0, atol=0)
        state, _ = step(state, fp.data.batch(ids, spec, mesh))
    return found


@pytest.mark.gpu
def test_a_bad_batch_is_refused_on_every_rank_and_leaves_the_state_alone(ranks):
    for found in ranks(EXPERTS, refused):
        assert all("targets" in x for x in found[::2]) and all("1000003" in x for x in found[1::2])


def test_room_grows_at_once_and_shrinks_when_the_routing_has_long_been_even():
    own, sizes = room.Room(), []
    for need in [1.1] * 5 + [3.0] + [1.1] * 30 + [1.4, 1.0] * 50:
        tries = 1
        while not own.fits({"experts": need}):
            tries += 1
        assert tries <= 2 and own.experts >= need
        own.shrinks({"experts": need})
        sizes.append(own.experts)
    changes = [(i, x) for i, x in enumerate(sizes) if not i or x != sizes[i - 1]]
    assert changes == [(0, 1.25), (5, 4), (5 + room.PATIENCE, 1.25), (36, 2)]
