"""Schedules are lists of actions, so their claims are checked by counting."""

from collections import Counter
from fractions import Fraction
from itertools import accumulate, product
from unittest import mock

import pytest
import torch

import fn_parallel as fp
from fn_parallel.engine import schedules
from fn_parallel.ops import products
from tests import jobs, oracle

KINDS = [("1f1b", 1), ("interleaved", 2), ("interleaved", 3), ("zero_bubble", 1)]


def length(lists, chunks, cost):
    """When the last action ends, if each starts as soon as its stage and its input are ready."""
    ends, clocks, left = {}, [0] * len(lists), [list(own) for own in lists]
    for _ in range(sum(map(len, lists))):
        for stage, own in enumerate(left):
            for kind, i, chunk in own[:1]:
                needs = {
                    "forward": [("forward", i, chunk - 1)] * (chunk > 0),
                    "backward": [("forward", i, chunk)]
                    + [("backward", i, chunk + 1)] * (chunk + 1 < chunks),
                    "weights": [("backward", i, chunk)],
                }[kind]
                if all(need in ends for need in needs):
                    start = max([clocks[stage], *[ends[need] for need in needs]])
                    ends[own.pop(0)] = clocks[stage] = start + cost[kind]
    assert not any(left)
    return max(clocks)


@pytest.mark.parametrize(("schedule", "v"), KINDS)
def test_idle_share_is_the_published_one(schedule, v):
    """Idle over busy time. Narayanan et al. 2021: (p - 1) / (v m). Qi et al. 2023, for ZB-H1:
    (p - 1)(F + B - W) over m (F + B + W)."""
    for p, rounds, (f, b, w) in product([2, 3, 4, 8], [1, 2, 5], [(1, 1, 1), (4, 5, 3)]):
        m, split = p * rounds, schedule == "zero_bubble"
        cost = {"forward": f, "backward": b if split else b + w, "weights": w}
        busy = m * v * (f + b + w)
        idle = length(schedules.actions(schedule, p, p * v, m), p * v, cost) - busy
        published = Fraction(p - 1, v * m) * (Fraction(f + b - w, f + b + w) if split else 1)
        assert Fraction(idle, busy) == published


@pytest.mark.parametrize("schedule", ["1f1b", "zero_bubble"])
def test_a_stage_holds_no_more_micro_batches_than_there_are_stages(schedule):
    change = {"forward": 1, "backward": -(schedule == "1f1b"), "weights": -1}
    for p, m in product(range(1, 7), range(1, 20)):
        lists = schedules.actions(schedule, p, p, m)
        assert max(max(accumulate(change[a.kind] for a in own)) for own in lists) == min(p, m)


@pytest.mark.parametrize(("schedule", "v"), KINDS)
def test_every_program_ends_even_if_each_transfer_blocks_both_its_ends(schedule, v):
    for p, m in product(range(2, 6), range(1, 12)):
        left = [list(schedules.program(schedule, p, p * v, m, stage)) for stage in range(p)]
        ran = Counter(action for own in left for verb, action in own if verb == "run")
        assert len(ran) == ran.total() == m * p * v * (3 if schedule == "zero_bubble" else 2)
        while any(left):
            heads = [own[0] for own in left if own]
            ready = [
                h
                for h in heads
                if h[0] == "run" or {("send", h[1]), ("receive", h[1])} <= set(heads)
            ]
            assert ready
            left = [own[1:] if own and own[0] in ready else own for own in left]


def order_of_work(spec, mesh, folder):
    model, params, batch = jobs.prepare(spec, mesh, folder, oracle.rows(4))
    log, send, product = [], fp.core.transfers.send, products.write_product

    def write(out, *factors):
        log.append("w" * (len(out) != oracle.VOCAB))  # the head's comes with its forward pass
        product(out, *factors)

    with (
        mock.patch.object(fp.core.transfers, "send", lambda *a: log.append("s") or send(*a)),
        mock.patch.object(products, "write_product", write),
    ):
        fp.value_and_grad(model.loss, 4)(params, batch)
    return "".join(log).replace("w" * 7, "W")  # a layer has seven matrices


@pytest.mark.parametrize(("schedule", "order"), [("1f1b", "WsWsWsWs"), ("zero_bubble", "ssWsWsWW")])
def test_zero_bubble_sends_the_inputs_gradient_before_the_weights_matmuls(
    ranks, reference, schedule, order
):
    spec = {"mesh": {"a": 2}, "pipeline": {"axis": "a", "schedule": schedule}}
    assert ranks(spec, order_of_work, reference("llama").folder)[1] == order


MISUSES = {
    "belongs to another chunk": lambda model, p, batch: (p["norm"].local.sum(), 1, None),
    "logits have no gradient": lambda model, p, batch: model.logits(p, batch),
}


def misuse(spec, mesh, folder, name):
    """The first stage's error ends its mesh, and with it the other's wait."""
    model, params, batch = jobs.prepare(spec, mesh, folder, oracle.rows(2))
    refused = jobs.refusal(lambda: torch.func.grad(lambda p: model.loss(p, batch)[0])(params))
    try:
        with fp.Mesh.open(spec.mesh, ranks=range(2)) as own:
            model, params, batch = jobs.prepare(spec, own, folder, oracle.rows(2))
            fp.value_and_grad(lambda p, batch: MISUSES[name](model, p, batch))(params, batch)
    except (RuntimeError, fp.InputError) as error:
        return refused, str(error)


@pytest.mark.parametrize("name", MISUSES)
def test_what_a_pipeline_cannot_do_raises_on_every_rank(ranks, reference, name):
    spec = {"mesh": {"a": 2}, "pipeline": {"axis": "a"}}
    first, second = ranks(spec, misuse, reference("llama").folder, name)
    assert "Use a spec without one" in first[0] and second[0] == first[0]
    assert name in first[1] and second[1]
