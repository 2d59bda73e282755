"""Log-probabilities and hidden states, and an objective that weighs each token differently."""

import pytest
import torch
import torch.nn.functional as F

import fn_parallel as fp
from tests import draws, jobs, oracle
from tests.pool import wholes


def objective(log_probs_BS):
    return (log_probs_BS.sum(1) / 10).sin().sum() + log_probs_BS.square().sum()


def outputs(spec, mesh, folder, arrays):
    model, params, batch = jobs.prepare(spec, mesh, folder, arrays)

    def loss(params, batch):
        return objective(model.log_probs(params, batch)), len(batch["tokens"]), None

    with torch.no_grad():
        found = [f(params, batch) for f in (model.log_probs, model.hidden)]
        found = [fp.all_gather(x, batch.axes, size=len(batch)) for x in found]
    return found, None if spec.pipeline else wholes(fp.value_and_grad(loss, 2)(params, batch)[1])


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.slow] * (n > 0)) for n in range(10)]
)
def test_log_probs_and_hidden_states_are_transformers_under_random_specs(ranks, reference, seed):
    family, config, spec, (ids, labels, positions), _ = draws.draw(seed)
    module, _ = (theirs := reference(family, **config)).trainee()
    with oracle.Float64():
        out = module(ids, position_ids=positions, use_cache=False, output_hidden_states=True)
    targets = F.pad(labels.masked_fill(positions == 0, -100)[:, 1:], (0, 1), value=-100)
    expected = -F.cross_entropy(out.logits.mT, targets, reduction="none")
    (objective(expected) / len(ids)).backward()
    grads = oracle.by_path(module, lambda p: p * 0 if p.grad is None else p.grad)
    for found, got in ranks(spec, outputs, theirs.folder, (ids, labels, positions)):
        torch.testing.assert_close(found, [expected, out.hidden_states[-1]], rtol=0, atol=1e-10)
        if got is not None:
            oracle.assert_same(got, grads, 1e-9)


def test_log_probs_of_capped_logits_have_transformers_gradients(ranks, reference):
    theirs, (ids, labels, _) = reference("gemma4_text"), oracle.rows(3)
    module, targets = theirs.trainee()[0], F.pad(labels[:, 1:], (0, 1), value=-100)
    with oracle.float64():
        expected = -F.cross_entropy(module(ids).logits.mT, targets, reduction="none")
    (objective(expected) / len(ids)).backward()
    spec = {"mesh": {"a": 2}, "split": {"vocab": "a"}}
    (log_probs, _), grads = ranks(spec, outputs, theirs.folder, (ids, labels))[0]
    oracle.assert_same(
        grads | {"": log_probs}, oracle.gradients_as_read(module) | {"": expected.detach()}
    )
