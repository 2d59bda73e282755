"""Optimizers give the numbers of torch.optim, and steps are pure unless they are donated to."""

import math

import pytest
import torch
from torch import Tensor

import fn_parallel as fp
from fn_parallel import optim
from tests import jobs, oracle
from tests.pool import wholes

FOUR = {"mesh": {"a": 2, "b": 2}, "batch": ["a", "b"], "split": {"experts": "b"}}
SPECS = {
    "1-single": {"mesh": {"a": 1}},
    "4-zero1": FOUR | {"zero": {"stage": 1}},
    "4-zero3-tensor": FOUR | {"batch": "a", "split": {"heads": "b"}, "zero": {"stage": 3}},
}
RATE = {"kind": "linear", "lr": 0.02, "warmup": 2, "decay_until": 6}
RATES = [0.01, 0.02, 0.015, 0.01, 0.005]
OPTIMIZERS = {
    "adamw": (optim.adamw, torch.optim.AdamW, {"betas": (0.8, 0.9), "eps": 1e-6}, 2),
    "sgd": (optim.sgd, torch.optim.SGD, {}, 1),
    "momentum": (optim.sgd, torch.optim.SGD, {"momentum": 0.9}, math.inf),
}


def five_steps(spec, mesh, folder, name, donate, trainable="*"):
    make, _, options, order = OPTIMIZERS[name]
    descend = make(optim.schedule(**RATE), weight_decay=0.3, **options)
    tx = optim.chain(optim.clip_by_global_norm(0.01, order), descend)
    model, params, _ = jobs.prepare(spec, mesh, folder, oracle.rows(1), trainable=trainable)
    step, state = jobs.make_step(model, tx, micro_batches=2), jobs.start(params, tx)
    norms = []
    for seed in range(5):
        ids, *rest = oracle.rows(5, seed=seed)
        state, _ = (fp.donate(step) if donate else step)(
            state, fp.data.batch(ids, spec, mesh, *rest)
        )
        norms.append(float(state.opt_state[0].norm))
    return wholes(state.params), norms, list(wholes(state.opt_state))


def expected_steps(reference, name, trains=lambda name: True):
    _, make, options, order = OPTIMIZERS[name]
    model, loss = reference.trainee()
    params = [p for name, p in model.named_parameters() if trains(name)]
    groups = [
        {"params": [p for p in params if p.ndim > 1], "weight_decay": 0.3},
        {"params": [p for p in params if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer, norms = make(groups, **options), []
    for seed, rate in enumerate(RATES):
        model.zero_grad()
        loss(*oracle.rows(5, seed=seed)).backward()
        norms.append(float(torch.nn.utils.clip_grad_norm_(params, 0.01, order)))
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
    assert min(norms) > 0.01  # or nothing was clipped
    return oracle.by_path(model), norms


@pytest.mark.parametrize(
    ("spec", "name", "donate"),
    [
        *((spec, "adamw", True) for spec in SPECS),
        *(("4-zero1", name, False) for name in OPTIMIZERS),
        ("1-single", "momentum", True),
    ],
)
def test_five_clipped_steps_match_torch_optim(ranks, reference, spec, name, donate):
    model = reference("qwen3_moe")
    params, norms = expected_steps(model, name)
    for got, got_norms, _ in ranks(SPECS[spec], five_steps, model.folder, name, donate):
        oracle.assert_same(got, params)
        assert got_norms == pytest.approx(norms, abs=1e-10)


def test_frozen_leaves_neither_move_nor_have_state(ranks, reference):
    model, patterns = reference("qwen3_moe"), ["layers.*.moe.*", "!*.router"]
    params, _ = expected_steps(model, "adamw", lambda name: ".experts." in name)
    for got, _, state in ranks(SPECS["4-zero1"], five_steps, model.folder, "adamw", True, patterns):
        oracle.assert_same(got, params)
        assert len(state) == 2 * 2 * 3 and all(".experts." in path for path in state)


@pytest.mark.parametrize(
    ("kind", "options", "rates"),
    [
        ("constant", {"warmup": 2}, [2, 4, 4, 4, 4, 4]),
        ("linear", {"warmup": 1, "decay_until": 5, "min_lr": 2}, [4, 3.5, 3, 2.5, 2, 2]),
        ("cosine", {"warmup": 2, "decay_until": 5}, [2, 4, 3, 1, 0, 0]),
        ("wsd", {"decay_until": 5}, [4, 4, 4, 4, 0, 0]),
        ("wsd", {"decay_until": 6, "decay_steps": 4, "min_lr": 2}, [4, 4, 3.5, 3, 2.5, 2]),
    ],
)
def test_schedules_follow_their_formulas(kind, options, rates):
    assert list(map(optim.schedule(kind, 4, **options), range(1, 7))) == pytest.approx(rates)
    assert optim.schedule(kind, 4, **options)(0) == (0 if "warmup" in options else 4)


@pytest.fixture
def small():
    described = {"w": fp.Param((3, 2), fp.normal), "b": fp.Param((2,), 1.0, decay=False)}
    layouts = fp.Spec(mesh={"a": 1}).resolve(described, fp.Mesh({"a": 1}), torch.float64)
    tx = optim.adamw(0.1)

    def step(state):
        updates, opt_state = tx.update(state.params, state.opt_state, state.params)
        params = optim.apply_updates(state.params, updates)
        return state._replace(params=params, opt_state=opt_state), state.params["b"]

    return jobs.start(fp.initialize(described, layouts, fp.key(0)), tx), step


def test_a_step_leaves_its_inputs_untouched(small):
    state, step = small
    before = fp.tree_map(torch.clone, wholes(state))
    first, second = wholes(step(state)[0]), wholes(step(state)[0])
    oracle.assert_same(wholes(state), before, 0)
    oracle.assert_same(first, second, 0)
    assert not first["params.w"].equal(before["params.w"])


def test_a_donated_leaf_is_gone_unless_the_step_returns_it(small):
    state, step = small
    expected = wholes(step(state)[0])
    new, kept = fp.donate(step)(state)
    oracle.assert_same(wholes(new), expected, 0)
    assert kept.local.tolist() == [1, 1]
    with pytest.raises(RuntimeError, match="donated"):
        state.params["w"].local  # noqa: B018


SHARING = {
    "train_only": lambda params: optim.train_only(params, "w"),
    "the same tensors": lambda params: fp.tree_map(Tensor.double, params),
    "views": lambda params: fp.tree_map(Tensor.detach, params),
}


@pytest.mark.parametrize("wrap", [fp.donate, fp.jit])
@pytest.mark.parametrize("share", SHARING)
@pytest.mark.parametrize("donated", range(3))
def test_every_tree_that_shares_a_donated_leaf_loses_it(small, wrap, share, donated):
    trees = [small[0].params]
    trees += [SHARING[share](trees[0]), SHARING[share](SHARING[share](trees[0]))]
    copy = fp.tree_map(torch.clone, trees[0])
    new = wrap(lambda p: optim.apply_updates(p, fp.tree_map(torch.ones_like, p)))(trees[donated])
    assert new["w"].local.equal(copy["w"].local + 1)
    for tree in trees:
        with pytest.raises(RuntimeError, match="donated"):
            tree["w"].whole()


def test_freezing_a_leaf_is_never_hidden_by_a_recording(small):
    params, step = small[0].params, fp.jit(lambda p: optim.apply_updates(p, p), donate=None)
    for _ in range(3):
        assert step(params)["b"].local.tolist() == [2, 2]
    assert step(optim.train_only(params, "w"))["b"].local.tolist() == [1, 1]
    assert step.recordings == 2


def test_a_thousand_updates_may_come_before_one_is_applied():
    described = {"w": fp.Param((3, 2), fp.normal)}
    layouts = fp.Spec(mesh={"a": 1}).resolve(described, fp.Mesh({"a": 1}), torch.float64)
    params, tx = fp.initialize(described, layouts, fp.key(0)), optim.adamw(0.1, weight_decay=0)
    state, theirs = tx.init(params), params["w"].local.clone()
    optimizer = torch.optim.AdamW([theirs], 0.1, (0.9, 0.95), weight_decay=0)
    for step in range(1000):
        grads = fp.tree_map(lambda x, step=step: (x * step).cos(), params)
        updates, state = tx.update(grads, state, params)
        theirs.copy_(params["w"].local).grad = grads["w"].local
        optimizer.step()
    torch.testing.assert_close(optim.apply_updates(params, updates)["w"].local, theirs)


def test_an_update_is_never_made_from_weights_that_changed_since(small):
    state, _ = small
    updates, _ = optim.adamw(0.1).update(state.params, state.opt_state, state.params)
    state.params["w"].local.mul_(100)
    with pytest.raises(RuntimeError, match="changed in place"):
        updates["w"].whole()


def test_plain_tensors_train_as_leaves_held_whole():
    torch.manual_seed(0)
    w, x, y = torch.randn(3, 2), torch.randn(5, 3), torch.randn(5, 2)
    tx, theirs = optim.adamw(0.1), w.clone().requires_grad_()
    gradient = fp.value_and_grad(lambda p, b: (((b[0] @ p - b[1]) ** 2).sum(), len(b[0]), None), 2)
    (loss, _), grads = gradient(w, (x, y))
    new = optim.apply_updates(w, tx.update(grads, tx.init(w), w)[0])
    expected = ((x @ theirs - y) ** 2).sum(1).mean()
    expected.backward()
    torch.optim.AdamW([theirs], 0.1, (0.9, 0.95), weight_decay=0.1).step()
    torch.testing.assert_close((loss, grads, new), (expected, theirs.grad, theirs))


@pytest.mark.parametrize(("patterns", "cause"), [(["x*"], "matches no leaf"), (["!*"], "nothing")])
def test_patterns_that_train_nothing_are_refused(small, patterns, cause):
    with pytest.raises(fp.InputError, match=cause):
        optim.train_only(small[0].params, patterns)
