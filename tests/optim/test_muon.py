"""Muon is torch.optim.Muon, and the same on every mesh."""

import os
from unittest import mock

import pytest
import torch

import fn_parallel as fp
from fn_parallel import optim
from fn_parallel.optim import orthogonal
from tests import jobs, oracle
from tests.draws import draw
from tests.pool import wholes

ALONE = {"mesh": {"a": 1}}


def three_steps(spec, mesh, folder, precision="fp64"):
    """The change in each leaf, and how many matrices this rank orthogonalised."""
    model, params, _ = jobs.prepare(spec, mesh, folder, oracle.rows(1), precision)
    tx, before = optim.muon(0.02, eps=1e-4), {p: x.clone() for p, x in wholes(params).items()}
    step, state = fp.donate(jobs.make_step(model, tx)), jobs.start(params, tx)
    with mock.patch.object(orthogonal, "newton_schulz", wraps=orthogonal.newton_schulz) as spy:
        for seed in range(3):
            ids, *rest = oracle.rows(8, seed=seed)
            state, _ = step(state, fp.data.batch(ids, spec, mesh, *rest))
    changes = {path: x - before[path] for path, x in wholes(state.params).items()}
    return changes, sum(len(call.args[0]) for call in spy.call_args_list)


def test_each_matrix_and_each_experts_moves_as_under_torch_optim(ranks, reference):
    folder = reference("qwen3_moe").folder
    spec, mesh = fp.Spec.from_dict(ALONE), fp.Mesh({"a": 1})
    _, params, _ = jobs.prepare(spec, mesh, folder, oracle.rows(1), "bf16")
    before = {path: x.clone() for path, x in wholes(params).items()}
    theirs = {path: x.clone() for path, x in before.items()}
    hidden = [p for p in theirs if p.startswith("layers") and "norm" not in p and "router" not in p]
    pieces = {p: list(x) if x.ndim == 3 else [x] for p, x in theirs.items()}
    rest = [x for path, x in theirs.items() if path not in hidden]
    groups = [
        {"params": [x for x in rest if x.ndim == n], "weight_decay": 0.1 * (n - 1)} for n in (1, 2)
    ]
    matrices = [x for path in hidden for x in pieces[path]]
    optimizers = [
        torch.optim.Muon(matrices, 0.02, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(groups, 0.02, (0.9, 0.95)),
    ]
    tx = optim.muon(0.02)
    state = tx.init(params)
    torch.manual_seed(0)
    for _ in range(3):
        grads = fp.tree_map(torch.randn_like, params)
        for path, grad in wholes(grads).items():
            for x, piece in zip(pieces[path], grad if grad.ndim == 3 else [grad], strict=True):
                x.grad = piece.clone()
        for optimizer in optimizers:
            optimizer.step()
        updates, state = tx.update(grads, state, params)
        params = optim.apply_updates(params, updates)
    for path, x in wholes(params).items():
        error = oracle.relative_error(x - before[path], theirs[path] - before[path])
        assert error < (2e-2 if path in hidden else 1e-5), path


@pytest.mark.parametrize("seed", range(int(os.environ.get("DRAWS", 4))))
@pytest.mark.slow
def test_every_mesh_gives_the_same_steps_and_does_each_matrix_once(ranks, reference, seed):
    family, config, spec, *_ = draw(2000 + seed)
    folder = reference(family, **config).folder
    ((expected, matrices),) = ranks(ALONE, three_steps, folder)
    results = ranks(spec, three_steps, folder)
    oracle.assert_same(results[-1][0], expected)
    assert sum(count for _, count in results) == matrices > 0


def test_plain_tensors_are_trained_and_a_tree_with_no_matrix_is_refused():
    params = {"layers": [{"w": torch.zeros(4, 4)}]}
    tx = optim.muon(1.0, weight_decay=0.0)
    grads = {"layers": [{"w": torch.diag(torch.tensor([1.0, 3.0, 10.0, 30.0]))}]}
    values = -tx.update(grads, tx.init(params), params)[0]["layers"][0]["w"].diag() / (0.2 * 2)
    assert 0.6 < values.min() <= values.max() < 1.25
    with pytest.raises(fp.InputError, match="no matrix"):
        tx.init({"w": torch.zeros(4, 4)})
