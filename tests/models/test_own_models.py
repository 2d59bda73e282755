"""A user's own pure model, and any nn.Module, against plain autograd on one device."""

import copy
import json
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

import fn_parallel as fp
from fn_parallel import models, optim, tools
from fn_parallel.engine.buckets import Bucket
from tests import jobs, oracle, runs
from tests.commands import cli, in_process
from tests.pool import wholes

pytestmark = pytest.mark.slow
ARRAYS = oracle.rows(5)
SPECS = {
    "2-plain": {"mesh": {"a": 2}, "batch": "a"},
    "4-zero3": {"mesh": {"a": 4}, "batch": "a", "zero": {"stage": 3}},
    "4-remat-offload": {
        "mesh": {"a": 2, "b": 2},
        "batch": "a",
        "sequence": {"b": "ring"},
        "zero": {"stage": 2},
        "remat": "full",
        "offload": "all",
    },
}


class Net(nn.Module):
    """With a tied head, a block that runs twice, buffers, and a weight read outside its block."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(oracle.VOCAB, 8), nn.Linear(8, oracle.VOCAB)
        self.head.weight = self.embed.weight
        self.stack = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(4))
        self.stack[2][0].bias.requires_grad_(False)
        self.register_buffer("shift", torch.randn(8))
        self.register_buffer("order", torch.randperm(8))

    def forward(self, tokens):
        x = self.embed(tokens) + self.shift
        for block in [*self.stack, self.stack[1]]:
            x = x + block(x)[..., self.order]
        return self.head(x * self.stack[0][0].bias)


def gradients(spec, mesh, module, precision="fp64"):
    model = models.from_module(module)
    batch = fp.data.batch(ARRAYS[0], spec, mesh, *ARRAYS[1:])
    params = model.load(spec, mesh, precision)
    (loss, _), grads = fp.value_and_grad(model.loss, 2)(params, batch, fp.key(0))
    return loss, wholes(grads)


@pytest.mark.parametrize("name", SPECS)
@pytest.mark.parametrize("kind", ["net", "gpt2", "mixtral"])
@pytest.mark.gpu
def test_a_module_has_its_own_gradients(ranks, reference, kind, name):
    torch.manual_seed(0)
    module = (Net() if kind == "net" else copy.deepcopy(reference(kind).model)).double()
    results = ranks(SPECS[name], gradients, module)
    # On the ranks' device, since a GPU rounds transformers' float32 norms and routers otherwise.
    ids = ARRAYS[0].to("cuda" if torch.cuda.is_available() else "cpu")
    output = module.to(ids.device)(ids)
    logits = (output if kind == "net" else output.logits).cpu()
    targets = ARRAYS[1][:, 1:].flatten()
    total = nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), targets, reduction="sum")
    total.backward()  # divided last, so that transformers' float32 norms round the same numbers
    count = (targets >= 0).sum()
    expected = {
        n: p * 0 if p.grad is None else p.grad / count for n, p in module.named_parameters()
    }
    expected |= {"shift": torch.zeros(8)} if kind == "net" else {}
    for got, grads in results:
        assert abs(got - total / count) < 1e-10
        oracle.assert_same(grads, {name: x.detach().cpu() for name, x in expected.items()})


def blocks_held(spec, mesh, module):
    most, real, present = 0, Bucket.wait, set()

    def wait(bucket):
        nonlocal most
        real(bucket)
        present.add(bucket)
        most = max(most, sum(b.present and "layers" in next(iter(b.masters)) for b in present))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Bucket, "wait", wait)
        loss, _ = gradients(spec, mesh, module, "bf16")
    return most, loss


def test_under_zero3_a_modules_blocks_are_held_one_at_a_time(ranks, reference):
    llama = reference("llama", num_hidden_layers=5)
    for most, loss in ranks(SPECS["4-zero3"], blocks_held, llama.model):
        assert most == 1 and oracle.relative_error(loss, llama.gradients(ARRAYS)[0]) < 1e-2


class Awkward(nn.Module):
    """One block twice in a list, a parametrization, and a norm after a float32 buffer."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(oracle.VOCAB, 8), nn.LayerNorm(8)
        block = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))
        self.layers = nn.ModuleList([block, block, nn.Linear(8, oracle.VOCAB)])
        self.register_buffer("mix", torch.randn(8, 8), persistent=False)

    def forward(self, tokens):
        x = self.norm(self.embed(tokens) @ self.mix + self.mix[0])
        for layer in self.layers:
            x = layer(x)
        return x


def verified(spec, mesh):
    torch.manual_seed(0)
    job = tools.Job(models.from_module(Awkward()), optim.muon(1e-2), "bf16")
    matrices = set(job.start(spec, mesh).opt_state.velocity)
    return tools.verify(job, spec, [ARRAYS[0]], mesh=mesh), matrices


def test_an_awkward_module_verifies_and_muon_leaves_its_head_alone(ranks):
    spec = SPECS["2-plain"] | {"zero": {"stage": 3}}
    report, matrices = ranks(spec, verified)[0]
    assert report.passed, report
    assert matrices and all(path.startswith("layers.0.") for path in matrices)


class Counting(Net):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def forward(self, tokens):
        getattr(self, self.name).mul_(1)
        return super().forward(tokens)


def refusals(spec, mesh):
    torch.manual_seed(mesh.rank)
    unseeded, shared = Net(), Net()
    shared.stack[0][0].weight.data = shared.stack[1][0].weight.data
    torch.manual_seed(0)
    staged = fp.Spec.from_dict({"mesh": spec.mesh, "pipeline": {"axis": "a"}})
    return {
        "manual_seed": jobs.refusal(lambda: gradients(spec, mesh, unseeded)),
        "share memory": jobs.refusal(lambda: gradients(spec, mesh, shared)),
        "changes its buffer shift": jobs.refusal(lambda: gradients(spec, mesh, Counting("shift"))),
        "its buffer order": jobs.refusal(lambda: gradients(spec, mesh, Counting("order"))),
        "mixes a batch's rows": jobs.refusal(lambda: gradients(spec, mesh, nn.BatchNorm1d(2))),
        "pipeline": jobs.refusal(lambda: gradients(staged, mesh, Net())),
    }


def test_a_module_that_would_go_wrong_is_refused_on_every_rank(ranks):
    for messages in ranks(SPECS["2-plain"], refusals):
        assert not {cause: text for cause, text in messages.items() if cause not in str(text)}


PURE = """
import torch
import fn_parallel as fp
from fn_parallel import models

small = lambda key, at: 0.3 * fp.normal(key, at)
width = fp.Dim("mlp", 9)
layer = {"up": fp.Param((width, 8), small), "down": fp.Param((8, width), small)}
params = {"embed": fp.Param((fp.Dim("vocab", 37), 8), small), "layers": [layer] * 2}

def block(p, x):
    hidden = torch.tanh(fp.ops.linear(x, p["up"]))
    return x + fp.psum(fp.ops.linear(hidden, p["down"]), p["down"].axes("mlp")), None

def loss(p, batch, key):
    table, targets = fp.gather(p["embed"]), batch["targets"].flatten()
    x, _ = fp.scan(block, p["layers"], fp.ops.embedding(batch["tokens"].flatten(), table))
    return fp.ops.cross_entropy(x, table, targets), (targets >= 0).sum(), None

model = models.from_function(params, loss, vocab=37)
"""
MODULE = "from tests.models.test_own_models import Net\nmodel = Net()\n"


@pytest.mark.parametrize("code", [PURE, MODULE], ids=["pure", "module"])
def test_a_model_in_a_file_trains_resumes_plans_verifies_and_exports(
    ranks, reference, tmp_path, capsys, code
):
    (tmp_path / "mine.py").write_text(code)
    file, out = runs.write(tmp_path, reference("llama").folder), tmp_path / "out"
    keys = f"model={tmp_path}/mine.py", "moe={}"
    split = SPECS["4-zero3"] | {"mesh": {"a": 2, "b": 2}, "split": {"mlp": "b", "vocab": "b"}}
    assert in_process("train", file, *keys, f"out={tmp_path}/whole") == 0
    ranks(split, runs.trained, file, *keys, "steps=3")
    assert in_process("train", file, *keys) == 0
    runs.assert_same(out, tmp_path / "whole", 1e-10)
    assert in_process("verify", file, *keys, "precision=bf16") == 0
    capsys.readouterr()
    assert in_process("plan", file, *keys, "--gpus", 4, "--json") == 0
    assert {leaf["copies"] for leaf in json.loads(capsys.readouterr().out)["leaves"].values()} == {
        4
    }

    (tmp_path / "mine.py").unlink()
    assert in_process("export", out, tmp_path / "hf", "--dtype", "master") == 0
    saved = {p[7:]: x for p, x in runs.state(out).items() if p.startswith("params.")}
    exported = load_file(tmp_path / "hf/model.safetensors")
    if code == MODULE:
        torch.manual_seed(0)
        assert exported.pop("order").equal(Net().order)
    oracle.assert_same(exported, saved, 0)
    assert in_process("train", file, f"model={out}", "moe={}", f"out={tmp_path}/next") == 2
    assert "holds no code" in capsys.readouterr().err


FAULTY = """
import time

class Slow(Exception):  # so that the peers would be heard first
    def __str__(self):
        return time.sleep(1) or "on purpose"

def faulty(p, batch, key):
    if batch.axes.index == 1:
        raise Slow
    return loss(p, batch, key)

model = models.from_function(params, faulty, vocab=37)
"""


def test_verify_tells_the_error_of_the_rank_that_had_it(reference, tmp_path):
    (tmp_path / "mine.py").write_text(PURE + FAULTY)
    (tmp_path / "spec.yaml").write_text("mesh: {dp: 3}\nbatch: dp")
    file = runs.write(tmp_path, reference("llama").folder)
    words = "verify", file, "model=mine.py", "moe={}", "--spec", "spec.yaml"
    said = cli(*words, cwd=tmp_path, status=1).stderr
    assert "rank 1" in said and "on purpose" in said and "gloo" not in said.lower()


def test_a_transformers_module_exports_to_a_folder_that_it_opens(reference, tmp_path):
    module, spec, mesh = reference("gpt2").model, fp.Spec(mesh={"a": 1}), fp.Mesh({"a": 1})
    model = models.from_module(module)
    model.export(model.load(spec, mesh), tmp_path / "hf")
    opened = type(module).from_pretrained(tmp_path / "hf")
    torch.testing.assert_close(opened.state_dict(), module.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("wrap", [lambda step: step, partial(fp.jit, donate=None)])
@pytest.mark.parametrize(("name", "bad"), [("input_ids", 16), ("input_ids", -1), ("labels", 16)])
def test_a_pure_model_refuses_an_id_outside_its_vocabulary(wrap, name, bad):
    def loss(params, batch, key):
        logits = fp.gather(params["table"]).local[batch["tokens"]].flatten(0, 1)
        targets = batch["targets"].flatten()
        return F.cross_entropy(logits, targets, reduction="sum"), (targets >= 0).sum(), None

    model = models.from_function({"table": fp.Param((20, 20), 0.0)}, loss, vocab=16)
    spec, mesh = fp.Spec(mesh={"a": 1}), fp.Mesh({"a": 1})
    params, step = model.load(spec, mesh), wrap(fp.value_and_grad(model.loss))
    rows = {"input_ids": torch.tensor([[0, 15, 3]]), "labels": torch.tensor([[0, 15, -100]])}
    (value, _), _ = step(params, fp.data.batch(spec=spec, mesh=mesh, **rows))
    assert value.item() == pytest.approx(math.log(20))
    rows[name][0, 1] = bad
    with pytest.raises(fp.InputError, match=f"id {bad} is outside the vocabulary of 16"):
        step(params, fp.data.batch(spec=spec, mesh=mesh, **rows))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.uint16])
def test_ids_of_a_narrow_type_reach_a_pure_model_as_they_are(dtype):
    def loss(params, batch, key):
        return fp.gather(params["w"]).local * batch["tokens"].float().sum(), 1, None

    model = models.from_function({"w": fp.Param((), 1.0)}, loss, vocab=2**16)
    spec, mesh = fp.Spec(mesh={"a": 1}), fp.Mesh({"a": 1})
    batch = fp.Batch({"tokens": torch.tensor([[3, 255]], dtype=dtype)}, mesh.axes())
    assert fp.jit(fp.evaluate(model.loss), donate=None)(model.load(spec, mesh), batch)[0] == 258
