"""Randomness and recomputation leave no trace of the mesh."""

from collections import Counter
from unittest import mock

import pytest
import torch

import fn_parallel as fp
from fn_parallel import optim
from fn_parallel.core import keys
from fn_parallel.models import decoder
from fn_parallel.ops.attention import causal
from tests import jobs, oracle
from tests.draws import EIGHT, FOUR
from tests.engine.test_fast_path import HALF, LENGTH, MOE, fast_path
from tests.engine.test_gradients import TENSOR
from tests.engine.test_traffic import Recorder
from tests.pool import wholes

pytestmark = pytest.mark.slow
GPT2 = {"embd_pdrop": 0.1, "attn_pdrop": 0.3, "resid_pdrop": 0.2}
MODELS = {"gpt2": GPT2, "deepseek_v3": {"attention_dropout": 0.3, "num_hidden_layers": 2}}
ONE = {"mesh": {"a": 1}}
SPECS = {
    "4-ulysses-zero3": {
        "mesh": FOUR,
        "batch": "a",
        "sequence": {"b": "all_to_all"},
        "split": {"experts": "b"},
        "zero": {"stage": 3},
        "remat": "full",
    },
    "8-ring-megatron-stages": {
        "mesh": EIGHT,
        "sequence": {"a": "ring", "b": "gather"},
        "split": TENSOR,
        "pipeline": {"axis": "c", "schedule": "zero_bubble"},
        "remat": "selective",
        "offload": "optimizer",
    },
}


def three_steps(spec, mesh, folder):
    model, params, _ = jobs.prepare(spec, mesh, folder, oracle.rows(1))
    model = model.balanced(0.1, "micro_batch", 0.01, bias_rate=0.05)
    tx, runs, block = optim.sgd(0.1), Counter(), decoder.run_layer

    def counted(layer, *args):
        runs[id(layer[0]["attn"]["q"].layout)] += 1
        return block(layer, *args)

    @fp.donate
    def step(state, batch):
        key = fp.fold_in(state.key, state.step)
        (loss, aux), grads = fp.value_and_grad(model.loss, 2)(state.params, batch, key)
        updates, opt_state = tx.update(grads, state.opt_state, state.params)
        params = model.update_biases(optim.apply_updates(state.params, updates), aux)
        return fp.State(params, opt_state, state.step + 1, state.key), aux | {"loss": loss}

    state, seen = jobs.start(params, tx), {}
    with mock.patch.object(decoder, "run_layer", counted):
        for i in range(3):
            ids, *rest = oracle.rows(5, 11, i, packed=True)
            state, aux = step(state, fp.data.batch(ids, spec, mesh, *rest))
            seen |= {f"{name} {i}": x for name, x in aux.items()}
    return wholes(state.params) | seen, list(runs.values())


@pytest.mark.parametrize("family", MODELS)
@pytest.mark.parametrize("spec", SPECS)
def test_three_steps_are_the_same_on_every_mesh_and_each_block_runs_twice(
    ranks, reference, spec, family
):
    folder = reference(family, **MODELS[family]).folder
    ((expected, once),) = ranks(ONE, three_steps, folder)
    assert once == [3 * 2] * 2
    for got, runs in ranks(SPECS[spec], three_steps, folder):
        oracle.assert_same(got, expected)
        assert runs == [2 * 3 * 2] * (1 if "pipeline" in SPECS[spec] else 2)


def test_with_our_masks_transformers_gives_the_same_gradients(reference):
    spec, mesh, arrays = fp.Spec(**ONE), fp.Mesh({"a": 1}), oracle.rows(40, 16)
    theirs = reference("gpt2", **GPT2)
    model, params, batch = jobs.prepare(spec, mesh, theirs.folder, arrays)
    masks, dropout = [], keys.dropout

    def recording(x, rate, *where):
        masks.append((rate, dropout(torch.ones_like(x), rate, *where)))
        return dropout(x, rate, *where)

    with mock.patch.object(keys, "dropout", recording):
        _, grads = fp.value_and_grad(model.loss)(params, batch, fp.key(1))
        model.loss(params, batch)  # no key, no dropout
        model.loss(params, batch, fp.key(2))
    assert len(masks) == 2 * 7
    for rate, mask in masks:
        assert mask.unique().tolist() == [0, pytest.approx(1 / (1 - rate))]
        assert (mask == 0).double().mean() == pytest.approx(rate, abs=0.01)
    # No mask repeats over rows, heads, uses, layers or steps.
    pieces = [piece for _, mask in masks for piece in (mask == 0).flatten().view(-1, 128)]
    assert len(torch.stack(pieces).unique(dim=0)) == len(pieces)

    def replaying(x, p, training, inplace=False):
        rate, mask = masks.pop(0)
        assert p == rate and training
        return x * mask.view(x.shape)

    module, loss = theirs.trainee()
    module.train().set_attn_implementation("eager")
    with mock.patch.object(torch.nn.functional, "dropout", replaying):
        loss(*arrays).backward()
    oracle.assert_same(wholes(grads), oracle.by_path(module, lambda p: p.grad))


def costs(spec, mesh, folder):
    model, params, batch = jobs.prepare(spec, mesh, folder, oracle.rows(4, LENGTH), HALF)
    log, saved = [], []
    groups = {key: Recorder(group, key[0], log) for key, group in mesh._groups.items()}
    with (
        fast_path(),
        mock.patch.object(mesh, "_groups", groups),
        mock.patch.object(causal, "_kernel", wraps=causal._kernel) as kernel,
        torch.autograd.graph.saved_tensors_hooks(
            lambda x: saved.append(x.nbytes) or x.detach(), lambda x: x
        ),
    ):
        _, grads = fp.value_and_grad(model.loss)(params, batch)
    return wholes(grads), sum(len(entry) == 3 for entry in log), kernel.call_count, sum(saved)


def test_compiled_blocks_recompute_and_selective_repeats_no_attention_or_transfer(ranks, reference):
    folder = reference("qwen3_moe", **MOE | {"num_hidden_layers": 1}).folder
    spec = {"mesh": {"a": 2}, "sequence": {"a": "all_to_all"}, "split": {"experts": "a"}}
    none, selective, full = (
        ranks(spec | {"remat": remat}, costs, folder)[0] for remat in ("none", "selective", "full")
    )
    oracle.assert_same(selective[0], none[0], 0)
    oracle.assert_same(full[0], none[0], 0)
    assert selective[1:3] == none[1:3] and full[1] > none[1] and full[2] == 2 * none[2] == 2
    assert full[3] < none[3] / 5
