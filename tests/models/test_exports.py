"""An export loads in transformers, tokenizes alike, and stops where it was taught to stop."""

import json
import shutil
from unittest import mock

import httpx
import huggingface_hub
import pytest
import torch

import fn_parallel as fp
from fn_parallel import models, optim
from fn_parallel.models import families
from fn_parallel.train import demo
from tests import jobs, oracle
from tests.commands import in_process
from tests.corpora import MESH, SMOLLM2, SPEC, jsonl
from tests.data.test_chat import ASK, SAY, pretrained

TEMPLATE = """{% for m in messages %}<|start|>{{ m.role }} {{ m.content }}<|end|>{{ '\\n' }}
{%- endfor %}{% if add_generation_prompt %}<|start|>assistant {% endif %}"""
SIZES = {"vocab_size": 264, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}


def contents(folder, name):
    return json.loads((folder / name).read_text())


@pytest.fixture
def base(tmp_path, monkeypatch):
    """A base model with a chat template, whose EOS is not the token that ends a turn."""
    monkeypatch.chdir(tmp_path)
    demo.write(folder := tmp_path / "base")
    tokenizer = pretrained(folder)
    tokenizer.add_tokens(["<|start|>", "<|end|>", "<think>", "</think>"], special_tokens=True)
    tokenizer.chat_template = {"default": TEMPLATE, "tool_use": "{{ tools }}" + TEMPLATE}
    tokenizer.save_pretrained(folder)
    config = SIZES | {"model_type": "llama", "num_attention_heads": 2, "eos_token_id": 256}
    config |= {"architectures": ["OldModel"], "auto_map": {"AutoModel": "modeling_old.OldModel"}}
    (folder / "config.json").write_text(json.dumps(config))
    about = {
        "tokenizer_class": "Old",
        "auto_map": {"AutoTokenizer": ["tokenization_old.Old", None]},
    }
    (folder / "tokenizer_config.json").write_text(
        json.dumps(contents(folder, "tokenizer_config.json") | about)
    )
    (folder / "qwen.tiktoken").write_text("YQ== 0\n")
    return folder


def test_a_base_model_that_learnt_chats_answers_and_stops(base, tmp_path, capsys):
    import transformers

    answer = "<think>add</think>14"
    jsonl(tmp_path / "a.jsonl", [{"messages": [ASK, SAY | {"content": answer}]}])
    run = "model=base data.path=a.jsonl data.seq_len=40 batch=1 steps=60 optimizer.lr=1e-2 out=out"
    assert in_process("train", *run.split()) == in_process("export", "out", "new") == 0
    for source in ("out", "new"):
        capsys.readouterr()
        assert in_process("generate", source, "--chat", "--prompt", "a") == 0
        assert capsys.readouterr().out == answer + "\n"

    tokenizer = transformers.AutoTokenizer.from_pretrained("new")
    model = transformers.AutoModelForCausalLM.from_pretrained("new")
    prompt = tokenizer.apply_chat_template([ASK], add_generation_prompt=True, return_tensors="pt")
    new = model.generate(prompt["input_ids"], max_new_tokens=20)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(new) == answer + "<|end|>"
    assert set(tokenizer.chat_template) == {"default", "tool_use"}
    assert model.config.architectures == ["LlamaForCausalLM"]
    assert (tmp_path / "new/qwen.tiktoken").read_text() == "YQ== 0\n"
    assert not any("auto_map" in x.read_text() for x in (tmp_path / "new").glob("*config.json"))


def test_the_ids_of_a_tokenizer_that_was_replaced_do_not_stop_the_model(base, tmp_path):
    config = contents(base, "config.json") | {"eos_token_id": 257, "bos_token_id": 1}
    (tmp_path / "bare").mkdir()
    (tmp_path / "bare/config.json").write_text(json.dumps(config))
    run = "model=bare tokenizer=base data.path=base/topics.txt data.seq_len=8 steps=1 out=out"
    assert in_process("train", *run.split()) == in_process("export", "out", "new") == 0
    found = contents(tmp_path / "new", "generation_config.json")
    assert found == {"bos_token_id": None, "eos_token_id": [256, 258]}
    assert contents(tmp_path / "new", "config.json")["eos_token_id"] == 256


@pytest.mark.parametrize("name", ["tokenizer.json", "generation_config.json"])
def test_a_damaged_file_that_the_run_does_not_need_is_only_copied(base, tmp_path, name):
    (base / name).write_text("version 1")
    jsonl(tmp_path / "a.jsonl", [{"input_ids": [1, 2, 3]}])
    run = "model=base data.path=a.jsonl data.seq_len=4 steps=1 out=out"
    assert in_process("train", *run.split()) == in_process("export", "out", "new") == 0
    assert (tmp_path / "new" / name).read_text() == "version 1"


def test_a_tokenizer_that_is_only_code_keeps_it(base, tmp_path):
    (base / "tokenizer.json").unlink()
    (base / "tokenization_old.py").write_text("raise SystemExit")
    model = models.from_pretrained(base)
    model.export(model.load(SPEC, MESH), new := tmp_path / "new")
    assert (new / "tokenization_old.py").exists() and "auto_map" in contents(
        new, "tokenizer_config.json"
    )
    assert "auto_map" not in contents(new, "config.json")


@pytest.mark.parametrize("family", sorted(set(families.FAMILIES) - {"deepseek", "kimi_k2"}))
def test_a_model_from_a_config_names_its_class_in_transformers(reference, tmp_path, family):
    theirs = reference(family)
    model = models.from_config(contents(theirs.folder, "config.json") | {"architectures": None})
    model.export(model.load(SPEC, MESH), tmp_path)
    assert contents(tmp_path, "config.json")["architectures"] == [type(theirs.model).__name__]


def test_an_adapter_names_its_base(reference, tmp_path, monkeypatch):
    import peft

    monkeypatch.chdir(tmp_path)
    shutil.copytree(reference("llama").folder, "base")
    jsonl(tmp_path / "a.jsonl", [{"input_ids": [1, 2, 3]}])
    run = "model=base data.path=a.jsonl data.seq_len=4 steps=1 lora.rank=2 out=out"
    assert in_process("train", *run.split()) == 0
    monkeypatch.chdir(tmp_path / "out")
    assert in_process("export", ".", "../new", "--adapter") == 0
    model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "new")
    assert model.peft_config["default"].base_model_name_or_path == str(tmp_path / "base")


@pytest.mark.parametrize("whole_state", [False, True])
def test_what_fp_save_wrote_is_exported_given_its_model(reference, tmp_path, capsys, whole_state):
    folder = reference("llama").folder
    params = fp.tree_map(torch.neg, models.from_pretrained(folder).load(SPEC, MESH))
    fp.save(jobs.start(params, optim.sgd(1, 0.5)) if whole_state else params, tmp_path / "saved")
    words = "export", tmp_path / "saved", tmp_path / "new"
    assert in_process(*words) == 2 and "--model" in capsys.readouterr().err
    assert in_process(*words, "--model", reference("qwen3").folder) == 2
    assert 'the model has "layers.0.attn.k_norm"' in capsys.readouterr().err
    assert in_process(*words, "--model", folder) == 0
    again = models.from_pretrained(tmp_path / "new").load(SPEC, MESH)
    assert all(x.local.equal(fp.leaves(again)[p].local) for p, x in fp.leaves(params).items())


def test_a_weight_that_the_type_cannot_hold_is_refused(tmp_path):
    model = models.from_config(oracle.TINY | {"model_type": "llama"})
    (params := model.load(SPEC, MESH))["norm"].local[0] = -1e5
    with pytest.raises(fp.InputError, match=r"norm has a value that torch\.float16 cannot hold"):
        model.export(params, tmp_path / "new", torch.float16)
    assert not list(tmp_path.iterdir())


def test_a_gated_repository_gets_the_hubs_whole_reason_and_how_to_log_in():
    said = "401 Client Error.\n\nCannot access gated repo.\nYou must be authenticated."
    response = httpx.Response(401, request=httpx.Request("GET", "http://localhost/"))
    gated = huggingface_hub.errors.GatedRepoError(said, response=response)
    with (
        mock.patch.object(huggingface_hub, "snapshot_download", side_effect=gated),
        pytest.raises(fp.InputError, match=r"gated repo\. You must be auth.*`hf auth login`"),
    ):
        models.from_pretrained("owner/gated")


def test_a_revision_pins_the_config_and_the_weights(reference, tmp_path, capsys):
    commit = shutil.copytree(reference("llama").folder, tmp_path / "0123abc")
    file = jsonl(tmp_path / "a.jsonl", [{"input_ids": [1, 2, 3]}])
    run = "train", f"data.path={file}", "data.seq_len=4", "steps=1", f"out={tmp_path}/out"
    with mock.patch.object(huggingface_hub, "snapshot_download", return_value=commit) as download:
        assert in_process(*run, "model=owner/name", "revision=1e5") == 0
    assert [call.kwargs["revision"] for call in download.call_args_list] == ["1e5", "0123abc"]
    assert in_process(*run[:-1], f"out={tmp_path}/b", f"model={commit}", "revision=main") == 2
    assert '"revision" is only for a hub id' in capsys.readouterr().err


@pytest.mark.hub
def test_the_hub_serves_a_revision_and_refuses_one_that_it_lacks():
    assert models.from_pretrained(SMOLLM2, "main").vocab == 49152
    with pytest.raises(fp.InputError, match="nor could the hub supply it"):
        models.from_pretrained(SMOLLM2, "no-such-branch")
