"""A run that stops and continues is the run that never stopped."""

import json
import os
import resource
import shutil
import signal
import threading
from itertools import count
from unittest import mock

import pytest
import torch

import fn_parallel as fp
from fn_parallel import models
from fn_parallel.core import host
from fn_parallel.core.errors import Failure
from fn_parallel.engine.jit.jitted import Jitted
from fn_parallel.storage import checkpoint, shards
from fn_parallel.train import loop, stop
from fn_parallel.train.trainer import Trainer
from tests import runs
from tests.commands import cli, in_process, metrics
from tests.pool import wholes

pytestmark = pytest.mark.slow
DROPOUT = {"attention_dropout": 0.1}
SINGLE = {"mesh": {"dp": 1}}
ZERO = {"mesh": {"dp": 2}, "batch": "dp", "zero": {"stage": 1}}
SPLIT = {
    "mesh": {"ep": 2, "tp": 2},
    "batch": "ep",
    "split": {"experts": "ep", "heads": "tp", "vocab": "tp"},
    "zero": {"stage": 3},
}


@pytest.fixture
def file(tmp_path, reference, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return runs.write(tmp_path, reference("mixtral", **DROPOUT).folder)


@pytest.fixture
def out(file):
    return file.parent / "out"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, reference):
    file = runs.write(tmp_path_factory.mktemp("unbroken"), reference("mixtral", **DROPOUT).folder)
    assert in_process("train", file) == 0
    return file.parent / "out"


def after_step(number, action):
    """Call `action(state, metrics)` at the end of a step."""

    def step(jitted, *args, real=Jitted.__call__):
        result = real(jitted, *args)
        if isinstance(result[0], fp.State) and result[0].step == number:
            action(*result)
        return result

    return mock.patch.object(Jitted, "__call__", step)


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize(
    "keys",
    [
        "precision=bf16",
        "precision=fp16 batch=1",
        "precision=fp32 optimizer.name=sgd optimizer.momentum=0.9",
    ],
)
def test_n_steps_and_m_more_are_the_unbroken_runs_bits(ranks, file, out, keys):
    keys = [*keys.split(), "deterministic=true"]
    ranks(ZERO, runs.trained, file, *keys, f"out={file.parent}/whole")
    ranks(ZERO, runs.trained, file, *keys, "steps=3")
    shutil.rmtree(file.parent / "model")  # no stale weights can come back, and none are needed
    ranks(ZERO, runs.trained, file, *keys)
    runs.assert_same(out, file.parent / "whole")
    if "precision=fp16" in keys:  # an overflow before the stop moved the scale
        assert metrics(out)[3]["loss_scale"] < 2**16 and metrics(out)[0]["grad_norm"] is None
        assert not metrics(out)[-1]["skipped"]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.longest
@pytest.mark.parametrize(("precision", "rate"), [("bf16", 0.1), ("fp16", 0.1), ("bf16", 0.0)])
def test_on_a_gpu_so_are_those_of_fused_kernels_compiled_anew(tmp_path, reference, precision, rate):
    sizes = {"hidden_size": 256, "head_dim": 64, "moe_intermediate_size": 128}
    file = runs.write(tmp_path, reference("qwen3_moe", **sizes, attention_dropout=rate).folder)
    rows = torch.randint(37, (19, 1024), generator=torch.manual_seed(0)).tolist()
    (tmp_path / "rows.jsonl").write_text("\n".join(json.dumps({"input_ids": x}) for x in rows))
    keys = f"precision={precision}", "data.seq_len=1024", "deterministic=true"
    for i, more in enumerate([f"out={tmp_path}/whole", "steps=3", "steps=8"]):
        cli("train", file, *keys, more, env={"TORCHINDUCTOR_CACHE_DIR": f"{tmp_path}/cache-{i}"})
    runs.assert_same(tmp_path / "out", tmp_path / "whole")
    assert not metrics(tmp_path / "out")[-1].get("skipped")


def test_a_run_continues_under_any_spec_and_sees_the_same_rows(ranks, file, out, unbroken):
    reordered = SPLIT | {"mesh": {"tp": 2, "ep": 2}, "zero": {"stage": 2}}
    three = {"mesh": {"dp": 3}, "batch": "dp", "offload": "all", "remat": "full"}
    stages = ZERO | {"mesh": {"pp": 2, "dp": 2}, "pipeline": {"axis": "pp"}}
    positions = {"mesh": {"sp": 2}, "sequence": {"sp": "ring"}}
    for steps, spec in {
        1: SPLIT,
        3: reordered,
        4: stages,
        5: SINGLE,
        6: three,
        7: positions,
    }.items():
        ranks(spec, runs.trained, file, f"steps={steps}", f"micro_batches={1 + steps % 3}")
    ranks(stages, runs.trained, file)
    runs.assert_same(out, unbroken, 1e-10)


def test_raising_steps_keeps_the_schedule_as_first_launched_and_takes_back_done(file, out):
    keys = "train", file, "optimizer.decay_until=null"
    assert in_process(*keys, "steps=4") == 0
    seen = []
    with after_step(5, lambda *_: seen.append((out / "done").exists())):
        assert in_process(*keys, "steps=6", "precision=null") == 0
    rates = [line["lr"] for line in metrics(out)]
    assert rates == pytest.approx([5e-3, 1e-2, 5.5e-3, 1e-3, 1e-3, 1e-3])
    assert seen == [False] and (out / "done").exists()
    assert runs.state(out)["params.embed"].dtype == torch.float64


def test_a_finished_run_is_left_as_it_is(file, out, unbroken):
    assert in_process("train", file, "checkpoint.keep=2") == 0
    assert sorted(os.listdir(out / "checkpoints")) == ["step-6", "step-8"]
    before = contents(out)
    (out / "done").unlink()  # as if killed just after the last save
    with mock.patch.object(Trainer, "start", side_effect=AssertionError):
        assert in_process("train", file) == 0
    assert contents(out) == before


def test_a_key_that_no_longer_fits_is_refused_by_name_and_nothing_is_lost(file, out, capsys):
    assert in_process("train", file, "steps=3") == 0
    before, rows = contents(out), (file.parent / "rows.jsonl").read_text()
    (file.parent / "other.jsonl").write_text(rows + '\n{"input_ids": [1, 2]}')
    for override in [
        *("seed=1", "batch=4", "precision=fp32", "model=other", "trainable=[embed]", "steps=2"),
        *("optimizer.lr=1", "optimizer.decay_until=9", "data.seq_len=8", "data.shuffle=false"),
        "data.path=other.jsonl",
    ]:
        capsys.readouterr()
        assert in_process("train", file, override) == 2
        message = capsys.readouterr().err.splitlines()[0]
        assert f"{override.partition('=')[0]} " in message
    assert contents(out) == before


def test_the_same_data_and_the_run_itself_may_move(file, out, unbroken):
    assert in_process("train", file, "steps=3") == 0
    (file.parent / "rows.jsonl").rename("moved.jsonl")
    out.rename("there")
    keys = "data.path=moved.jsonl", "out=there", "checkpoint.every=5", "time_limit=1d"
    assert in_process("train", "there/run.yaml", "steps=8", *keys) == 0
    runs.assert_same(file.parent / "there", unbroken)


def test_metrics_past_the_checkpoint_and_a_torn_line_are_dropped(file, out, unbroken):
    assert in_process("train", file, "steps=5") == 0
    shutil.rmtree(out / "checkpoints/step-5")
    with (out / "metrics.jsonl").open("a") as log:
        log.write('{"step": 6, "lo')
    assert in_process("train", file) == 0
    runs.assert_same(out, unbroken)


def edit(path, change):
    path.write_bytes(change(path.read_bytes()))


def shard(folder):
    return next(folder.glob("*.safetensors"))


DAMAGE = {
    "a bit": lambda at: edit(shard(at), lambda x: x[:-1] + bytes([x[-1] ^ 1])),
    "no shard": lambda at: shard(at).unlink(),
    "a count": lambda at: edit(at / "checkpoint.json", lambda x: x.replace(b'p": 6', b'p": 7')),
    "torn manifest": lambda at: edit(at / "checkpoint.json", lambda x: x[:100]),
    "run file": lambda at: edit(at / "run.yaml", lambda x: x.replace(b"seed: 0", b"seed: 1")),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_checkpoint_is_named_and_the_one_before_used(file, out, unbroken, capsys, name):
    assert in_process("train", file, "steps=6") == 0
    DAMAGE[name](out / "checkpoints/step-6")
    for command, way_on, status in [
        (("export", out, "hf"), "--step 4", 2),
        (("train", file, f"resume_from={out}", "out=new"), "/step-4", 2),
        (("train", file), "after step 4", 0),
    ]:
        capsys.readouterr()
        assert in_process(*command) == status
        said = capsys.readouterr()
        assert "step-6/" in said.err and way_on in said.out + said.err
    assert not os.path.exists("hf") and in_process("export", out, "hf", "--step", 4) == 0
    runs.assert_same(out, unbroken)
    assert runs.saved(out) == [4, 6, 8] and (out / "checkpoints/step-6.damaged").is_dir()


def test_a_newer_format_or_no_sound_checkpoint_is_refused(file, out, capsys):
    assert in_process("train", file, "steps=4") == 0
    newest = out / "checkpoints/step-4/checkpoint.json"
    newest.write_text(json.dumps(json.loads(newest.read_text()) | {"format": 2}))
    assert in_process("train", file) == 2 and "format 2" in capsys.readouterr().err
    newest.unlink()
    DAMAGE["a bit"](out / "checkpoints/step-2")
    before = contents(out)
    assert in_process("train", file) == 2 and "step-2/" in capsys.readouterr().err
    assert contents(out) == before


def signalled(spec, mesh, file, rank, number):
    with after_step(3, lambda *_: mesh.rank == rank and signal.raise_signal(number)):
        runs.trained(spec, mesh, file)


@pytest.mark.parametrize(("rank", "number"), [(0, "SIGTERM"), (1, "SIGUSR1"), (1, "SIGINT")])
def test_a_signal_to_one_rank_saves_at_the_end_of_the_step(ranks, file, out, rank, number):
    ranks(ZERO, signalled, file, rank, signal.Signals[number])
    assert runs.saved(out) == [2, 3] and len(metrics(out)) == 3 and not (out / "done").exists()


def test_a_run_is_saved_and_stopped_by_its_time_limit(file, out, unbroken, capsys):
    assert [stop.seconds(x, "a") for x in ("3h50m", "1d 2s", "1.5m", 7)] == [13800, 86402, 90, 7]
    assert [stop.seconds(x, "a") for x in ("3:50:00", "1-12:00:00")] == [13800, 129_600]
    assert in_process("train", file, "time_limit=3:50") == 2  # Slurm would take it for minutes
    steps = count(1)  # on this clock, a step takes an hour
    with mock.patch.object(stop, "time", mock.Mock(monotonic=lambda: 3600 * next(steps))):
        assert not stop.Clock(4 * 3600, state_bytes=0).is_up()
        assert stop.Clock(4 * 3600, state_bytes=3600 * stop.WRITE_SPEED).is_up()
    assert in_process("train", file, "time_limit=0.001s") == 0
    assert "Stopped by time_limit" in capsys.readouterr().out
    assert runs.saved(out) == [1] and not (out / "done").exists()
    assert in_process("train", file, "time_limit=1h") == 0
    runs.assert_same(out, unbroken)


def changed_during_a_save(spec, mesh, source, folder):
    params = models.from_pretrained(source).load(spec, mesh)
    expected, go = {path: x.clone() for path, x in wholes(params).items()}, threading.Event()

    def slow(*args, real=shards.write):
        assert mesh.rank != 1 or go.wait(60)
        return real(*args)

    with (
        mock.patch.object(shards, "write", slow),
        mock.patch.object(checkpoint, "FILE_BYTES", 10_000),
    ):
        saving = fp.save(params, folder, background=True)
        for leaf in fp.leaves(params).values():
            leaf.local.fill_(torch.nan)
        assert not saving.done() and not folder.exists()
        mesh.exchange(None)
        go.set()
        while not saving.done():
            fp.global_norm(params)  # training's collectives go on meanwhile
    torch.testing.assert_close(wholes(fp.load(params, folder)), expected, rtol=0, atol=0)


def test_a_background_save_returns_at_once_and_writes_a_snapshot(ranks, reference, tmp_path):
    ranks(SPLIT, changed_during_a_save, reference("mixtral").folder, tmp_path / "step")
    assert os.listdir(tmp_path) == ["step"] and len(list(tmp_path.glob("*/shard-00001-*"))) > 1


def saved_twice(spec, mesh, folder):
    """The addresses of each save's snapshot. The leaves are overwritten as soon as may be."""
    tree = {"large": torch.zeros(2**25), "odd": torch.zeros(3, 5).bfloat16().T}
    tree, addresses = {"host": torch.zeros(2)} | fp.tree_map(torch.Tensor.cuda, tree), []

    def write(layouts, parts, file, real=shards.write):
        assert all(x.is_pinned() for x in parts[1:])
        addresses.append([x.data_ptr() for x in parts[1:]])
        return real(layouts, parts, file)

    checkpoint.reserve(tree)
    with (
        mock.patch.object(shards, "write", write),
        mock.patch.object(host, "pinned", side_effect=AssertionError("a save pinned memory")),
    ):
        for value in (0, 1):
            saving = fp.save(tree, folder / str(value), background=True)
            fp.tree_map(lambda x: x.add_(1), tree)
            saving.wait()
    for value in (0, 1):
        assert all((x == value).all() for x in fp.load(tree, folder / str(value)).values())
    return addresses


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpus_snapshots_use_the_reserved_memory_and_precede_later_work(ranks, tmp_path):
    ((first, second),) = ranks(SINGLE, saved_twice, tmp_path)
    assert first == second


def out_of_room(spec, mesh, file):
    """The kernel lets rank 1 write no file beyond 1 kB."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)

    def shrink(*_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, before[1]) if mesh.rank else before)

    with after_step(4, shrink), pytest.raises(Failure) as failure:
        runs.trained(spec, mesh, file, "checkpoint.keep=1")
    resource.setrlimit(resource.RLIMIT_FSIZE, before)
    return str(failure.value)


def test_a_full_disk_leaves_the_last_checkpoint_whole(ranks, file, out, unbroken):
    ranks(ZERO, runs.trained, file, "steps=2")
    assert all("step-4 was not written" in text for text in ranks(ZERO, out_of_room, file))
    assert os.listdir(out / "checkpoints") == ["step-2"] and not (out / "done").exists()
    assert in_process("train", file) == 0
    runs.assert_same(out, unbroken, 1e-10)


@pytest.mark.parametrize("lag", [0, 1], ids=["read at once", "read late, as on a GPU"])
@pytest.mark.parametrize("step", [3, 4])
def test_a_gradient_that_is_not_finite_is_never_saved(file, out, unbroken, capsys, step, lag):
    with mock.patch.dict(loop.LAG, cpu=lag):
        with after_step(step, lambda _, metrics: metrics["grad_norm"].fill_(torch.inf)):
            assert in_process("train", file) == 1
        assert f"step {step} diverged" in capsys.readouterr().err
        assert os.listdir(out / "checkpoints") == ["step-2"] and len(metrics(out)) == step - 1
        assert in_process("train", file) == 0
    runs.assert_same(out, unbroken)


def test_an_fp16_run_that_no_loss_scale_can_save_ends(file, out, capsys):
    keys = "precision=fp16", "optimizer.lr=1e30", "steps=40", "checkpoint.every=100", "eval=null"
    assert in_process("train", file, *keys) == 1
    assert "diverged" in capsys.readouterr().err and not (out / "done").exists()
    assert metrics(out)[-1]["skipped"] and metrics(out)[-1]["loss_scale"] == 2


@pytest.mark.parametrize("over", ["micro_batch", "sequence"])
def test_other_micro_batches_get_a_note_if_they_change_the_objective(file, capsys, over):
    keys = "train", file, "moe.balance=0.01", f"moe.balance_over={over}"
    assert in_process(*keys, "steps=1", "micro_batches=1") == 0
    assert in_process(*keys, "steps=2", "micro_batches=2") == 0
    assert ("micro_batches was 1" in capsys.readouterr().err) == (over == "micro_batch")


def test_a_runs_missing_manifest_is_named_when_it_is_the_model(file, out, capsys):
    assert in_process("train", file, "steps=1") == 0
    (out / "checkpoints/step-1/checkpoint.json").unlink()
    assert in_process("train", file, f"model={out}", "out=other") == 2
    assert "step-1/checkpoint.json" in capsys.readouterr().err


def test_the_deterministic_switch_holds_for_the_run_alone(file):
    seen = []
    with after_step(1, lambda *_: seen.append(torch.are_deterministic_algorithms_enabled())):
        assert in_process("train", file, "steps=1", "deterministic=true") == 0
        assert in_process("train", file, "steps=1", "out=other") == 0
    assert seen == [True, False]
