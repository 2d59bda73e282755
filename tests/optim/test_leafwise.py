"""A user's optimizer rule gives one device's numbers under every spec, or is refused."""

import os
import random

import pytest
import torch

import fn_parallel as fp
from fn_parallel import optim
from tests import jobs, oracle
from tests.draws import draw
from tests.engine.test_fast_path import fast_path
from tests.pool import wholes
from tests.replays import replaying

ALONE = {"mesh": {"a": 1}}
RATE = optim.schedule("cosine", 0.02, warmup=1, decay_until=5)


def adam(grad, weight, slots, step, decay):
    mu, nu = slots[0].lerp(grad, 0.1), slots[1].lerp(grad * grad, 0.05)
    direction = mu / (1 - 0.9**step) / ((nu / (1 - 0.95**step)).sqrt() + 1e-4)
    return -RATE(step) * (direction + 0.1 * weight if decay else direction), (mu, nu)


def mixing(grad, weight, slots, step, decay):
    """Each element of the result depends on all the others, and on its own place."""
    mu = slots[0] / step + grad.flatten().cumsum(0).view_as(grad)
    return -0.01 * mu * weight.norm() / (1 + mu.norm()), (mu,)


def gradients(params, step):
    """The same on every mesh."""
    described = {path: fp.Param(x.layout.shape, fp.normal) for path, x in params.items()}
    return fp.initialize(described, {p: x.layout for p, x in params.items()}, fp.key(step))


def three_updates(spec, mesh, folder, whole):
    params = fp.leaves(jobs.prepare(spec, mesh, folder, oracle.rows(1), trainable="!norm")[1])
    tx = optim.leafwise(mixing, ["mu"], True) if whole else optim.leafwise(adam, ["mu", "nu"])
    trains = [path for path, x in params.items() if x.layout.trainable]

    @fp.jit
    def step(state, grads):
        updates, opt_state = tx.update(grads, state[1], state[0])
        return optim.apply_updates(state[0], updates), opt_state

    before, state, seen = wholes(params), (params, tx.init(params)), []
    for turn in range(3):
        grads = gradients(state[0], turn)
        seen.append(wholes(grads))
        state = step(state, grads)
    return before, seen, trains, wholes(state[0])


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(int(os.environ.get("DRAWS", 5))))
@pytest.mark.slow
def test_a_rule_gives_the_numbers_of_whole_leaves_under_random_specs(ranks, reference, seed):
    family, config, spec, *_ = draw(7000 + seed)
    folder = reference(family, **config).folder
    weights, seen, trains, got = ranks(spec, three_updates, folder, False)[-1]
    groups = [
        {"params": [weights[p] for p in trains if (weights[p].ndim > 1) == decays]}
        | {"weight_decay": 0.1 * decays}
        for decays in (False, True)
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=1e-4)
    for step, grads in enumerate(seen, 1):
        for path in trains:
            weights[path].grad = grads[path]
        for group in optimizer.param_groups:
            group["lr"] = RATE(step)
        optimizer.step()
    oracle.assert_same(got, weights)

    weights, seen, trains, got = ranks(spec, three_updates, folder, True)[-1]
    for path in trains:
        for at in range(len(weights[path])) if ".experts." in path else [...]:
            slots = (torch.zeros_like(weights[path][at]),)
            for step, grads in enumerate(seen, 1):
                update, slots = mixing(grads[path][at], weights[path][at], slots, step, True)
                weights[path][at] += update
    oracle.assert_same(got, weights)


def small(spec=None, mesh=None, dtype=torch.float64):
    described = {"w": fp.Param((8, 32), fp.normal), "b": fp.Param((64,), 1.0, decay=False)}
    described |= {"v": fp.Param((16, 32), fp.normal), "s": fp.Param((), 2.0, decay=False)}
    layouts = (spec or fp.Spec(**ALONE)).resolve(described, mesh or fp.Mesh({"a": 1}), dtype)
    return fp.initialize(described, layouts, fp.key(0))


def fused_steps(spec, mesh):
    def run(descend):
        tx, params = optim.chain(optim.clip_by_global_norm(1.0), descend), small(spec, mesh, half)
        state = params, tx.init(params)
        addresses = [x.local.data_ptr() for x in params.values()]

        @fp.jit
        def step(state, grads):
            updates, opt_state = tx.update(grads, state[1], state[0])
            return optim.apply_updates(state[0], updates), opt_state

        for turn in range(5):
            state = step(state, gradients(state[0], turn))
        return wholes(state), addresses == [x.local.data_ptr() for x in state[0].values()]

    half = torch.bfloat16
    with fast_path() as compiled:
        got, graphs = run(optim.leafwise(adam, ["mu", "nu"])), compiled()
    with replaying():
        replayed = run(optim.leafwise(adam, ["mu", "nu"]))
    return got, replayed, graphs, run(optim.adamw(RATE, eps=1e-4))[0]


@pytest.mark.gpu
def test_an_elementwise_rule_is_one_pass_in_place_with_its_state_at_adamws_paths(ranks):
    ((compiled, replayed, graphs, expected),) = ranks(ALONE, fused_steps)
    assert graphs == (2, 0)  # with decay and without, whatever the sizes and the step
    for got, in_place in compiled, replayed:
        assert in_place
        oracle.assert_same(got, expected, 1e-5)


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("plain", [False, True])
def test_a_rule_may_return_its_inputs(whole, plain):
    tx = optim.leafwise(lambda g, w, s, *_: (g, (s[1], w)), ["older", "old"], whole)
    params, first = wholes(small()) if plain else small(), wholes(small())
    state = params, tx.init(params)

    @fp.donate
    def step(state):
        updates, opt_state = tx.update(state[0], state[1], state[0])
        return optim.apply_updates(state[0], updates), opt_state

    params, kept = step(step(state))
    for tree, times in (params, 4), (kept.old, 2), (kept.older, 1):
        oracle.assert_same(
            tree if plain else wholes(tree), {p: times * x for p, x in first.items()}
        )


@pytest.mark.parametrize(
    ("update", "cause"),
    [
        (lambda g, w, step: g / g.norm().clamp(min=1e9), "uses linalg_vector_norm.*whole=True"),
        (lambda g, w, step: g - g.mean(-1, keepdim=True), "uses mean"),
        (lambda g, w, step: g / w.numel(), "uses numel"),
        (lambda g, w, step: g if w.ndim > 1 else -g, "uses ndim"),
        (lambda g, w, step: g / w.shape[0], "uses shape"),
        (lambda g, w, step: g.flip(0), "uses flip"),
        (lambda g, w, step: g * torch.arange(7), "uses arange"),
        (lambda g, w, step: g if step > 5 else -g, "torch.where"),
        (lambda g, w, step: g + torch.randn_like(g), "generator"),
        (lambda g, w, step: w.mul_(2), "changes an input"),
        (lambda g, w, step: w.data.mul_(2), "changes an input"),
        (lambda g, w, step: torch.mul(g * 1, 0.5, out=w), "changes an input"),
        (lambda g, w, step: g / float(g.numpy().max()), "uses numpy"),
        (lambda g, w, step: step, "the weight's shape"),
    ],
)
def test_a_rule_whose_numbers_would_depend_on_the_spec_is_refused(update, cause):
    with pytest.raises(fp.InputError, match=cause):
        optim.leafwise(lambda g, w, slots, step, decay: (update(g, w, step), ())).init(small())


def test_slots_are_checked():
    for slots in ["mu", "mu"], ["step"], ["a.b"]:
        with pytest.raises(fp.InputError, match="distinct names"):
            optim.leafwise(adam, slots)
    with pytest.raises(fp.InputError, match="a tuple of 1 slots"):
        optim.leafwise(lambda g, w, slots, *_: (g, slots[0]), ["mu"]).init(small())


@pytest.mark.parametrize("whole", [False, True])
def test_a_gradient_flows_through_a_rule(whole):
    params = small()

    def after(rate):
        tx = optim.leafwise(lambda g, *_: (-rate * g.masked_fill(g < 0, 0).float(), ()), (), whole)
        updates, _ = tx.update(params, tx.init(params), params)
        return optim.apply_updates(params, updates)["w"].local.sum()

    slope = torch.func.grad(after)(torch.tensor(0.1, dtype=torch.float64))
    assert slope == pytest.approx(-params["w"].local.relu().sum().item())


def test_each_leaf_goes_to_the_first_pattern_that_matches():
    params = optim.train_only(small(), "!s")
    tx = optim.by_leaf({"w": optim.sgd(1.0), "[wv]": optim.sgd(0.5, 0.9), "b": optim.sgd(0.25)})
    state = tx.init(params)
    assert list(wholes(state)) == ["1.velocity.v"]
    new = wholes(optim.apply_updates(params, tx.update(params, state, params)[0]))
    left = {"w": 0, "v": 0.5, "b": 0.75, "s": 1}
    assert all(new[path].equal(x * left[path]) for path, x in wholes(params).items())


@pytest.mark.parametrize(
    ("patterns", "cause"),
    [
        (["w", "b"], 'no pattern matches the trainable leaf "v"'),
        (["x", "*"], '"x" matches no leaf'),
        (["*", "w"], '"w" matches only leaves that are taken'),
    ],
)
def test_patterns_that_leave_something_out_are_refused(patterns, cause):
    with pytest.raises(fp.InputError, match=cause):
        optim.by_leaf(dict.fromkeys(patterns, optim.sgd(0.1))).init(small())


def resumed(spec, mesh, folder):
    params = small(spec, mesh)
    built_in, own = (
        optim.by_leaf({"b": optim.sgd(0.1), "*": tx})
        for tx in (optim.adamw(RATE, eps=1e-4), optim.leafwise(adam, ["mu", "nu"]))
    )
    _, saved = built_in.update(gradients(params, 0), built_in.init(params), params)
    fp.save(saved, folder)
    loaded = fp.load(own.init(params), folder)
    pairs = (built_in, saved), (own, loaded)
    return [wholes(tx.update(gradients(params, 1), state, params)) for tx, state in pairs]


def test_a_rule_goes_on_from_a_checkpoint_of_adamw(ranks, tmp_path):
    (expected, got), _ = ranks({"mesh": {"a": 2}, "zero": {"stage": 1}}, resumed, tmp_path / "c")
    oracle.assert_same(got, expected)


def each_of_two_rules(spec, mesh):
    params, found = small(spec, mesh, torch.bfloat16), []
    with fast_path():
        for rate in 1.0, 2.0:
            tx = optim.leafwise(lambda grad, *_, rate=rate: (rate * grad, ()))
            updates, _ = tx.update(params, tx.init(params), params)
            found.append((updates["w"].local / params["w"].local).mean().item())
    return found


def test_rules_of_the_same_code_keep_their_own_numbers_when_compiled(ranks):
    assert ranks(ALONE, each_of_two_rules) == [[1, 2]]


def in_place(grad, weight, slots, step, decay):
    most = grad.clone().abs_()
    torch.maximum(slots[0].detach(), most, out=most)
    return (grad * 1).copysign_(-weight).mul_(step).add_(most, alpha=2), (most,)


def with_a_changing_rate(spec, mesh):
    @fp.jit
    def step(params, rate):
        tx = optim.leafwise(lambda grad, *_: (-rate * grad, ()))
        return optim.apply_updates(params, tx.update(params, tx.init(params), params)[0])

    params = small(spec, mesh, torch.bfloat16)
    with fast_path() as compiled:
        for rate in 0.5, 0.25, 0.75, 0.5:
            params = step(params, rate)
        return params["b"].local.unique().tolist(), compiled()


@pytest.mark.gpu
def test_a_rule_may_close_over_an_argument_of_the_step_and_is_compiled_once(ranks):
    assert ranks(ALONE, with_a_changing_rate) == [([0.5 * 0.75 * 0.25 * 0.5], (1, 0))]


def test_a_rule_may_work_in_place_on_tensors_of_its_own():
    params, tx = small(), optim.leafwise(in_place, ["most"])
    updates, _ = tx.update(params, tx.init(params), params)
    w = params["w"].local
    torch.testing.assert_close(updates["w"].local, 2 * w.abs() - w)


def test_an_update_has_the_closure_of_its_own_time():
    params, rates = small(), [0.1, torch.tensor(0.0, dtype=torch.float64)]
    tx = optim.leafwise(lambda grad, *_: (rates[0] * grad + rates[1], ()))
    first = tx.update(params, tx.init(params), params)[0]
    rates[0] = 0.2
    rates[1].add_(1).requires_grad_()
    second = tx.update(params, tx.init(params), params)[0]
    assert (first["s"].local, second["s"].local) == (0.2, 1.4)
    assert torch.autograd.grad(second["b"].local.sum(), rates[1]) == (64,)


def test_jit_refuses_a_rule_whose_python_differs_from_call_to_call():
    tx = optim.leafwise(lambda grad, *_: (random.random() * grad, ()))
    step = fp.jit(lambda p, state: optim.apply_updates(p, tx.update(p, state, p)[0]))
    params = step(small(), tx.init(small()))
    with pytest.raises(fp.InputError, match="not the same at each call"):
        step(params, tx.init(params))


def test_an_overflow_is_skipped_though_a_whole_rule_could_not_take_it():
    params = {"w": small()["w"]}
    rule = optim.leafwise(lambda grad, *_: (torch.linalg.svd(grad, False)[2], ()), whole=True)
    grads, tx = fp.tree_map(lambda x: x / 0, params), optim.with_loss_scale(rule)
    updates, state = tx.update(grads, tx.init(params), params)
    assert state.skipped and not updates["w"].local.any()
    assert rule.update(grads, rule.init(params), params)[0]["w"].local.isnan().all()
