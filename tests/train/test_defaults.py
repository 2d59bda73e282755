"""A user who sets nothing gets a sound model or a refusal."""

import copy
import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
from safetensors.torch import load_file, save_file

import fn_parallel as fp
from fn_parallel import models
from fn_parallel.train import demo, run_file
from tests import corpora, jobs, oracle, runs
from tests.commands import in_process, metrics

ALONE, MESH = fp.Spec(mesh={"dp": 1}), fp.Mesh({"dp": 1})
TWO = {"mesh": {"dp": 2}, "batch": "dp"}
ROWS = "data.path=ids.npy", "data.seq_len=8", "batch=2", "steps=1", "out=out"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("ids.npy", oracle.rows(8, 8)[0].flatten())


def folder_of(source, fresh=False, name="model", **config):
    shutil.copytree(source.folder, name, ignore=shutil.ignore_patterns("model*" * fresh))
    file = Path(name, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    return f"model={name}"


def chosen(*keys):
    assert in_process("train", *ROWS, *keys) == 0
    return run_file.read(Path("out/run.yaml"), [])


def refusal(capsys, *keys):
    given = {key.partition("=")[0]: key for key in (*ROWS, *keys)}
    assert in_process("train", *given.values()) == 2
    return capsys.readouterr().err


@pytest.mark.parametrize(
    ("fresh", "keys", "lr"), [(False, [], 2e-5), (False, ["lora={}"], 3e-4), (True, [], 3e-4)]
)
def test_the_rate_suits_the_job(reference, fresh, keys, lr):
    assert chosen(folder_of(reference("llama"), fresh), *keys).optimizer.lr == lr
    assert metrics(Path("out"))[0]["lr"] == lr


@pytest.mark.parametrize(
    ("code", "lr"),
    [
        ("model = Auto.from_pretrained('model')", 2e-5),
        ("model = Auto.from_config(config)", 3e-4),
        ("model = Auto.from_config(config); model.load_state_dict(model.state_dict())", 2e-5),
        (
            "import peft; lora = peft.LoraConfig(target_modules=['q_proj'])\n"
            "model = peft.inject_adapter_in_model(lora, Auto.from_pretrained('model'))",
            3e-4,
        ),
    ],
)
def test_so_it_does_for_a_module(reference, code, lr):
    folder_of(reference("llama"))
    start = "from transformers import AutoConfig, AutoModelForCausalLM as Auto\n"
    Path("mine.py").write_text(f"{start}config = AutoConfig.from_pretrained('model')\n{code}")
    assert chosen("model=mine.py").optimizer.lr == lr


ASKS = {"output_router_logits": True, "router_aux_loss_coef": 0.03}


@pytest.mark.parametrize(
    ("family", "fresh", "config", "keys", "expected"),
    [
        ("llama", True, {}, [], (0, 0)),
        ("mixtral", False, {}, [], (0, 0)),
        ("mixtral", True, {}, [], (0.01, 0)),
        ("mixtral", True, {}, ["moe.balance=0"], (0, 0)),
        ("deepseek_v2", True, {"aux_loss_alpha": 0.002}, [], (0.002, 0)),
        ("deepseek_v3", False, {}, [], (0, 0)),
        ("deepseek_v3", True, {}, [], (0, 0.001)),
        ("deepseek_v3", True, {}, ["lora={}"], (0.01, 0)),
    ],
)
def test_fresh_experts_are_balanced(reference, family, fresh, config, keys, expected):
    moe = chosen(folder_of(reference(family), fresh, **config), *keys).moe
    assert (moe.balance, moe.bias_rate) == expected


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_the_configs_auxiliary_loss_is_transformers(reference, family):
    """With one layer, since transformers pools the layers' statistics and we do not."""
    source, arrays = (
        reference(family, num_hidden_layers=1, mlp_only_layers=[], **ASKS),
        oracle.rows(4),
    )
    model = models.from_pretrained(source.folder)
    params, batch = (
        model.load(ALONE, MESH, "fp64"),
        fp.data.batch(arrays[0], ALONE, MESH, arrays[1]),
    )
    (loss, _), grads = fp.value_and_grad(model.loss)(params, batch)
    expected, expected_grads = source.gradients(arrays)
    assert loss.item() == pytest.approx(expected.item(), abs=1e-10)
    oracle.assert_same({p: x.local for p, x in fp.leaves(grads).items()}, expected_grads)
    top_k = source.model.config.num_experts_per_tok
    assert chosen(f"model={source.folder}").moe.balance == pytest.approx(0.03 * top_k)


@pytest.mark.parametrize(
    "keys",
    [
        "optimizer.momentum=0.5",
        "optimizer.momentum=0.5 optimizer.name=muon",
        "optimizer.eps=1e-6 optimizer.name=sgd",
        "optimizer.betas=[0.5,0.5] optimizer.name=sgd",
        "optimizer.min_lr=1e-6",
        "optimizer.min_lr=1e-4 optimizer.schedule=cosine",
        "optimizer.decay_until=5",
        "optimizer.decay_steps=5 optimizer.schedule=linear",
        "optimizer.warmup=5 optimizer.schedule=cosine optimizer.decay_until=4",
        "optimizer.decay_steps=5 optimizer.schedule=wsd optimizer.decay_until=4",
        "moe.z_loss=0.1",
        "moe.balance_over=sequence",
        "data.eos=1 data.path=a.jsonl",
    ],
)
def test_a_key_with_no_effect_or_the_opposite_one_is_refused(reference, capsys, keys):
    model, key = f"model={reference('llama').folder}", keys.partition("=")[0]
    assert key in refusal(capsys, model, *keys.split())
    assert in_process("plan", model, *keys.split()) == 2 and key in capsys.readouterr().err


@pytest.mark.parametrize("seed", range(12))
def test_no_token_is_lost_unless_too_long_says_so(seed):
    draw = random.Random(seed)
    seq_len, pack = draw.randint(2, 9), draw.random() < 0.5
    records = [[draw.randrange(1, 30) for _ in range(draw.randint(1, 12))] for _ in range(9)]
    records += [[1] * 13, [2]]
    draw.shuffle(records)
    np.save("text.npy", text := [draw.randrange(30, 37) for _ in range(draw.randint(1, 40))])
    files = ["text.npy", corpora.jsonl(Path("a.jsonl"), [{"input_ids": x} for x in records])] * 2
    over = sum(len(x) > seq_len for x in records) * 2
    with pytest.raises(fp.InputError, match=rf"{over} of 24 .*data.seq_len=13.*data.too_long"):
        fp.data.read(files, seq_len, pack=pack)
    for too_long, length, kept in [
        (None, 13, [text, *records]),
        ("skip", seq_len, [text, *(x for x in records if len(x) <= seq_len)]),
        ("cut", seq_len, [text if pack else text[:seq_len], *(x[:seq_len] for x in records)]),
    ]:
        dataset = fp.data.read(files, length, pack=pack, too_long=too_long)
        assert corpora.tokens(dataset) == [token for x in kept for token in x] * 2
        assert dataset.skipped == over * (too_long == "skip")
        assert pack or dataset.take(range(len(dataset)))[2][:, 1:].all()


@pytest.mark.parametrize("held", ["data/val.npy", "link.npy", "copy.npy"])
def test_held_out_data_that_is_trained_on_is_refused(reference, capsys, held):
    Path("data").mkdir()
    shutil.copy("ids.npy", "data/train.npy")
    np.save("data/val.npy", np.load("ids.npy")[::-1])
    Path("link.npy").symlink_to("data/val.npy")
    shutil.copy("data/val.npy", "copy.npy")
    keys = f"model={reference('llama').folder}", f"eval.path={held}"
    assert "data/val.npy" in refusal(capsys, *keys, "data.path=data/*.npy")
    assert chosen(*keys)


@pytest.mark.parametrize(("shared", "said"), [(0, ""), (1, "25% of the"), (3, "75% of the")])
def test_so_are_held_out_records_if_most_are_trained_on(reference, capsys, shared, said):
    def write(name, records):
        Path(name).write_text("\n".join(json.dumps({"input_ids": ids}) for ids in records))

    records = [[1, 2, 3, i] for i in range(12)]
    write("train.jsonl", records[:8])
    write("valid.jsonl", records[8 - shared : 12 - shared])
    keys = f"model={reference('llama').folder}", "data.path=train.jsonl", "eval.path=valid.jsonl"
    if shared > 2:
        assert said in refusal(capsys, *keys)
        return
    assert in_process("train", *ROWS[1:], *keys) == 0
    notes = [line for line in capsys.readouterr().err.splitlines() if "data.path too" in line]
    assert [said in line for line in notes] == [True] * shared


@pytest.mark.parametrize(
    "read",
    [
        "from safetensors.torch import load_file; x = load_file('x.safetensors')['x']",
        "from safetensors import safe_open; x = safe_open('x.safetensors', 'pt').get_tensor('x')",
        "x = torch.load('x.pt')",
    ],
)
def test_a_module_whose_weights_may_have_been_read_needs_a_rate(capsys, read):
    torch.save(x := torch.randn(37, 37), "x.pt")
    save_file({"x": x}, "x.safetensors")
    code = f"import torch\n{read}\nmodel = torch.nn.Embedding.from_pretrained(x, freeze=False)"
    Path("mine.py").write_text(code)
    assert "Set optimizer.lr" in refusal(capsys, "model=mine.py")
    assert chosen("model=mine.py", "optimizer.lr=1e-5")


@pytest.mark.parametrize(
    "name",
    [
        *("model.safetensors.part", "pytorch_model.bin.index.json", "weights.npz"),
        *(".cache/huggingface/x.incomplete", "ck/model.safetensors", "original/consolidated.pth"),
    ],
)
def test_a_download_that_is_not_finished_is_refused(reference, capsys, name):
    model = folder_of(reference("llama"), fresh=True)
    (file := Path("model", name)).parent.mkdir(parents=True, exist_ok=True)
    file.touch()
    assert file.name in refusal(capsys, model)


def test_text_beside_a_config_is_not_taken_for_weights(reference):
    model = folder_of(reference("llama"), fresh=True, name="snapshots/model")
    Path("snapshots/model/wiki.pt.txt").touch()
    assert chosen(model)


def test_a_tokenizer_beyond_the_models_rows_is_refused_unless_it_is_the_sources(capsys):
    for name in ("model", "more"):
        demo.write(Path(name))
    tokenizer = tokenizers.Tokenizer.from_file("more/tokenizer.json")
    tokenizer.add_special_tokens(["<tool>"])
    tokenizer.save("more/tokenizer.json")
    assert "258 tokens" in refusal(capsys, "model=model", "tokenizer=more")
    assert chosen("model=more", "tokenizer=more")


def test_a_config_cannot_be_changed_under_its_model(reference):
    given = json.loads((reference("llama").folder / "config.json").read_text())
    model, expected = models.from_config(given), copy.deepcopy(given)
    for change in (
        lambda: model.hf_config.update(vocab_size=1),
        lambda: model.hf_config["rope_parameters"].pop("rope_theta"),
        lambda: model.hf_config["architectures"].append("Other"),
    ):
        with pytest.raises(TypeError, match="read-only"):
            change()
    for own in given, {**model.hf_config}, copy.deepcopy(model.hf_config):
        own["rope_parameters"]["rope_theta"] = 1.0
    assert json.loads(json.dumps(model.hf_config)) == expected


@pytest.mark.parametrize(
    ("source", "keys", "expected"),
    [
        ("bfloat16", "precision=bf16", torch.bfloat16),
        ("bfloat16", "precision=fp32", torch.float32),
        ("float16", "precision=bf16", torch.float32),
        ("float32", "precision=fp64", torch.float64),
        ("bfloat16", "precision=bf16 lora={}", torch.float32),
    ],
)
def test_an_export_holds_what_the_run_computed(reference, source, keys, expected):
    precision = chosen(folder_of(reference("llama"), dtype=source), *keys.split()).precision
    assert in_process("export", "out", "hf") == 0
    model = models.from_pretrained("out")
    model.export(model.load(ALONE, MESH, precision), "from-python")
    for folder in ("hf", "from-python"):
        assert {x.dtype for x in load_file(f"{folder}/model.safetensors").values()} == {expected}


def launched_apart(spec, mesh, common, keys, changes):
    spec = fp.Spec.from_dict(TWO | changes) if mesh.rank else spec
    words = common | (keys if mesh.rank else {})
    return jobs.refusal(lambda: runs.trained(spec, mesh, None, *map("=".join, words.items())))


def test_ranks_that_were_given_different_jobs_all_refuse(ranks, reference, tmp_path):
    source = reference("llama")
    for name, config in {"same": {}, "eps": {"rms_norm_eps": 0.1}, "tuned": {}}.items():
        folder_of(source, name=name, **config)
    folder_of(source, fresh=True, name="fresh")
    weights = load_file("tuned/model.safetensors")
    weights["model.norm.weight"][-1] += 1
    save_file(weights, "tuned/model.safetensors", {"format": "pt"})
    common = dict(key.split("=") for key in ROWS) | {"model": str(source.folder)}
    common |= {"data.path": f"{tmp_path}/ids.npy", "out": f"{tmp_path}/out", "optimizer.lr": "0.01"}
    for keys, changes, cause in [
        ({"optimizer.lr": "1e-4"}, {}, "optimizer.lr is 0.0001 on rank 1, but 0.01 on rank 0"),
        ({"out": f"{tmp_path}/other"}, {}, "out is"),
        ({}, {"zero": {"stage": 3}}, "the spec's zero"),
        ({"model": f"{tmp_path}/eps"}, {}, "rms_norm_eps"),
        ({"model": f"{tmp_path}/fresh"}, {}, "fresh on rank 1"),
        ({"model": f"{tmp_path}/tuned"}, {}, "model.safetensors differs"),
    ]:
        assert [cause in x for x in ranks(TWO, launched_apart, common, keys, changes)] == [True] * 2
    assert ranks(TWO, launched_apart, common, {"model": f"{tmp_path}/same"}, {}) == [None] * 2


def opened_apart(spec, mesh):
    return jobs.refusal(lambda: fp.Mesh.open([{"dp": 2}, {"tp": 2}][mesh.rank], ranks=[0, 1]))


def test_so_do_ranks_that_open_different_meshes(ranks):
    assert ["same spec" in message for message in ranks(TWO, opened_apart)] == [True] * 2
