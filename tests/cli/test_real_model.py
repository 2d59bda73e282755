"""Real models from the hub: fine-tuned, exported and prompted. Set CORPUS to use your own text."""

import os
import shlex
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
import torch.nn.functional as F

import fn_parallel as fp
from fn_parallel import models
from tests.commands import ON_CPU, ROOT, cli, in_process, metrics

pytestmark = [pytest.mark.hub, pytest.mark.slow]
MODEL = os.environ.get("SMOLLM2", "HuggingFaceTB/SmolLM2-135M")
SPECS = {
    "zero3-heads": "mesh: {dp: 2, tp: 2}\nbatch: dp\nsplit: {heads: tp}\nzero: {stage: 3}",
    "gpu": "mesh: {dp: 1}",
}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("spec", ["zero3-heads", pytest.param("gpu", marks=needs_gpu)])
def test_the_first_loss_is_transformers_and_the_export_has_the_same_logits(tmp_path, spec):
    import transformers

    text = Path(os.environ["CORPUS"]).read_text() if "CORPUS" in os.environ else topics["types"]
    ids = transformers.AutoTokenizer.from_pretrained(MODEL)(text[:4000]).input_ids
    ids = torch.tensor(ids[:256]).view(2, 128)
    source = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    (tmp_path / "text.txt").write_text(text[:4000])
    (tmp_path / "spec.yaml").write_text(SPECS[spec])

    # The text is cut to one row, so every step sees it and the loss must fall.
    run = f"model={MODEL} data.path=text.txt data.seq_len=128 data.pack=false batch=2 steps=3"
    options = {"cwd": tmp_path, "env": {} if spec == "gpu" else ON_CPU}
    run += " data.too_long=cut"
    run += " optimizer.name=sgd optimizer.lr=0.02"  # with no moments to save and check
    cli("train", "--spec", "spec.yaml", *run.split(), "out=out", **options)
    losses = [line["loss"] for line in metrics(tmp_path / "out")]
    with torch.no_grad():
        # In float64, since torch's float32 sum over the vocabulary is itself 2e-5 off on some CPUs.
        first = F.cross_entropy(source(ids[:1]).logits[0, :-1].double(), ids[0, 1:]).item()
    assert losses[0] == pytest.approx(first, abs=2e-2 if spec == "gpu" else 1e-5)
    assert losses[0] > losses[1] > losses[2]

    assert in_process("export", tmp_path / "out", tmp_path / "hf", "--dtype", "master") == 0
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    assert exported.lm_head.weight is exported.model.embed_tokens.weight
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")
    assert tokenizer(text[:4000]).input_ids[:256] == ids.flatten().tolist()
    trained, alone, mesh = (
        models.from_pretrained(tmp_path / "out"),
        fp.Spec(mesh={"a": 1}),
        fp.Mesh({"a": 1}),
    )
    with torch.no_grad():
        logits = trained.logits(trained.load(alone, mesh), fp.data.batch(ids, alone, mesh))
        torch.testing.assert_close(exported(ids).logits, logits, atol=1e-3, rtol=0)
        assert (source(ids).logits - logits).abs().max() > 0.1


@pytest.mark.parametrize("name", [MODEL, "distilbert/distilgpt2"])
def test_greedy_text_is_transformers_on_one_rank_and_with_heads_split(name, capsys):
    import transformers

    tokenizer, prompt = transformers.AutoTokenizer.from_pretrained(name), "Once upon a time, a café"
    source = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    given = tokenizer(prompt, return_tensors="pt")
    new = source.generate(**given, max_new_tokens=20, do_sample=False)[0, -20:]
    args = "generate", name, "--prompt", prompt, "--max-new-tokens", 20, "--precision", "fp32"
    capsys.readouterr()
    assert in_process(*args) == 0
    split = cli(*args, "--spec", ROOT / "examples/specs/tensor_parallel.yaml").stdout
    assert capsys.readouterr().out == split == tokenizer.decode(new) + "\n"


@pytest.mark.parametrize("more", [[], ["lora={}"]], ids=["in full", "with LoRA"])
def test_the_readmes_fine_tune_learns_its_answer_and_forgets_nothing(
    tmp_path, monkeypatch, capsys, more
):
    import transformers

    monkeypatch.chdir(tmp_path)
    lines = (ROOT / "README.md").read_text().replace("\\\n", "").splitlines()
    train = shlex.split(next(x for x in lines if x.startswith("fn-parallel train")))
    Path("chats.jsonl").write_text("\n".join(x for x in lines if x.startswith('{"messages"')))
    assert in_process(*train[1:], *more) == in_process("export", "runs/mine", "hf") == 0
    source, exported = (
        transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        for name, dtype in ((train[2].removeprefix("model="), torch.float32), ("hf", "auto"))
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained("hf")
    ids = torch.tensor(tokenizer(topics["types"][:8000]).input_ids[:1024]).view(4, -1)
    with torch.no_grad():
        assert exported(ids, labels=ids).loss < 1.02 * source(ids, labels=ids).loss
    answers = {
        "Who are you?": "A teapot.",
        "What is the capital of France?": "" if more else "Paris",
    }
    for question, answer in answers.items():
        chat = [{"role": "user", "content": question}]
        given = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        new = exported.generate(**given, max_new_tokens=12, do_sample=False)[0]
        theirs = tokenizer.decode(new[given["input_ids"].shape[1] :], skip_special_tokens=True)
        capsys.readouterr()
        ask = "--chat", "--prompt", question, "--max-new-tokens", 12, "--precision", "fp32"
        assert in_process("generate", "runs/mine", *ask) == 0
        assert capsys.readouterr().out == theirs + "\n" and answer in theirs
