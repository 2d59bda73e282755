"""Every verdict includes a pass in float64, which shows what the job's own rounding hides."""

import json
from dataclasses import replace

import pytest
import torch
from torch import nn

import fn_parallel as fp
from fn_parallel import models, optim, tools
from fn_parallel.tools.verifying import trial
from tests import runs
from tests.commands import in_process
from tests.engine.test_fast_path import fast_path
from tests.tools.test_verify import MIXTRAL, ROWS, changed

pytestmark = pytest.mark.slow
EXPERTS = {"mesh": {"ep": 2}, "batch": "ep", "split": {"experts": "ep"}}
DATA = {"mesh": {"dp": 2}, "batch": "dp"}
ONE = fp.Spec(mesh={"a": 1})


def mixtral(precision="bf16", **config):
    model = models.from_config(MIXTRAL | {"num_hidden_layers": 1} | config)
    return tools.Job(model, optim.adamw(1e-2), precision, 2)


def off_by(error, leaves, least_ranks=2):
    def step(job, state, batch):
        scale = state.opt_state.scale if job.precision == "fp16" else None
        gradient = fp.value_and_grad(job.model.loss, job.micro_batches)
        (loss, aux), grads = gradient(state.params, batch, state.key, loss_scale=scale)
        factor = 1 + error * (batch.axes.size >= least_ranks)
        grads = changed(grads, leaves, lambda x: fp.Sharded(x.local * factor, x.layout))
        return job.apply(state, loss, grads, aux)

    return step


def wrong_router(spec, mesh, precision, error):
    step = off_by(error, "layers.0.moe.router")
    job = mixtral(precision, num_hidden_layers=2 if precision == "bf16" else 1)  # to hide 5%
    return tools.verify(job, spec, ROWS, mesh=mesh, step=step, cache="unclipped")


@pytest.mark.parametrize(
    ("precision", "error", "own", "factor"),
    [
        ("bf16", 0.05, "passed", "1.050"),
        ("bf16", 1e-3, "passed", "1.001"),
        ("fp16", 1e-3, "passed", "1.001"),
        ("fp32", 0.05, "failed", "1.050"),
        ("fp32", 1e-3, "failed", "1.001"),
        ("fp32", 1e-7, "passed", "1.0000001"),
    ],
)
def test_a_routers_gradient_that_is_slightly_off_fails(ranks, precision, error, own, factor):
    report, other = ranks(EXPERTS, wrong_router, precision, error)
    assert report.status == "failed" and report == other
    assert report.passes == {precision: own, "fp64": "failed"}
    words = f"in the fp64 pass, gradient of layers.0.moe.router is {factor} times the truth"
    assert any(x.startswith(words) and x.endswith("Likely axis: ep.") for x in report.failures)
    assert f"The {precision} pass {own}. The fp64 pass failed." in str(report)


def with_compiled_code(spec, mesh):
    job = mixtral("fp32", hidden_size=32)
    with fast_path() as compiled:
        return tools.verify(job, spec, ROWS, mesh=mesh), compiled()[0]


@pytest.mark.gpu
def test_the_rank_that_made_the_truth_compiles_its_optimizer_as_its_replicas_do(ranks):
    for report, graphs in ranks(DATA, with_compiled_code):
        assert report.passed and graphs, report


def test_code_that_the_user_compiled_is_checked_compiled_and_stays_so():
    runs = []
    twice = torch.compile(lambda x: 2 * x, backend=lambda g, _: lambda *x: runs.append(1) or g(*x))

    def rule(grad, *_):
        return twice(-0.05 * grad), ()

    job = replace(mixtral("fp32"), optimizer=optim.leafwise(rule, whole=True))
    with fp.Mesh.open(ONE.mesh) as mesh:
        assert tools.verify(job, ONE, ROWS, mesh=mesh).passed
    during = len(runs)
    twice(torch.ones(2))
    assert 0 < during < len(runs)


def adapted(spec, mesh, error):
    job = replace(mixtral(), model=models.lora(mixtral().model, 2))
    last = [path for path in fp.leaves(job.model.params) if "lora" in path][-1]
    return tools.verify(job, spec, ROWS, mesh=mesh, step=off_by(error, last), cache="lora")


class Narrowing(nn.Module):
    """It names its types, as many modules do, and sums over rows in them."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(37, 8), nn.Linear(8, 37, bias=False)
        self.layers = nn.ModuleList([Gate()])

    def forward(self, tokens):
        x = self.layers[0](self.embed(tokens))
        return x.bfloat16() @ self.head.weight.bfloat16().T


class Gate(nn.Linear):
    def __init__(self):
        super().__init__(8, 8, bias=False)
        self.mix = torch.randn(8, 8)

    def forward(self, x):
        gate = (x.float() @ self.weight.float()).softmax(-1, dtype=torch.float32)
        return x + (gate.float() @ self.mix.to(x.device)).to(x.dtype)


def module(spec, mesh, error):
    torch.manual_seed(0)
    job = tools.Job(models.from_module(Narrowing()), optim.adamw(1e-2), "bf16")
    step = off_by(error, "layers.0.weight")
    return tools.verify(job, spec, [torch.randint(37, (4, 8))], mesh=mesh, step=step)


@pytest.mark.parametrize("job", [adapted, module])
@pytest.mark.parametrize(("error", "status"), [(0, "passed"), (1e-3, "failed")])
def test_lora_and_a_module_that_casts_are_held_to_float64(ranks, job, error, status):
    report = ranks(DATA | {"remat": "full"}, job, error)[0]
    assert report.status == status and report.passes == {"bf16": "passed", "fp64": status}, report


def squares(check=lambda w: None):
    def loss(params, batch, key):
        check(w := fp.gather(params["w"]).local)
        return (w * batch["x"]).square().sum(), 1, None

    return tools.Job(models.from_function({"w": fp.Param((4,), 1.0)}, loss), optim.sgd(0.1), "bf16")


X = [{"x": torch.ones(2, 4)}]


@pytest.mark.parametrize("precisions", [["fp64"], ["bf16", "fp64"]])
def test_the_candidate_runs_once_in_each_precision(precisions):
    seen = []

    def step(job, state, batch):
        seen.append(job.precision)
        return job.step(state, batch)

    report = tools.verify(replace(squares(), precision=precisions[0]), ONE, X, step=step)
    assert report.passed and seen == list(report.passes) == precisions


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (NotImplementedError("\"kernel\" not implemented for 'Double'"), "cannot run in float64"),
        (torch.OutOfMemoryError("out of memory"), "Lower batch"),
    ],
)
def test_a_model_that_cannot_run_in_float64_is_refused(error, words):
    def kernel(w):
        if w.dtype == torch.float64:
            raise error

    report = tools.verify(squares(kernel), ONE, X)
    assert report.status == "unsupported" and words in report.failures[0]


def test_a_step_that_refuses_float64_does_not_pass():
    def step(job, state, batch):
        if job.precision == "fp64":
            raise fp.InputError("bf16 only.")
        return job.step(state, batch)

    report = tools.verify(squares(), ONE, X, step=step)
    assert report.status == "unsupported" and report.failures == ["in the fp64 pass, bf16 only."]


def within(spec, mesh, memory):
    job = mixtral(intermediate_size=256)
    size = sum(x.local.numel() for x in fp.leaves(job.model.load(ONE, fp.Mesh({"a": 1}))).values())
    return tools.verify(job, spec, ROWS, mesh=mesh, memory=memory * size)


def test_the_float64_replicas_on_one_host_count_towards_what_fits(ranks):
    # 200 bytes a parameter hold one device's run, but not a second replica, offloaded if on a GPU.
    whole, narrowed = (
        ranks(DATA | {"mesh": {"dp": n}, "offload": "optimizer"}, within, 200)[0] for n in (1, 2)
    )
    assert whole.passed and "reduced size" not in str(whole)
    assert narrowed.passes == {"bf16": "passed", "fp64": "passed"}
    assert "reduced size" in str(narrowed)


def test_the_command_says_which_pass_failed(reference, tmp_path, monkeypatch, capsys):
    def planted(job, step, spec, *args, **kwargs):
        wrong = off_by(1e-3, "layers.0.moe.router", 1) if "wrong" in spec.source else step
        return run(job, wrong, spec, *args, **kwargs)

    run = trial.run
    monkeypatch.setattr(trial, "run", planted)
    source = reference("mixtral", num_hidden_layers=1)
    words = ["verify", runs.write(tmp_path, source.folder), "precision=bf16"]
    for name in ("right", "wrong"):
        (tmp_path / f"{name}.yaml").write_text("mesh: {a: 1}")
        words += ["--spec", tmp_path / f"{name}.yaml"]
    words += ["--against", "transformers"]
    capsys.readouterr()
    assert in_process(*words, "--json") == 1
    right, wrong = json.loads(capsys.readouterr().out)
    assert right["passes"] == {"bf16": "passed", "fp64": "passed"}
    assert wrong["passes"] == {"bf16": "passed", "fp64": "failed"}
    assert max(wrong["ratios"].values()) < 4 < max(wrong["fp64_ratios"].values())
    assert in_process(*words) == 1
    said = capsys.readouterr()
    assert "failed in fp64" in said.out and "failed: in the fp64 pass, gradient of" in said.err
