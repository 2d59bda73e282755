"""Our trees under optree and under torch's pytrees."""

import dataclasses
from functools import partial
from typing import NamedTuple

import optree
import pytest
import torch
from torch.utils import _pytree as pytree

import fn_parallel as fp
from fn_parallel import models, optim, tools
from tests import oracle
from tests.pool import wholes

SPEC, MESH = fp.Spec(mesh={"a": 1}), fp.Mesh({"a": 1})
SIZES = {"vocab_size": 16, "n_embd": 8, "n_layer": 2, "n_head": 2}
JOB = tools.Job(models.from_config({"model_type": "gpt2"} | SIZES), optim.adamw(0.1), "fp32")


def test_optree_sees_the_tensors_of_a_state_and_keeps_its_layouts():
    state = JOB.start(SPEC, MESH)
    found = optree.tree_leaves(state.params, namespace="fn_parallel")
    assert [id(x) for x in found] == [id(x.local) for x in fp.leaves(state.params).values()]
    moved = fp.leaves(optree.tree_map(lambda x: x + 1, state, namespace="fn_parallel"))
    assert moved["opt_state.step"] == 1 and moved["opt_state.mu.norm_bias"].local.eq(1).all()
    assert moved["params.norm_bias"].layout == fp.leaves(state)["params.norm_bias"].layout


@pytest.mark.parametrize("library", ["optree", "torch"])
def test_a_donation_reaches_a_tree_that_another_library_made_in_the_same_memory(library):
    state = JOB.start(SPEC, MESH)
    options = {"namespace": "fn_parallel"} if library == "optree" else {}
    view = (optree if options else pytree).tree_map(torch.detach, state.params, **options)
    state, _ = fp.donate(JOB.step)(state, fp.data.batch(torch.arange(8)[None], SPEC, MESH))
    assert state.params["embed"].local.isfinite().all()
    with pytest.raises(RuntimeError, match="donated"):
        view["embed"].whole()
    with pytest.raises(dataclasses.FrozenInstanceError):
        view["embed"].layout = None


@dataclasses.dataclass
class TorchsOwn:
    z: int
    a: dict


class Pair(NamedTuple):
    first: int
    second: None


def test_paths_follow_the_trees_order_and_its_names_in_nodes_that_only_torch_knows():
    pytree.register_dataclass(TorchsOwn)
    tree = [TorchsOwn(1, {"y": 2, "x": Pair(3, None)})]
    expected = [("0.z", 1), ("0.a.y", 2), ("0.a.x.first", 3), ("0.a.x.second", None)]
    assert list(fp.leaves(tree).items()) == expected
    assert fp.tree_map(str, tree) == pytree.tree_map(str, tree)


def test_a_steps_new_leaves_can_be_read_wherever_they_are_kept():
    params, kept = JOB.start(SPEC, MESH).params, []
    expected, updates = 2 * params["embed"].whole(), fp.tree_map(torch.clone, params)
    fp.donate(lambda p: kept.append(optim.apply_updates(p, updates)) or kept[0])(params)
    assert kept[0]["embed"].local.equal(expected)


@pytest.mark.parametrize("make", [optim.adamw, optim.muon, partial(optim.sgd, momentum=0.9)])
def test_an_optimizers_state_outlives_weights_that_are_donated_to_apply_updates(make):
    def train(apply):
        tx, params = make(0.1), JOB.start(SPEC, MESH).params
        state = tx.init(params)
        for _ in range(3):
            updates, state = tx.update(fp.tree_map(torch.sin, params), state, params)
            params = apply(params, updates)
        return wholes(params)

    oracle.assert_same(train(fp.donate(optim.apply_updates)), train(optim.apply_updates), 1e-6)


@pytest.mark.slow
def test_the_compiler_traces_tree_map_and_leaves_a_donating_step_alone():
    params, compile = JOB.start(SPEC, MESH).params, partial(torch.compile, backend="eager")
    same = compile(lambda p: fp.tree_map(lambda x: x * 1, p), fullgraph=True)(params)
    before, updates = params["embed"].whole(), fp.tree_map(torch.clone, params)
    for tree in same, params:
        after = compile(fp.donate(optim.apply_updates))(tree, updates)
        assert after["embed"].local.equal(2 * before) and same["embed"].local.equal(before)


def test_a_weights_gradient_survives_a_copy_of_all_that_autograd_saves():
    def loss(p, batch):
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
            return JOB.model.loss(p, batch)

    params, batch = JOB.start(SPEC, MESH).params, fp.data.batch(torch.arange(8)[None], SPEC, MESH)
    got, expected = (wholes(fp.value_and_grad(f)(params, batch)[1]) for f in (loss, JOB.model.loss))
    oracle.assert_same(got, expected, 0)
