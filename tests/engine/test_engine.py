"""The engine serves any pure function of the parameters, and not only the decoder."""

import gc

import pytest
import torch

import fn_parallel as fp
from fn_parallel import optim
from tests import jobs, oracle
from tests.pool import wholes

WIDTH = fp.Dim("mlp", 5)
LAYER = {"up": fp.Param((WIDTH, 3), fp.normal), "down": fp.Param((3, WIDTH), fp.normal)}
TREE = {"scale": fp.Param((), 0.5), "layers": [LAYER] * 3, "unused": fp.Param((2,), 1.0)}
ROWS = torch.arange(21, dtype=torch.float64).view(7, 3).cos()


def block(p, x):
    hidden = torch.tanh(x @ p["up"].local.mT)
    x = fp.psum(fp.ops.linear(hidden, p["down"]), p["down"].axes("mlp"))
    return x, x.pow(2).sum()


def loss(p, batch, style):
    x, layers = batch["x"] * p["scale"].local, p["layers"]
    if style == "by hand":
        for layer in layers:
            x, _ = block(layer, x)
        return x.sum(), len(x), None
    if style == "read outside":
        x = block(layers[1], x)[0]
    x, penalties = fp.scan(block, layers * 2 if style == "looped" else layers, x)
    if style == "read outside":
        x = block(layers[0], x)[0]
    return x.sum() + sum(penalties), len(x), {"rows": len(x)}


def custom_gradients(spec, mesh, style):
    params = fp.initialize(TREE, spec.resolve(TREE, mesh, torch.float64), fp.key(3))
    batch = fp.Batch({"x": ROWS}, spec.row_axes(mesh))
    (value, aux), grads = fp.value_and_grad(loss, 2)(params, batch, style)
    return wholes(params), wholes(grads) | {"loss": value}, aux


@pytest.mark.parametrize("stage", [0, 2, 3])
@pytest.mark.parametrize("style", ["scan", "looped", "read outside", "by hand"])
def test_any_use_of_the_weights_matches_plain_autograd(ranks, style, stage):
    spec = {"mesh": {"a": 2, "b": 2}, "batch": "a", "split": {"mlp": "b"}, "zero": {"stage": stage}}
    results = ranks(spec, custom_gradients, style)
    w = {path: x.requires_grad_() for path, x in results[0][0].items()}
    x, total = ROWS * w["scale"], 0
    order = {"looped": "012012", "read outside": "10120"}.get(style, "012")
    for turn, i in enumerate(order):
        x = torch.tanh(x @ w[f"layers.{i}.up"].mT) @ w[f"layers.{i}.down"].mT
        if style != "by hand" and (style != "read outside" or 0 < turn < 4):
            total = total + x.pow(2).sum()
    value = (x.sum() + total) / 7
    grads = torch.autograd.grad(value, list(w.values()), materialize_grads=True)
    for _, got, aux in results:
        oracle.assert_same(got, dict(zip(w, grads, strict=True)) | {"loss": value.detach()})
        assert aux == ({} if style == "by hand" else {"rows": 7})


def held_during_blocks(spec, mesh):
    """For each block's forward and then backward, the layers whose weights are in memory."""
    params = fp.initialize(TREE, spec.resolve(TREE, mesh, torch.float64), fp.key(3))
    weights, held = [], []

    def look(*_):
        held.append([i for i, w in enumerate(weights) if w.untyped_storage().size()])

    def watched(p, x):
        weights.append(p["up"].local)
        look()
        y, _ = block(p, x)
        y.register_hook(look)
        return y * 1, None

    batch = fp.Batch({"x": ROWS}, spec.row_axes(mesh))
    total = lambda p, b: (fp.scan(watched, p["layers"], b["x"])[0].sum(), 1, None)  # noqa: E731
    fp.value_and_grad(total)(params, batch)
    return held


def test_zero3_holds_one_block_at_a_time(ranks):
    spec = {"mesh": {"a": 2}, "batch": "a", "zero": {"stage": 3}}
    assert ranks(spec, held_during_blocks) == [[[0], [1], [2], [2], [1], [0]]] * 2


def hessian_vector_product(spec, mesh, folder, arrays):
    model, params, batch = jobs.prepare(spec, mesh, folder, arrays)

    def gradient(params):
        return fp.value_and_grad(model.loss, 2)(params, batch)[1]

    grads, product = torch.func.jvp(gradient, (params,), (fp.tree_map(torch.sin, params),))
    return wholes(grads), wholes(product)


def test_under_a_transform_the_plain_twins_give_second_derivatives(ranks, reference):
    model, arrays = reference("qwen3_moe"), oracle.rows(5, packed=True)
    theirs, their_loss = model.trainee()
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        weights = list(theirs.parameters())
        grads = torch.autograd.grad(their_loss(*arrays), weights, create_graph=True)
        sum((g * w.detach().sin()).sum() for g, w in zip(grads, weights, strict=True)).backward()
    split = {"experts": "a", "heads": "b", "vocab": "b"}
    spec = {"mesh": {"a": 2, "b": 2}, "batch": "a", "split": split, "zero": {"stage": 3}}
    for got, product in ranks(spec, hessian_vector_product, model.folder, arrays):
        oracle.assert_same(got, model.gradients(arrays)[1])
        oracle.assert_same(product, oracle.by_path(theirs, lambda p: p.grad))


def test_plain_autograd_refuses_a_second_derivative_that_it_would_get_wrong(reference):
    spec, mesh = fp.Spec(mesh={"a": 1}), fp.Mesh({"a": 1})
    model, params, batch = jobs.prepare(spec, mesh, reference("llama").folder, oracle.rows(2))
    params["norm"].local.requires_grad_()
    with pytest.raises(RuntimeError, match=r"torch\.func"):
        torch.autograd.grad(model.loss(params, batch)[0], params["norm"].local, create_graph=True)


def test_a_step_frees_what_it_made_without_the_garbage_collector(reference):
    spec, mesh, tx = fp.Spec(mesh={"a": 1}), fp.Mesh({"a": 1}), optim.adamw(0.1)
    model, params, batch = jobs.prepare(
        spec, mesh, reference("mixtral").folder, oracle.rows(2), "bf16"
    )
    step, state = fp.donate(jobs.make_step(model, tx, 2)), jobs.start(params, tx)
    del params

    def tensors():
        return sum(type(x) is torch.Tensor and x.ndim > 1 for x in gc.get_objects())

    state, _ = step(state, batch)
    gc.collect()
    gc.disable()
    try:
        before = tensors()
        for _ in range(2):
            state, _ = step(state, batch)
        assert tensors() == before
    finally:
        gc.enable()


def test_two_arguments_can_be_donated_to_one_step():
    described, mesh, tx = fp.Param((4, 4), 1.0), fp.Mesh({"a": 1}), optim.sgd(0.5, momentum=0.9)
    w = fp.initialize(described, fp.Spec(mesh={"a": 1}).resolve(described, mesh), fp.key(0))

    def step(w, state):
        updates, state = tx.update(fp.tree_map(torch.ones_like, w), state, w)
        return optim.apply_updates(w, updates), state

    w, state = fp.donate(fp.donate(step, 0), 1)(w, tx.init(w))
    assert w.local.unique().tolist() == [0.5] and state.step == 1


def views_of_weights(spec, mesh, where):
    def viewing(p, x):
        y, _ = block(p, x)
        shown = {"statistic": (y, p["up"].local[0]), "output": (p["up"].local[:1].expand_as(y), y)}
        return shown.get(where, (y, None))

    def loss(p, batch):
        first = p["layers"][0]["up"].local[0] if where == "aux" else None
        x, stats = fp.scan(viewing, p["layers"], batch["x"])
        seen = {"statistic": stats[0], "output": x[0], "aux": first}[where]
        return (x.sum() + seen.square().sum()) * len(x), len(x), seen

    params = fp.initialize(TREE, spec.resolve(TREE, mesh, torch.float64), fp.key(3))
    (_, seen), grads = fp.value_and_grad(loss)(params, fp.Batch({"x": ROWS}, mesh.axes()))
    return wholes(params), wholes(grads), seen


@pytest.mark.parametrize("where", ["statistic", "output", "aux"])
@pytest.mark.parametrize("freeing", [{"zero": {"stage": 3}}, {"offload": "all", "remat": "full"}])
def test_a_view_of_a_weight_outlives_the_weight(ranks, where, freeing):
    ((_, expected, _),) = ranks({"mesh": {"a": 1}}, views_of_weights, where)
    for params, grads, seen in ranks({"mesh": {"a": 2}} | freeing, views_of_weights, where):
        assert seen.equal(params[f"layers.{2 if where == 'output' else 0}.up"][0])
        oracle.assert_same(grads, expected)
