"""A module's random numbers are the same under every spec, or it is refused."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fn_parallel as fp
from fn_parallel import models, optim, tools
from fn_parallel.engine.buckets import Bucket
from tests import jobs, oracle
from tests.models.test_module_habits import language_model
from tests.pool import wholes

pytestmark = pytest.mark.slow

# As many positions as rows, so that no shape tells which is which.
X = torch.randn(5, 5, 8, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
SPEC, MESH, KEY = fp.Spec(mesh={"a": 1}), fp.Mesh({"a": 1}), fp.key(7)
ZERO3 = {"mesh": {"a": 2}, "batch": "a", "zero": {"stage": 3}}
SPECS = [ZERO3 | {"remat": "full"}, {"mesh": {"a": 4}, "batch": "a", "remat": "selective"}]


def by_expert(block, x):
    flat = x.flatten(0, 1)
    chosen = (flat[:, 0] > 0).nonzero()[:, 0]
    return flat.index_add(0, chosen, F.dropout(flat[chosen], 0.5, block.training)).view(x.shape)


def attention(block, x):
    return F.scaled_dot_product_attention(*[x[:, None]] * 3, dropout_p=0.5 * block.training)[:, 0]


OF_A_ROW = {
    "dropout": lambda b, x: F.dropout(x, 0.5, b.training),
    "channels": lambda b, x: F.alpha_dropout(F.dropout1d(x, 0.3, b.training), 0.3, b.training),
    "flattened": lambda b, x: F.dropout(x.flatten(0, 1), 0.5, b.training).view(x.shape),
    "by expert": by_expert,
    "attention": attention,
    "sequence first": lambda b, x: b.attention(*[x.transpose(0, 1)] * 3)[0].transpose(0, 1),
    "recurrent": lambda b, x: b.recurrent(x)[0],
    "jitter": lambda b, x: x * torch.empty_like(x).uniform_(0.5, 1.5) + torch.randn_like(x),
    "depth": lambda b, x: x * x.new_empty(len(x), 1, 1).bernoulli_(0.7),
}
OTHERS = {
    "weight noise": lambda b, x: F.dropout(x @ F.dropout(b.weight, 0.5, b.training), 0.1),
    "python": lambda b, x: x * random.random(),
    "numpy": lambda b, x: x * np.random.rand(),
    "generator": lambda b, x: x * torch.rand(1, generator=torch.Generator()),
    "sometimes": lambda b, x: F.dropout(x) if x.abs().max() > 100 else x,
    "nothing": lambda b, x: F.scaled_dot_product_attention(*[F.dropout(x, 0.0)[:, None]] * 3)[:, 0],
}
SKIPS = {None: lambda: False, "scalar": lambda: torch.rand([]) < 0.4}
SKIPS["vector"] = lambda: torch.empty(1).uniform_().item() < 0.4


class Block(nn.Linear):
    def __init__(self, name):
        super().__init__(8, 8)
        self.name = name
        if name == "sequence first":
            self.attention = nn.MultiheadAttention(8, 2, dropout=0.5)
        if name == "recurrent":
            self.recurrent = nn.GRU(8, 8, 2, batch_first=True, dropout=0.5)

    def forward(self, x):
        return x + (OF_A_ROW | OTHERS)[self.name](self, super().forward(x)).tanh()


class Net(nn.Module):
    def __init__(self, name, skip=None, depth=2):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.skip = nn.ModuleList(Block(name) for _ in range(depth)), skip
        self.double()

    def forward(self, x):
        for layer in self.layers:
            x = x if self.training and SKIPS[self.skip]() else layer(x)
        return x


def squares(call, batch):
    total = call(batch["x"]).square().sum()
    return total, len(batch["x"]), {"total": total}


def results(spec, mesh, module, ways=(1, 2, "wrapped"), x=X, loss=squares, key=KEY):
    model, batch = models.from_module(module, loss), fp.Batch({"x": x}, spec.row_axes(mesh))
    params, found = model.load(spec, mesh, "fp64"), []
    for way in ways:
        wrapped = fp.value_and_grad(lambda *args: model.loss(*args))
        step = wrapped if way == "wrapped" else fp.value_and_grad(model.loss, way)
        (mean, aux), grads = step(params, batch, key)
        found.append(wholes(grads) | {"loss": mean} | aux)
    return found


@pytest.mark.parametrize("name", OF_A_ROW)
def test_each_row_draws_what_plain_torch_draws_from_its_seed(ranks, name):
    module = Net(name)
    found = [each for spec in SPECS for each in ranks(spec, results, module)[0]]
    total = 0
    for number, row in enumerate(X):
        torch.manual_seed(int(fp.fold_in(KEY, number)))
        total = total + module(row[None]).square().sum()
    (total / len(X)).backward()
    expected = {path: p.grad for path, p in module.named_parameters()}
    for got in found + results(SPEC, MESH, module):
        oracle.assert_same(got, expected | {"loss": total.detach() / 5, "total": total.detach()})


@pytest.mark.parametrize(
    ("name", "skip"), [("dropout", "scalar"), ("dropout", "vector"), ("weight noise", None)]
)
def test_a_draw_that_does_not_grow_with_the_rows_is_one_for_all(ranks, name, skip):
    module = Net(name, skip, depth=6)
    (expected,) = results(SPEC, MESH, module, [1])
    for got in (each for spec in SPECS for each in ranks(spec, results, module)[0]):
        oracle.assert_same(got, expected)
    unused = [int((expected[f"layers.{i}.weight"] == 0).all()) for i in range(6)]
    assert 0 < sum(unused) < 6 if skip else not any(unused)


def language(spec, mesh, kind, adapt):
    model = models.from_module(language_model(kind).train())
    model = models.lora(model, 2) if adapt else model
    batch = fp.data.batch(torch.arange(30).view(5, 6) % 7, spec, mesh)
    params = model.load(spec, mesh, "fp64")
    (mean, _), grads = fp.value_and_grad(model.loss)(params, batch, KEY)
    assert mean != fp.evaluate(model.loss)(params, batch)[0]
    return wholes(grads) | {"loss": mean}


@pytest.mark.parametrize(("kind", "adapt"), [("gpt2", False), ("opt", False), ("opt", True)])
def test_a_transformers_model_with_dropout_is_the_same_on_two_ranks(ranks, kind, adapt):
    got = ranks(SPECS[0], language, kind, adapt)[0]
    oracle.assert_same(got, language(SPEC, MESH, kind, adapt))


def verified(spec, mesh):
    job = tools.Job(models.from_module(language_model("gpt2").train()), optim.sgd(0.1), "fp32")
    return tools.verify(job, spec, [torch.arange(30).view(5, 6) % 7], mesh=mesh)


def test_a_module_with_dropout_verifies(ranks):
    assert (report := ranks(ZERO3, verified)[0]).passed, report


def test_a_plan_counts_the_gathers_for_each_row():
    def sent(module, micro_batches):
        job = tools.Job(models.from_module(module), optim.sgd(0.1), micro_batches=micro_batches)
        return tools.plan(job, fp.Spec.from_dict(ZERO3), (8, 6)).ranks[0].traffic

    module = language_model("gpt2")
    assert sent(module.train(), 1) == sent(module.eval(), 4) != sent(module, 1)


def blocks_held(spec, mesh, name, way):
    most, real, present = 0, Bucket.wait, set()

    def wait(bucket):
        nonlocal most
        real(bucket)
        present.add(bucket)
        most = max(most, sum(b.present for b in present))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Bucket, "wait", wait)
        results(spec, mesh, Net(name, depth=5), [way])
    return most


@pytest.mark.parametrize(("name", "way"), [("dropout", 1), ("nothing", "wrapped")])
def test_under_zero3_blocks_are_still_held_one_at_a_time(ranks, name, way):
    assert ranks(ZERO3, blocks_held, name, way) == [1, 1]


def evaluated(spec, mesh):
    model = models.from_module(Net("jitter"), squares)
    batch = fp.Batch({"x": X}, spec.row_axes(mesh))
    return fp.evaluate(model.loss)(model.load(spec, mesh, "fp64"), batch)[0].item()


def test_draws_in_evaluation_are_the_same_on_two_ranks(ranks):
    assert ranks(ZERO3, evaluated)[0] == pytest.approx(evaluated(SPEC, MESH), rel=1e-12)


def test_a_transform_sees_the_same_draws():
    model = models.from_module(module := Net("weight noise", "scalar"), squares)
    params, batch = model.load(SPEC, MESH, "fp64"), fp.Batch({"x": X}, MESH.axes())
    got = wholes(fp.grad(lambda p: fp.evaluate(model.loss)(p, batch, KEY)[0])(params))
    (expected,) = results(SPEC, MESH, module, [1])
    oracle.assert_same(got, {path: expected[path] for path in got})


def contrastive(call, batch):
    a, b = (call(batch["x"]).flatten(1) / 30 for _ in range(2))
    return F.cross_entropy(a @ b.T, torch.arange(len(a)), reduction="sum"), len(a), None


def pairs(call, batch):
    scores = call(batch["x"]).mean((1, 2)).view(-1, 2)
    return F.softplus(scores[:, 0] - scores[:, 1]).sum(), len(scores), None


LATE = torch.cat([X[:2], 1000 * X[:2]])
REFUSED = [
    ("Use torch.rand", "python", {}),
    ("Use torch.rand", "numpy", {}),
    ("Pass none", "generator", {}),
    ("Pass a key", "jitter", {"key": None}),
    ("several together", "dropout", {"loss": contrastive}),
    ("several together", "dropout", {"loss": pairs, "x": X[:4]}),
    ("Set micro_batches", "sometimes", {"x": LATE, "ways": [2]}),
]


@pytest.mark.parametrize(("advice", "name", "given"), REFUSED)
def test_draws_that_would_depend_on_the_spec_are_refused(advice, name, given):
    assert advice in jobs.refusal(lambda: results(SPEC, MESH, Net(name), **given))


def test_draws_for_some_rows_only_are_right_once_rows_come_one_at_a_time():
    module = Net("sometimes")
    oracle.assert_same(*(results(SPEC, MESH, module, [way], LATE)[0] for way in (1, 4)))


def test_a_module_that_draws_nothing_gets_its_rows_together():
    module, seen = Net("nothing"), []
    module.register_forward_pre_hook(lambda _, args: seen.append(len(args[0])))
    results(SPEC, MESH, module, [1, 1], X[:4], pairs)
    assert seen == [4] * 3  # once to try it


def test_a_model_knows_with_no_mesh_whether_it_draws():
    modules = language_model("gpt2").train(), language_model("gpt2").eval(), Net("dropout")
    modules += language_model("mixtral").train(), nn.Sequential(nn.Embedding(4, 4), nn.Dropout())
    assert [models.from_module(x)._draws() for x in modules] == [True, False, False, False, True]
