"""Balancing, against its formulas written out over transformers' router logits."""

import pytest
import torch
import torch.nn.functional as F

import fn_parallel as fp
from fn_parallel import models
from tests import jobs, oracle
from tests.draws import FOUR
from tests.pool import wholes

BALANCE, Z_LOSS, MICRO = 0.3, 0.05, 2
SPECS = {
    "1-single": {"mesh": {"a": 1}},
    "4-rows-and-ring": {
        "mesh": FOUR,
        "batch": "a",
        "sequence": {"b": "ring"},
        "split": {"experts": "b"},
    },
    "4-stages-and-megatron": {
        "mesh": FOUR,
        "sequence": {"a": "gather"},
        "split": dict.fromkeys(["heads", "vocab", "expert_mlp"], "a"),
        "pipeline": {"axis": "b", "schedule": "interleaved"},
        "remat": "full",
    },
    "4-repeated": {"mesh": FOUR, "batch": "b", "zero": {"stage": 3}},
}


def padded_rows():
    ids, labels, positions = oracle.rows(5, 10)
    real = positions < torch.tensor([10, 3, 7, 10, 1])[:, None]
    return ids, labels.masked_fill(~real, -100), positions, real


def by_formula(reference, arrays, over):
    model, loss = reference.trainee()
    routed, real = [], arrays[3]
    for name, module in model.named_modules():
        if name.endswith("mlp.gate"):
            module.register_forward_hook(lambda _, x, out: routed.append((x[0], _.weight, out[2])))
    entropy = loss(*arrays[:3])
    scopes = real.split(1 if over == "sequence" else 3)
    balance, z, loads = 0, 0, []
    for x, weight, chosen in routed:
        logits, chosen = F.linear(x, weight).view(*real.shape, -1), chosen.view(*real.shape, -1)
        experts, sigmoid = logits.shape[-1], model.config.model_type == "deepseek_v3"
        scores = F.normalize(logits.sigmoid(), p=1, dim=-1) if sigmoid else logits.softmax(-1)
        for mask, p, c in zip(
            scopes, *(t.split(len(scopes[0])) for t in (scores, chosen)), strict=True
        ):
            f = c[mask].flatten().bincount(minlength=experts).double() / c[mask].numel()
            balance += experts * (f * p[mask].mean(0)).sum() * mask.sum() / real.sum()
        z += logits[real].logsumexp(1).square().mean()
        loads.append(chosen[real].flatten().bincount(minlength=experts))
    total = entropy + BALANCE * balance + Z_LOSS * z
    total.backward()
    values = {"cross_entropy": entropy, "balance_loss": balance, "z_loss": z, "total": total}
    values = {name: x.detach() for name, x in values.items()} | {"expert_load": torch.stack(loads)}
    return values, oracle.by_path(model, lambda p: p * 0 if p.grad is None else p.grad)


def balanced_step(spec, mesh, folder, arrays, over, bias_rate):
    model, params, batch = jobs.prepare(spec, mesh, folder, arrays)
    model = model.balanced(BALANCE, over, Z_LOSS, bias_rate)
    (total, aux), grads = fp.value_and_grad(model.loss, MICRO)(params, batch)
    forward, same = fp.evaluate(model.loss, MICRO)(params, batch)
    oracle.assert_same(same | {"total": forward}, aux | {"total": total})
    return (
        aux | {"total": total},
        wholes(grads),
        wholes(params),
        wholes(model.update_biases(params, aux)),
    )


@pytest.mark.parametrize(
    ("family", "over"), [("mixtral", "micro_batch"), ("deepseek_v3", "sequence")]
)
@pytest.mark.parametrize("spec", SPECS)
def test_balancing_follows_its_formulas_with_padding_left_out(ranks, reference, spec, family, over):
    model, arrays = reference(family, num_hidden_layers=3), padded_rows()
    values, grads = by_formula(model, arrays, over)
    rate, load = 0.01 * (family == "deepseek_v3"), values["expert_load"].double()
    for aux, got, before, after in ranks(
        SPECS[spec], balanced_step, model.folder, arrays, over, rate
    ):
        oracle.assert_same(aux, values)
        oracle.assert_same(got, grads)
        biases = [path for path in before if path.endswith("selection_bias")]
        assert len(biases) == (len(load) if rate else 0)
        for path, counts in zip(biases, load, strict=False):
            before[path] = before[path] + rate * (counts.mean() - counts).sign()
        oracle.assert_same(after, before)


def test_a_bias_rate_is_refused_where_the_files_could_not_keep_the_bias(reference):
    with pytest.raises(fp.InputError, match="mixtral model have no place"):
        models.from_pretrained(reference("mixtral").folder).balanced(bias_rate=0.001)
