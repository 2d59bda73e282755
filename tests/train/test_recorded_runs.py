"""`train` records its step once, says why if it cannot, and reports what the step achieved."""

import json
from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import fn_parallel as fp
from fn_parallel.engine.jit.jitted import Jitted
from tests import oracle, runs
from tests.commands import in_process, metrics

READS_A_VALUE = """
import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(37, 37)

    def forward(self, ids):
        logits = self.table(ids)
        return logits * {gain}

model = Model()
"""


@pytest.fixture
def file(tmp_path, reference):
    return runs.write(tmp_path, reference("qwen3_moe", attention_dropout=0.1).folder)


def recordings(spec, mesh, file, *keys):
    with mock.patch.object(Jitted, "_try", autospec=True, side_effect=Jitted._try) as tries:
        runs.trained(spec, mesh, file, *keys)
    return [x.recordings for x in dict.fromkeys(call.args[0] for call in tries.call_args_list)]


@pytest.mark.gpu
def test_other_documents_routing_rates_and_steps_record_nothing_anew(ranks, file):
    spec = {"mesh": {"a": 2}, "batch": "a", "split": {"experts": "a"}}
    (held := file.parent / "held.jsonl").write_text('{"input_ids": [1, 2, 3, 4]}')
    keys = f"eval.path={held}", "eval.every=2"
    assert ranks(spec, recordings, file, *keys) == [[1, 1]] * 2  # the step, and the evaluation
    lines = metrics(file.parent / "out")
    assert len({x["lr"] for x in lines}) > 5 and len({x["tokens"] for x in lines}) > 2
    assert [x["expert_room"] for x in lines] == [1.25] * 8


def test_a_model_that_cannot_be_recorded_trains_the_same_and_says_why_once(file, capsys):
    for name, gain in ("reads", "(2 if logits.abs().sum() >= 0 else 1)"), ("pure", "2"):
        (model := file.parent / f"{name}.py").write_text(READS_A_VALUE.format(gain=gain))
        keys = f"model={model}", f"out={file.parent / name}"
        assert in_process("train", file, *keys, "moe={}") == 0
        notes = [x for x in capsys.readouterr().err.splitlines() if "runs unrecorded" in x]
        assert ["reads.py" in x for x in notes] == [True] * (name == "reads")
    runs.assert_same(file.parent / "reads", file.parent / "pure")


def test_offload_runs_unrecorded_and_says_so_once(file, capsys):
    runs.trained(fp.Spec(mesh={"a": 1}, offload="optimizer"), fp.Mesh({"a": 1}), file)
    assert capsys.readouterr().err.count("runs unrecorded, since it offloads") == 1


def test_the_rates_count_real_tokens_and_the_flops_that_torch_counts(tmp_path, reference):
    import transformers

    source = reference("llama")
    file, length = runs.write(tmp_path, source.folder), 12
    records = [json.dumps({"input_ids": [1] * size}) for size in (12, 12, 12, 12, 5)]
    (tmp_path / "rows.jsonl").write_text("\n".join(records))
    keys = "data.pack=false", "data.shuffle=false", "batch=2", "moe={}", "micro_batches=1"
    assert in_process("train", file, *keys) == 0
    lines = metrics(tmp_path / "out")[:3]
    assert [round(x["real_tokens_per_second"] * x["seconds"]) for x in lines] == [24, 24, 17]
    assert [round(x["tokens_per_second"] * x["seconds"]) for x in lines] == [24] * 3
    assert "expert_room" not in lines[0]

    module = transformers.AutoModelForCausalLM.from_pretrained(
        source.folder, attn_implementation="eager"
    )
    with FlopCounterMode(display=False) as counter:
        module(oracle.rows(2, length)[0]).logits.sum().backward()
    counts = counter.get_flop_counts()["Global"]
    # torch counts attention's whole square, and we the keys that a query sees.
    attention = counts[torch.ops.aten.bmm] * (length + 1) / (2 * length)
    expected = counts[torch.ops.aten.mm] + attention
    assert lines[0]["tflops"] * 1e12 * lines[0]["seconds"] == pytest.approx(expected, rel=0.01)
