"""The loss is the mean over all the targets of a step, wherever they are."""

import pytest
import torch

import fn_parallel as fp
from tests import jobs, oracle

SPEC = {
    "mesh": {"a": 2, "b": 2},
    "batch": ["a", "b"],
    "split": {"experts": "b"},
    "zero": {"stage": 2},
}


def test_micro_batches_and_ranks_without_targets_add_zero(ranks, reference):
    model, (ids, _, _) = reference("mixtral"), oracle.rows(12, length=101)
    labels = torch.full_like(ids, -100)
    labels[0, 7], labels[9] = ids[0, 7], ids[9]  # micro-batches of 1, 0 and 100 targets
    loss, grads = model.gradients((ids, labels))
    for got in ranks(SPEC, jobs.gradients, model.folder, (ids, labels), 3):
        oracle.assert_same(got["grads"] | {"loss": got["loss"]}, grads | {"loss": loss})


def step_without_targets(spec, mesh):
    ids, calls = torch.ones(4, 5, dtype=torch.int64), []
    labels = torch.full_like(ids, -100)
    labels[:, 0] = 1  # nothing predicts a row's first token
    gradient = fp.value_and_grad(lambda *args: calls.append(args))
    with pytest.raises(ValueError, match="no targets"):
        gradient(torch.ones(1), fp.data.batch(ids, spec, mesh, labels))
    return calls


def test_a_step_without_targets_raises_on_every_rank_before_any_forward_pass(ranks):
    assert ranks(SPEC, step_without_targets) == [[]] * 4


def uniform_logits(spec, mesh):
    described = fp.Param((fp.Dim("vocab", 5), 3), 0.0)
    head = fp.initialize(described, spec.resolve(described, mesh, torch.float64), fp.key(0))
    x = torch.ones(2, 3, dtype=torch.float64, device=mesh.device)
    return float(fp.ops.cross_entropy(x, head, torch.tensor([4, -100], device=mesh.device)))


def test_an_uneven_vocabulary_has_no_padding_in_its_softmax(ranks):
    losses = ranks({"mesh": {"a": 2, "b": 2}, "split": {"vocab": ["a", "b"]}}, uniform_logits)
    assert losses == [pytest.approx(1.6094379124341003, abs=1e-14)] * 4


def beyond_vocabulary(spec, mesh, folder):
    ids = torch.zeros(4, 3, dtype=torch.int64)
    ids[3, 0] = oracle.VOCAB
    return jobs.refusal(lambda: jobs.gradients(spec, mesh, folder, (ids,)))


def test_one_ranks_token_beyond_the_vocabulary_is_refused_on_all(ranks, reference):
    messages = ranks(SPEC, beyond_vocabulary, reference("mixtral").folder)
    assert messages == ["token id 37 is outside the vocabulary of 37."] * 4
