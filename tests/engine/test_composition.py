"""Positions, stages, recomputation and offload, with each other and with all the rest."""

import os

import pytest
import torch

import fn_parallel as fp
from fn_parallel import optim
from tests import draws, jobs, oracle
from tests.draws import EIGHT, FOUR, TWO
from tests.engine.test_gradients import TENSOR, check
from tests.pool import wholes

pytestmark = pytest.mark.slow
CASES = {
    "2-gather-keys": {"mesh": TWO, "sequence": {"a": "gather"}},
    "4-megatron": {"mesh": FOUR, "batch": "a", "sequence": {"b": "gather"}, "split": TENSOR},
    "4-all_to_all-with-experts": {
        "mesh": FOUR,
        "batch": "a",
        "sequence": {"b": "all_to_all"},
        "split": {"experts": ["a", "b"]},
    },
    "4-all_to_all-on-both": {"mesh": FOUR, "sequence": dict.fromkeys(FOUR, "all_to_all")},
    "3-ring": {"mesh": {"a": 3}, "sequence": {"a": "ring"}, "split": {"experts": "a"}},
    "8-three-ways": {
        "mesh": EIGHT,
        "sequence": {"a": "all_to_all", "b": "gather", "c": "ring"},
        "split": TENSOR | {"experts": "c"},
        "remat": "selective",
    },
    "4-1f1b-all_to_all": {"mesh": FOUR, "sequence": {"a": "all_to_all"}, "pipeline": {"axis": "b"}},
    "2-1f1b": {"mesh": TWO, "pipeline": {"axis": "a", "layers": [1, 4]}},
    "4-interleaved-zero3": {
        "mesh": FOUR,
        "batch": "a",
        "split": {"experts": "a"},
        "zero": {"stage": 3},
        "pipeline": {"axis": "b", "schedule": "interleaved", "chunks": 3},
        "remat": "full",
    },
    "4-zero_bubble-streamed": {
        "mesh": FOUR,
        "batch": "b",
        "zero": {"stage": 2},
        "pipeline": {"axis": "a", "schedule": "zero_bubble"},
        "offload": "all",
    },
}
DEEP = {"num_hidden_layers": 5, "tie_word_embeddings": True}


@pytest.mark.parametrize("name", CASES)
def test_named_specs_match_transformers(ranks, reference, name):
    arrays = oracle.rows(5, 13, packed=True)
    check(ranks, CASES[name], reference("qwen3_moe", **DEEP), arrays, micro_batches=3)


@pytest.mark.parametrize("seed", range(int(os.environ.get("DRAWS", 24))))
def test_random_specs_match_transformers(ranks, reference, seed):
    family, config, spec, arrays, micro_batches = draws.draw(seed)
    check(ranks, spec, reference(family, **config), arrays, micro_batches)


@pytest.mark.parametrize("seed", range(int(os.environ.get("DRAWS", 24)) // 2))
def test_random_specs_match_transformers_a_document_at_a_time(ranks, reference, seed):
    family, config, spec, arrays, micro_batches = draws.draw(5000 + seed, list(oracle.CUT_UP))
    check(ranks, spec, reference(family, **config), arrays, micro_batches)


def clipped_steps(spec, mesh, folder, arrays, precision):
    model, params, batch = jobs.prepare(spec, mesh, folder, arrays, precision)
    tx = optim.chain(optim.clip_by_global_norm(0.1), optim.sgd(1.0, momentum=0.9))
    step, state = fp.donate(jobs.make_step(model, tx, 3)), jobs.start(params, tx)
    for _ in range(3):
        state, _ = step(state, batch)
    return wholes(state.params), state.opt_state[0].norm, state.params["embed"].local


@pytest.mark.parametrize(("precision", "zero"), [("fp64", 0), ("bf16", 0), ("fp64", 1)])
def test_dp_tp_pp_follows_torch_optim_under_clipping(ranks, reference, precision, zero):
    spec = {"mesh": EIGHT, "batch": "a", "split": TENSOR, "pipeline": {"axis": "c"}}
    model, arrays = reference("qwen3", tie_word_embeddings=True), oracle.rows(7)
    module, loss = model.trainee()
    before = {path: x.clone() for path, x in oracle.by_path(module).items()}
    sgd = torch.optim.SGD(module.parameters(), 1.0, momentum=0.9)
    for _ in range(3):
        sgd.zero_grad()
        loss(*arrays).backward()
        norm = torch.nn.utils.clip_grad_norm_(module.parameters(), 0.1)
        sgd.step()
    after = oracle.by_path(module)
    got = ranks(spec | {"zero": {"stage": zero}}, clipped_steps, model.folder, arrays, precision)
    assert norm > 0.1 and all(x[1].equal(got[0][1]) for x in got)
    assert all(got[rank][2].equal(got[rank + 1][2]) for rank in range(0, 8, 2))  # the tied ends
    if precision == "fp64":
        oracle.assert_same(got[0][0] | {"norm.": got[0][1]}, after | {"norm.": norm})
    for path, x in got[0][0].items():
        assert oracle.relative_error(x - before[path], after[path] - before[path]) < 5e-2
