"""DPO, distillation and a user's objective, against plain float64 code on transformers."""

import json
import math
import shlex
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import fn_parallel as fp
from fn_parallel import models, optim, tools
from fn_parallel.train.references import Distill, Dpo
from tests import draws, jobs, oracle, runs
from tests.commands import in_process, metrics
from tests.pool import wholes

ONE = fp.Spec(mesh={"a": 1}), fp.Mesh({"a": 1})
SPLIT = {"mesh": {"a": 2, "b": 2}, "batch": "a", "pipeline": {"axis": "b"}, "zero": {"stage": 3}}
SEEDS = [pytest.param(n, marks=[pytest.mark.slow] * (n > 0)) for n in range(5)]


def their_logits(module, arrays):
    with oracle.float64():
        return module(arrays[0], position_ids=arrays[2], use_cache=False).logits


def targets_of(arrays):
    return F.pad(arrays[1].masked_fill(arrays[2] == 0, -100)[:, 1:], (0, 1), value=-100)


def gradients_of(module, loss):
    loss.backward()
    return oracle.by_path(module, lambda p: p * 0 if p.grad is None else p.grad) | {
        "loss": loss.detach()
    }


def nudged(x):
    return x + 0.05 * (7 * x).sin()


def stepped(spec, mesh, folder, arrays, micro_batches, teacher):
    reference = Distill(models.from_pretrained(teacher), 1.7, 0.6) if teacher else Dpo(0.3)
    job = tools.Job(
        models.from_pretrained(folder), optim.sgd(0.1), "fp64", micro_batches, reference=reference
    )
    state = job.start(spec, mesh)
    for leaf in (x for x in fp.leaves(state.params).values() if x.layout.trainable):
        leaf.local.copy_(nudged(leaf.local))
    _, outcome = job.step(state, fp.data.batch(arrays[0], spec, mesh, *arrays[1:]))
    own = {name: x for name, x in outcome.aux.items() if name != "expert_load"}
    return wholes(outcome.grads) | {"loss": outcome.loss} | own


def moved(reference):
    module = reference.trainee()[0]
    for x in module.parameters():
        x.data = nudged(x.data)
    return module


@pytest.mark.parametrize("seed", SEEDS)
def test_dpo_is_its_formula_under_random_specs(ranks, reference, seed):
    family, config, spec, (ids, *_), micro_batches = draws.draw(6000 + seed)
    theirs, arrays = reference(family, **config), oracle.rows(2 * len(ids), ids.shape[1], seed)
    module, start = moved(theirs), theirs.trainee()[0].requires_grad_(False)
    now, before = (
        -F.cross_entropy(their_logits(x, arrays).mT, targets_of(arrays), reduction="none").sum(1)
        for x in (module, start)
    )
    margins = (now - before)[0::2] - (now - before)[1::2]
    expected = gradients_of(module, -F.logsigmoid(0.3 * margins).mean())
    expected |= {"margin": margins.mean().detach(), "accuracy": (margins > 0).double().mean()}
    for got in ranks(spec, stepped, theirs.folder, arrays, micro_batches, None):
        oracle.assert_same(got, expected)


@pytest.mark.parametrize("seed", SEEDS)
def test_distillation_is_its_formula_under_random_specs(ranks, reference, seed):
    family, config, spec, arrays, micro_batches = draws.draw(6100 + seed)
    student, teacher = (
        reference(family, **config),
        reference("qwen3_moe", hidden_size=36, num_hidden_layers=3),
    )
    module, counted = moved(student), targets_of(arrays) >= 0
    own, theirs = (their_logits(x, arrays)[counted] for x in (module, teacher.trainee()[0]))
    soft = [(x / 1.7).log_softmax(1) for x in (own, theirs.detach())]
    loss = 0.6 * 1.7**2 * F.kl_div(*soft, log_target=True, reduction="batchmean")
    expected = gradients_of(module, loss + 0.4 * F.cross_entropy(own, targets_of(arrays)[counted]))
    spec["leaves"].pop("embed", None)
    for got in ranks(spec, stepped, student.folder, arrays, micro_batches, teacher.folder):
        oracle.assert_same(got, expected)


def cross_entropy(log_probs_BS, batch):
    counted = batch["targets"] >= 0
    return -(log_probs_BS * batch["twice"] / 2).sum(), counted.sum(), {"rows": len(counted)}


def both_losses(spec, mesh, folder, arrays):
    model = models.from_pretrained(folder).balanced(0.1, z_loss=0.2)
    params, twice = model.load(spec, mesh, "fp64"), {"twice": torch.full([len(arrays[0]), 1], 2.0)}
    batch = fp.data.batch(arrays[0], spec, mesh, *arrays[1:], arrays=twice)
    found = [
        fp.value_and_grad(x.loss, 3)(params, batch)
        for x in (model, model.with_objective(cross_entropy))
    ]
    assert found[1][0][1]["rows"] == len(batch)
    return [wholes(grads) | {"loss": loss} for (loss, _), grads in found]


@pytest.mark.parametrize("route", ["native", "transformers"])
def test_the_usual_loss_is_one_objective_among_others(ranks, reference, tmp_path, route):
    from benchmarks import families

    spec, folder = (
        {"mesh": {"a": 2, "b": 2}, "sequence": {"a": "ring"}, "pipeline": {"axis": "b"}},
        tmp_path,
    )
    if route == "native":
        folder = reference("mixtral").folder
    else:
        spec = {"mesh": {"a": 2}, "batch": "a", "split": {"experts": "a"}}
        families.save_random("granitemoe", tmp_path)
    for usual, own in ranks(spec, both_losses, folder, oracle.rows(7, packed=True)):
        oracle.assert_same(own, usual, 1e-10 if route == "native" else 1e-6)


def pairs(log_probs_BS, batch):
    margins = log_probs_BS[0::2].sum(1) - log_probs_BS[1::2].sum(1)
    return -F.logsigmoid(margins).sum(), len(margins), None


def centred(log_probs_BS, batch):
    rewards_B = batch["reward"]
    return -(log_probs_BS.sum(1) * (rewards_B - rewards_B.mean())).sum(), len(rewards_B), None


def halves(log_probs_BS, batch):
    chosen, rejected = log_probs_BS.sum(1).chunk(2)
    return -F.logsigmoid(chosen - rejected).sum(), len(chosen), None


def centred_over_ranks(log_probs_BS, batch):
    middle = fp.psum(batch["reward"].sum(), batch.axes) / len(batch)
    return -(log_probs_BS.sum(1) * (batch["reward"] - middle)).sum(), len(log_probs_BS), None


def thinned(log_probs_BS, batch):
    return -(log_probs_BS * torch.rand_like(log_probs_BS).round()).sum(), len(log_probs_BS), None


def mean(log_probs_BS, batch):
    return -log_probs_BS.mean(), 1, None


def refusal_of(spec, mesh, folder, objective, group, micro_batches):
    model = models.from_pretrained(folder).with_objective(objective)
    rewards = {"reward": torch.zeros(8)}
    batch = fp.data.batch(oracle.rows(8)[0], spec, mesh, arrays=rewards, group=group)
    step = fp.jit(fp.value_and_grad(model.loss, micro_batches), donate=None)
    (found,) = {jobs.refusal(lambda: step(model.load(spec, mesh), batch)) for _ in range(3)}
    return found


@pytest.mark.gpu
@pytest.mark.parametrize("objective", [pairs, halves, centred, mean])
def test_an_objective_that_is_no_sum_over_rows_is_refused_on_a_split_step(
    ranks, reference, objective
):
    folder, alone = reference("llama").folder, {"mesh": {"a": 1}}
    for spec, micro_batches in (alone, 2), (SPLIT, 1):
        found = ranks(spec, refusal_of, folder, objective, 1, micro_batches)
        assert all("must add up over rows" in x for x in found)
    assert ranks(alone, refusal_of, folder, objective, 1, 1) == [None]
    if objective is pairs:
        assert not any(ranks(SPLIT, refusal_of, folder, objective, 2, 2))


@pytest.mark.parametrize("objective", [centred_over_ranks, thinned])
def test_an_objective_may_call_collectives_and_draw(ranks, reference, objective):
    spec = {"mesh": {"a": 2}, "batch": "a"}
    assert not any(ranks(spec, refusal_of, reference("llama").folder, objective, 1, 1))


def against_a_closure(spec, mesh, folder, rows):
    model = models.from_pretrained(folder)
    params, batch = model.load(spec, mesh), fp.data.batch(oracle.rows(rows)[0], spec, mesh)
    old_BS = model.log_probs(params, batch)
    moved = model.with_objective(
        lambda new_BS, _: ((new_BS - old_BS).square().sum(), len(new_BS), None)
    )
    return float(fp.evaluate(moved.loss)(params, batch)[0])


@pytest.mark.parametrize("rows", [2, 4, 7, 8])
def test_an_objective_may_close_over_its_ranks_rows(ranks, reference, rows):
    spec = {"mesh": {"a": 2}, "batch": "a"}
    assert max(ranks(spec, against_a_closure, reference("llama").folder, rows)) < 1e-10


def test_distillation_holds_neither_models_logits(reference):
    config = oracle.TINY | {"model_type": "llama", "vocab_size": 2**17}
    student = models.from_config(config)
    job = tools.Job(student, optim.adamw(0.1), reference=Distill(student))
    assert tools.plan(job, ONE[0], (8, 2**13)).ranks[0].peak < 2**16 * 2**17 / 2


def with_pairs(tmp_path, reference, folder=None):
    file, generator = (
        runs.write(tmp_path, folder or reference("mixtral").folder),
        torch.Generator().manual_seed(0),
    )

    def ids(size):
        return torch.randint(37, (size,), generator=generator).tolist()

    for name, count in ("rows", 7), ("held", 3):
        records = [
            {"prompt": ids(3), "chosen": ids(2 + i), "rejected": ids(4)} for i in range(count)
        ]
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
    return file, f"eval={{path: {tmp_path}/held.jsonl, every: 2}}"


@pytest.mark.slow
@pytest.mark.parametrize("lora", [[], ["lora.rank=2"]])
def test_a_dpo_run_resumes_and_goes_through_every_command(ranks, reference, tmp_path, capsys, lora):
    file, held = with_pairs(tmp_path, reference)
    keys, out = (
        [held, "objective={name: dpo, beta: 0.5}", "steps=4", "batch=3", *lora],
        tmp_path / "out",
    )
    assert in_process("train", file, *keys, f"out={tmp_path}/whole") == 0
    ranks(SPLIT, runs.trained, file, *keys[:2], *keys[3:], "steps=2")
    assert in_process("train", file, *keys) == 0
    runs.assert_same(out, tmp_path / "whole", 1e-10)
    first, *_, last = metrics(out)
    assert first["loss"] == pytest.approx(math.log(2)) == first["eval_loss_before"]
    assert (first["margin"], last["accuracy"] > 0.5, last["loss"] < first["loss"]) == (
        0,
        True,
        True,
    )
    assert any(path.startswith("reference.") for path in runs.state(out)) == (not lora)
    capsys.readouterr()
    assert in_process("evaluate", file, *keys) == 0
    assert float(capsys.readouterr().out.split()[-1]) == pytest.approx(last["eval_loss"], abs=1e-12)
    for command in ["plan"], ["prepare"], ["verify"]:
        assert (
            in_process(*command, file, *keys[:4], *lora, "precision=bf16", f"out={tmp_path}/new")
            == 0
        )
    assert "The first pair's rejected answer" in capsys.readouterr().out
    assert in_process("export", out, tmp_path / "export") == 0


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved", "zero_bubble"])
def test_a_plan_counts_what_a_reference_sends_between_stages(reference, schedule):
    model, teacher = (
        models.from_pretrained(reference("llama", num_hidden_layers=4, hidden_size=x).folder)
        for x in (24, 48)
    )
    spec = fp.Spec.from_dict({"mesh": {"a": 2}, "pipeline": {"axis": "a", "schedule": schedule}})

    def sent(other):
        job = tools.Job(model, optim.sgd(1), "bf16", 2, reference=other)
        flows = [x for rank in tools.plan(job, spec, (8, 16)).ranks for x in rank.traffic]
        return sum(x.bytes for x in flows if x.collective == "send")

    # A step sends activations and their gradients. A reference sends activations of its own width.
    assert (sent(Dpo()), sent(Distill(teacher))) == (1.5 * sent(None), 2 * sent(None))


def trained_in_rows_of_any_length(spec, mesh, *arguments):
    with (
        mock.patch.multiple("fn_parallel.data.pairs", LENGTH_STEP=1, WORTH_A_LENGTH=1),
        mock.patch("fn_parallel.train.trainer._skips_documents", lambda *_: True),
    ):
        return runs.trained(spec, mesh, *arguments)


@pytest.mark.parametrize(
    "spec", [pytest.param(SPLIT, marks=pytest.mark.slow), {"mesh": {"a": 2}, "batch": "a"}]
)
def test_packed_pairs_give_the_same_run_in_fewer_tokens(ranks, reference, tmp_path, spec):
    file, held = with_pairs(tmp_path, reference)
    records = [
        {"prompt": [i], "chosen": [i + 1] * (1 + i * i % 17), "rejected": [2] * (1 + i % 5)}
        for i in range(19)
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, records)))
    keys = held, "objective={name: dpo}", "data.seq_len=22", "batch=9", "steps=3", "moe={}"
    assert in_process("train", file, *keys, "data.pack=false", f"out={tmp_path}/apart") == 0
    ranks(spec, runs.trained, file, *keys)
    ranks(spec, trained_in_rows_of_any_length, file, *keys, f"out={tmp_path}/fitted")
    for name in "out", "fitted":
        runs.assert_same(tmp_path / name, tmp_path / "apart", 1e-10)
    fitted, packed, apart = (
        {round(x["tokens_per_second"] * x["seconds"]) for x in metrics(tmp_path / name)}
        for name in ("fitted", "out", "apart")
    )
    assert (packed, apart) == ({12 * 22}, {18 * 22}) and len(fitted) > 1
    assert max(fitted) < min(packed) < min(apart)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["dpo", "distill"])
def test_in_bf16_an_objective_follows_its_run_in_float64(ranks, reference, tmp_path, name):
    """On a GPU that is the recorded step, with the fused head."""
    folder = reference("llama", hidden_size=48, head_dim=16, intermediate_size=32).folder
    file = (
        with_pairs(tmp_path, reference, folder)[0]
        if name == "dpo"
        else runs.write(tmp_path, folder)
    )
    keys = [f"objective.name={name}", "data.seq_len=22", "steps=4", "moe={}", "optimizer.lr=1e-3"]
    keys += [f"objective.teacher={reference('llama').folder}"] * (name == "distill")
    losses = []
    for precision in "bf16", "fp64":
        out = tmp_path / precision
        ranks({"mesh": {"a": 1}}, runs.trained, file, *keys, f"precision={precision}", f"out={out}")
        losses.append([line["loss"] for line in metrics(out)])
    assert losses[0] == pytest.approx(losses[1], rel=0.02)
    assert losses[1][-1] < 0.9 * losses[1][0]


def test_pairs_are_not_packed_where_that_would_change_a_balance_loss(reference, tmp_path, capsys):
    file, _ = with_pairs(tmp_path, reference)
    assert in_process("train", file, "objective={name: dpo}", "steps=1") == 0
    assert "data.pack false" in capsys.readouterr().out


@pytest.mark.slow
def test_a_distillation_needs_its_teachers_weights_only_to_begin(ranks, reference, tmp_path):
    import shutil

    file = runs.write(tmp_path, reference("mixtral").folder)
    teacher = shutil.copytree(reference("llama").folder, tmp_path / "teacher")
    keys = "objective.name=distill", f"objective.teacher={teacher}"
    assert in_process("verify", file, *keys, "precision=bf16") == 0
    assert in_process("train", file, *keys, "steps=4", f"out={tmp_path}/whole") == 0
    ranks(SPLIT, runs.trained, file, *keys, "steps=2")
    (teacher / "model.safetensors").write_text("")
    assert in_process("train", file, *keys, "steps=4") == 0
    runs.assert_same(tmp_path / "out", tmp_path / "whole", 1e-10)


OBJECTIVE = """
def objective(log_probs, batch):
    aux = {"rows": len(log_probs), "lr": 1, "first": {"token": log_probs[:, 0].sum()}}
    aux["by_position"] = log_probs[:, :2].sum(0)
    return -log_probs.sum(), (batch["targets"] >= 0).sum(), aux
"""
OPTIMIZER = """
from fn_parallel import optim

def optimizer(schedule):
    return optim.adamw(schedule, (0.9, 0.95), 1e-8, 0.1)
"""


def test_files_that_spell_out_the_usual_loss_and_optimizer_give_the_usual_run(
    reference, tmp_path, capsys
):
    file, out = runs.write(tmp_path, reference("mixtral").folder), tmp_path / "out"
    (tmp_path / "loss.py").write_text(OBJECTIVE)
    (tmp_path / "tx.py").write_text(OPTIMIZER)
    keys = f"objective={tmp_path}/loss.py", f"optimizer.name={tmp_path}/tx.py", "data.pack=tight"
    keys += (skip := "skip_steps=[1]",)
    assert in_process("train", file, skip, "steps=3", f"out={tmp_path}/usual") == 0
    for steps in 2, 3:
        assert in_process("train", file, *keys, f"steps={steps}") == 0
    torch.testing.assert_close(runs.state(out), runs.state(tmp_path / "usual"), rtol=0, atol=1e-10)
    line, usual = metrics(out)[-1], metrics(tmp_path / "usual")[-1]
    assert line["loss"] == pytest.approx(usual["loss"]) and line["lr"] == usual["lr"]
    assert (line["rows"], line["aux.lr"], line["first.token"] < 0) == (5, 2, True)
    assert len(line["by_position"]) == 2 and line["by_position"][0] == line["first.token"]
    (tmp_path / "loss.py").write_text(OBJECTIVE.replace("-log", "-2 * log"))
    assert in_process("train", file, *keys, "steps=4") == 2 and "edited" in capsys.readouterr().err
    assert in_process("train", file, *keys, "optimizer.eps=1", f"out={tmp_path}/new") == 2


USER, GOOD, BAD = (
    {"role": r, "content": c}
    for r, c in [("user", "Hi"), ("assistant", "Yes"), ("assistant", "No")]
)
FORMS = [
    {"prompt": [USER], "chosen": [GOOD], "rejected": [BAD]},
    {"chosen": [USER, GOOD], "rejected": [USER, BAD]},
    {"prompt": "Hi", "chosen": [USER, GOOD], "rejected": [USER, BAD], "messages": [USER, GOOD]},
    {"prompt": "Hi", "chosen": [GOOD], "rejected": [BAD], "score_chosen": 3},
    {"prompt": [USER], "chosen": "Yes", "rejected": "No"},
]
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def read(tmp_path, records, size=48, **options):
    (file := tmp_path / f"{len(list(tmp_path.iterdir()))}.jsonl").write_text(
        "\n".join(map(json.dumps, records))
    )
    data = fp.data.read(file, size, tokenizer=NAME, pack=False, **options)
    return data.take(range(len(data)))


@pytest.mark.hub
def test_each_form_of_a_pair_gives_the_rows_of_its_two_answers(tmp_path):
    chats = [{"prompt": [USER], "completion": [x]} for x in (GOOD, BAD)]
    texts = [{"prompt": "Hi", "completion": x} for x in (" yes", " no")]
    pairs = [*FORMS, {"prompt": "Hi", "chosen": " yes", "rejected": " no"}]
    torch.testing.assert_close(
        read(tmp_path, pairs, pairs=True), read(tmp_path, chats * len(FORMS) + texts)
    )
    long = {"prompt": [1], "chosen": [2], "rejected": [3] * 60}
    kept = read(tmp_path, [long, FORMS[0]], pairs=True, too_long="skip")
    torch.testing.assert_close(kept, read(tmp_path, chats))
    for cause, record in {
        "expected values": chats[0],
        "begin with another": FORMS[2] | {"prompt": "Bye"},
        "all text": {"prompt": "Hi", "chosen": [1], "rejected": [2]},
        "no token": {"prompt": [1], "chosen": [], "rejected": [2]},
        "longer than": long,
    }.items():
        with pytest.raises(fp.InputError, match=cause):
            read(tmp_path, [record], pairs=True)


def test_dpo_through_transformers_takes_unequal_shares_of_the_pairs(
    ranks, reference, tmp_path, capsys
):
    from benchmarks import families

    file, held = with_pairs(tmp_path, reference)
    families.save_random("gpt_neox", tmp_path / "neox")
    keys = held, f"model={tmp_path}/neox", "moe={}", "objective={name: dpo}", "batch=3", "steps=3"
    assert in_process("train", file, *keys, f"out={tmp_path}/alone") == 0
    assert "unrecorded" not in capsys.readouterr().err
    ranks({"mesh": {"a": 2}, "batch": "a"}, runs.trained, file, *keys)
    runs.assert_same(tmp_path / "out", tmp_path / "alone", 1e-6)


def test_a_checkpoint_never_stands_in_for_another_teacher_or_starting_model(
    reference, tmp_path, capsys
):
    file, held = with_pairs(tmp_path, reference)
    pairs, plain = f"data.path={tmp_path}/rows.jsonl", f"data.path={tmp_path}/ids.jsonl"
    (tmp_path / "ids.jsonl").write_text('{"input_ids": [1, 2, 3]}')
    first, second = (
        f"objective={{name: distill, teacher: {reference('llama', rope_theta=x).folder}}}"
        for x in (10.0, 20.0)
    )
    assert in_process("train", file, plain, first, "lora.rank=2", "steps=1") == 0
    on = "lora.rank=2", "steps=2", f"resume_from={tmp_path}/out", f"out={tmp_path}/next"
    assert in_process("train", file, plain, second, *on) == 2
    assert "does not hold the teacher" in capsys.readouterr().err
    assert in_process("evaluate", file, held, second, "lora.rank=2") == 2
    assert in_process("evaluate", file, held, first) == 2
    assert "another value of lora" in capsys.readouterr().err
    assert in_process("train", file, pairs, "objective={name: dpo}", *on) == 2
    command = shlex.split(capsys.readouterr().err.splitlines()[-1])
    assert in_process(*command[command.index("train") :]) == 0
    assert metrics(tmp_path / "next")[0]["margin"] == 0


def test_a_count_that_depends_on_the_model_is_evaluated_or_refused(reference, tmp_path, capsys):
    file = runs.write(tmp_path, reference("mixtral").folder)
    (tmp_path / "hard.py").write_text(
        "def objective(log_probs, batch):\n"
        "    return -(log_probs * (log_probs < -4)).sum(), (log_probs < -4).sum(), None"
    )
    keys = f"objective={tmp_path}/hard.py", f"eval.path={tmp_path}/rows.jsonl"
    losses = []
    for batch in 3, 19:
        assert in_process("evaluate", file, *keys, f"batch={batch}") == 0
        losses.append(float(capsys.readouterr().out.split()[-1]))
    assert losses[0] == pytest.approx(losses[1], abs=1e-10) and losses[0] > 4
    assert in_process("train", file, keys[0]) == 2
    assert "count depends on" in capsys.readouterr().err
