"""What `fp.jit` promises of any function. Without a GPU, replays are those of `replays.py`."""

import itertools
import operator
import random
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import fn_parallel as fp
from fn_parallel import models, optim
from fn_parallel.core import recording
from tests import jobs, oracle
from tests.replays import replaying

pytestmark = pytest.mark.gpu
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
SPEC, MESH = fp.Spec(mesh={"a": 1}), fp.Mesh({"a": 1}, 0, DEVICE)
FACTOR = 2.0


@pytest.fixture(autouse=True)
def with_replays():
    with replaying():
        yield


def vector(*values):
    return torch.tensor(values, dtype=torch.float64, device=DEVICE)


def weights():
    described = {"w": fp.Param((4, 32), fp.normal)}
    return fp.initialize(described, SPEC.resolve(described, MESH, torch.float64), fp.key(0))


def test_a_replay_runs_no_python_and_earlier_results_stay_valid():
    runs = []

    def step(x, n, options):
        runs.append(None)
        return {"y": x * n + options["shift"], "next": n + 1, "half": n / 2, "x": x}

    jitted = fp.jit(step, donate=None)
    found = [jitted(vector(n, 1), n, options={"shift": 0.1 * n}) for n in range(6)]
    assert len(runs) == 2 and jitted.recordings == 1
    for n, got in enumerate(found):
        torch.testing.assert_close(got, step(vector(n, 1), n, {"shift": 0.1 * n}), rtol=0, atol=0)
        assert type(got["next"]) is int and type(got["half"]) is float


@pytest.mark.parametrize("order", [(False, True), (True, False)])
def test_a_dispatch_mode_sees_each_call_and_leaves_the_recording_alone(order):
    runs, x = [], vector(1, 2, 3).diag()
    jitted = fp.jit(lambda x: runs.append(None) or x @ x, donate=None)
    for counts in order * 4:
        with FlopCounterMode(display=False) if counts else nullcontext() as counter:
            assert jitted(x).equal(x * x)
        assert not counts or counter.get_total_flops() == 2 * 3**3
    assert len(runs) == 2 + 4 and jitted.recordings == 1


def test_other_shapes_and_switches_are_recorded_anew_and_once():
    jitted = fp.jit(lambda x, flip, name: (-x if flip else x) * len(name), donate=None)
    for n in range(4):
        for x, flip, name in (vector(n), False, "a"), (vector(n, 1), False, "a"):
            assert jitted(x, flip, name).equal(x)
        assert jitted(vector(n), True, "a").equal(-vector(n))
        assert jitted(vector(n), False, "ab").equal(vector(2 * n))
    assert jitted.recordings == 4


@pytest.mark.parametrize("seed", range(8))
def test_numbers_have_pythons_arithmetic(seed):
    draw = random.Random(seed)
    names = "add", "sub", "mul", "truediv", "floordiv", "mod", "lt", "ge"
    program = [(getattr(operator, draw.choice(names)), draw.choice([3, -7, 0.3])) for _ in range(4)]

    def step(x, n):
        results = [op(n, constant) for op, constant in program]
        return results + [op(constant, n) for op, constant in program], x * results[0]

    jitted, x = fp.jit(step, donate=None), vector(1.1).float()
    for _ in range(4):
        n = draw.randint(1, 2**40) if seed % 2 else draw.uniform(1, 9)
        (got, y), (expected, z) = jitted(x, n), step(x, n)
        assert list(map(type, got)) == list(map(type, expected)) and y.equal(z)
        assert got == expected


def test_numbers_are_equal_only_if_they_are_in_python():
    assert fp.jit(lambda n: (n == 3.0000001, n != 3.0000001), donate=None)(3) == (False, True)


def test_what_the_step_closes_over_is_honoured_when_it_changes(monkeypatch):
    rate, table, settings, array = 1.0, {"gain": [1.0]}, SimpleNamespace(shift=0.0), np.ones(1)
    on_host, on_device = torch.ones((), dtype=torch.float64), vector(1)

    def helper(x):
        return x * FACTOR + settings.shift

    def step(x):
        return helper(x) * rate * table["gain"][0] * float(array[0]) * on_host * on_device

    jitted = fp.jit(step, donate=None)

    def check():
        assert all(jitted(vector(n)).equal(step(vector(n))) for n in range(1, 5))

    check()
    rate = 3.0
    check()
    for change in (
        lambda: table["gain"].insert(0, 5.0),
        lambda: setattr(settings, "shift", 7.0),
        lambda: array.fill(11),
        lambda: on_host.fill_(13),
        lambda: on_device.fill_(17),
        lambda: monkeypatch.setitem(globals(), "FACTOR", 19.0),
    ):
        change()
        check()


READERS = {
    "item": lambda x, n: x * x.sum().item(),
    "if": lambda x, n: x if x.sum() > 0 else -x,
    "if on a number": lambda x, n: x if n % 2 else -x,
    "range": lambda x, n: sum(x for _ in range(n)),
    "print": lambda x, n: (f"{x}", x),
    "mask": lambda x, n: x[x > 0].sum(),
    "nonzero": lambda x, n: x.nonzero(),
    "slice": lambda x, n: x[:n],
}


@pytest.mark.parametrize("name", READERS)
def test_reading_a_value_is_an_error_or_with_fallback_a_note(name, capsys):
    with pytest.raises(fp.InputError, match=r"fp\.jit .* reads .*test_jit\.py"):
        fp.jit(READERS[name], donate=None)(vector(1, -2), 1)
    jitted = fp.jit(READERS[name], donate=None, fallback=True)
    for n in range(1, 4):
        assert repr(jitted(vector(n, -2), n)) == repr(READERS[name](vector(n, -2), n))
    assert capsys.readouterr().err.count("runs unrecorded, since it reads") == 1


def counting():
    calls = 0

    def step(x):
        nonlocal calls
        calls += 1
        return x * calls

    return step


@pytest.mark.parametrize(
    "make",
    [
        counting,
        lambda: lambda x: x * random.random(),
        lambda: lambda x: x + torch.tensor([np.random.rand()], device=x.device),
        lambda: lambda x, both=iter([torch.sin, torch.cos]): next(both)(x),  # noqa: B008
    ],
)
def test_a_second_call_that_differs_from_the_first_is_an_error(make):
    jitted = fp.jit(make(), donate=None)
    jitted(vector(1))
    with pytest.raises(fp.InputError, match=r"fp\.jit .* not the same at each call"):
        jitted(vector(1))


def test_a_change_in_place_and_an_unknown_result_are_errors():
    with pytest.raises(fp.InputError, match="in place"):
        fp.jit(lambda x: x.add_(1), donate=None)(vector(1))
    with pytest.raises(fp.InputError, match="returns a SimpleNamespace"):
        fp.jit(lambda x: SimpleNamespace(x=x + 1), donate=None)(vector(1))


STEPS = {
    "fused": lambda p, x: optim.apply_updates(p, fp.tree_map(lambda w: w * x, p)),
    "by hand": lambda p, x: fp.tree_map(lambda w: w + w * x, p),
}


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("donate", [0, None])
def test_a_state_goes_round_with_few_recordings_also_after_a_load(name, donate):
    runs = []
    jitted = fp.jit(lambda p, x: (runs.append(None), STEPS[name](p, x))[1], donate)
    state, expected = weights(), weights()
    for n in range(12):
        if n == 8:
            state = fp.tree_map(torch.clone, state)
        before, old = state, expected
        state, expected = jitted(state, vector(n)), STEPS[name](expected, vector(n))
        assert state["w"].local.equal(expected["w"].local)
        if donate is None:
            assert before["w"].local.equal(old["w"].local)
        elif name == "fused":
            with pytest.raises(RuntimeError, match="donated"):
                before["w"].whole()
    assert len(runs) <= 3


def test_under_a_transform_or_another_jit_it_is_the_plain_function():
    inner = fp.jit(lambda x: (x**3).sum(), donate=None)
    outer = fp.jit(lambda x: torch.func.grad(inner)(x) + inner(x), donate=None)
    assert [outer(vector(n)).item() for n in range(4)] == [3 * n**2 + n**3 for n in range(4)]
    x = vector(2).requires_grad_()
    assert [torch.autograd.grad(inner(x), x)[0].item() for _ in range(3)] == [12] * 3


@pytest.mark.parametrize("by_index", [False, True])
def test_micro_batches_are_recorded_once_unless_python_must_tell_them_apart(by_index):
    runs, gains = itertools.count(), [1.0 + i for i in range(40)]

    def loss(p, batch):
        next(runs)
        gain = gains[batch.first_row] if by_index else batch.first_row + 1.0
        return (fp.ops.linear(batch["x"], p["w"]).square().sum() * gain), len(batch), None

    step, params = fp.value_and_grad(loss, 20), weights()
    jitted = fp.jit(step, donate=None)
    for n in range(4):
        batch = fp.Batch({"x": torch.randn(39, 32, dtype=torch.float64)}, MESH.all)
        before = next(runs) + 1
        (mean, _), grads = jitted(params, batch)
        assert n == 0 or next(runs) - before == [20 if by_index else 3, 0, 0][n - 1]
        (expected, _), expected_grads = step(params, batch)
        assert mean.equal(expected) and grads["w"].local.equal(expected_grads["w"].local)


def test_a_bad_id_in_any_micro_batch_is_refused_by_a_replay():
    model = models.from_config(oracle.TINY | {"model_type": "llama"})
    step, params = fp.jit(fp.value_and_grad(model.loss, 5), None), model.load(SPEC, MESH, "fp32")
    ids = oracle.rows(5)[0]
    for row in [None, None, *range(5)]:
        bad = ids if row is None else ids.index_fill(0, torch.tensor(row), 99)
        refusal = jobs.refusal(lambda: step(params, fp.data.batch(bad, SPEC, MESH)))  # noqa: B023
        assert refusal is None if row is None else "token id 99" in refusal


def plus_one(params):
    return optim.apply_updates(params, fp.tree_map(torch.ones_like, params))


def test_a_result_in_the_states_memory_is_gone_once_the_state_is_donated():
    look = fp.jit(lambda params: fp.tree_map(torch.Tensor.double, params), donate=None)
    step, params = fp.jit(lambda params: (plus_one(params),) * 2), weights()
    params, twin = step(params)
    for _ in range(4):
        kept = look(params), twin
        assert kept[0]["w"].local.equal(kept[1]["w"].local)
        params, twin = step(params)
        for tree in kept:
            with pytest.raises(RuntimeError, match="donated"):
                tree["w"].whole()


def test_an_average_of_the_weights_may_start_as_the_weights():
    @fp.jit
    def step(state):
        params = plus_one(state[0])
        return params, fp.tree_map(lambda mean, x: mean.lerp(x, 0.5), state[1], params)

    state, start = (weights(),) * 2, weights()["w"].local
    for _ in range(4):
        state = step(state)
    torch.testing.assert_close([x["w"].local for x in state], [start + 4, start + 3.0625])


def test_a_capture_that_fails_is_told_by_its_own_cause():
    def step(x):
        with torch.enable_grad():
            if recording.current().capturing:
                raise RuntimeError("on purpose")
            return x + 1

    jitted = fp.jit(step, None)
    with pytest.raises(fp.InputError, match="cannot be captured: RuntimeError: on purpose"):
        for _ in range(4):
            assert jitted(vector(1)) == 2
