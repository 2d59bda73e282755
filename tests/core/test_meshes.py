"""Meshes are values: several live in one process, and none is anybody's default."""

import gc
import random
import socket
import time
import types
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fn_parallel as fp
from fn_parallel import models, optim
from fn_parallel.core import meeting
from fn_parallel.core.errors import Failure
from fn_parallel.engine.buckets import Bucket
from fn_parallel.train.start import _deterministic
from tests import jobs, oracle
from tests.commands import ON_CPU, python
from tests.pool import wholes

SPEC = {
    "mesh": {"dp": 2, "tp": 2},
    "batch": "dp",
    "split": dict.fromkeys(["heads", "mlp", "vocab"], "tp"),
}
ORDERS = [0, 1, 2, 3], [2, 0, 3, 1]
IDS = oracle.rows(4)[0]


def reachable(value):
    """Every object that a value holds, short of code and what that can name."""
    found, left = {}, [value]
    while left:
        x = left.pop()
        if id(x) not in found and not isinstance(x, type | types.ModuleType | types.FunctionType):
            found[id(x)] = x
            left += gc.get_referents(x)
    return found


def before_reduction(model, params, batch):
    """This replica's own loss, and its gradients as they are handed to the all-reduce."""
    found, reduce = {}, Bucket.reduce

    def loss(params, batch):
        total, count, aux = model.loss(params, batch)
        found["loss"] = (total / count).detach()
        return total, count, aux

    def watched(bucket, last):
        found.update({path: total.so_far().clone() for path, total in bucket.sums.items()})
        return reduce(bucket, last)

    with mock.patch.object(Bucket, "reduce", watched), _deterministic():  # a GPU has atomics
        fp.value_and_grad(loss)(params, batch)
    return found


def two_meshes(spec, pools_mesh, folder, out):
    model, tx, results = models.from_pretrained(folder), optim.adamw(0.01), []
    with ExitStack() as stack:
        for name in ("_get_default_group", "init_process_group", "new_group"):
            stack.enter_context(
                mock.patch.object(dist.distributed_c10d, name, side_effect=AssertionError)
            )
        meshes = [stack.enter_context(fp.Mesh.open(spec.mesh, ranks=order)) for order in ORDERS]
        for i, (mesh, other) in enumerate([meshes, meshes[::-1]]):
            state, batch = (
                jobs.start(model.load(spec, mesh, "fp64"), tx),
                fp.data.batch(IDS, spec, mesh),
            )
            changed = fp.data.batch(torch.cat([IDS[:2], IDS[2:].flip(1)]), spec, mesh)
            own = [before_reduction(model, state.params, x) for x in (batch, changed)]
            for _ in range(2):
                state, _ = jobs.make_step(model, tx)(state, batch)
            fp.save(state, out / str(i))
            moved = fp.load(jobs.start(model.load(spec, other, "fp64"), tx), out / str(i))
            for value, here, there in ((state, batch), mesh, other), (moved, other, mesh):
                held = reachable(value)
                assert all(id(group) in held for group in here._groups.values())
                assert not any(id(group) in held for group in there._groups.values())
            with mock.patch.object(models.outputs, "all_gather", wraps=fp.all_gather) as gathers:
                model.generate(moved.params, IDS.tolist(), spec, max_new_tokens=2)
            scores = [fp.all_gather(*call.args) for call in gathers.call_args_list]
            mine = {
                "slice": state.params["layers"][0]["attn"]["q"].local,
                "own": own,
                "rank": mesh.rank,
            }
            results.append(
                mine | {"weights": wholes(moved.params), "scores": scores, "other": other.rank}
            )
    return results


def test_two_meshes_in_one_process_train_and_swap_checkpoints(ranks, reference, tmp_path):
    theirs = reference("gpt2")
    module, loss = theirs.trainee()
    halves = [loss(ids, ids).detach() for ids in IDS.split(2)]
    decaying = [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in module.parameters()]
    adamw = torch.optim.AdamW(decaying, 0.01, (0.9, 0.95))
    for _ in range(2):
        adamw.zero_grad()
        loss(IDS, IDS).backward()
        adamw.step()
    with oracle.Float64(), torch.no_grad():
        first = module(IDS).logits[:, -1]
        second = module(torch.cat([IDS, first.argmax(1, keepdim=True)], 1)).logits[:, -1]
    processes = ranks(SPEC, two_meshes, theirs.folder, tmp_path)
    for order, results in zip(ORDERS, zip(*processes, strict=True), strict=True):
        by_rank = [results[process] for process in order]
        assert [got["rank"] for got in by_rank] == [0, 1, 2, 3]
        slices = [got["slice"] for got in by_rank]
        assert (
            slices[0].equal(slices[2])
            and slices[1].equal(slices[3])
            and not slices[0].equal(slices[1])
        )
        for got in by_rank:
            replica, (own, with_others_changed) = got["rank"] // 2, got["own"]
            assert abs(own["loss"] - halves[replica]) < 1e-10
            assert all(own[p].equal(with_others_changed[p]) for p in own) == (replica == 0)
            rows = slice(got["other"] // 2 * 2, got["other"] // 2 * 2 + 2)
            oracle.assert_same(
                dict(enumerate(got["scores"])), {0: first[rows], 1: second[rows]}, 1e-8
            )


def half_trains(_, whole, folder):
    if whole.rank % 2:
        with fp.Mesh.open({"others": 2}, ranks=[3, 1]) as mesh:
            return fp.psum(torch.tensor(whole.rank, device=mesh.device), mesh.all)
    spec = fp.Spec.from_dict({"mesh": {"pp": 2}, "pipeline": {"axis": "pp"}})
    with fp.Mesh.open(spec.mesh, ranks=[2, 0]) as mesh:
        model, params, batch = jobs.prepare(spec, mesh, folder, (IDS,))
        state, step = jobs.start(params, optim.sgd(0.01)), jobs.make_step(model, optim.sgd(0.01), 2)
        state, first = step(state, batch)
        return first, step(state, batch)[1]


def test_half_the_ranks_train_while_the_rest_do_something_else(ranks, reference):
    theirs = reference("gpt2")
    results = ranks({"mesh": {"a": 4}}, half_trains, theirs.folder)
    assert results[1] == results[3] == 4 and results[0] == results[2]
    assert (
        abs(results[0][0] - theirs.gradients((IDS, IDS))[0]) < 1e-10 < results[0][0] - results[0][1]
    )


MANY_MESHES = """
import gc, time
import fn_parallel as fp

for turn in range(6):
    with fp.Mesh.open({"a": 2}) as mesh:
        assert mesh.exchange(turn + mesh.rank) == [turn, turn + 1]
        holds_the_store = mesh.group(mesh.all, "host")
    time.sleep(0.3 * (mesh.rank == 0))  # the other rank comes while the last store is still there
    del holds_the_store
    gc.collect()
"""


@pytest.mark.slow
def test_ranks_started_by_hand_open_one_mesh_after_another():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    env = ON_CPU | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    with ThreadPoolExecutor() as threads:
        started = [
            threads.submit(python, "-c", MANY_MESHES, env=env | {"RANK": rank}) for rank in "01"
        ]
    assert [rank.result().stderr for rank in started] == ["", ""]


def left_by_an_error(spec, mesh):
    with pytest.raises(ZeroDivisionError), fp.Mesh.open(spec.mesh, ranks=range(2)) as other:
        for lane in ("model", "state"):
            x = torch.ones(2, device=other.device)
            other.group(other.all, lane).allreduce(x, dist.ReduceOp.SUM).wait()
            assert x.tolist() == [2, 2]
        mesh.exchange(None)
        raise ZeroDivisionError
    return other._groups


@pytest.mark.gpu
def test_an_error_aborts_all_of_a_meshs_groups(ranks):
    assert ranks({"mesh": {"a": 2}}, left_by_an_error) == [{}, {}]


@pytest.mark.parametrize("seed", range(5))
def test_ranks_meet_in_a_store_that_earlier_launches_left_in_any_state(seed):
    store, rng = dist.HashStore(), random.Random(seed)

    def meet(rank, text, delay, seconds):
        time.sleep(delay)
        try:
            own, texts = meeting.meet(store, rank, range(3), text, timedelta(seconds=seconds))
        except Failure as error:
            return str(error)
        own.set(f"said/{rank}", text)
        return [own.get(f"said/{other}").decode() for other in range(3)], texts

    with ThreadPoolExecutor(3) as threads:
        for launch in map(str, range(4)):
            present = rng.sample(range(3), rng.choice([1, 2, 3]) if launch != "3" else 3)
            seconds = 60 if len(present) == 3 else 0.05
            calls = [threads.submit(meet, x, launch, rng.random() / 50, seconds) for x in present]
            for found in (call.result() for call in calls):
                assert found == ([launch] * 3, {launch: 0}) or (seconds < 1 and "not join" in found)
