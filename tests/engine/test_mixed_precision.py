"""bf16 under ZeRO-1 with split experts, against transformers in float32 on one device."""

from fnmatch import fnmatch

import pytest
import torch

import fn_parallel as fp
from tests import jobs, oracle

# Over a few dozen tokens a router's gradient all but cancels, and even on one device bf16 rounding
# is then 2% of it.
EXPERTS, LENGTH = 4, 66
# A token chooses the experts PAIRS[id % 6], so only the ids with id % 6 == 5 choose expert 0.
PAIRS = [(1, 2), (2, 3), (3, 1), (2, 1), (1, 3), (0, 2)]


@pytest.fixture(scope="module")
def forced(tmp_path_factory):
    """A Mixtral whose routers read each token's choices off its embedding."""
    folder = tmp_path_factory.mktemp("forced")
    sizes = {"hidden_size": 48, "intermediate_size": 32, "num_local_experts": EXPERTS}
    reference = oracle.Reference.random("mixtral", folder, **sizes)
    model = reference.model.model
    with torch.no_grad():
        embed = model.embed_tokens.weight.normal_()
        embed[:, :EXPERTS] = -3
        for token, row in enumerate(embed):
            row[list(PAIRS[token % 6])] = 3
        for layer in model.layers:
            layer.mlp.gate.weight.copy_(torch.eye(EXPERTS, 48) * 0.5)
            layer.self_attn.o_proj.weight.mul_(0.2)
            layer.mlp.experts.down_proj.mul_(0.2)
    reference.model.save_pretrained(folder)
    return reference


def rows(ranks, warm_rows):
    """One row for each rank; only the `warm_rows` have tokens that choose expert 0."""
    generator = torch.Generator().manual_seed(0)
    ids = 6 * torch.randint(6, (ranks, LENGTH), generator=generator)
    ids += torch.randint(5, ids.shape, generator=generator)
    ids[warm_rows, ::3] = ids[warm_rows, ::3] // 6 * 6 + 5
    return ids, ids


def spec(dp, ep):
    split = {"split": {"experts": "b"}, "zero": {"stage": 1}}
    return {"mesh": {"a": dp, "b": ep}, "batch": ["a", "b"]} | split


@pytest.mark.parametrize(
    ("warm", "replicas"), [(1, 2), (1, 4), (3, 4)], ids=["4-1of2", "8-1of4", "8-3of4"]
)
def test_cold_expert_gradient_matches_one_device(ranks, forced, warm, replicas):
    arrays = rows(2 * replicas, [2 * replica + 1 for replica in range(warm)])
    _, grads = forced.gradients(arrays, torch.float32)
    for got in ranks(spec(replicas, 2), jobs.gradients, forced.folder, arrays, 1, "bf16"):
        assert got["aux"]["expert_load"][:, 0].tolist() == [LENGTH // 3 * warm] * 2
        cold = {p: x[0] for p, x in grads.items() if ".experts." in p}
        errors = [oracle.relative_error(got["grads"][p][0], x) for p, x in cold.items()]
        errors += [oracle.relative_error(got["grads"][p], x) for p, x in grads.items()]
        assert max(errors) < 2e-2
        assert all(x.dtype == torch.float32 for x in got["grads"].values())


@pytest.mark.parametrize("trainable", ["layers.*.moe.*", "*"], ids=["moe", "all"])
@pytest.mark.parametrize("ep", [2, 4], ids=["4-ep2", "4-ep4"])
def test_the_norm_has_the_same_bits_on_every_rank(ranks, forced, ep, trainable):
    arrays = rows(4, [])  # with ep=4, rank 0 holds only an expert that nobody chooses
    _, grads = forced.gradients(arrays, torch.float32)
    expected = oracle.norm({path: x for path, x in grads.items() if fnmatch(path, trainable)})
    results = ranks(spec(4 // ep, ep), jobs.gradients, forced.folder, arrays, 1, "bf16", trainable)
    assert not results[0]["aux"]["expert_load"][:, 0].any()
    assert all(got["norms"] == results[0]["norms"] for got in results)
    assert oracle.relative_error(results[0]["norms"][2], expected) < 5e-3


def norms_of_three_slices(spec, mesh):
    described = {"w": fp.Param((fp.Dim("mlp", 3), 1), lambda _, at: 3 + at + 7 * (at == 2))}
    tree = fp.initialize(described, spec.resolve(described, mesh), fp.key(0))
    return [float(fp.global_norm(tree, order)) for order in (1, 2, torch.inf)]


@pytest.mark.parametrize("axes", [["a", "b"], ["a"], []])
def test_slices_of_3_4_and_12_give_13_and_an_empty_rank_takes_part(ranks, axes):
    layout = {"mesh": {"a": 2, "b": 2}, "split": {"mlp": axes}}
    assert ranks(layout, norms_of_three_slices) == [[19, 13, 12]] * 4


def many_small_terms(spec, mesh):
    described = {"w": fp.Param((1, 1), 1.0)}
    params = fp.initialize(described, spec.resolve(described, mesh, torch.bfloat16), fp.key(0))

    def loss(p, x):
        w = fp.gather(p["w"])
        return (fp.ops.linear(x, w) + x @ w.local).sum(), 1, None

    x = torch.ones(600, 1, dtype=torch.bfloat16, device=mesh.device)
    return float(fp.value_and_grad(loss, 600)(params, x)[1]["w"].local)


def test_gradients_are_summed_in_float32(ranks):
    # A bf16 sum would stop growing at 256 terms.
    assert ranks({"mesh": {"a": 1}}, many_small_terms) == [pytest.approx(2)]


def test_a_weight_used_many_times_in_one_micro_batch_is_summed_in_float32():
    described, mesh = fp.Param((1, 1), 1.0), fp.Mesh({"a": 1})
    layout = fp.Spec(mesh={"a": 1}).resolve(described, mesh, torch.bfloat16)

    def loss(w, x):
        return sum(fp.ops.linear(x, fp.gather(w)).float().sum() for _ in range(601)), 1, None

    x = torch.ones(1, 1, dtype=torch.bfloat16)
    _, grad = fp.value_and_grad(loss)(fp.initialize(described, layout, fp.key(0)), x)
    assert grad.local.item() == 601


def test_the_norm_of_a_large_leaf_keeps_its_digits():
    x = torch.full((4096, 8192), 0.1)
    assert fp.global_norm(x).item() == pytest.approx(0.1 * x.numel() ** 0.5, rel=1e-5)


def terms_of_256_and_1(spec, mesh):
    described = fp.Param((2, 1), 1.0)
    w = fp.initialize(described, spec.resolve(described, mesh, torch.bfloat16), fp.key(0))
    batch = fp.Batch({"x": torch.tensor([[256.0], [1.0]]).bfloat16()}, spec.row_axes(mesh))
    gradient = fp.value_and_grad(lambda w, b: (fp.ops.linear(b["x"], fp.gather(w)).sum(), 1, None))
    return gradient(w, batch)[1].whole().flatten().tolist()


@pytest.mark.parametrize("stage", [0, 3])
def test_replicas_sum_their_gradients_in_float32(ranks, stage):
    layout = {"mesh": {"a": 2}, "batch": "a", "zero": {"stage": stage}}
    assert ranks(layout, terms_of_256_and_1) == [[257 / 2] * 2] * 2  # bf16 has no 257


def test_angles_and_router_logits_are_never_rounded_to_bf16(reference, monkeypatch):
    """Attention sees distances alone, so far positions must give the loss of near ones."""
    spec, mesh, (ids, _, near) = fp.Spec(mesh={"a": 1}), fp.Mesh({"a": 1}), oracle.rows(4, 32)
    model, params, _ = jobs.prepare(spec, mesh, reference("mixtral").folder, [ids], "bf16")
    seen, route = [], fp.ops.route
    monkeypatch.setattr(fp.ops, "route", lambda x, *a, **k: (seen.append(x), route(x, *a, **k))[1])
    for offset in (1, 5001):
        model.logits(params, fp.data.batch(ids, spec, mesh, positions=near + offset))
    assert oracle.relative_error(seen[2], seen[0]) < 2e-2
    assert seen[0].dtype == torch.float32
