"""`verify` names planted faults, and raises no false alarm."""

import json
import os
from dataclasses import replace

import pytest
import torch

import fn_parallel as fp
from fn_parallel import models, optim, tools
from fn_parallel.core.trees import with_leaves
from fn_parallel.tools.verifying import truth
from tests import oracle, runs
from tests.commands import cli, in_process

pytestmark = pytest.mark.slow
MIXTRAL = oracle.TINY | oracle.FAMILIES["mixtral"] | {"model_type": "mixtral"}
MIXTRAL |= {"initializer_range": 0.1, "tie_word_embeddings": True}
CLIP = optim.clip_by_global_norm(1.0)
MIXED = {
    "mesh": {"ep": 2, "tp": 2},
    "batch": "ep",
    "split": {"experts": "ep", "heads": "tp"},
    "zero": {"stage": 1, "over": "ep"},
}
ROWS = [dict(zip(["input_ids", "labels"], oracle.rows(6, 16), strict=False))]


def mixtral(precision="bf16"):
    return tools.Job(
        models.from_config(MIXTRAL), optim.chain(CLIP, optim.adamw(1e-2)), precision, 2
    )


def changed(grads, pattern, change):
    named = fp.leaves(grads).items()
    return with_leaves(grads, {p: change(x) for p, x in named if p.endswith(pattern)})


def gradient(job, state, batch):
    (loss, aux), grads = fp.value_and_grad(job.model.loss, 2)(state.params, batch)
    return loss, grads, aux


def experts_times(factor):
    def step(job, state, batch):
        loss, grads, aux = gradient(job, state, batch)

        def scale(x):
            return fp.Sharded(x.local * (factor if x.axes("experts").size > 1 else 1), x.layout)

        return job.apply(state, loss, changed(grads, ("experts.gate", "experts.up"), scale), aux)

    return step


def missing_sum(job, state, batch):
    """A norm weight's replicas along tp are taken for ranks that hold other things."""
    leaf = state.params["layers"][0]["attn_norm"]
    tp = leaf.layout.mesh.axes("tp")
    apart = fp.Sharded(leaf.local, replace(leaf.layout))
    vars(apart.layout)["copies"] = leaf.layout.copies - tp
    params = with_leaves(state.params, {"layers.0.attn_norm": apart})
    loss, grads, aux = gradient(job, state._replace(params=params), batch)
    return job.apply(state, loss, grads, aux)


def dense_plus_expert(job, state, batch):
    after, outcome = job.step(state, batch)
    named = fp.leaves(outcome.grads)
    halves = [{p: x for p, x in named.items() if ("experts" in p) == e} for e in (False, True)]
    return after, outcome._replace(norm=sum(map(fp.global_norm, halves)))


def mean_of_means(job, state, batch):
    def loss(params, part):
        total, _, aux = job.model.loss(params, part)
        return total / max(1, int((part.arrays["targets"] >= 0).sum())), 1 / part.axes.size, aux

    (value, aux), grads = fp.value_and_grad(loss, 2)(state.params, batch)
    return job.apply(state, value, grads, aux)


def tied_twice(job, state, batch):
    after, outcome = job.step(state, batch)
    twice = {"all": outcome.grads, "head": outcome.grads["embed"]}
    return after, outcome._replace(norm=fp.global_norm(twice))


def left_out(job, state, batch):
    after, outcome = job.step(state, batch)
    return after._replace(params=after.params | {"norm": state.params["norm"]}), outcome


def narrow_moments(job, state, batch):
    def cast(state, dtype):
        clip, adam = state.opt_state
        adam = type(adam)(**vars(adam) | {"mu": fp.tree_map(lambda x: x.to(dtype), adam.mu)})
        return state._replace(opt_state=(clip, adam))

    after, outcome = job.step(cast(state, torch.float32), batch)
    return cast(after, torch.bfloat16), outcome


def drifting(job, state, batch):
    after, outcome = job.step(state, batch)
    nudge = 1 + 1e-7 * batch.axes.mesh.axes("tp").index
    nudged = fp.tree_map(lambda x: x * nudge, after.params["norm"])
    return after._replace(params=after.params | {"norm": nudged}), outcome


def sharing(job, state, batch):
    after, outcome = job.step(state, batch)
    same = {"layers.0.mlp_norm": after.params["layers"][0]["attn_norm"]}
    return after._replace(params=with_leaves(after.params, same)), outcome


def unsaved(job, state, batch):
    """State that the job's own start lacks is lost in a resume."""
    after, outcome = job.step(state, batch)
    return after._replace(key=after.key.double() if state.step == 0 else after.key), outcome


def stuck(job, state, batch):
    after, outcome = job.step(state, batch)
    return after._replace(step=0), outcome


ONE_DEVICE = "shows on one device"
FAULTS = {
    "experts x 2": (experts_times(2), "gradient of layers.", "experts.", "2.00", "axis: ep."),
    "experts x 1.337": (experts_times(1.337), "experts.", "is 1.33", "axis: ep."),
    "missing sum": (missing_sum, "gradient of layers.0.attn_norm", "axis: tp."),
    "dense plus expert": (dense_plus_expert, "norm is 1.", ONE_DEVICE),
    "mean of means": (mean_of_means, "gradient of", ONE_DEVICE),
    "tied twice": (tied_twice, "norm is 1.", ONE_DEVICE),
    "left out": (left_out, "norm has a gradient, but is never updated"),
    "bf16 moments": (narrow_moments, "moments 1.mu.", "bfloat16@", "but float32@"),
    "drift": (drifting, "params.norm differs between ranks 0 and 1", "axis: tp."),
    "shared memory": (sharing, "layers.0.attn_norm and layers.0.mlp_norm share memory"),
    "stuck": (stuck, "does not add 1 to state.step"),
    "lost in a resume": (unsaved, "key changes in a save and a load"),
}


def failures(spec, mesh, name):
    report = tools.verify(mixtral(), spec, ROWS, mesh=mesh, step=FAULTS[name][0], cache="adamw")
    return [report.status, *report.failures]


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_named_on_every_rank(ranks, name):
    # A fault that needs no axis is planted on two ranks, which is quicker.
    spec = MIXED if "axis" in FAULTS[name][-1] else {"mesh": {"ep": 2}, "batch": "ep"}
    (status, *found), *others = ranks(spec, failures, name)
    assert status == "failed" and all(other == [status, *found] for other in others)
    assert any(all(words in line for words in FAULTS[name][1:]) for line in found), found


def two_layers(summed):
    def small(key, at):
        return 0.3 * fp.normal(key, at)

    def block(p, x):
        y = fp.ops.linear(torch.tanh(fp.ops.linear(x, p["up"])), p["down"])
        return x + (fp.psum(y, p["down"].axes("mlp")) if summed else y), None

    def loss(params, batch, key):
        y, _ = fp.scan(block, params["layers"], batch["x"].to(params["spare"].layout.dtype))
        return (y - batch["y"]).square().sum(), len(y), None

    width = fp.Dim("mlp", 16)
    layer = {"up": fp.Param((width, 8), small), "down": fp.Param((8, width), small)}
    model = models.from_function({"layers": [layer] * 2, "spare": fp.Param((3,), 1.0)}, loss)
    return tools.Job(model, optim.sgd(0.1), "bf16")


def own_layer(spec, mesh, summed, **options):
    torch.manual_seed(0)
    rows = [{"x": torch.randn(8, 8), "y": torch.randn(8, 8)}] * 2
    return tools.verify(two_layers(summed), spec, rows, mesh=mesh, **options)


TENSOR = {"mesh": {"dp": 2, "tp": 2}, "batch": "dp", "split": {"mlp": "tp"}}


def test_a_forgotten_psum_is_caught_and_a_leaf_with_no_gradient_is_listed(ranks):
    report = ranks(TENSOR, own_layer, False)[0]
    assert not report.passed and report.failures[0].endswith("Likely axis: tp.")
    assert "no gradient in any step: spare" in report.notes[0]


def test_with_no_mesh_it_starts_its_own_ranks(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    spec = fp.Spec.from_dict(TENSOR | {"mesh": {"dp": 1, "tp": "auto"}})
    report = own_layer(spec, None, True, unused="spare")
    assert report.passed and "spare" not in str(report) and report.mesh == {"dp": 1, "tp": 2}


def test_a_fault_that_one_device_shares_is_not_taken_for_rounding():
    def loss(params, batch, key):
        w = fp.gather(params["w"]).local
        w = 2 * w - w.detach() if w.dtype == torch.bfloat16 else w
        return (w * batch["x"]).square().sum(), 1, None

    job = tools.Job(models.from_function({"w": fp.Param((4,), 1.0)}, loss), optim.sgd(0.1), "bf16")
    report = tools.verify(job, fp.Spec(mesh={"a": 1}), [{"x": torch.ones(2, 4)}])
    assert not report.passed and "gradient of w is 2.000 times" in report.failures[0]


def honest(spec, mesh, precision, seed=0, **options):
    job = replace(mixtral(precision), seed=seed)
    return tools.verify(job, spec, ROWS, mesh=mesh, **{"cache": "adamw"} | options)


@pytest.mark.parametrize("precision", ["fp64", "bf16", "fp16"])
def test_on_one_device_every_ratio_is_one(precision):
    report = honest(fp.Spec(mesh={"a": 1}), fp.Mesh({"a": 1}), precision)
    assert report.passed and set(report.ratios.values()) == {1.0}


EVERYTHING = {
    "mesh": {"pp": 2, "a": 2},
    "sequence": {"a": "all_to_all"},
    "split": {"experts": "a"},
    "zero": {"stage": 3},
    "pipeline": {"axis": "pp"},
    "remat": "full",
    "offload": "optimizer",
}


@pytest.mark.parametrize("seed", range(int(os.environ.get("DRAWS", 1))))
@pytest.mark.parametrize(("spec", "precision"), [(MIXED, "bf16"), (EVERYTHING, "fp16")])
def test_a_right_spec_passes(ranks, spec, precision, seed):
    report = ranks(spec, honest, precision, seed)[0]
    assert report.passed, report
    assert report.recipe["moments"] == ["float32@cpu"] or torch.cuda.is_available()


def test_near_ties_are_reported_and_would_otherwise_swamp_the_rounding(monkeypatch):
    job = replace(mixtral(), model=models.from_config(MIXTRAL | {"num_local_experts": 32}))
    rows, spec = [oracle.rows(8, 32)[0]], fp.Spec(mesh={"a": 1})

    def unfollowed(job, state, batch):
        with torch.utils._python_dispatch._disable_current_modes():
            return job.step(state, batch)

    assert "near-ties" in tools.verify(job, spec, rows).notes[0]
    assert max(tools.verify(job, spec, rows, step=unfollowed).ratios.values()) > 2


def test_the_truth_is_kept_until_something_that_it_depends_on_changes(monkeypatch):
    made, record = [], truth.record
    monkeypatch.setattr(truth, "record", lambda *args: (made.append(1), record(*args)))
    job, spec, rows = two_layers(True), fp.Spec(mesh={"a": 1}), {"x": torch.ones(2, 8)}
    rows["y"] = rows["x"]
    same, other_rows = (job, rows, "a"), (job, rows | {"y": rows["x"] * 2}, "a")
    cases = [same, same, other_rows, (replace(job, seed=1), rows, "a"), (job, rows, "b")]
    counts = []
    for job, rows, code in cases:
        assert tools.verify(job, spec, [rows], cache=code).passed
        counts.append(len(made))
    assert counts == [1, 1, 2, 3, 4]


def test_a_model_that_is_too_large_is_narrowed_and_the_report_says_so():
    wide = models.from_config(MIXTRAL | {"hidden_size": 2**14, "intermediate_size": 2**14})
    report = tools.verify(
        replace(mixtral(), model=wide), fp.Spec(mesh={"a": 1}), ROWS, memory=10**7
    )
    assert report.passed and "reduced size" in report.notes[0]


def test_the_truth_may_be_transformers_which_shows_a_wrong_model(reference, tmp_path, monkeypatch):
    file = runs.write(tmp_path, reference("qwen3_moe").folder)
    (tmp_path / "spec.yaml").write_text("mesh: {a: 1}")
    words = "verify", file, "--spec", tmp_path / "spec.yaml", "--against", "transformers"
    assert in_process(*words, "precision=fp32") == 0
    monkeypatch.setattr("fn_parallel.ops.mlp.F.silu", torch.nn.functional.gelu)
    monkeypatch.setattr(
        "transformers.activations.SiLUActivation.forward", lambda _, x: x * x.sigmoid()
    )
    assert in_process(*words, "seed=1") == 1


def test_several_specs_give_a_table_as_json(reference, tmp_path):
    file = runs.write(tmp_path, reference("mixtral").folder)
    specs = {
        "passed": "mesh: {dp: 2}\nbatch: dp",
        "unsupported": "mesh: {dp: 2}\nsplit: {experts: dp, expert_mlp: dp}",
        "not run": "mesh: {dp: 1000}",
    }
    for name, text in specs.items():
        (tmp_path / f"{name}.yaml").write_text(text)
    options = [word for name in specs for word in ("--spec", f"{name}.yaml")]
    done = cli("verify", file, "precision=bf16", *options, "--json", cwd=tmp_path, status=1)
    assert [(x["spec"], x["status"]) for x in json.loads(done.stdout)] == [
        (f"{name}.yaml", name) for name in specs
    ]
