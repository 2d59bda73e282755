"""A small run with everything on that a restart could lose, and what it leaves behind."""

import json
import shutil

import pytest
import torch

import fn_parallel as fp
from fn_parallel.core.layout import as_sharded
from fn_parallel.storage import checkpoint
from fn_parallel.train import run_file, start
from tests.commands import metrics

RUN = """\
model: {folder}/model
data: {{path: {folder}/rows.jsonl, seq_len: 12}}
steps: 8
batch: 5
micro_batches: 2
precision: fp64
optimizer: {{lr: 1e-2, warmup: 2, schedule: cosine, min_lr: 1e-3, decay_until: 8}}
moe: {{balance: 0.01, balance_over: sequence, z_loss: 0.001}}
checkpoint: {{every: 2}}
out: {folder}/out
"""
TIMES = "seconds", "tokens_per_second", "real_tokens_per_second", "tflops", "expert_room"


def write(folder, model):
    """A run file beside its model and data. A few steps make an epoch, so it shuffles anew."""
    shutil.copytree(model, folder / "model")
    generator = torch.Generator().manual_seed(0)
    records = [torch.randint(37, (3 + i % 9,), generator=generator).tolist() for i in range(19)]
    lines = [json.dumps({"input_ids": ids}) for ids in records]
    (folder / "rows.jsonl").write_text("\n".join(lines))
    (folder / "run.yaml").write_text(RUN.format(folder=folder))
    return folder / "run.yaml"


def trained(spec, mesh, file, *overrides):
    """A job for the pool of ranks."""
    start.train(run_file.read(file, overrides), spec, mesh)


def saved(out):
    return list(checkpoint.of_run(out))


def state(out):
    """All that the newest checkpoint holds, by path."""
    reader = checkpoint.Reader(checkpoint.of_run(out)[saved(out)[-1]], mesh := fp.Mesh())
    found = dict(reader.manifest.values)
    for path, shape in reader.manifest.shapes.items():
        found[path] = torch.empty(shape, dtype=reader.dtype(path))
        reader.fill(path, as_sharded(found[path], mesh))
    return found


def assert_same(out, unbroken, tolerance=0):
    """The same last state, and the same metrics with each step once."""
    torch.testing.assert_close(state(out), state(unbroken), rtol=0, atol=tolerance)
    got, expected = (
        [{key: x for key, x in line.items() if key not in TIMES} for line in metrics(folder)]
        for folder in (out, unbroken)
    )
    assert [line["step"] for line in got] == list(range(1, saved(out)[-1] + 1))
    for line, other in zip(got, expected, strict=True):
        assert line == {k: x and pytest.approx(x, rel=0, abs=tolerance) for k, x in other.items()}
    assert (out / "done").exists()
