"""fp8's products against their formula, its kernels against their twins, and whole steps."""

from dataclasses import replace
from itertools import pairwise
from unittest import mock

import pytest
import torch

import fn_parallel as fp
from benchmarks import families
from fn_parallel import models, optim, tools
from fn_parallel.core import fast
from fn_parallel.core.collectives import AS_IT_IS
from fn_parallel.core.trees import map_leaves
from fn_parallel.ops import fp8, mlp, weights
from fn_parallel.ops.kernels import casts, dense_fp8, swiglu_fp8
from tests import draws, jobs, oracle, runs
from tests.commands import in_process, metrics
from tests.engine.test_fast_path import GPU, fast_path
from tests.pool import wholes

ONE = fp.Spec(mesh={"a": 1}), fp.Mesh({"a": 1})
DEVICE = "cuda" if GPU else "cpu"


def factors(seed, *shapes):
    """Rows and columns of very different sizes, so that a scale on the wrong side shows."""
    torch.manual_seed(seed)
    spread = [torch.randn(*x[:-1], 1).exp() * torch.randn(x[-1]).exp() for x in shapes]
    return [(torch.randn(x.shape) * x).bfloat16() for x in spread]


def three_products(x, w, dy):
    """In float64, of factors that torch has rounded to e4m3 a row at a time."""

    def rounded(a):
        scale = (448 / a.double().abs().amax(1, True)).log2().floor().exp2()
        return (a * scale).to(torch.float8_e4m3fn).double() / scale

    return [rounded(a) @ rounded(b).mT for a, b in ((x, w), (dy, w.mT), (dy.mT, x.mT))]


def error(got, expected):
    return float((got.double().cpu() - expected.double()).norm() / expected.double().norm())


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("way", ["trained", "frozen", "under vmap"])
def test_a_linear_layers_three_products_round_each_row_of_their_factors(seed, way):
    (x, w, dy), frozen = factors(seed, (48, 32), (16, 32), (48, 16)), way == "frozen"

    def loss(params, batch, key=None):
        y = fp.ops.linear(fp.gather(params["x"]).local, fp.gather(params["layers"][0]["w"]))
        return (y.float() * dy).sum(), 1, {"y": y}

    described = {
        "x": fp.Param(x.shape, 0.0),
        "layers": [{"w": fp.Param(w.shape, 0.0, frozen=frozen)}],
    }
    params = models.from_function(described, loss).load(*ONE, "fp8")
    params["x"].local.copy_(x), params["layers"][0]["w"].local.copy_(w)
    batch = fp.Batch({"unused": torch.zeros(1)}, ONE[1].axes())

    def products(_):
        (_, aux), grads = fp.value_and_grad(loss)(params, batch)
        return aux["y"], grads["x"].local, grads["layers"][0]["w"].local

    got = [x[0] for x in torch.vmap(products)(torch.zeros(1))] if "vmap" in way else products(0)
    for ours, theirs in [*zip(got, three_products(x, w, dy), strict=True)][: 3 - frozen]:
        assert error(ours, theirs) < 2**-8  # the result's own rounding to bf16
    assert error(got[0], x.float() @ w.float().mT) > 2**-6


@pytest.mark.parametrize("seed", range(3))
def test_a_slice_rounds_as_the_whole_does(seed):
    (x,) = factors(seed, (9, 64))
    whole, parts = (
        torch.cat([q.float() * s for q, s in map(fp8.cast, x.chunk(n, 1))], 1) for n in (1, 3)
    )
    is_normal = x.abs() >= x.abs().amax(1, True) * 2**-13
    assert whole[is_normal].equal(parts[is_normal]) and is_normal.float().mean() > 0.95
    for bad in torch.inf, torch.nan:
        assert not fp8.products(x.index_fill(1, torch.tensor(3), bad), x, None).isfinite().any()
    assert not fp8.products(x * 0, x, None).any()


@pytest.mark.gpu
@pytest.mark.parametrize("ends", [None, [0, 0, 131, 140]])
def test_the_kernels_give_the_twins_numbers_at_sizes_that_do_not_divide(ends):
    x, w, dy = factors(0, (150, 70), (3, 21, 70) if ends else (21, 70), (150, 21))
    dtype = torch.bfloat16 if GPU else torch.float16  # the interpreter has no bf16

    def three(device):
        a, b, c = (t.to(device, dtype) for t in (x, w, dy))
        bounds, total = (
            ends and torch.tensor(ends, device=device),
            torch.empty(w.shape, device=device),
        )
        for add in False, True:
            fp8.outer_products(total, c, a, bounds, add)
        return fp8.products(a, b, bounds), fp8.products(c, b.mT, bounds), total / 2

    twins = three("cpu")
    with fast_path():
        for got, twin in zip(three(DEVICE), twins, strict=True):
            assert error(got, twin) < 2**-8
    for e, (start, stop) in enumerate(pairwise(ends or [])):
        exact = dy[start:stop].float().mT @ x[start:stop].float()
        assert error(twins[2][e], exact) < 0.06 if stop > start else not twins[2][e].any()


@pytest.mark.gpu
def test_the_kernels_cast_rows_and_columns_as_the_twin_does():
    (x,) = factors(0, (2, 3, 150, 80))
    x = x.to(DEVICE, torch.bfloat16 if GPU else torch.float16)
    x[0, 0, 5], x[0, 1, 7, 9] = 0, 448

    def assert_same(found, values, scales):
        assert found[0].float().equal(values.float()) and found[1].equal(scales.squeeze(-1))

    parts = [x[0, 0], x[1, 0, :, :48].contiguous(), x[1, 1, :, :5].contiguous()]
    values, scales = casts.by_row(parts)
    assert_same((values, scales[:, 0]), *fp8.cast(torch.cat(parts, 1)))
    parts = [x[0], x[1, :, :7].contiguous()]
    padded = [torch.nn.functional.pad(y.mT, (0, -y.shape[1] % 16)) for y in parts]
    assert_same(casts.by_column(parts), *fp8.cast(torch.cat(padded, 2)))
    values, scales = fp8.cast(x[0, :1])
    picks = torch.randint(-1, 150, (384,), dtype=torch.int32, device=DEVICE)
    found = casts.by_column([values], scales, picks.new_tensor([256]), picks)
    values, scales = fp8.cast((values.float() * scales).mT)
    picked = (values.float()[..., picks] * (picks >= 0))[..., :256]
    assert_same((found[0][..., :256], found[1]), picked, scales)
    x[0, 0, 3, 4] = torch.nan
    assert not casts.by_row([*x[0]])[1][3].isfinite() | casts.by_column([x[0]])[1][0, 4].isfinite()


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 16), (37, 272)] + [(1500, 14336)] * GPU)
def test_the_activations_kernels_cast_as_the_twin_does_and_lose_nothing_by_column(shape):
    half = torch.bfloat16 if GPU else torch.float16
    d, gate, up = (x.to(DEVICE, half) / 4 for x in factors(0, shape, shape, shape))
    up[:, 3] *= 2**-14  # a column that underflows in its rows, and is rounded up there
    wide = [x.double().requires_grad_() for x in (gate, up)]
    exact = torch.nn.functional.silu(wide[0]) * wide[1]
    hidden, found = swiglu_fp8.hidden(gate, up), swiglu_fp8.cast_hidden(gate, up)
    assert error(hidden, exact.detach().cpu()) < 2**-8
    for ours, twins in zip(found, fp8.cast(hidden), strict=False):
        assert ours.float().equal(twins.float())
    gradients = swiglu_fp8.gradients(d, gate, up)
    twin = fp8.cast(torch.cat(torch.autograd.grad(exact, wide, d.double()), 1))
    assert error(fp8._widened(*gradients[:2]), fp8._widened(*twin).cpu()) < 2**-8
    for cast in found, gradients:
        with fast_path():
            columns = fp8._widened(*fp8._by_column(*cast))[:, : len(d)].mT
        rows = fp8._widened(*cast[:2])
        assert error(columns, rows.cpu()) < 2**-12
    largest = fp8._widened(*found[:2]).abs().amax(0)
    assert (found[2].view(torch.float32) >= largest).all()


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(5, 8, 16), (130, 264, 400)] + [(4104, 2056, 40_000)] * GPU)
def test_a_weights_gradient_is_scaled_and_added_by_its_matmul(shape, monkeypatch):
    (M, N, K), half = shape, torch.bfloat16 if GPU else torch.float16
    if K < 1000:
        monkeypatch.setattr(dense_fp8, "FAST_TERMS", 256)
    a, b = (fp8.cast(x.to(DEVICE) / 8) for x in factors(0, (M, K), (N, K)))
    exact = ((a[0].double() * a[1]) @ (b[0].double() * b[1]).mT).cpu()
    for dtype, adds in (torch.float32, [False, True]), (half, [False]):
        out = torch.full((M, N), torch.nan, dtype=dtype, device=DEVICE)
        for add in adds:
            dense_fp8.product(out, *a, *b, add)
        assert error(out, len(adds) * exact) < 2**-7  # a quarter of fp8's own rounding


def in_fp16(params):
    """The interpreter has no bf16."""
    return map_leaves(lambda x: fp.Sharded(x.local, replace(x.layout, dtype=torch.float16)), params)


def gradients_of(described, loss, device, precision):
    """Summed over two micro-batches, and with the `y` of the loss's aux."""
    mesh = fp.Mesh({"a": 1}, device=torch.device(device))
    params = models.from_function(described, loss).load(ONE[0], mesh, precision)
    params = in_fp16(params) if precision == "fp8" and not GPU else params
    batch = fp.Batch({"unused": torch.zeros(2)}, mesh.axes())
    (_, aux), grads = fp.value_and_grad(loss, 2)(params, batch)
    return wholes(grads) | {"y": aux["y"].cpu()}


def assert_rounds_as_its_twin(described, loss, without_the_twin):
    exact, twin = (gradients_of(described, loss, "cpu", x) for x in ("fp64", "fp8"))
    with fast_path(), without_the_twin:
        found = gradients_of(described, loss, DEVICE, "fp8")
    for name, x in exact.items():
        assert error(found[name], x) < 1.1 * error(twin[name], x), name
    assert error(found["y"], twin["y"]) < error(twin["y"], exact["y"]) / 2


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(("activation", "D"), [("swiglu", 272), ("clamped", 48)])
def test_the_fused_experts_round_as_the_plain_ones_do(activation, D):
    torch.manual_seed(0)
    chosen, shares = torch.randint(2, (140, 2)) * 2, torch.rand(140, 2)  # none chooses expert 1
    dy, E = torch.randn(140, D), fp.Dim("experts", 3)
    shapes = {"gate": (E, 144, D), "up": (E, 144, D), "down": (E, D, 144)}
    shapes |= {f"{name}_bias": x[:2] for name, x in shapes.items() if activation == "clamped"}
    experts = {name: fp.Param(x, lambda *at: fp.normal(*at) / 9) for name, x in shapes.items()}
    described = {"x": fp.Param(dy.shape, fp.normal), "layers": [{"moe": {"experts": experts}}]}

    def loss(p, batch, key=None):
        own = [fp.gather(p["layers"][0]["moe"]["experts"][name]) for name in shapes]
        x = fp.gather(p["x"]).local
        routed = x, chosen.to(x.device), shares.to(x.device)
        y = fp.ops.routed_experts(
            *routed, *own[:3], batch.axes, activation=activation, biases=own[3:]
        )
        return (y * dy.to(x.device)).sum(), 1, {"y": y.double()}

    assert_rounds_as_its_twin(described, loss, mock.patch.object(fp8, "products", None))


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "D", "F"), [(5, 24, 16), (140, 272, 384)])
def test_the_fused_mlp_rounds_as_the_plain_one_does(tokens, D, F):
    (dy,) = factors(0, (tokens, D))
    shapes = {"gate": (F, D), "up": (F, D), "down": (D, F)}
    layer = {name: fp.Param(x, lambda *at: fp.normal(*at) / 9) for name, x in shapes.items()}
    described = {"x": fp.Param(dy.shape, fp.normal), "layers": [layer]}

    def loss(p, batch, key=None):
        y = mlp.swiglu(fp.gather(p["x"]).local, *(fp.gather(p["layers"][0][x]) for x in shapes))
        return (y * dy.to(y.device)).sum(), 1, {"y": y.double()}

    assert_rounds_as_its_twin(described, loss, mock.patch.object(mlp, "plain", None))


@pytest.mark.gpu
def test_projections_of_one_input_round_as_they_do_apart():
    """Their gradients share each row's scale, though they differ in size."""
    sizes = {"q": 72, "k": 16, "v": 21}
    dy = torch.cat(
        [x * 8**i for i, x in enumerate(factors(0, *[(70, n) for n in sizes.values()]))], 1
    )
    layer = {name: fp.Param((n, 40), fp.normal) for name, n in sizes.items()}
    described = {"x": fp.Param((70, 40), fp.normal), "layers": [layer]}

    def loss(p, batch, key=None):
        ys = weights.linears(fp.gather(p["x"]).local, *fp.gather(p["layers"][0]).values())
        y = torch.cat(ys, 1)
        return (y * dy.to(y.device) / 2**10).sum(), 1, {"y": y.double()}

    assert_rounds_as_its_twin(described, loss, mock.patch.object(weights, "linear", None))


@pytest.mark.gpu
def test_an_mlp_gives_the_same_bits_when_it_trains_is_frozen_or_has_fresh_adapters():
    shapes = {"gate": (48, 24), "up": (48, 24), "down": (24, 48)}
    x, mesh = factors(0, (37, 24))[0].to(DEVICE), fp.Mesh({"a": 1}, device=torch.device(DEVICE))
    layer = {name: fp.Param(x, lambda *at: fp.normal(*at) / 9) for name, x in shapes.items()}

    def loss(p, batch, key=None):
        own = [fp.gather(p["layers"][0][name]) for name in shapes]
        y = mlp.swiglu(x.to(own[0].layout.dtype), *own)
        return y.float().sum(), 1, {"y": y.double()}

    def result(model, transform):
        params = model.load(ONE[0], mesh, "fp8")
        params = params if GPU else in_fp16(params)
        with fast_path():
            return transform(model.loss)(params, fp.Batch({"unused": torch.zeros(1)}, mesh.axes()))

    model = models.from_function({"layers": [layer]}, loss)
    frozen = result(model, fp.evaluate)[1]["y"]
    for trained in model, models.lora(model, 2):
        assert result(trained, fp.value_and_grad)[0][1]["y"].equal(frozen)


def casts_of_weights(spec, mesh, micro_batches):
    def loss(p, batch, key=None):
        def block(w, x):
            return fp.ops.linear(x, w["w"]), None

        x = batch["x"].bfloat16() * fp.gather(p["gain"]).local
        return fp.scan(block, p["layers"], x)[0].float().square().sum(), 1, None

    described = {"gain": fp.Param((16,), 1.0), "layers": [{"w": fp.Param((16, 16), fp.normal)}] * 2}
    params = models.from_function(described, loss).load(spec, mesh, "fp8")
    batch = fp.Batch({"x": factors(0, (6, 16))[0]}, spec.row_axes(mesh))

    def gradients():
        return wholes(fp.value_and_grad(loss, micro_batches)(params, batch)[1])

    gradients()
    for leaf in params["layers"]:
        leaf["w"].local.mul_(1.3)
    with mock.patch.object(fp8, "once_a_step", lambda sinks, name, derive: derive()):
        expected = gradients()
    with mock.patch.object(fp8, "_cast_weights", wraps=fp8._cast_weights) as casts:
        torch.testing.assert_close(gradients(), expected, rtol=0, atol=0)
    return casts.call_count


@pytest.mark.parametrize(("stage", "each"), [(1, 1), (3, 3)])
def test_weights_that_stay_are_cast_once_a_step(ranks, stage, each):
    """Two layers, by rows and by columns. Under ZeRO-3 no cast may outlast its weight."""
    spec = {"mesh": {"a": 2}, "batch": "a", "zero": {"stage": stage}}
    assert ranks(spec, casts_of_weights, 3) == [4 * each] * 2


EP = {"mesh": {"a": 2}, "batch": "a", "split": {"experts": "a"}}


def with_and_without_fp8_on_the_links(spec, mesh, biased):
    torch.manual_seed(0)
    x, dy = (torch.randn(140, 48) * torch.randn(140, 1).mul(3).exp() for _ in "xy")
    rows = {"x": x, "dy": dy, "chosen": torch.rand(140, 4).topk(2)[1], "w": torch.rand(140, 2)}
    E = fp.Dim("experts", 4)
    shapes = {"gate": (E, 32, 48), "up": (E, 32, 48), "down": (E, 48, 32)}
    shapes |= {f"{name}_bias": x[:2] for name, x in shapes.items() if biased}
    experts = {name: fp.Param(x, fp.normal) for name, x in shapes.items()}

    def loss(p, batch, key=None):
        own = [fp.gather(p["layers"][0]["experts"][name]) for name in shapes]
        x = batch["x"].bfloat16() * fp.gather(p["gain"]).local
        y = fp.ops.routed_experts(
            x, batch["chosen"], batch["w"], *own[:3], batch.axes, biases=own[3:]
        )
        return (y * batch["dy"]).sum(), 1, None

    described = {"gain": fp.Param((48,), 1.0), "layers": [{"experts": experts}]}
    params = models.from_function(described, loss).load(spec, mesh, "fp8")

    def gradients():
        (mean, _), grads = fp.value_and_grad(loss)(params, fp.Batch(rows, spec.row_axes(mesh)))
        return wholes(grads) | {"loss": mean}

    with mock.patch.object(fp8, "ROWS", AS_IT_IS):
        expected = gradients()
    return gradients(), expected


@pytest.mark.gpu
@pytest.mark.parametrize("biased", [False, True])
def test_tokens_that_travel_in_fp8_change_no_bit(ranks, biased):
    for got, expected in ranks(EP, with_and_without_fp8_on_the_links, biased):
        torch.testing.assert_close(got, expected, rtol=0, atol=0)


@pytest.mark.parametrize(("rank", "share"), [(0, 0.75), (2, 1)])
def test_fp8_saves_a_quarter_of_the_tokens_traffic_unless_adapters_read_them(rank, share):
    model = models.from_config(oracle.TINY | {"model_type": "mixtral", "hidden_size": 2048})
    model = models.lora(model, rank, targets="*experts*") if rank else model

    def sent(precision):
        job = tools.Job(model, optim.sgd(0.1), precision)
        flows = tools.plan(job, fp.Spec.from_dict(EP), (2, 64)).ranks[0].traffic
        return sum(x.bytes for x in flows if x.collective == "all_to_all")

    assert sent("fp8") / sent("bf16") == pytest.approx(share, abs=0.01)


def flat(grads):
    return torch.cat([x.flatten().double() for x in grads.values()])


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.slow] * n) for n in range(2)])
def test_a_random_spec_is_no_further_from_transformers_than_one_device(ranks, reference, seed):
    family, config, spec, arrays, micro_batches = draws.draw(6200 + seed)
    model = reference(family, **config)
    truth = model.gradients(arrays)[1]

    def off(found):
        return error(flat({path: found["grads"][path] for path in truth}), flat(truth))

    alone = off(jobs.gradients(*ONE, model.folder, arrays, 1, "fp8"))
    split = ranks(spec, jobs.gradients, model.folder, arrays, micro_batches, "fp8")
    assert off(split[0]) < 1.5 * alone < 0.75


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 2])
def test_a_block_in_fp8_is_one_graph(rank):
    def block(p, x):
        return x + fp.ops.linear(fp.ops.linear(x, p["up"]).relu(), p["down"]), None

    def loss(params, batch, key=None):
        return fp.scan(block, params["layers"], batch["x"])[0].float().square().sum(), 1, None

    def small(key, positions):
        return 0.2 * fp.normal(key, positions)

    layer = {"up": fp.Param((24, 20), small), "down": fp.Param((20, 24), small)}
    model = models.from_function({"layers": [layer] * 2}, loss)
    model = models.lora(model, rank) if rank else model

    def gradient(device):
        mesh = fp.Mesh({"a": 1}, device=torch.device(device))
        batch = fp.Batch({"x": factors(0, (10, 20))[0]}, mesh.axes())
        return flat(
            wholes(fp.value_and_grad(model.loss, 2)(model.load(ONE[0], mesh, "fp8"), batch)[1])
        )

    twin = gradient("cpu")
    with fast_path() as counts:
        assert error(gradient(DEVICE), twin) < (0.05 if GPU else 2**-8)
        assert counts()[0] > 0 == counts()[1]


@pytest.mark.parametrize("family", ["granitemoe", "openai-gpt", "gpt_oss", "deepseek_v3"])
def test_every_matrix_of_a_block_but_the_router_is_multiplied_in_fp8(tmp_path, family):
    families.save_random(family, tmp_path)
    model = models.from_pretrained(tmp_path)
    params, batch = model.load(*ONE, "fp8"), fp.data.batch(torch.tensor([[3, 4, 5, 6]]), *ONE)
    marked = {path: x for path, x in fp.leaves(params).items() if x.layout.fp8}
    assert not [path for path in marked if "router" in path or "embed" in path]
    fp.evaluate(model.loss)(params, batch)  # a module's first use runs it twice
    with mock.patch.object(fp8, "products", wraps=fp8.products) as products:
        fp.evaluate(model.loss)(params, batch)
    seen = sum(call.args[1].numel() for call in products.call_args_list)
    assert seen == sum(x.local.numel() for x in marked.values()) > 0


@pytest.mark.parametrize("width", [16, 20])
def test_a_module_may_change_a_products_result_in_place(width):
    block = torch.nn.Sequential(torch.nn.Linear(8, width, bias=False), torch.nn.ReLU(inplace=True))
    model = models.from_module(
        torch.nn.Sequential(block), lambda call, batch: (call(batch["x"]).sum(), 1, None)
    )
    batch = fp.Batch({"x": torch.randn(40, 8)}, ONE[1].axes())
    got, expected = (
        fp.value_and_grad(model.loss)(model.load(*ONE, x), batch)[1]["0.0.weight"].local
        for x in ("fp8", "fp32")
    )
    assert error(got, expected) < 0.25


def test_a_plan_knows_that_frozen_weights_from_fp8_files_are_float32(reference):
    def peak(**changes):
        model = models.from_pretrained(reference("llama").folder, config={"dtype": "bfloat16"})
        model = models.lora(model._with_config(dict(model.hf_config) | changes), 2)
        return tools.plan(tools.Job(model, optim.sgd(1)), ONE[0], (1, 8)).ranks[0].peak

    assert peak(quantization_config={"quant_method": "fp8"}) > peak()


def test_a_card_without_fp8_is_refused(reference):
    model = models.from_pretrained(reference("llama").folder)
    with mock.patch.object(fast, "lacks_fp8", lambda _: True):
        assert "Use bf16" in jobs.refusal(lambda: tools.Job(model, optim.sgd(1), "fp8").start(*ONE))


@pytest.mark.slow
def test_a_run_in_fp8_goes_through_every_command(reference, tmp_path):
    file, out = runs.write(tmp_path, reference("mixtral").folder), tmp_path / "out"
    assert in_process("train", file, "precision=fp8", "steps=4", f"out={tmp_path}/whole") == 0
    for steps in 2, 4:
        assert in_process("train", file, "precision=fp8", f"steps={steps}") == 0
    runs.assert_same(out, tmp_path / "whole")
    assert in_process("train", file, "steps=4", f"out={tmp_path}/exact") == 0
    losses = [[line["loss"] for line in metrics(x)] for x in (out, tmp_path / "exact")]
    assert losses[0] == pytest.approx(losses[1], rel=0.03)
    for command in "plan", "verify":
        assert in_process(command, file, "precision=fp8", f"out={tmp_path}/new") == 0
    assert in_process("export", out, tmp_path / "export", "--dtype", "fp8") == 2
    assert in_process("export", out, tmp_path / "export") == 0
