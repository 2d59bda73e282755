"""Spec files, and the layouts that they give."""

import math

import pytest
import torch

import fn_parallel as fp
from fn_parallel import models, optim
from fn_parallel.core.mesh import fit
from tests import oracle
from tests.commands import ROOT
from tests.draws import draw

PARAMS = models.from_config(oracle.TINY | {"model_type": "mixtral", "num_local_experts": 6}).params
CLEAN = "mesh: {no: 2, ep: 2}\nbatch: [no]\nsplit:\n  experts: ep\nzero: {stage: 1}\n"


def layouts(spec, rank=0):
    return fp.leaves(spec.resolve(PARAMS, fp.Mesh(fit(spec.mesh, spec.min_ranks), rank)))


def load(tmp_path, text):
    (tmp_path / "s.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return fp.Spec.load(tmp_path / "s.yaml")


@pytest.mark.parametrize("seed", range(25))
def test_the_parts_of_a_leaf_cover_it_once_for_each_copy(seed):
    spec = fp.Spec.from_dict(draw(seed)[2])
    everyone = [layouts(spec, rank) for rank in range(spec.min_ranks)]
    for path, first in everyone[0].items():
        held = torch.zeros(first.shape)
        for rank in everyone:
            held[rank[path].box] += 1
        assert (held == first.copies.size * len(first.holders)).all()


def test_a_leaf_is_replicated_over_the_axes_that_do_not_split_it():
    found = layouts(fp.Spec.load(ROOT / "examples/specs/everything.yaml"))
    assert found["layers.0.moe.experts.up"].replicas.names == ("dp",)
    assert found["layers.0.attn.q"].replicas.names == ("dp", "ep")
    assert math.prod(found["layers.0.attn.q"].local_shape) == 48 * 24 // 8
    assert len({found["layers.0.attn.q"], found["layers.1.attn.q"]}) == 1


def test_the_first_matching_rule_replaces_the_split():
    rules = {"layers.0.attn.*": {"split": {}}, "layers.*": {"split": {"heads": "b"}}}
    spec = fp.Spec.from_dict({"mesh": {"a": 3, "b": 2}, "split": {"heads": "a"}, "leaves": rules})
    assert [layouts(spec)[f"layers.{i}.attn.q"].local_shape[0] for i in (0, 1)] == [48, 24]


@pytest.mark.parametrize(
    "text",
    [
        b"\xef\xbb\xbf" + CLEAN.encode(),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n\r\n"),
        "---\n# a comment\n" + CLEAN + "remat: none\n",
    ],
)
def test_a_file_as_users_save_it_is_the_same_spec(tmp_path, text):
    assert load(tmp_path, text) == load(tmp_path, CLEAN)
    assert list(load(tmp_path, text).mesh) == ["no", "ep"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", 'missing key "mesh"'),
        ("- a", "key: value"),
        ("mesh: {a: 2", "line 1: not valid YAML"),
        ("mesh: {a: 2, a: 2}", 'duplicate key "a"'),
        ("mesh: {a: 0}", ">= 1"),
        ("mesh: {a: all}", "a whole number, auto"),
        ("mesh: {a: auto, b: auto}", "only one size"),
        ("mesh: {a: 1000, b: 1000}", "the limit"),
        ("mesh: !!python/name:os.system", "not valid YAML"),
        ("mesh: " + "[" * 5000, "not valid YAML"),
        ("#" * 2**21, "1 MiB"),
        ("mesh: {a: 2}\nzero: {stage: 4}", "zero.stage: invalid value 4; choose from 0, 1, 2, 3"),
        ("mesh: {a: 2}\nzero: {over: [b]}", 'zero.over names axis "b"'),
        ("mesh: {a: 2}\nbatch: [a, a]", "twice"),
        ("mesh: {a: 2}\nsplit: {head: a}", 'Did you mean "heads"'),
        ("mesh: {a: 2}\nsplit: {experts: a, expert_mlp: a}", "splits both experts and expert_mlp"),
        ("mesh: {a: 2}\nleaves: {embed: {replicate: [a]}}", 'Did you mean "replicated"'),
        ("mesh: {a: 2}\nleaves: {embde: {}}", 'matches no leaf.*Did you mean "embed"'),
        ("mesh: {a: 2, b: 2}\nleaves: {embed: {replicated: [a]}}", r"replicated over \[a, b\]"),
        ("mesh: {a: 2}\nsequence: {a: rings}", "choose from"),
        ("mesh: {a: 2}\nsequence: {b: ring}", 'names axis "b"'),
        ("mesh: {a: 2}\nbatch: a\nsequence: {a: ring}", "both batch and sequence"),
        ("mesh: {a: 2}\nremat: all", "choose from"),
        ("mesh: {a: 2}\npipeline: {axis: b}", 'names axis "b"'),
        ("mesh: {a: 2}\npipeline: {axis: a}\nbatch: a", "axis of the pipeline"),
        ("mesh: {a: 2}\npipeline: {axis: a}\nsplit: {mlp: a}", "axis of the pipeline"),
        ("mesh: {a: 2}\npipeline: {axis: a, chunks: 2}", "needs the .interleaved"),
        ("mesh: {a: 2}\npipeline: {axis: a, stages: 2}", 'unknown key "pipeline.stages"'),
        ("mesh: {a: 2}\npipeline: {axis: a, schedule: gpipe}", "choose from 1f1b"),
    ],
    ids=lambda value: value[:40],
)
def test_a_bad_spec_is_refused_by_file_and_cause(tmp_path, text, cause):
    with pytest.raises(fp.InputError, match=f"s.yaml: .*{cause}"):
        layouts(load(tmp_path, text))


def test_auto_takes_the_ranks_that_are_left():
    assert fit({"a": "auto", "b": 2}, 6) == {"a": 3, "b": 2}
    with pytest.raises(fp.InputError, match="a multiple of 2 ranks, but the job has 3"):
        fit({"a": "auto", "b": 2}, 3)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"sequence": {"a": "rnig"}}, "choose from gather"),
        ({"remat": "ful"}, "remat: invalid value"),
        ({"offload": True}, "offload"),
        ({"mesh": {"a": 0}}, ">= 1"),
        ({"mesh": {"a": 2.0}}, "mesh"),
        ({"zero": {"stage": 4}}, "zero.stage"),
        ({"batch": torch.tensor(1)}, "Tensor"),
    ],
)
def test_a_spec_built_in_python_is_checked_as_a_file_is(keys, cause):
    with pytest.raises(fp.InputError, match=cause):
        fp.Spec(**{"mesh": {"a": 2}} | keys)


def test_a_spec_built_in_python_means_what_the_file_does(tmp_path):
    text = "mesh: {a: 2}\nbatch: [a]\nzero: {stage: 3}\noffload: null\nremat: null"
    built = fp.Spec(mesh={"a": 2}, batch=("a",), zero={"stage": 3}, offload=None, remat=None)
    assert built == load(tmp_path, text) and (built.offload, built.zero.stage) == ("none", 3)


def test_trees_that_lie_alike_map_together_and_keep_the_firsts_settings():
    mesh, described = fp.Mesh({"a": 1}), {"w": fp.Param((2,), 1.0), "b": fp.Param((3,), 2.0)}

    def made(dtype=torch.float32, **keys):
        where = fp.Spec(mesh={"a": 1}, **keys).resolve(described, mesh, dtype)
        return fp.initialize(described, where, fp.key(0))

    frozen = optim.train_only(made(), "w")
    for other in made(remat="full"), made(torch.bfloat16), made(zero={"stage": 3}), made():
        total = fp.tree_map(torch.add, frozen, other)
        assert total["b"].local.tolist() == [4] * 3 and not total["b"].layout.trainable
    with pytest.raises(ValueError, match="Mismatch"):
        fp.tree_map(torch.add, frozen, {"w": frozen["b"], "b": frozen["w"]})
