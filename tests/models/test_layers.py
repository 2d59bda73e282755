"""Replaced layers, held to transformers' models with the same change made by hooks."""

import importlib
import json
import sys
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import pytest
import torch
import torch.nn.functional as F

import fn_parallel as fp
from fn_parallel import models, optim, tools
from fn_parallel.models import families, layers
from fn_parallel.models.families.llama_like import LlamaLike
from fn_parallel.train import defaults, run_file
from tests import draws, jobs, oracle, runs
from tests.commands import ROOT, in_process
from tests.engine.test_fast_path import GPU, HALF, LENGTH, MOE, fast_path
from tests.pool import wholes

ONE, MESH = fp.Spec(mesh={"a": 1}), fp.Mesh({"a": 1})


@dataclass(frozen=True)
class Wrapper:
    old: Any

    @property
    def params(self):
        return self.old.params

    def __call__(self, p, x, at):
        y, stats = self.old(p, x, at)
        return self.change(y, at), stats


class Squashed(Wrapper):
    """It reads its layer's result in the backward pass, which a recomputation must then make."""

    def __call__(self, p, x, at):
        y, stats = self.old(p, x, at)
        return y.tanh(), {"inner": stats, "tokens": at.real.sum()}


class Shifted(Wrapper):
    """Half of the token before, within a document."""

    def change(self, y, at):
        rows, positions = at.whole_rows(y), at.whole_rows(at.positions.flatten())
        return at.own_tokens(shifted(rows, positions))


def shifted(rows, positions):
    return rows + 0.5 * rows.roll(1, 1) * (positions > 0)[..., None]


class ShiftedByHand(Wrapper):
    def change(self, y, at):
        rows = y.unflatten(0, at.positions.shape)
        return shifted(rows, at.positions).flatten(0, 1)


def example(name):
    """Run anew, as a module that the compiler can find by its name."""
    sys.modules.pop(f"examples.{name}", None)
    return vars(importlib.import_module(f"examples.{name}"))


def changed(folder):
    model = models.from_pretrained(folder).replace("layers.*.attn", Shifted)
    return model.replace("layers.*.m[lo][pe]", Squashed)


def with_hooks(reference):
    """`changed`, in transformers. Set `seen["positions"]` before a call."""
    (module, loss), seen = reference.trainee(), {}
    for block in getattr(module.base_model, "layers", None) or module.base_model.h:
        attention = getattr(block, "self_attn", None) or block.attn
        attention.register_forward_hook(lambda _, __, y: (shifted(y[0], seen["positions"]), y[1]))
        block.mlp.register_forward_hook(lambda _, __, y: y.tanh())
    return module, loss, seen


def changed_gradients(spec, mesh, folder, arrays, micro_batches):
    model = changed(folder)
    params, batch = (
        model.load(spec, mesh, "fp64"),
        fp.data.batch(arrays[0], spec, mesh, *arrays[1:]),
    )
    (loss, aux), grads = fp.value_and_grad(model.loss, micro_batches)(params, batch)
    return loss, aux, wholes(grads)


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.slow] * (n > 0)) for n in range(12)]
)
def test_replaced_layers_have_transformers_gradients_under_random_specs(ranks, reference, seed):
    family, config, spec, arrays, micro_batches = draws.draw(seed)
    theirs = reference(family, **config)
    module, loss, seen = with_hooks(theirs)
    seen["positions"] = arrays[2]
    (expected := loss(*arrays)).backward()
    grads = oracle.by_path(module, lambda p: p * 0 if p.grad is None else p.grad)
    for got, aux, found in ranks(spec, changed_gradients, theirs.folder, arrays, micro_batches):
        assert abs(got - expected) < 1e-10
        oracle.assert_same(found, grads)
        counts = [x for name, x in aux.items() if name.endswith(".tokens")]
        assert counts == [arrays[0].numel()] * module.config.num_hidden_layers


def test_generation_runs_whole_rows_for_a_layer_that_mixes_positions(reference):
    module, _, seen = with_hooks(theirs := reference("mixtral"))
    prompts, expected = [[3, 1, 4, 1], [5, 9]], []
    for prompt in prompts:
        ids = torch.tensor([prompt])
        for _ in range(5):
            seen["positions"] = torch.arange(ids.shape[1])[None]
            with oracle.Float64():
                ids = torch.cat([ids, module(ids, use_cache=False).logits[:, -1:].argmax(2)], 1)
        expected.append(ids[0, len(prompt) :].tolist())
    by_hand = models.from_pretrained(theirs.folder).replace("layers.*.attn", ShiftedByHand)
    for model in changed(theirs.folder), by_hand.replace("layers.*.moe", Squashed):
        params = model.load(ONE, MESH, "fp64")
        assert model.generate(params, prompts, ONE, max_new_tokens=5) == expected


def test_kept_leaves_are_read_and_new_ones_are_drawn_and_named(reference, capsys):
    base = models.from_pretrained(reference("qwen3").folder)
    gated = base.replace("layers.*.attn", example("gated_attention")["GatedAttention"])
    model = gated.replace("layers.1.mlp", lambda old: replace(old, inner=5))
    before, after = (wholes(x.load(ONE, MESH, "fp64")) for x in (base, model))
    kept = [path for path in before if not path.startswith("layers.1.mlp.")]
    assert all(after[path].equal(before[path]) for path in kept)
    assert (
        after["layers.1.mlp.up"].shape == (5, 24) and 0.01 < after["layers.1.mlp.up"].std() < 0.03
    )
    note = capsys.readouterr().err
    assert "layers.*.attn.gate, layers.*.mlp.gate" in note and "attn.q" not in note
    prompts = [[1, 2, 3], [4]]
    texts = [x.generate(x.load(ONE, MESH, "fp64"), prompts, ONE) for x in (base, gated)]
    assert texts[0] == texts[1] and not gated._findings.limits.needs_whole_rows


def test_a_model_made_of_anothers_params_reads_them_wherever_they_are(reference, capsys):
    base = models.from_pretrained(reference("mixtral").folder)
    described = {"base": base.params, "again": base.params["norm"], "value": fp.Param((24,), 3.0)}
    model = models.from_function(described, lambda p, *rest: base.loss(p["base"], *rest))
    params, expected = model.load(ONE, MESH, "fp64"), wholes(base.load(ONE, MESH, "fp64"))
    oracle.assert_same(wholes(params["base"]), expected, 0)
    assert params["again"].local.equal(expected["norm"]) and params["value"].local[0] == 3
    assert capsys.readouterr().err.endswith("are drawn: value.\n")


class Noisy(Wrapper):
    def change(self, y, at):
        if at.key is None:
            return y
        return y * (1 + fp.uniform(at.key[:, None], torch.arange(y.shape[1], device=y.device)))


def noisy_losses(spec, mesh, folder):
    model = models.from_pretrained(folder).replace("layers.*.mlp", Noisy)
    params, batch = model.load(spec, mesh, "fp64"), fp.data.batch(oracle.rows(5)[0], spec, mesh)
    mean = fp.evaluate(model.loss, mesh.size)
    return [float(mean(params, batch, key)[0]) for key in (None, fp.key(0), fp.key(1))]


def test_a_layers_draws_depend_on_the_key_and_not_on_the_spec(ranks, reference):
    spec = {"mesh": {"a": 2, "b": 2}, "batch": "a", "sequence": {"b": "ring"}}
    folder = reference("llama").folder
    alone, split = (ranks(x, noisy_losses, folder)[0] for x in ({"mesh": {"a": 1}}, spec))
    assert len(set(alone)) == 3 and split == pytest.approx(alone, abs=1e-12)


def wrapper(change):
    return type("Changed", (Wrapper,), {"change": lambda self, y, at: change(y, at)})


class Mute(Wrapper):
    def __call__(self, p, x, at):
        return self.old(p, x, at)[0], None


class PlainMute:
    def __init__(self, old):
        self.old, self.params = old, old.params

    __call__ = Mute.__call__


class NoStats(Wrapper):
    def __call__(self, p, x, at):
        return self.old(p, x, at)[0]


class ByToken(Wrapper):
    def __call__(self, p, x, at):
        return self.old(p, x, at)[0], x.sum(1)


class NearlyClosed(Wrapper):
    @property
    def params(self):
        return self.old.params | {"gain": fp.Param((24,), 1e-6)}

    def __call__(self, p, x, at):
        return self.old(p, x, at)[0] + p["gain"].local * x.roll(1, 0), None


def far_back(y, at):
    return y.roll(100, 0) * (at.positions >= 100).view(-1, 1)


def on_a_gpu_only(y, at):
    raise RuntimeError("no kernel for the CPU")


class Nested(Wrapper):
    @property
    def params(self):
        return {"inner": self.old.params}

    def __call__(self, p, x, at):
        return self.old(p["inner"], x, at)


def with_another_row(y, at):
    return y + at.own_tokens(at.whole_rows(y).roll(1, 0))


SPLIT, STAGED = {"sequence": {"a": "ring"}}, {"pipeline": {"axis": "a"}}


@pytest.mark.parametrize(
    ("pattern", "make", "spec", "message"),
    [
        ("layers.*.mpl", Squashed, {}, "matches no layer"),
        ("layers.*.moe", lambda old: print, {}, "is no layer"),
        ("layers.*.moe", Mute, {}, "must return the stats of its MoE"),
        ("layers.*.moe.router", lambda old: layers.MLP(24, 4), {}, "Choices"),
        (
            "layers.0.moe",
            lambda x: layers.MoE(24, 7, 4, layers.Router(24, 7, 2)),
            {},
            "same number",
        ),
        ("*.moe", lambda old: replace(old, experts=4), {}, "its router scores 6"),
        ("*.moe", PlainMute, {}, "must return the stats of its MoE"),
        ("*.attn", NoStats, {}, "attn must return \\(y, stats\\)"),
        ("*.attn", ByToken, {}, "shapes of its stats"),
        ("*.attn", lambda old: replace(old, window=0), {}, "a window of 1 or more"),
        ("*.attn", lambda old: Shifted(ShiftedByHand(old)), SPLIT, "mixes positions by itself"),
        ("*.attn", NearlyClosed, SPLIT, "mixes positions by itself"),
        ("layers.*", wrapper(lambda y, at: y[:, :1]), {}, "the shape that it is given"),
        ("*.attn", wrapper(lambda y, at: F.dropout(y)), {}, "draws from torch's generator"),
        ("*.attn", wrapper(lambda y, at: y.flip(0)), {}, "reads later tokens"),
        ("norm", wrapper(lambda y, at: y.cumsum(0)), {}, "reads across the documents"),
        ("*.attn", ShiftedByHand, SPLIT, "mixes positions by itself"),
        ("*.attn", wrapper(lambda y, at: y + far_back(y, at)), SPLIT, "mixes positions by itself"),
        ("*.attn", Nested, {}, "attn.q has moved to layers.0.attn.inner.q"),
        ("norm", Nested, {}, "norm has moved to norm.inner"),
        ("*.attn", wrapper(with_another_row), {"batch": "a"}, "depends on the other rows"),
        ("*.attn", wrapper(on_a_gpu_only), STAGED, "no kernel for the CPU"),
    ],
)
def test_what_would_give_wrong_numbers_is_refused(reference, pattern, make, spec, message):
    with pytest.raises(fp.InputError, match=message):
        model = models.from_pretrained(reference("mixtral").folder).replace(pattern, make)
        spec = fp.Spec.from_dict({"mesh": {"a": 2 if spec else 1}} | spec)
        params, (ids, *rest) = model.load(spec, fp.Mesh(spec.mesh)), oracle.rows(2, packed=True)
        model.loss(params, fp.data.batch(ids, ONE, params["embed"].layout.mesh, *rest))


def test_leaves_can_be_moved_on_purpose(reference):
    source = models.from_pretrained(reference("llama").folder)
    fresh = models.from_config(source.hf_config).replace("*.mlp", Nested)
    moved = fresh.starting_from(source, lambda path: path.replace(".inner", ""))
    batch = fp.data.batch(oracle.rows(2)[0], ONE, MESH)
    got, expected = (x.logits(x.load(ONE, MESH, "fp64"), batch) for x in (moved, source))
    assert got.equal(expected)


def from_afar(shift):
    """Each token from the 200th on also gets the token `shift` places before it."""

    def change(y, at):
        rows = at.whole_rows(y)
        late = torch.arange(rows.shape[1])[:, None] >= 200
        return y + at.own_tokens(rows.roll(shift, 1) * late)

    return wrapper(change)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_next"])
@pytest.mark.parametrize(
    ("shift", "message"), [(-1, "later tokens"), (200, "across the documents")]
)
def test_what_a_layer_reads_only_in_long_rows_is_refused_in_those(
    reference, family, shift, message
):
    model = models.from_pretrained(reference(family).folder).replace("layers.*", from_afar(shift))
    step = fp.jit(fp.value_and_grad(model.loss), donate=None)

    def train(length):
        ids = torch.arange(length)[None] % 30
        step(model.load(ONE, MESH), fp.data.batch(ids, ONE, MESH, positions=ids))

    train(160)
    assert message in jobs.refusal(lambda: train(301))


@dataclass(frozen=True)
class Unsummed(Wrapper):
    def __call__(self, p, x, at):
        gate, up = (fp.ops.linear(x, p[name]) for name in ("gate", "up"))
        return fp.ops.linear(F.silu(gate) * up, p["down"]), None


def refusals_without_collectives(spec, mesh, folder):
    model = models.from_pretrained(folder).replace("layers.1.mlp", Unsummed)
    starts = model.load, models.lora(model, 2).load, model._blank
    return [jobs.refusal(lambda start=start: start(spec, mesh, "fp32")) for start in starts]


@pytest.mark.gpu
@pytest.mark.parametrize("more", [{}, {"sequence": {"b": "gather"}}, {"batch": "a"}, STAGED])
def test_a_layer_that_lacks_a_collective_is_refused_where_it_needs_one(ranks, reference, more):
    folder, spec = reference("llama").folder, {"mesh": {"a": 2, "b": 2}, "zero": {"stage": 3}}
    for found in ranks(spec | more | {"split": {"mlp": "b"}}, refusals_without_collectives, folder):
        assert all("layers.1 gives other numbers than on one device" in x for x in found)
    for found in ranks(
        spec | more | {"split": {"heads": "b"}}, refusals_without_collectives, folder
    ):
        assert not any(found)


class Flattening(Wrapper):
    def __call__(self, p, x, at):
        p["down"].local.view(-1)  # which takes a slice to be contiguous
        return self.old(p, x, at)


class HalfOnAGpu(Wrapper):
    def change(self, y, at):
        assert y.is_cpu or y.itemsize == 2
        return y


def refusal_of_wrapped_mlps(spec, mesh, folder, kind):
    model = models.from_pretrained(folder).replace("*.mlp", kind)
    return jobs.refusal(lambda: model.load(spec, mesh))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [Flattening, HalfOnAGpu])
def test_a_layer_that_would_train_gets_through_its_trial_on_the_mesh(ranks, reference, kind):
    spec = {"mesh": {"a": 2}, "split": {"mlp": "a"}}
    assert not any(ranks(spec, refusal_of_wrapped_mlps, reference("llama").folder, kind))


@dataclass(frozen=True)
class Tanh:
    params = {"weight": fp.Param((24,), 1.0), "gain": fp.Param((), 0.5)}  # noqa: RUF012

    def __call__(self, p, x, at):
        return p["weight"].local * (p["gain"].local * x).tanh(), None


def test_a_pretrained_norm_may_give_way_to_another_kind(reference):
    model = models.from_pretrained(reference("llama").folder).replace("*norm", lambda _: Tanh())
    assert model.load(ONE, MESH)["norm"]["gain"].local == 0.5


def refusal_of_wrapped_norms(spec, mesh, folder):
    model = models.from_pretrained(folder).replace("*norm", Squashed)
    return jobs.refusal(lambda: model.load(spec, mesh))


def test_norms_with_biases_are_tried_on_rows_that_need_padding(ranks, reference):
    spec = {"mesh": {"a": 3}, "sequence": {"a": "ring"}}
    assert not any(ranks(spec, refusal_of_wrapped_norms, reference("gpt2").folder))


def test_split_positions_are_refused_through_a_model_of_ones_own_too(reference):
    model = models.from_pretrained(reference("llama").folder).replace("*.mlp", ShiftedByHand)
    spec, mesh = fp.Spec(mesh={"a": 2}, **SPLIT), fp.Mesh({"a": 2})
    params = models.from_function(model.params, model.loss)._blank(spec, mesh, "fp32")
    with pytest.raises(fp.InputError, match="mixes positions by itself"):
        model.loss(params, fp.data.batch(oracle.rows(2)[0], spec, mesh))


class Twice(NamedTuple):
    old: Any

    @property
    def params(self):
        return self.old.params

    def __call__(self, p, x, at):
        return self.old(p, x, at)[0] - self.old(p, x / 2, at)[0], None


def test_a_layer_may_attend_twice_and_equal_looking_layers_are_each_tried(reference):
    base = models.from_pretrained(reference("llama").folder)
    limits = base.replace("*.attn", Twice).replace("norm", Twice)._findings.limits
    assert limits.needs_whole_rows and not (limits.mixes_by_itself or limits.error)
    model = base.replace("layers.0.mlp", wrapper(lambda y, at: y.tanh()))
    assert model.replace("layers.1.mlp", wrapper(lambda y, at: y.flip(0)))._reach().later_tokens


def test_an_export_computes_only_once_all_its_layers_and_leaves_are_back(reference, tmp_path):
    def again(model):
        return model.replace("*.mlp", Squashed).replace("*.mlp", NearlyClosed)

    def logits(model):
        batch = fp.data.batch(oracle.rows(2)[0], ONE, MESH)
        return model.logits(model.load(ONE, MESH, "fp64"), batch)

    model = again(models.from_pretrained(reference("gpt2").folder))
    model.export(model.load(ONE, MESH, "fp64"), tmp_path / "export")
    bare = models.from_pretrained(tmp_path / "export")
    for wrong in bare.replace("*.mlp", Squashed), bare.replace("layers.*", NearlyClosed):
        with pytest.raises(fp.InputError, match="files hold no code"):
            logits(wrong)
    assert logits(again(bare)).equal(logits(model))


def test_new_leaves_are_trained_in_full_under_lora_and_new_experts_are_balanced(reference):
    base = models.from_pretrained(reference("llama").folder)
    model = base.replace("*.mlp", lambda _: layers.MoE(24, 4, 8, layers.Router(24, 4, 2)))
    trained = [path for path, x in models.lora(model).params.items() if not x.frozen]
    assert "layers.0.mlp.router" in trained and "layers.0.attn.q_lora_a" in trained
    assert "layers.0.attn.q" not in trained and "layers.0.mlp.experts.up_lora_a" not in trained
    run = run_file.read(None, ["model=mine.py", "data.path=a.txt"])
    assert defaults.for_model(run, model).moe.balance == 0.01


GAIN = 1.0


def test_jit_sees_what_a_layers_code_reads(reference, monkeypatch):
    base = models.from_pretrained(reference("llama").folder)
    model = base.replace("*.mlp", wrapper(lambda y, at: y * GAIN))
    job = tools.Job(model, optim.sgd(0.0), "fp64")
    step, state = fp.jit(job.step), job.start(ONE, MESH)
    for gain in 1.0, 1.0, 2.0:
        monkeypatch.setitem(globals(), "GAIN", gain)
        state, _ = step(state, fp.data.batch(oracle.rows(2)[0], ONE, MESH))
    assert step.recordings == 2


@dataclass(frozen=True)
class Skip:
    params = {}  # noqa: RUF012

    def __call__(self, p, x, at):
        return x, None


def skipping_loss(spec, mesh, folder):
    model = models.from_pretrained(folder).replace("layers.0", lambda _: Skip())
    batch = fp.data.batch(oracle.rows(2)[0], spec, mesh)
    return fp.value_and_grad(model.loss)(model.load(spec, mesh, "fp64"), batch)[0][0]


def test_a_block_may_have_no_weights(ranks, reference):
    module, loss = (theirs := reference("llama", num_hidden_layers=3)).trainee()
    del module.model.layers[0]
    (got, _) = ranks({"mesh": {"a": 2}} | STAGED, skipping_loss, theirs.folder)
    assert abs(got - loss(*[oracle.rows(2)[0]] * 2)) < 1e-10


def compiled_gradients(spec, mesh, folder, arrays):
    gate, router = example("gated_attention"), example("other_router")
    model = models.from_pretrained(folder).replace("*.moe.router", router["CosineRouter"])
    model = model.replace("*.attn", gate["GatedAttention"]).replace("*.moe", Noisy)
    batch = fp.data.batch(arrays[0], spec, mesh, *arrays[1:])

    def gradients(precision):
        step = fp.jit(fp.value_and_grad(model.loss), donate=None)
        params = model.load(spec, mesh, precision)
        return wholes([step(params, batch, fp.key(0))[1] for _ in range(1 + 2 * GPU)][-1])

    with fast_path() as compiled:
        got, graphs = gradients(HALF), compiled()
    return got, graphs, gradients("fp64")


@pytest.mark.gpu
@pytest.mark.slow
def test_replaced_layers_are_one_compiled_graph_and_can_be_recomputed(ranks, reference):
    folder, arrays = reference("qwen3_moe", **MOE).folder, oracle.rows(2, LENGTH, packed=True)
    spec = {"mesh": {"a": 1}, "remat": "full"}
    ((got, graphs, exact),) = ranks(spec, compiled_gradients, folder, arrays)
    errors = {path: oracle.relative_error(got[path], x) for path, x in exact.items() if x.ndim}
    assert graphs == (2, 0)  # the block and the gradient's scale, with no break in either
    assert max(errors.values()) < (5e-2 if GPU else 1e-2), errors


@pytest.mark.slow
@pytest.mark.parametrize("lora", [[], ["lora.rank=2"]], ids=["in full", "LoRA"])
@pytest.mark.parametrize("name", ["other_router", "gated_attention"])
def test_a_file_with_new_layers_goes_through_every_command(
    reference, tmp_path, monkeypatch, name, lora
):
    import transformers

    folder, code = reference("qwen3_moe").folder, ROOT / f"examples/{name}.py"
    monkeypatch.setenv("MODEL", str(folder))
    words, out, export = (
        [runs.write(tmp_path, folder), f"model={code}", *lora],
        tmp_path / "out",
        tmp_path / "export",
    )
    (tmp_path / "spec.yaml").write_text("mesh: {a: 1}\nremat: full")
    for command in "plan", "verify":
        assert in_process(command, *words, "--spec", tmp_path / "spec.yaml") == 0
    assert in_process("train", *words, "steps=1") == in_process("train", *words, "steps=2") == 0
    assert in_process("export", out, export, "--dtype", "master") == 0
    with pytest.raises(ValueError, match="modified_qwen3_moe"):
        transformers.AutoModelForCausalLM.from_pretrained(export)
    stored = json.loads((export / "fn_parallel.json").read_text())["shapes"]
    assert "layers.0.attn.gate" in stored or "layers.0.moe.sharpness" in stored

    batch, logits = fp.data.batch(oracle.rows(2)[0], ONE, MESH), []
    for source in folder, out, export:
        monkeypatch.setenv("MODEL", str(source))
        model = example(name)["model"]
        logits.append(model.logits(model.load(ONE, MESH, "fp64"), batch))
        if source != folder:
            bare = models.from_pretrained(source)
            with pytest.raises(fp.InputError, match="files hold no code"):
                bare.logits(bare.load(ONE, MESH), batch)
    assert (logits[2] - logits[1]).abs().max() < 1e-5 < 1e-3 < (logits[1] - logits[0]).abs().max()


class Arcee(LlamaLike, frozen=True, kw_only=True):
    """A family of transformers that we lack: Llama with an MLP of squared ReLUs and no gate."""

    hidden_act: Literal["relu2"] = "relu2"
    rms_norm_eps: float = 1e-5

    def mlp(self, inner):
        return SquaredRelu(self.hidden_size, inner, "gelu")


class SquaredRelu(layers.MLP):
    def __call__(self, p, x, at):
        y = fp.ops.linear(fp.ops.linear(x, p["up"]).relu().square(), p["down"])
        return fp.psum(y, p["down"].axes("mlp")), None


def test_a_dense_family_is_one_class_and_one_line_in_the_table(tmp_path, monkeypatch):
    monkeypatch.setitem(families.FAMILIES, "arcee", Arcee)
    monkeypatch.setitem(oracle.FAMILIES, "arcee", {"bos_token_id": 1, "eos_token_id": 2})
    theirs, arrays = oracle.Reference.random("arcee", tmp_path), oracle.rows(3, packed=True)
    got = jobs.gradients(ONE, MESH, theirs.folder, arrays)
    oracle.assert_same(got["grads"], theirs.gradients(arrays)[1])
