"""Transforms through sharded models, against plain autograd on transformers in float64."""

import os
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

import fn_parallel as fp
from fn_parallel import models, optim
from fn_parallel.core import recording
from tests import jobs, oracle
from tests.draws import draw
from tests.pool import wholes

pytestmark = pytest.mark.slow
SPECS = {
    "4-zero3-experts-heads": {
        "mesh": {"a": 2, "b": 2},
        "batch": "a",
        "split": {"experts": "a", "heads": "b", "vocab": "b"},
        "zero": {"stage": 3},
        "remat": "full",
    },
    "8-zero3-experts-heads-ring": {
        "mesh": {"a": 2, "b": 2, "c": 2},
        "batch": "a",
        "sequence": {"b": "gather", "c": "ring"},
        "split": {"experts": ["a", "c"], "heads": "b", "expert_mlp": "b"},
        "zero": {"stage": 3},
        "remat": "selective",
    },
}
ARRAYS, RATE = oracle.rows(3, packed=True), 0.03


def direction(params):
    return fp.tree_map(torch.sin, params)


def transformed(spec, mesh, folder):
    model, params, batch = jobs.prepare(spec, mesh, folder, ARRAYS)
    tangent, tx = direction(params), optim.adamw(1.0, eps=1e-3)

    def loss(p):
        return fp.evaluate(model.loss)(p, batch)[0]

    def gradient(p, batch=batch):
        return fp.value_and_grad(model.loss, 2)(p, batch)[1]

    def example(*row):
        grads = gradient(
            params, fp.data.batch(row[0][None], spec, mesh, *[x[None] for x in row[1:]])
        )
        return wholes(grads), fp.global_norm(grads)

    def after_a_step(start):
        updates, _ = tx.update(gradient(start["params"]), tx.init(params), start["params"])
        scaled = fp.tree_map(lambda x: x * start["rate"], updates)
        return loss(optim.apply_updates(start["params"], scaled))

    rate = torch.tensor(RATE, dtype=torch.float64, device=mesh.device)
    through = fp.grad(after_a_step)({"params": params, "rate": rate})
    each, norms = torch.vmap(example)(*ARRAYS)
    return {
        "grad": wholes(fp.grad(loss)(params)),
        "jvp": {"loss": torch.func.jvp(loss, (params,), (tangent,))[1]},
        "forward over reverse": wholes(torch.func.jvp(gradient, (params,), (tangent,))[1]),
        "reverse over reverse": wholes(fp.vjp(gradient, params)[1](tangent)[0]),
        "examples": each | {"norms": norms},
        "through a step": wholes(through["params"]) | {"rate": through["rate"]},
    }


def by_autograd(reference):
    model, loss = reference.trainee()
    names, weights = zip(*model.named_parameters(), strict=True)

    def gradient(value, inputs=weights):
        return torch.autograd.grad(value, inputs, create_graph=True, materialize_grads=True)

    def named(tensors):
        found = dict(zip(weights, tensors, strict=False))
        return oracle.by_path(model, lambda p: found.get(p, p * 0))

    grads = gradient(loss(*ARRAYS))
    slope = sum((g * w.detach().sin()).sum() for g, w in zip(grads, weights, strict=True))
    curvature = named(gradient(slope))
    rows = [reference.gradients([x[i : i + 1] for x in ARRAYS])[1] for i in range(3)]
    rate = torch.tensor(RATE, dtype=torch.float64, requires_grad=True)
    expected = {
        "grad": named(grads),
        "jvp": {"loss": slope.detach()},
        "forward over reverse": curvature,
        "reverse over reverse": curvature,
        "examples": {path: torch.stack([row[path] for row in rows]) for path in rows[0]}
        | {"norms": torch.stack([oracle.norm(row) for row in rows])},
    }
    # AdamW's first step, written out.
    stepped = {
        name: w - rate * (g / (g.abs() + 1e-3) + 0.1 * w * (w.ndim > 1))
        for name, w, g in zip(names, weights, grads, strict=True)
    }
    with torch.nn.utils.stateless._reparametrize_module(model, stepped, tie_weights=True):
        *through, by_rate = gradient(loss(*ARRAYS), (*weights, rate))
    return expected | {"through a step": named(through) | {"rate": by_rate.detach()}}


def check(ranks, spec, reference):
    with sdpa_kernel(SDPBackend.MATH):
        expected = by_autograd(reference)
    for got in ranks(spec, transformed, reference.folder):
        for name in expected:
            oracle.assert_same(got[name], expected[name])


@pytest.mark.parametrize("name", SPECS)
def test_each_transform_is_plain_autograds_on_one_device(ranks, reference, name):
    check(ranks, SPECS[name], reference("qwen3_moe"))


# By default, draws with ranks that have no rows, and parts that are empty.
@pytest.mark.parametrize("seed", range(int(os.environ.get("DRAWS", 0))) or [6, 16])
@pytest.mark.gpu
def test_each_transform_works_under_random_specs(ranks, reference, seed):
    family, config, spec, *_ = draw(1000 + seed)
    check(ranks, spec | {"pipeline": None}, reference(family, **config))


def along_a_line(spec, mesh, folder):
    """Pairs that must agree: a derivative by a rarer route, and by reverse mode."""
    model, params, batch = jobs.prepare(spec, mesh, folder, ARRAYS)
    zero = torch.zeros((), dtype=torch.float64, device=mesh.device)

    def at(t):
        return fp.tree_map(lambda w: w + t * w.sin(), params)

    def loss(t):
        return fp.evaluate(model.loss)(at(t), batch)[0]

    def norm(t):
        return fp.global_norm(fp.value_and_grad(model.loss)(at(t), batch)[1])

    def balance(t):
        return fp.evaluate(model.balanced(0.1).loss)(at(t), batch)[1]["balance_loss"]

    def second_update(momentum):
        tx = optim.sgd(1.0, momentum)
        _, state = tx.update(params, tx.init(params), params)
        return fp.global_norm(tx.update(params, state, params)[0])

    with forward_ad.dual_level():
        dual = forward_ad.unpack_dual(norm(forward_ad.make_dual(zero, zero + 1))).tangent
    return [
        (torch.func.jacfwd(torch.func.jacfwd(loss))(zero), fp.grad(fp.grad(loss))(zero)),
        (dual, fp.grad(norm)(zero)),
        (fp.grad(balance)(zero), (balance(zero + 1e-6) - balance(zero - 1e-6)) / 2e-6),
        (fp.grad(second_update)(zero), fp.global_norm(params)),
    ]


def test_rarer_derivatives_are_right_too(ranks, reference):
    spec = {"mesh": {"a": 2}, "batch": "a", "split": {"experts": "a"}, "zero": {"stage": 3}}
    for got, expected in ranks(spec, along_a_line, reference("mixtral").folder)[0]:
        assert expected != 0 and got.item() == pytest.approx(expected.item(), rel=1e-6)


def with_a_teacher(spec, mesh, folder):
    model, params, batch = jobs.prepare(spec, mesh, folder, ARRAYS)
    taught = torch.ones((), device=mesh.device, requires_grad=True) * 2

    def loss(params, batch, gain):
        total, count, aux = model.loss(params, batch)
        return total * gain, count, aux

    (mean, _), grads = fp.value_and_grad(loss)(params, batch, taught)
    results = mean, fp.evaluate(loss)(params, batch, taught)[0], fp.global_norm(grads)
    assert not any(x.requires_grad for x in results)
    return [x.item() for x in results[:2]], 2 * fp.evaluate(model.loss)(params, batch)[0].item()


@pytest.mark.parametrize("size", [1, 2])
def test_an_argument_that_requires_grad_is_a_constant(ranks, reference, size):
    spec = {"mesh": {"a": size}, "batch": "a"}
    means, expected = ranks(spec, with_a_teacher, reference("mixtral").folder)[0]
    assert means == pytest.approx([expected] * 2, rel=1e-10)


def test_every_backward_pass_stays_on_the_callers_thread():
    """On a GPU's own, ranks order a second derivative's collectives differently, and hang."""
    threaded = []

    def note(_):
        threaded.append(torch._C._is_multithreading_enabled())

    def cube(w):
        (y := w**3).register_hook(note)
        return y

    def gradient(w):
        return fp.value_and_grad(lambda w, _: (cube(w["w"]), 1, None))({"w": w}, w)[1]["w"]

    w = torch.tensor(2.0)
    for derivative in gradient, fp.grad(cube), fp.grad(gradient), fp.grad(torch.func.grad(cube)):
        threaded.clear()
        assert derivative(w) == 12 and threaded and not any(threaded)
    assert torch._C._is_multithreading_enabled()


def misuses(spec, mesh, folder):
    model, params, batch = jobs.prepare(spec, mesh, folder, ARRAYS)

    def loss(p):
        return fp.value_and_grad(model.loss)(p, batch)[0][0]

    def norm(scale):
        return fp.global_norm(fp.tree_map(lambda x: x * scale, params))

    tracked = fp.tree_map(lambda x: x.clone().requires_grad_(), params)
    return [
        jobs.refusal(lambda: torch.func.grad(loss)(params)),
        jobs.refusal(lambda: torch.func.grad(lambda p: model.loss(p, batch)[0])(params)),
        jobs.refusal(lambda: torch.func.grad(norm)(torch.tensor(2.0))),
        jobs.refusal(lambda: loss(tracked)),
        jobs.refusal(lambda: model.loss(tracked, batch)[0].backward()),
        jobs.refusal(lambda: fp.gather(tracked).norm.local.sum().backward()),
    ]


def test_torchs_own_reverse_mode_is_refused_where_it_would_miss_a_sum(ranks, reference):
    spec = {"mesh": {"a": 2}, "batch": "a"}
    for messages in ranks(spec, misuses, reference("llama").folder):
        assert all("fp.grad" in str(message) for message in messages)


def by_a_plain_tensor(spec, mesh):
    own = torch.tensor(1.0 + mesh.rank, device=mesh.device)
    return fp.grad(lambda x: fp.psum(own * x, mesh.all))(torch.ones_like(own))


def test_a_function_with_no_sharded_leaf_finds_its_mesh_by_its_collectives(ranks):
    assert ranks({"mesh": {"a": 2}}, by_a_plain_tensor) == [3, 3]


NORMS = {
    "layer": lambda x, w: F.layer_norm(x, (4,), w, w),
    "native": lambda x, w: torch.native_layer_norm(x, (4,), w, None, 1e-5)[0],
    "instance": lambda x, w: F.instance_norm(x, weight=w),
    "aten's instance": lambda x, w: torch.instance_norm(x, w, w, None, None, True, 0, 1e-3, False),
    "batch": lambda x, w: F.batch_norm(x, None, None, w, w, training=True),
    "aten's batch": lambda x, w: torch.batch_norm(x, w, w, None, None, True, 0, 1e-3, False),
    "fixed batch": lambda x, w: F.batch_norm(x, *x.new_ones(2, 4), w),
    "group": lambda x, w: F.group_norm(x, 2, w),
    "rms": lambda x, w: F.rms_norm(x, (4,), w),
}


@pytest.mark.parametrize("name", NORMS)
def test_a_pure_models_norms_have_the_differences_of_torchs_for_derivatives(name):
    spec, mesh = fp.Spec(mesh={"a": 1}), fp.Mesh({"a": 1})
    model = models.from_function(
        {"x": fp.Param((3, 4, 4), fp.normal), "w": fp.Param((4,), fp.normal)},
        lambda p, *_: (NORMS[name](p["x"].local, p["w"].local).sin().sum(), 1, None),
    )
    params, zero = model.load(spec, mesh, "fp64"), torch.zeros((), dtype=torch.float64)
    batch, forward = fp.Batch({"x": zero[None]}, mesh.axes()), torch.func.jacfwd

    def at(t):
        return fp.tree_map(lambda w: w + t * w.cos(), params)

    for lower, derivatives in [
        (lambda t: fp.evaluate(model.loss)(at(t), batch)[0], [forward, forward, fp.grad]),
        (lambda t: fp.global_norm(fp.value_and_grad(model.loss)(at(t), batch)[1]), [forward] * 2),
        (lambda t: model.loss(at(t), batch)[0], [fp.grad] * 3),
    ]:
        for derive in derivatives:
            difference = (lower(zero + 1e-6) - lower(zero - 1e-6)) / 2e-6
            lower = derive(lower)
            assert lower(zero).item() == pytest.approx(difference.item(), rel=1e-5)


@pytest.mark.parametrize("remat", ["none", "full"])
@pytest.mark.parametrize("name", NORMS)
def test_a_transform_within_a_plain_step_has_right_norms_too(name, remat):
    def block(p, x):
        x = x * p["w"].local
        return torch.func.jvp(lambda x: NORMS[name](x, p["w"].local), (x,), (x.cos(),))[1], None

    def loss(p, batch):
        return fp.scan(block, p["layers"], batch["x"])[0].sin().sum(), 1, None

    spec, mesh = fp.Spec(mesh={"a": 1}, remat=remat), fp.Mesh({"a": 1})
    model = models.from_function({"layers": [{"w": fp.Param((4,), fp.normal)}]}, loss)
    params = model.load(spec, mesh, "fp64")
    batch = fp.Batch({"x": torch.arange(48.0).double().view(3, 4, 4).sin()}, mesh.axes())
    above, below = (
        fp.evaluate(loss)(fp.tree_map(lambda w, by=by: w + by, params), batch)[0]
        for by in (1e-6, -1e-6)
    )
    found = fp.value_and_grad(loss)(params, batch)[1]["layers"][0]["w"].local.sum()
    assert found.item() == pytest.approx((above - below).item() / 2e-6, rel=1e-5)


def test_a_pure_models_loss_compiles_as_one_graph():
    spec, mesh = fp.Spec(mesh={"a": 1}), fp.Mesh({"a": 1})
    model = models.from_function(
        {"w": fp.Param((4,), 2.0)}, lambda p, *_: (p["w"].local.sum(), 1, None)
    )
    compiled = torch.compile(model.loss, fullgraph=True, backend="eager")
    assert compiled(model.load(spec, mesh), None)[0] == 8


def test_outside_our_functions_a_transform_gets_torchs_own_norm():
    x = torch.arange(12.0).view(3, 4).sin()
    assert torch.vmap(lambda row: F.layer_norm(row, (4,)))(x).equal(F.layer_norm(x, (4,)))


def compiled_around(spec, mesh, folder):
    model, params, batch = jobs.prepare(spec, mesh, folder, ARRAYS)

    def gradient(p):
        return fp.value_and_grad(model.loss)(p, batch)[1]

    functions = [
        gradient,
        fp.grad(lambda p: fp.evaluate(model.loss)(p, batch)[0]),
        lambda p: torch.func.jvp(gradient, (p,), (direction(p),))[1],
    ]
    pairs = [(torch.compile(fn, backend="aot_eager"), fn) for fn in functions]
    return [[wholes(fn(params)) for fn in pair] for pair in pairs]


def test_a_users_compile_around_a_transform_changes_nothing(ranks, reference):
    spec = {"mesh": {"a": 2}, "batch": "a", "split": {"experts": "a"}, "zero": {"stage": 3}}
    for compiled, plain in ranks(spec, compiled_around, reference("mixtral").folder)[0]:
        oracle.assert_same(compiled, plain)


UNDER = {
    "grad": lambda f: torch.func.grad(lambda x: f(x).sum())(torch.ones(2, 3)),
    "jvp": lambda f: torch.func.jvp(f, (torch.ones(2, 3),), (torch.ones(2, 3),))[1],
    "vmap": lambda f: torch.vmap(f)(torch.ones(2, 3)),
}


@pytest.mark.gpu
@pytest.mark.parametrize(("outer", "inner"), list(product(UNDER, UNDER)))
def test_a_host_tensor_keeps_its_examples_and_derivatives_on_its_way_to_the_device(outer, inner):
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")

    def nested(move):
        def both(x, y):
            assert not (recording.is_constant(x * 2) or recording.is_constant(y * 2))
            return move(x * 2, device).sin().sum() * move(y * 2, device).sin()

        return UNDER[outer](lambda x: UNDER[inner](lambda y: both(x, y)))

    assert nested(recording.to_device).equal(nested(torch.Tensor.to))
