"""Our trees under optree and under torch's pytrees."""

import dataclasses
from typing import NamedTuple

import optree
import pytest
import torch
from torch.utils import _pytree as pytree

import fn_parallel as fp
from fn_parallel import models, optim, tools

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
