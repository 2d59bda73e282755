"""Each collective gives its value, and its backward is its exact transpose."""

import pytest
import torch

import fn_parallel as fp
from fn_parallel.core.collectives import start_all_to_all
from fn_parallel.core.reverse import pulling
from tests import jobs

SPEC = {"mesh": {"a": 2, "b": 2}}


def exchange(axes):
    """Rank i sends (i + 2j) % 3 rows to rank j."""
    ranks = range(axes.size)
    return [(axes.index + 2 * j) % 3 for j in ranks], [(i + 2 * axes.index) % 3 for i in ranks]


MAPS = {
    "psum": lambda axes: ((2, 3), lambda x: fp.psum(x, axes)),
    "all_gather": lambda axes: ((2, len(axes.span(5))), lambda x: fp.all_gather(x, axes, 1, 5)),
    "reduce_scatter": lambda axes: ((2, 5), lambda x: fp.reduce_scatter(x, axes, -1)),
    "permute": lambda axes: ((3,), lambda x: fp.permute(x, axes)),
    "all_to_all": lambda axes: (
        (sum(exchange(axes)[0]), 2),
        lambda x: fp.all_to_all(x, axes, *exchange(axes)),
    ),
    "start_all_to_all": lambda axes: (
        (sum(exchange(axes)[0]), 2),
        lambda x: start_all_to_all(x, axes, *exchange(axes))(),
    ),
}


def derivatives(spec, mesh, name, names):
    torch.manual_seed(mesh.rank)
    shape, fn = MAPS[name](mesh.axes(*names))
    x = torch.randn(shape, dtype=torch.float64, device=mesh.device)
    y = fn(leaf := x.clone().requires_grad_())
    cotangent = torch.randn_like(y)
    with pulling():
        (pulled,) = torch.autograd.grad(y, leaf, cotangent)
        torch.testing.assert_close(torch.func.vjp(fn, x)[1](cotangent)[0], pulled)
    y = y.detach()
    torch.testing.assert_close(torch.func.jvp(fn, (x,), (2 * x,))[1], 2 * y)
    torch.testing.assert_close(torch.vmap(fn)(torch.stack([x, -x])), torch.stack([y, -y]))
    return x, y, (y * cotangent).sum(), (x * pulled).sum()


@pytest.mark.parametrize("names", [("a",), ("a", "b")])
@pytest.mark.parametrize("name", MAPS)
def test_the_backward_is_the_transpose_under_every_transform(ranks, name, names):
    _, _, forward, backward = zip(*ranks(SPEC, derivatives, name, names), strict=True)
    assert sum(forward) != 0 and abs(sum(forward) - sum(backward)) < 1e-12


def by_torch(spec, mesh, name):
    shape, fn = MAPS[name](mesh.all)
    x = torch.ones(shape, device=mesh.device)

    def total(x):
        return fn(x).square().sum()

    def inside_a_step(w, _):
        return torch.func.grad(total)(x).sum() * w["w"], 1, None

    ways = [
        lambda: total(x.clone().requires_grad_()).backward(),
        lambda: torch.autograd.grad(total(leaf := x.clone().requires_grad_()), leaf),
        lambda: torch.func.grad(total)(x),
        lambda: torch.func.vjp(total, x)[1](x.new_ones(())),
        lambda: torch.func.jacrev(total)(x),
        lambda: torch.func.jvp(torch.func.grad(total), (x,), (x,)),
        lambda: fp.grad(lambda t: torch.func.grad(total)(x * t).sum())(x.new_ones(())),
        lambda: torch.func.grad(fp.grad(lambda t: total(x * t)))(x.new_ones(())),
        lambda: fp.value_and_grad(inside_a_step)({"w": x.new_ones(())}, x),
    ]
    return [jobs.refusal(way) for way in ways]


@pytest.mark.parametrize("name", MAPS)
def test_torchs_own_reverse_mode_through_a_collective_is_refused(ranks, name):
    for messages in ranks({"mesh": {"a": 2}}, by_torch, name):
        assert ["fp.grad" in str(message) for message in messages] == [True] * 9


def test_collectives_give_their_values(ranks):
    def run(name, names=("a", "b")):
        return list(zip(*ranks(SPEC, derivatives, name, names), strict=True))[:2]

    close = torch.testing.assert_close
    x, y = run("psum", ("a",))
    close(y, [x[0] + x[2], x[1] + x[3]] * 2)  # the first axis is outermost
    x, y = run("all_gather")
    close(y, [torch.cat(x, 1)] * 4)
    x, y = run("reduce_scatter")
    close(torch.cat(y, 1), sum(x))
    x, y = run("permute")
    close(y, x[-1:] + x[:-1])
    x, y = run("all_to_all")
    sent = [x[i].split([(i + 2 * j) % 3 for j in range(4)]) for i in range(4)]
    close(y, [torch.cat([sent[i][j] for i in range(4)]) for j in range(4)])


def two_meshes(spec, mesh):
    mine = torch.tensor([float(mesh.rank)], device=mesh.device)
    with fp.Mesh.open({"x": "auto"}, ranks=[3, 1, 0, 2]) as other:
        orders = [fp.all_gather(mine, m.all).tolist() for m in (mesh, other)]
    if mesh.rank % 2:
        with fp.Mesh.open({"x": 2}, ranks=[1, 3]) as half:
            orders.append(fp.all_gather(mine, half.all).tolist())
    return orders


def test_meshes_live_side_by_side_and_on_some_of_the_ranks(ranks):
    both = [[0, 1, 2, 3], [3, 1, 0, 2]]
    assert ranks(SPEC, two_meshes) == [both, [*both, [1, 3]]] * 2


def one_rank_refuses(spec, mesh):
    with pytest.raises(fp.InputError) as refusal, mesh.agree():
        if mesh.rank == 2:
            raise fp.InputError("no such file")
    return str(refusal.value)


def test_one_ranks_refusal_reaches_all(ranks):
    assert ranks(SPEC, one_rank_refuses) == ["no such file"] * 4
