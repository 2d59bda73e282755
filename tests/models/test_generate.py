"""Generation, against transformers."""

from contextlib import ExitStack
from unittest import mock

import pytest
import torch

import fn_parallel as fp
from fn_parallel import models
from fn_parallel.models import outputs
from tests import jobs, oracle, replays
from tests.draws import EIGHT, FOUR
from tests.engine.test_fast_path import CONFIGS, HALF, fast_path
from tests.engine.test_gradients import TENSOR

PROMPTS = [[3, 1, 4, 1, 5, 9, 2], [6], [5, 35, 8]]
ONE = {"mesh": {"a": 1}}
SPECS = {
    "4-rows-experts-heads": {
        "mesh": FOUR,
        "batch": "a",
        "split": TENSOR | {"experts": "a"},
        "zero": {"stage": 1},
    },
    "8-stages-ring-zero3": {
        "mesh": EIGHT,
        "batch": "a",
        "sequence": {"b": "ring"},
        "pipeline": {"axis": "c", "schedule": "interleaved"},
        "zero": {"stage": 3},
    },
    "4-more-ranks-than-prompts": {"mesh": FOUR, "batch": ["a", "b"], "offload": "all"},
}


def generated(spec, mesh, folder, prompts, options):
    model, params, batch = jobs.prepare(spec, mesh, folder, oracle.rows(1, 7))
    return model.generate(params, prompts, spec, **options), model.logits(params, batch)


def their_logits(module, ids):
    with oracle.float64(), torch.no_grad():
        return module(torch.as_tensor(ids), use_cache=False).logits


def greedy(module, prompt, count):
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(their_logits(module, [ids])[0, -1].argmax()))
    return ids[len(prompt) :]


@pytest.mark.parametrize(
    ("spec", "family"),
    [
        *((None, family) for family in oracle.FAMILIES),
        *zip(SPECS, ["deepseek_v3", "gpt2", "mistral"], strict=True),
        ("4-more-ranks-than-prompts", "qwen3_next"),
    ],
)
def test_greedy_tokens_and_logits_match_transformers(ranks, reference, spec, family):
    model = reference(family, **({"sliding_window": 4} if family == "mistral" else {}))
    module = model.trainee()[0].eval()
    expected = [greedy(module, prompt, 6) for prompt in PROMPTS]
    results = ranks(SPECS.get(spec, ONE), generated, model.folder, PROMPTS, {"max_new_tokens": 6})
    assert all(tokens == expected for tokens, _ in results)
    oracle.assert_same({"": results[0][1]}, {"": their_logits(module, oracle.rows(1, 7)[0])})


def replayed(spec, mesh, folder):
    model, params, _ = jobs.prepare(spec, mesh, folder, oracle.rows(1, 7))
    with ExitStack() as stack:
        stack.enter_context(replays.replaying())
        calls = stack.enter_context(mock.patch.object(outputs, "read_out", wraps=outputs.read_out))
        return model.generate(params, PROMPTS, spec, max_new_tokens=7), calls.call_count


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["gpt2", "gpt_oss", "qwen3_next"])
def test_later_tokens_are_replays_that_run_no_python(ranks, reference, family):
    model = reference(family)
    module = model.trainee()[0].eval()
    ((tokens, calls),) = ranks(ONE, replayed, model.folder)
    for prompt, new in zip(PROMPTS, tokens, strict=True):
        assert (
            their_logits(module, [prompt + new])[0, len(prompt) - 1 : -1].argmax(1).tolist() == new
        )
    assert (calls, len(tokens[0])) == (3, 7)  # the prompts, a first call, and the recording


def test_a_row_ends_at_a_stop_token_and_the_others_go_on(reference):
    spec, mesh, folder = fp.Spec(**ONE), fp.Mesh({"a": 1}), reference("llama").folder
    full, _ = generated(spec, mesh, folder, PROMPTS, {"max_new_tokens": 8})
    stop = full[1][2]
    expected = [row[: row.index(stop) + 1] if stop in row else row for row in full]
    assert (
        generated(spec, mesh, folder, PROMPTS, {"max_new_tokens": 8, "stop": [stop]})[0] == expected
    )
    assert len({len(row) for row in expected}) > 1


def test_samples_follow_the_softmax_and_are_the_same_on_every_mesh(ranks, reference):
    model, count = reference("qwen3_moe"), 4000
    options = {"max_new_tokens": 2, "temperature": 0.6, "seed": 5}
    ((tokens, _),) = ranks(ONE, generated, model.folder, [[7, 2]] * count, options)
    split = ranks(SPECS["4-rows-experts-heads"], generated, model.folder, [[7, 2]] * 9, options)
    assert all(got == tokens[:9] for got, _ in split)
    expected = (their_logits(model.trainee()[0], [[7, 2]])[0, -1] / 0.6).softmax(0) * count
    seen = torch.tensor(tokens)[:, 0].bincount(minlength=oracle.VOCAB)
    assert ((seen - expected) ** 2 / expected).sum() < 68  # chi-squared of 36 degrees, at 0.1%


@pytest.mark.parametrize(
    ("prompts", "options", "cause"),
    [
        ([[1], []], {}, "at least one token"),
        ([[37]], {}, "outside the vocabulary"),
        ([[1]], {"temperature": -1.0}, "0 or more"),
        ([[1]], {"max_new_tokens": 5000}, "learned positions"),
    ],
)
def test_a_bad_request_is_refused(reference, prompts, options, cause):
    with pytest.raises(fp.InputError, match=cause):
        generated(fp.Spec(**ONE), fp.Mesh({"a": 1}), reference("gpt2").folder, prompts, options)


def sampled(spec, mesh, folder, options):
    model, params, _ = jobs.prepare(spec, mesh, folder, oracle.rows(1))
    return model.sample(params, PROMPTS, spec, **options)


def sampled_and_scored(spec, mesh, folder):
    """Of the same tokens: as they were drawn, by `log_probs`, and by that in float64."""
    model, prompts = models.from_pretrained(folder), [[3, 1, 4], [5, 9, 2]]
    half, exact = (model.load(spec, mesh, precision) for precision in (HALF, "fp64"))
    with fast_path(), torch.compiler.set_stance("force_eager"), torch.no_grad():
        found = model.sample(half, prompts, spec, max_new_tokens=11)
        rows = torch.tensor([x + new.tokens for x, new in zip(prompts, found, strict=True)])
        scored = model.log_probs(half, batch := fp.data.batch(rows, spec, mesh))
    drawn = torch.tensor([new.log_probs for new in found])
    return drawn, scored[:, 2:-1], model.log_probs(exact, batch)[:, 2:-1]


@pytest.mark.gpu
@pytest.mark.slow
def test_the_kernels_draw_with_the_log_probabilities_of_training(ranks, reference):
    folder = reference("qwen2", **CONFIGS["qwen2"] | {"sliding_window": 5}).folder
    ((drawn, scored, exact),) = ranks(ONE, sampled_and_scored, folder)
    assert (drawn - exact).norm() < 2 * (scored - exact).norm() < 0.05 * exact.norm()


def test_samples_have_the_models_log_probabilities_and_keep_to_top_p(ranks, reference):
    theirs, options = reference("mixtral"), {"samples": 20, "max_new_tokens": 3, "top_p": 0.4}
    found = ranks(
        SPECS["4-rows-experts-heads"], sampled, theirs.folder, options | {"temperature": 2.0}
    )[0]
    module, drawn = theirs.trainee()[0], set()
    for i, (tokens, log_probs) in enumerate(found):
        logits = their_logits(module, [PROMPTS[i // 20] + tokens])[0, -4:-1]
        assert log_probs == pytest.approx(
            logits.log_softmax(1)[range(3), tokens].tolist(), abs=1e-10
        )
        for shares, token in zip((logits / 2).softmax(1), tokens, strict=True):
            assert shares[shares > shares[token]].sum() < 0.4
        drawn.add(tuple(tokens))
    assert len(drawn) > 50


@pytest.mark.parametrize(
    ("prompts", "stop"), [(["34"], ()), ([3, 4], ()), ([[3]], ["</s>"]), ([[3]], [[5]]), ([[3]], 5)]
)
def test_what_is_no_list_of_ids_is_refused(reference, prompts, stop):
    model, spec = models.from_pretrained(reference("llama").folder), fp.Spec(mesh={"a": 1})
    with pytest.raises(fp.InputError, match="list of token ids"):
        model.generate(model.load(spec, fp.Mesh({"a": 1})), prompts, spec, stop=stop)
