"""`plan` against real ranks, and against sizes worked out by hand."""

import json
import os
from collections import Counter
from dataclasses import replace
from unittest import mock

import pytest
import torch

import fn_parallel as fp
from fn_parallel import models, optim, tools
from fn_parallel.core import settings
from fn_parallel.tools.planning import estimates, searching
from tests import oracle
from tests.commands import in_process
from tests.draws import draw
from tests.engine.test_traffic import Recorder

pytestmark = pytest.mark.slow
TX = optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(1e-3))
LLAMA = oracle.TINY | {"model_type": "llama", "hidden_size": 256, "num_hidden_layers": 8}
LLAMA |= {"intermediate_size": 1024, "head_dim": 64}
COLLECTIVES = {
    "allreduce": "all_reduce",
    "_allgather_base": "all_gather",
    "_reduce_scatter_base": "reduce_scatter",
    "alltoall_base": "all_to_all",
    "send": "send",
}


def job_of(folder, micro_batches, optimizer=TX):
    return tools.Job(models.from_pretrained(folder), optimizer, "bf16", micro_batches)


def counted(spec, mesh, folder, shape, micro_batches):
    job, logs = job_of(folder, micro_batches), {key: [] for key in mesh._groups if key[0] != "host"}
    state, batch = job.start(spec, mesh), fp.data.batch(oracle.rows(*shape)[0], spec, mesh)
    groups = {key: Recorder(mesh._groups[key], key[0], log) for key, log in logs.items()}
    step = fp.jit(lambda *args: job.step(*args)[0], fallback=True)
    for _ in range(2):  # in which ranks learn each other's shapes, and jit compares operations
        state = step(state, batch)
    with mock.patch.object(mesh, "_groups", mesh._groups | groups):
        step(state, batch)
    sent = Counter()
    for (lane, axes), log in logs.items():
        for name, *rest in log:
            if name in COLLECTIVES:
                sent[", ".join(axes), COLLECTIVES[name], lane] += rest[1]
    return {key: round(size) for key, size in sent.items()}


@pytest.mark.parametrize("seed", range(int(os.environ.get("DRAWS", 4))))
def test_predicted_bytes_are_those_that_real_ranks_send(ranks, reference, seed):
    family, config, spec, (ids, *_), micro_batches = draw(4000 + seed)
    # Every token takes every expert, since other routing is known only on average.
    keys = oracle.FAMILIES[family]
    experts = next((keys[key] for key in keys if key.endswith("_experts")), None)
    config = config | ({"num_experts_per_tok": experts} if experts else {})
    config |= {"n_group": 1, "topk_group": 1} if "n_group" in keys else {}
    folder, rows = reference(family, **config).folder, fp.Spec.from_dict(spec).min_ranks
    shape = rows * micro_batches, ids.shape[1]
    real = ranks(spec, counted, folder, shape, micro_batches)
    for cost in tools.plan(job_of(folder, micro_batches), fp.Spec.from_dict(spec), shape).ranks:
        assert {(x.axes, x.collective, x.lane): x.bytes for x in cost.traffic} == real[cost.rank]


def planned(micro_batches=1, **spec):
    job = tools.Job(models.from_config(LLAMA), TX, "bf16", micro_batches)
    return tools.plan(job, fp.Spec.from_dict({"mesh": {"a": 4}} | spec), (64, 256))


def test_memory_follows_the_recipe_and_each_way_of_saving_it():
    plain = planned(batch="a")
    count = sum(torch.Size(leaf.shape).numel() for leaf in plain.leaves.values())
    memory = plain.ranks[0].memory
    assert memory["optimizer"] == 8 * count and memory["weights"] == 6 * count
    assert plain.ranks[0].peak == sum(memory.values()) and plain.ranks[0].host == 0
    assert planned(batch="a", zero={"stage": 3}).ranks[0].memory["optimizer"] == 2 * count
    assert (
        planned(batch="a", remat="full").ranks[0].memory["activations"] < memory["activations"] / 3
    )
    offloaded = planned(batch="a", offload="optimizer").ranks[0]
    assert offloaded.memory["optimizer"] == 0 and offloaded.host >= 0.99 * 12 * count


def test_more_room_for_experts_costs_memory_and_bytes(tmp_path, capsys):
    moe = LLAMA | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 1}
    (tmp_path / "config.json").write_text(json.dumps(moe | {"num_hidden_layers": 2}))
    (tmp_path / "spec.yaml").write_text("mesh: {a: 8}\nbatch: a\nsplit: {experts: a}")
    job, spec = job_of(tmp_path, 1), fp.Spec.load(tmp_path / "spec.yaml")
    usual, wide = (tools.plan(job, spec, (64, 1024), **x) for x in ({}, {"expert_room": 2.5}))
    assert (usual.expert_room, wide.expert_room) == (1.25, 2.5)
    assert wide.ranks[0].peak > usual.ranks[0].peak
    few, many = (
        sum(x.bytes for x in each.ranks[0].traffic if x.collective == "all_to_all")
        for each in (usual, wide)
    )
    assert many == pytest.approx(2 * few, rel=0.02)

    words = "plan", f"model={tmp_path}", "batch=8", "data.seq_len=256", "--expert-room"
    assert in_process(*words, 3, "--spec", tmp_path / "spec.yaml") == 0
    assert "3 times" in " ".join(capsys.readouterr().out.split())
    assert in_process(*words, 0.5, "--spec", tmp_path / "spec.yaml") == 2
    assert in_process(*words, 3) == 2 and "no effect" in capsys.readouterr().err
    assert in_process(*words[:-1]) == 0 and "room" not in capsys.readouterr().out.split()


@pytest.mark.parametrize(("remat", "products"), [("none", 9), ("full", 11)])
def test_a_plan_counts_the_experts_matmuls(remat, products):
    """A recomputation leaves out the last of the forward pass's three."""

    def flops(inner):
        sizes = {"model_type": "qwen3_moe", "moe_intermediate_size": inner, "num_hidden_layers": 1}
        model = models.from_config(LLAMA | sizes | {"num_experts": 4, "num_experts_per_tok": 2})
        spec = fp.Spec(mesh={"a": 1}, remat=remat)
        return tools.plan(tools.Job(model, TX, "bf16"), spec, (4, 4096)).ranks[0].flops

    assert flops(64) - flops(32) == pytest.approx(products * 2 * 4 * 4096 * 2 * 256 * 32, rel=0.02)


def test_a_loss_holds_one_chunk_of_logits_however_often_it_asks_for_log_probs():
    def peak(calls):
        def loss(params, batch, key=None):
            x, head = fp.gather(params["x"]).local, fp.gather(params["head"])
            targets = x.new_zeros(len(x), dtype=torch.int64)
            return sum(fp.ops.log_probs(x, head, targets).sum() for _ in range(calls)), 1, None

        described = {
            "x": fp.Param((8192, 64), 0.0),
            "head": fp.Param((fp.Dim("vocab", 2**17), 64), 0.0),
        }
        job = tools.Job(models.from_function(described, loss), TX, "bf16")
        return tools.plan(job, fp.Spec(mesh={"a": 1}), (1, 8)).ranks[0].peak

    assert 2**30 < peak(1) <= peak(4) < 1.2 * 2**30


def test_the_first_stage_holds_a_micro_batch_for_each_stage():
    first, *others = planned(16, pipeline={"axis": "a"}).ranks
    (last,) = [cost for cost in others if cost.stage == 3]
    assert first.stage == 0 and 2.8 < first.memory["activations"] / last.memory["activations"] < 4


@pytest.mark.parametrize("seed", range(6))
def test_the_resolved_spec_loads_back_with_the_same_layouts(reference, tmp_path, seed):
    family, config, spec, *_ = draw(seed)
    job = job_of(reference(family, **config).folder, 1, optim.sgd(0.1))
    first = tools.plan(job, fp.Spec.from_dict(spec), (2, 8))
    (tmp_path / "spec.yaml").write_text(settings.dump(first.spec))
    loaded = fp.Spec.load(tmp_path / "spec.yaml")
    assert loaded == first.spec and all(
        loaded.leaves[path].replicated is not None for path in first.leaves
    )
    mesh = fp.Mesh(spec["mesh"])
    assert loaded.resolve(job.model.params, mesh) == fp.Spec.from_dict(spec).resolve(
        job.model.params, mesh
    )


def test_a_leafs_norm_weight_counts_each_part_once():
    job = tools.Job(models.from_config(LLAMA | {"tie_word_embeddings": True}), TX)
    spec = {"mesh": {"dp": 3, "tp": 2, "pp": 2}, "split": {"mlp": "tp"}, "pipeline": {"axis": "pp"}}
    leaves = tools.plan(replace(job, trainable="!norm"), fp.Spec.from_dict(spec), (1, 8)).leaves
    weights = [leaves[path].norm_weight for path in ("embed", "layers.7.mlp.up", "norm")]
    assert weights == [1 / 12, 1 / 3, 0] and leaves["embed"].stages == [0, 1]


def test_a_search_of_a_deep_model_plans_only_the_specs_that_look_fastest(monkeypatch):
    model = models.from_config(LLAMA | {"num_hidden_layers": 8})
    job, rows = tools.Job(model, optim.adamw(1e-3), micro_batches=2), (16, 256)
    monkeypatch.setattr(searching, "BLOCKS", 0)
    with mock.patch.object(searching, "plan", wraps=searching.plan) as planning:
        found = tools.search(job, rows, 4, 2**30)
    monkeypatch.setattr(estimates, "SHALLOW", 8)
    every = tools.search(job, rows, 4, 2**30)
    assert planning.call_count == len(found) == 3 < len(every) and found[0] == every[0]


def test_a_plan_takes_no_memory_for_what_is_offloaded():
    def loss(p, batch, key):
        return fp.gather(p["w"]).local.sum(), 1, None

    model = models.from_function({"w": fp.Param((2**40 + 8,), 0.0)}, loss)
    job, spec = tools.Job(model, optim.sgd(0.1)), fp.Spec(mesh={"a": 1}, offload="optimizer")
    with mock.patch("fn_parallel.engine.offload.PIECE", 2**39):
        assert tools.plan(job, spec, (1, 4)).ranks[0].host >= 4 * 2**40


def test_a_search_lists_specs_that_fit_and_writes_the_best(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | {"num_hidden_layers": 4}))
    words = "plan", f"model={tmp_path}", "batch=8", "data.seq_len=256", "--gpus", 2, "--memory"
    assert in_process(*words, "70MiB", "--json", "--write", tmp_path / "best.yaml") == 0
    found = json.loads(capsys.readouterr().out)
    assert len(found) > 1 and all(x["peak"] < 70 * 2**20 and "remat" in x["spec"] for x in found)
    assert found == sorted(found, key=lambda x: x["seconds"])
    assert fp.Spec.load(tmp_path / "best.yaml").mesh == found[0]["spec"]["mesh"]
    assert in_process(*words, "1MiB") == 2 and "no spec fits" in capsys.readouterr().err
    assert in_process(*words, "80") == 2 and "such as 80GiB" in capsys.readouterr().err
