"""Ways in which people write modules: each gives plain autograd's numbers, or is refused."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch import nn
from torch.autograd.graph import get_gradient_edge

import fn_parallel as fp
from fn_parallel import models, optim, tools
from tests import jobs, oracle
from tests.pool import wholes

X = torch.randn(4, 8, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
ZERO3 = {"mesh": {"a": 2}, "batch": "a", "zero": {"stage": 3}}
SPEC, MESH = fp.Spec(mesh={"a": 1}), fp.Mesh({"a": 1})


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x @ w.T

    @staticmethod
    def backward(ctx, dy):
        x, w = ctx.saved_tensors
        return dy @ w, dy.T @ x


class Block(nn.Linear):
    """It has its own Function, is told a gain, and leaves a term behind after its result."""

    def __init__(self):
        super().__init__(8, 8)
        self.gain = 1.0

    def forward(self, x):
        y = Product.apply(x, self.weight) * self.gain
        self.term = y * self.bias
        return SimpleNamespace(y=y)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(8, 8)
        self.layers = nn.ModuleList(nn.ModuleList([Block(), Block()]) for _ in range(2))

    def forward(self, x):
        x = self.first(x)
        for a, b in self.layers:
            for b.gain in 3.0, 0.5:
                x = b(a(x).y.tanh()).y + a.term + b.term
        return x


def squares(call, batch):
    return call(batch["x"]).square().sum(), len(batch["x"]), None


def gradients(spec, mesh, module):
    model, batch = models.from_module(module, squares), fp.Batch({"x": X}, spec.row_axes(mesh))
    return wholes(fp.value_and_grad(model.loss, 2)(model.load(spec, mesh, "fp64"), batch)[1])


@pytest.mark.parametrize("remat", ["none", "full"])
def test_nested_blocks_that_talk_through_attributes_have_their_own_gradients(ranks, remat):
    torch.manual_seed(0)
    module = nn.Sequential(Stack(), Stack()).double()
    results = ranks(ZERO3 | {"remat": remat}, gradients, module)
    (module(X).square().sum() / len(X)).backward()
    for grads in results:
        oracle.assert_same(grads, {name: p.grad for name, p in module.named_parameters()})


class Outside(Stack):
    def forward(self, x):
        return Product.apply(x, self.layers[0][0].weight)


def changed(change):
    change(module := Stack())
    return module


def moving_average(module):
    module.first.register_buffer("mean", torch.zeros(8))
    module.first.register_forward_hook(lambda m, _, y: y + m.mean.data.add_(1).clone())


def listed(module):
    module.first.kept = [module.first.bias]
    module.first.register_forward_hook(lambda m, _, y: y + m.kept[0])


HABITS = {
    "reads first.weight through": lambda m: m.first.register_forward_hook(
        lambda _, __, y: y @ m.first.weight
    ),
    "reads first.bias through": listed,
    "phase is complex": lambda m: setattr(m, "phase", nn.Parameter(torch.ones(2) * 1j)),
    "changes its buffer first.mean": moving_average,
    "Function got layers.0.0.weight": lambda m: setattr(m, "__class__", Outside),
}


@pytest.mark.parametrize("cause", HABITS)
def test_what_would_be_silently_wrong_is_refused(cause):
    assert cause in jobs.refusal(lambda: gradients(SPEC, MESH, changed(HABITS[cause])))


def logged(module):
    module.seen = []
    module.first.register_forward_hook(lambda *_: module.seen.append(module.first.weight.shape))


HARMLESS = {
    "a logging hook": logged,
    "its own optimizer": lambda m: setattr(m, "opt", torch.optim.SGD(m.parameters())),
    "a frozen complex weight": lambda m: setattr(m, "z", nn.Parameter(X * 1j, False)),
    "a sparse buffer": lambda m: m.register_buffer("edges", X.to_sparse(), persistent=False),
}


@pytest.mark.parametrize("habit", HARMLESS)
def test_what_does_no_harm_is_let_be(habit):
    grads = gradients(SPEC, MESH, module := changed(HARMLESS[habit]).double())
    (module(X).square().sum() / len(X)).backward()
    oracle.assert_same(grads, {n: p.grad for n, p in module.named_parameters() if p.requires_grad})


def test_a_module_may_come_compiled():
    module = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)).double()
    grads = gradients(SPEC, MESH, compiled := torch.compile(module, backend="eager"))
    (module(X).square().sum() / len(X)).backward()
    oracle.assert_same(grads, {name: p.grad for name, p in compiled.named_parameters()})


def accumulator(module):
    node = get_gradient_edge(module.first.bias).node
    module.kept = lambda: node  # it lives only as long as someone holds it
    return node


HOOKS = {
    "gradient": lambda m: m.first.bias.register_hook(torch.zeros_like),
    "accumulated": lambda m: m.first.bias.register_post_accumulate_grad_hook(print),
    "after its node": lambda m: accumulator(m).register_hook(print),
    "before its node": lambda m: accumulator(m).register_prehook(print),
}


@pytest.mark.parametrize("name", HOOKS)
def test_a_hook_on_a_weight_is_refused_until_it_is_removed(name):
    handle = HOOKS[name](module := Stack())
    assert "first.bias has a hook" in jobs.refusal(lambda: models.from_module(module))
    handle.remove()
    models.from_module(module)


LATE_HOOKS = [
    HOOKS["gradient"],
    lambda m: m.register_full_backward_hook(max),
    lambda m: m.first.register_forward_hook(max),
    lambda m: m.register_forward_pre_hook(max),
]


@pytest.mark.parametrize("hook", LATE_HOOKS)
def test_a_hook_that_comes_after_the_copy_is_refused(hook):
    model, batch = models.from_module(module := Stack(), squares), fp.Batch({"x": X}, MESH.axes())
    hook(module)
    params = model.load(SPEC, MESH, "fp64")
    assert "hook" in jobs.refusal(lambda: fp.value_and_grad(model.loss)(params, batch))


def tripled(module, gradients, *_):
    return (3 * gradients[0],)


@pytest.mark.parametrize("remat", ["none", "full"])
def test_a_modules_backward_hooks_run(ranks, remat):
    torch.manual_seed(0)
    module = nn.Sequential(*[nn.Linear(8, 8) for _ in range(3)]).double()
    module[1].register_full_backward_pre_hook(tripled)
    module[2].register_full_backward_hook(tripled)
    results = ranks(ZERO3 | {"remat": remat}, gradients, module)
    (module(X).square().sum() / len(X)).backward()
    oracle.assert_same(results[0], {name: p.grad for name, p in module.named_parameters()})


class Lazy(nn.Linear):
    table = None

    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(8).to(x).cos()
        return super().forward(x * self.table)


def test_a_table_made_on_first_use_serves_only_uses_like_that_one():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Embedding(9, 8), Lazy(8, 9))
    model, unused = models.from_module(module), models.from_module(module)
    job, ids = tools.Job(model, optim.sgd(0.1), "fp32"), torch.arange(8).view(2, 4)
    tools.plan(job, SPEC, (2, 4))
    assert tools.verify(job, SPEC, [ids], mesh=MESH).passed
    params, batch = model.load(SPEC, MESH, "fp32"), fp.data.batch(ids, SPEC, MESH)
    with torch.inference_mode():
        fp.evaluate(model.loss)(params, batch)
    grads = (wholes(fp.value_and_grad(each.loss)(params, batch)[1]) for each in (model, unused))
    oracle.assert_same(*grads, 0)


def language_model(kind):
    torch.manual_seed(0)
    sizes = {"vocab_size": 8, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"num_key_value_heads": 2, "intermediate_size": 16, "ffn_dim": 16}
    config = transformers.AutoConfig.for_model(kind, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize(("kind", "mixes"), [("opt", True), ("bloom", True), ("mixtral", False)])
def test_packed_rows_are_refused_if_the_model_reads_across_them(kind, mixes, dtype):
    model, ids = models.from_module(language_model(kind).to(dtype)), torch.arange(6)[None]
    for positions, refused in (ids, False), (ids % 3, mixes):
        batch = fp.data.batch(ids, SPEC, MESH, positions=positions)
        with pytest.raises(fp.InputError, match="pack=False") if refused else nullcontext():
            assert fp.evaluate(model.loss)(model.load(SPEC, MESH), batch)[0].isfinite()


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_modules_own_checkpointing_recomputes_its_blocks():
    def norm_and_runs():
        model, batch = models.from_module(module), fp.data.batch(torch.arange(6)[None], SPEC, MESH)
        for _ in range(2):  # the first also tries the module
            runs.clear()
            _, grads = fp.value_and_grad(model.loss)(model.load(SPEC, MESH), batch, fp.key(0))
        return fp.global_norm(grads), len(runs)

    module, runs = language_model("gpt_neox").train(), []
    module.gpt_neox.layers[0].mlp.register_forward_hook(lambda *_: runs.append(1))
    plain, once = norm_and_runs()
    module.gradient_checkpointing_enable()
    assert (once, *norm_and_runs()) == (1, plain, 2) and module.is_gradient_checkpointing


NORMS = {
    "layer": lambda: nn.LayerNorm(8),
    "instance": lambda: nn.Sequential(nn.Unflatten(1, (2, 4)), nn.InstanceNorm1d(2, affine=True)),
    "weight": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)),
}


@pytest.mark.parametrize("name", NORMS)
def test_higher_derivatives_through_torchs_norms_are_the_differences_of_lower_ones(name):
    torch.manual_seed(0)
    model = models.from_module(nn.Sequential(nn.Linear(8, 8), NORMS[name](), nn.Tanh()), squares)
    params, batch = model.load(SPEC, MESH, "fp64"), fp.Batch({"x": X}, SPEC.row_axes(MESH))

    def loss(t):
        return fp.evaluate(model.loss)(fp.tree_map(lambda w: w + t * w.cos(), params), batch)[0]

    lower, t = loss, X.new_zeros(())
    for derive in (torch.func.jacfwd, fp.grad, fp.grad):
        higher = derive(lower)
        difference = (lower(t + 1e-6) - lower(t - 1e-6)) / 2e-6
        assert higher(t).item() == pytest.approx(difference.item(), rel=1e-5)
        lower = higher


def test_muons_default_matrices_are_those_that_stored_checkpoints_have():
    dense = nn.ModuleDict({"gate": nn.Linear(8, 16), "up": nn.Linear(8, 16)})
    sparse = nn.ModuleDict({"gate": nn.Linear(8, 4), "mix": nn.Conv1d(8, 8, 3)})
    params = models.from_module(nn.Sequential(dense, sparse)).load(SPEC, MESH)
    assert set(optim.muon(0.1).init(params).velocity) == {"0.up.weight", "1.mix.weight"}
