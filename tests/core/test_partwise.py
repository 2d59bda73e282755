"""`tree_map` gives one device's numbers, or refuses. The oracle is torch on the whole leaf."""

import pytest
import torch
import torch.nn.functional as F

import fn_parallel as fp

WHOLE = torch.arange(35.0).view(5, 7).sin()
PARAMS = {"w": fp.Param((fp.Dim("mlp", 5), fp.Dim("heads", 7)), 0.0)}
SPECS = {
    "rows": {"mesh": {"a": 2}, "split": {"mlp": "a"}},
    "columns": {"mesh": {"a": 2}, "split": {"heads": "a"}},
    "both": {"mesh": {"a": 2, "b": 2}, "split": {"mlp": "a", "heads": "b"}},
    "zero": {"mesh": {"a": 2}, "batch": "a", "zero": {"stage": 3}},
    "copies": {"mesh": {"a": 2}, "batch": "a"},
}


def asserting(x):
    assert x.isfinite().all()
    return x * 2


FUNCTIONS = {
    "elementwise": lambda x: torch.where(x > 0, x.exp(), -x).lerp(x, torch.tensor(0.3)),
    "cast and back": lambda x: x.half().to(x) + torch.ones(()).to(x) + x.new_ones(()),
    "flattened": lambda x: x.flatten().cos().view_as(x),
    "asserting": asserting,
    "compiled": torch.compile(lambda x: x * 3, backend="eager", fullgraph=True),
    "norm": lambda x: x / x.norm(),
    "a clip that does not act": lambda x: x * (100 / x.square().sum().sqrt()).clamp(max=1),
    "a maximum as a number": lambda x: x / x.abs().max().item(),
    "after a cast": lambda x: x - x.to(torch.float64).flatten().mean().float(),
    "after a tensor of its own": lambda x: x / (x + torch.ones(x.shape, device=x.device)).std(),
    "mean of each row": lambda x: x - x.mean(1, keepdim=True),
    "maximum of each column": lambda x: x - x.max(0).values,
    "transposed": lambda x: x - x.T.sum(1),
    "first row": lambda x: x - x[0],
    "matmul": lambda x: x @ x.T @ x,
    "einsum": lambda x: x * torch.einsum("ij,ij->i", x, x)[:, None],
    "normalize": lambda x: F.normalize(x, dim=None),
}


def mapped(spec, mesh):
    layout = spec.resolve(PARAMS, mesh, torch.float32)["w"]
    tree = {"step": torch.ones(1, 1), "w": fp.Sharded(WHOLE[layout.box].to(mesh.device), layout)}
    found = {}
    for name, fn in FUNCTIONS.items():
        try:
            found[name] = fp.tree_map(lambda x, f=fn: x if x is tree["step"] else f(x), tree)["w"]
        except fp.InputError as error:
            assert "only a part" in str(error)
    unchecked = {name: fp.Sharded(fn(tree["w"].local), layout) for name, fn in FUNCTIONS.items()}
    return [{name: x.whole() for name, x in each.items()} for each in (found, unchecked)]


@pytest.mark.parametrize("split", SPECS)
def test_a_function_is_refused_exactly_where_a_part_would_give_other_numbers(ranks, split):
    for found, unchecked in ranks(SPECS[split], mapped):
        right = {name for name, fn in FUNCTIONS.items() if unchecked[name].allclose(fn(WHOLE))}
        assert set(found) == right - ({"a clip that does not act"} if split != "copies" else set())
        for name, result in found.items():
            torch.testing.assert_close(result, FUNCTIONS[name](WHOLE))


def over_examples(spec, mesh):
    layout = spec.resolve(PARAMS, mesh, torch.float32)["w"]
    leaf = fp.Sharded(WHOLE[layout.box].to(mesh.device), layout)
    scales = torch.tensor([1.0, 2.0, 6.0], device=mesh.device)
    each = torch.vmap(lambda scale: fp.tree_map(lambda x: x * scale, leaf))(scales)
    with pytest.raises(fp.InputError, match="norm"):
        torch.vmap(lambda scale: fp.tree_map(lambda x: x / (x * scale).norm(), leaf))(scales)
    with pytest.raises(fp.InputError, match="sum"):
        fp.tree_map(lambda x: x.flatten(1).sum(1), each)
    weighted = fp.tree_map(lambda x: torch.einsum("b,b...->...", scales, x), each)
    return fp.tree_map(lambda x: x.mean(0), each).whole(), weighted.whole()


def test_the_examples_of_vmap_may_be_summed_and_a_leafs_own_dimensions_may_not(ranks):
    for mean, weighted in ranks(SPECS["both"], over_examples):
        torch.testing.assert_close((mean, weighted), (3 * WHOLE, 41 * WHOLE))


def recorded(spec, mesh):
    layout = spec.resolve(PARAMS, mesh, torch.float32)["w"]
    leaf = fp.Sharded(WHOLE[layout.box].to(mesh.device, copy=True), layout)
    with pytest.raises(fp.InputError, match="norm"):
        fp.jit(lambda w: fp.tree_map(lambda x: x / x.norm(), w), donate=None)(leaf)
    step = fp.jit(lambda w, rate: fp.tree_map(lambda x: x - rate * x.sin(), w))
    for rate in 0.1, 0.2, 0.3:
        leaf = step(leaf, rate)
    return leaf.whole(), step.recordings


def test_the_check_refuses_under_jit_and_adds_nothing_to_a_recording(ranks):
    expected = WHOLE
    for rate in 0.1, 0.2, 0.3:
        expected = expected - rate * expected.sin()
    for found, recordings in ranks(SPECS["zero"], recorded):
        torch.testing.assert_close(found, expected)
        assert recordings == 1
