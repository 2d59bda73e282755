"""A user's model is tried as it loads: what it reads, and a transformers MoE's auxiliary loss."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers

import fn_parallel as fp
from fn_parallel import models
from fn_parallel.train import own_model, run_file
from tests import jobs, oracle
from tests.commands import ROOT, in_process, metrics
from tests.pool import wholes
from tests.train.test_resume_from import out_of, way_on

ALONE, MESH = fp.Spec(mesh={"dp": 1}), fp.Mesh({"dp": 1})
TINY = {"vocab_size": 37, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
SMALL = {"intermediate_size": 8, "num_key_value_heads": 2}
OWN = f"model={ROOT}/examples/own_module.py"


def module_of(family, **config):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **TINY | config)
    return transformers.AutoModelForCausalLM.from_config(config)


def loss_on(model, packed):
    ids, labels, positions = oracle.rows(2, packed=packed)
    batch = fp.data.batch(ids, ALONE, MESH, labels, positions)
    return fp.value_and_grad(model.loss)(model.load(ALONE, MESH), batch, fp.key(0))[0][0]


@pytest.mark.parametrize(
    ("family", "config", "mixes"),
    [
        ("opt", {"ffn_dim": 8, "word_embed_proj_dim": 8}, True),
        ("falcon", {}, False),
        ("mamba", {"state_size": 2}, True),
        ("llama", SMALL, False),
        ("mixtral", SMALL | {"num_hidden_layers": 6}, False),
        ("gpt2", {}, False),
    ],
)
def test_a_module_that_reads_across_documents_refuses_packed_rows(family, config, mixes):
    model = models.from_module(module_of(family, **config))
    assert loss_on(model, packed=False).isfinite()
    for each in model, models.lora(model, 2):
        assert ("pack=False" in (jobs.refusal(lambda: loss_on(each, True)) or "")) == mixes  # noqa: B023


def test_bert_is_refused_unless_it_is_a_decoder():
    with pytest.raises(fp.InputError, match="its own targets"):
        models.from_module(module_of("bert", intermediate_size=8)).load(ALONE, MESH)
    decoder = module_of("bert", intermediate_size=8, is_decoder=True)
    assert loss_on(models.from_module(decoder), packed=False).isfinite()


def test_bert_is_refused_under_a_loss_that_takes_its_inputs_as_labels():
    def loss(call, batch):
        return call(input_ids=batch["tokens"], labels=batch["tokens"]).loss, 1, None

    model = models.from_module(module_of("bert", intermediate_size=8), loss)
    assert model._reach().later_tokens


class OneLength(torch.nn.Module):
    def __init__(self, vocab, length):
        super().__init__()
        self.table, self.mix = torch.nn.Parameter(torch.ones(vocab, vocab)), torch.ones(length)

    def forward(self, ids):
        return F.embedding(ids, self.table).cumsum(1) * self.mix[:, None]


@pytest.mark.parametrize(("vocab", "length"), [(4, 8), (37, 16)])
def test_a_model_with_few_tokens_or_one_length_is_probed_too(vocab, length):
    assert models.from_module(OneLength(vocab, length))._reach(length) == (False, True)


def pure(shift):
    """Its gate starts at zero, and a term beside the cross-entropy reads every token."""
    small = lambda key, at: 0.02 * fp.normal(key, at)  # noqa: E731
    params = {"embed": fp.Param((37, 8), small), "gate": fp.Param((8,), 0.0)}
    params["head"] = fp.Param((37, 8), 0.0)

    def loss(p, batch, key):
        p = {name: leaf.local for name, leaf in fp.gather(p).items()}
        x = p["embed"][batch["tokens"]]
        logits = (x + p["gate"] * x.roll(shift, 1) * bool(shift)) @ p["head"].T
        total = F.cross_entropy(logits.flatten(0, 1), batch["targets"].flatten(), reduction="sum")
        return total + x.sum(1).square().sum(), (batch["targets"] >= 0).sum(), None

    return models.from_function(params, loss)


def test_so_it_is_for_a_pure_model_whose_paths_start_closed():
    assert loss_on(pure(0), packed=True).isfinite() and loss_on(pure(1), packed=False).isfinite()
    assert "across the documents" in jobs.refusal(lambda: loss_on(pure(1), packed=True))
    assert "its own targets" in jobs.refusal(lambda: loss_on(pure(-1), packed=False))


def test_the_examples_are_told_apart():
    found = [
        own_model.imported(ROOT / f"examples/{x}.py", 0)._reach()
        for x in ("own_module", "custom_router")
    ]
    assert [x.later_tokens for x in found] == [False, False] and found[0].other_documents


@pytest.fixture
def keys(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.jsonl").write_text("\n".join(json.dumps({"input_ids": [i, 2, 3]}) for i in range(9)))
    return "data.path=a.jsonl", "data.seq_len=8", "batch=2", "out=out"


def test_a_run_gives_such_a_model_one_document_to_a_row(keys, capsys):
    assert in_process("train", OWN, *keys, "steps=1", "data.pack=true") == 2
    assert "data.pack=false" in capsys.readouterr().err
    assert in_process("train", OWN, *keys, "steps=1") == 0
    assert run_file.read(Path("out/run.yaml"), []).data.pack is False
    assert metrics(Path("out"))[0]["tokens"] == 4


def test_a_stored_run_on_packed_rows_is_sent_to_resume_from(keys, capsys, monkeypatch):
    with monkeypatch.context() as patch:  # as a release that did not probe
        patch.setattr("fn_parallel.models.probe._judge", lambda _: models.probe.Reach(False, False))
        assert in_process("train", OWN, *keys, "steps=1") == 0
    message, command = way_on(capsys, OWN, *keys, "steps=2")
    assert "across the documents" in message and in_process(*command) == 0
    assert [(x["step"], x["tokens"]) for x in metrics(out_of(command))] == [(2, 4)]


def balanced_gradients(spec, mesh, model, arrays):
    batch = fp.data.batch(arrays[0], spec, mesh, *arrays[1:])
    (loss, _), grads = fp.value_and_grad(model.loss)(model.load(spec, mesh, "fp64"), batch)
    return float(loss), wholes(grads)


@pytest.mark.parametrize(
    "spec",
    [{"mesh": {"a": 1}}, {"mesh": {"a": 4}, "batch": "a", "zero": {"stage": 3}, "remat": "full"}],
)
def test_a_modules_auxiliary_loss_is_transformers_on_one_device(ranks, spec):
    asks = {"output_router_logits": True, "router_aux_loss_coef": 0.5, "num_hidden_layers": 2}
    module = module_of("mixtral", **SMALL, **asks, initializer_range=0.3).double()
    module.set_experts_implementation("eager")
    ids, labels, positions = oracle.rows(3)  # which leaves a rank with none
    real = positions < torch.tensor([[9], [4], [7]])
    labels = labels.masked_fill(~real, -100)
    model, arrays = models.from_module(module), (ids, labels, positions, real)
    loss, grads = ranks(spec, balanced_gradients, model, arrays)[0]
    expected = module(ids, attention_mask=real, labels=labels, use_cache=False).loss
    expected.backward()
    assert loss == pytest.approx(expected.item(), abs=1e-6)  # transformers has parts in float32
    oracle.assert_same(grads, {name: x.grad for name, x in module.named_parameters()}, 1e-6)


def test_a_fresh_moe_module_is_balanced(keys):
    module_of("mixtral", **SMALL).config.save_pretrained("model")
    start = "from transformers import AutoConfig, AutoModelForCausalLM as Auto\n"
    Path("mine.py").write_text(
        f"{start}model = Auto.from_config(AutoConfig.from_pretrained('model'))"
    )
    assert in_process("train", "model=mine.py", *keys, "steps=1") == 0
    assert run_file.read(Path("out/run.yaml"), []).moe.balance == 0.01
    assert metrics(Path("out"))[0]["balance_loss"] > 0


def test_one_that_cannot_be_balanced_is_refused_unless_told_so(keys, capsys):
    module_of("llama4_text", **SMALL, head_dim=4, intermediate_size_mlp=8).config.save_pretrained(
        "model"
    )
    start = "from transformers import AutoConfig, AutoModelForCausalLM as Auto\n"
    code = "model = Auto.from_config(AutoConfig.from_pretrained('model'))"
    Path("mine.py").write_text(start + code)
    assert in_process("train", "model=mine.py", *keys, "steps=1") == 2
    assert "moe.balance=0" in capsys.readouterr().err
    assert in_process("train", "model=mine.py", *keys, "steps=1", "moe.balance=0") == 0


def test_an_encoder_layer_in_16_bits_is_evaluated_under_autocast():
    layer = torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    model = models.from_module(layer, lambda call, b: (call(b["x"]).square().sum(), 1, None))
    batch = fp.Batch({"x": (x := torch.randn(2, 3, 8))}, ALONE.row_axes(MESH))
    loss, _ = fp.evaluate(model.loss)(model.load(ALONE, MESH, "bf16"), batch)
    assert loss.item() == pytest.approx(layer.eval()(x).square().sum().item(), rel=0.02)
