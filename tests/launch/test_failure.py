"""Real processes that are signalled, killed, or go wrong. KILLS=50 tries more moments."""

import errno
import os
import random
import signal
import socket
import subprocess
import sys
import time
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from fn_parallel.train.trainer import Trainer
from tests import runs
from tests.commands import ON_CPU, ROOT, in_process

pytestmark = pytest.mark.slow
KILLS = int(os.environ.get("KILLS", 3))
BOUND = 30  # seconds from a fault to the end of every process
ZERO = {"mesh": {"dp": 2}, "batch": "dp", "zero": {"stage": 1}}
ENDLESS = "steps=1000000"


class Launch:
    """`train` in the background. Its processes are those whose stderr is its log."""

    def __init__(self, *args, launcher=(), fault="", within=()):
        self.log = Path(f"log-{uuid.uuid4()}").resolve()
        command = [sys.executable, *launcher, ROOT / "tests/faulty.py", "train", "run.yaml", *args]
        command = [*within, *command]
        env = os.environ | ON_CPU | {"FAULT": fault, "OMP_NUM_THREADS": "1"}
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command, env=env, stdout=log, stderr=log, start_new_session=True
            )

    def alive(self):
        found = []
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                found += [int(folder.name)] * ((folder / "fd/2").readlink() == self.log)
        return found

    def kill(self):
        for pid in self.alive():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def until(self, condition, pause=0.02):
        deadline = time.monotonic() + 240
        while not condition():
            assert self.process.poll() is None or condition(), self.log.read_text()
            assert time.monotonic() < deadline, self.log.read_text()
            time.sleep(pause)

    def end(self, seconds=BOUND):
        """The exit status and the output, once no process is left."""
        deadline = time.monotonic() + seconds
        while self.process.poll() is None or self.alive():
            assert time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.05)
        return self.process.returncode, self.log.read_text()


@pytest.fixture
def out(tmp_path, reference, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs.write(tmp_path, reference("mixtral").folder)
    Path("spec.yaml").write_text("mesh: {dp: 2}\nbatch: dp\nzero: {stage: 1}")
    Path("three.yaml").write_text("mesh: {dp: 3}\nbatch: dp")
    return tmp_path / "out"


@pytest.fixture
def launch(out):
    launches = []

    def start(*args, **options):
        for file in Path().glob("pid-*"):
            file.unlink()
        launches.append(Launch(*args, **options))
        return launches[-1]

    yield start
    for each in launches:
        each.kill()


def torchrun(ranks, nodes=1, node=0, port=None, host="127.0.0.1"):
    options = {"nproc-per-node": ranks, "nnodes": nodes, "node-rank": node}
    options |= {"master-addr": host, "master-port": port or free_port()}
    return "-m", "torch.distributed.run", *(f"--{key}={x}" for key, x in options.items())


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def pid(rank):
    with suppress(OSError, ValueError):
        return int(Path(f"pid-{rank}").read_text())


def lines(out):
    return (out / "metrics.jsonl").read_text().count("\n") if runs.saved(out) else 0


def finish(ranks, out, *keys, spec=ZERO, tolerance=0):
    """Train a little further, and compare with a run that never stopped."""
    keys = out.parent / "run.yaml", f"steps={runs.saved(out)[-1] + 3}", *keys
    ranks(spec, runs.trained, *keys)
    ranks(spec, runs.trained, *keys, f"out={out.parent}/whole")
    runs.assert_same(out, out.parent / "whole", tolerance)


def test_a_run_killed_at_random_moments_ends_with_the_unbroken_bits(ranks, launch, out):
    chance, torn = random.Random(0), 0
    keys = "precision=fp16", "checkpoint.keep=1"
    for kill in range(KILLS):
        before = lines(out)
        job = launch(ENDLESS, *keys, "--spec", "spec.yaml")
        if kill % 5 == 4:  # while it starts or resumes
            time.sleep(chance.uniform(0, 8))
        else:
            goal = max(before, 2) + chance.randint(1, 4)
            job.until(lambda goal=goal: pid(0) and pid(1) and lines(out) >= goal)
            if kill % 2:
                time.sleep(chance.uniform(0, 0.1))
            else:
                job.until(lambda: any(out.glob("checkpoints/.*.partial/shard-*")), pause=0.001)
        victim = [None, pid(1), job.process.pid, pid(0)][kill % 4]
        os.kill(victim, signal.SIGKILL) if victim else os.killpg(job.process.pid, signal.SIGKILL)
        status, said = job.end()
        assert status and "checkpoint before" not in said and "Traceback" not in said, said
        if victim and victim != job.process.pid:
            assert said.count("fn-parallel:") == 1
            assert f"rank {int(victim == pid(1))} was killed by SIGKILL" in said
        torn += any(out.glob("checkpoints/.*.partial"))
    print(f"{torn} of {KILLS} kills were in the midst of writing or removing a checkpoint.")
    finish(ranks, out, *keys)
    assert len(os.listdir(out / "checkpoints")) == 1


def test_two_nodes_train_lose_one_and_finish_on_the_other(ranks, launch, out):
    port = free_port()
    first, second = (launch(ENDLESS, launcher=torchrun(2, 2, node, port)) for node in (0, 1))
    first.until(lambda: lines(out) > 4)
    second.process.kill()  # its torchrun alone: the ranks must not outlive it
    status, said = first.end()
    second.end()
    assert status == 1 and said.count("fn-parallel:") == said.count("its machine was lost") == 1

    before, alone = lines(out), launch(ENDLESS, launcher=torchrun(2))
    alone.until(lambda: pid(0) and lines(out) > before + 2)
    alone.process.terminate()  # which torchrun passes on
    assert "Stopped by SIGTERM" in alone.end()[1] and runs.saved(out)[-1] == lines(out)
    finish(ranks, out, tolerance=1e-10)


@pytest.fixture
def machines():
    """Two network namespaces and the cable between them: the command that runs within each."""
    names = [f"fp{uuid.uuid4().hex[:8]}" for _ in range(2)]

    def ip(words):
        subprocess.run(["ip", *words.split()], check=True, capture_output=True)

    with ExitStack() as stack:
        try:
            for name in names:
                ip(f"netns add {name}")
                stack.callback(ip, f"netns delete {name}")
            ip(f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}")
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("network namespaces are not allowed here")
        for i, name in enumerate(names):
            ip(f"-n {name} address add 10.0.0.{i + 1}/24 dev cable")
            for link in ("lo", "cable"):
                ip(f"-n {name} link set {link} up")
        yield [("ip", "netns", "exec", x, "env", "GLOO_SOCKET_IFNAME=cable") for x in names]


def test_two_machines_give_one_machines_bits_after_their_link_is_cut(ranks, launch, out, machines):
    def on_both(*words):
        return [
            launch(
                *words,
                "--spec",
                "spec.yaml",
                launcher=torchrun(1, 2, i, 29500, "10.0.0.1"),
                within=x,
            )
            for i, x in enumerate(machines)
        ]

    def cable(state):
        subprocess.run([*machines[1], "ip", "link", "set", "cable", state], check=True)

    near, far = on_both(ENDLESS)
    near.until(lambda: lines(out) > 4)
    cable("down")
    for status, said in (near.end(2 * BOUND), far.end(2 * BOUND)):
        assert status == 1 and said.count("its machine was lost") == 1, said
    cable("up")
    steps = f"steps={runs.saved(out)[-1] + 3}"
    assert [job.end(240)[0] for job in on_both(steps)] == [0, 0]
    ranks(ZERO, runs.trained, out.parent / "run.yaml", steps, f"out={out.parent}/whole")
    runs.assert_same(out, out.parent / "whole")


def test_machines_that_count_their_restarts_differently_meet(launch, out):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    shared = f"env MASTER_ADDR=127.0.0.1 MASTER_PORT={store.port} TORCHELASTIC_USE_AGENT_STORE=True"
    own = "WORLD_SIZE=2 RANK={0} TORCHELASTIC_RESTART_COUNT={0}"
    jobs = [launch("steps=1", within=f"{shared} {own.format(i)}".split()) for i in range(2)]
    assert [job.end(240)[0] for job in jobs] == [0, 0]


def listening(pids):
    """The addresses on which some processes take TCP connections."""
    sockets = set()
    for link in (x for pid in pids for x in Path(f"/proc/{pid}/fd").iterdir()):
        with suppress(OSError):
            sockets.add(str(link.readlink()))
    tables = [x.read_text().splitlines()[1:] for x in Path("/proc/net").glob("tcp*")]
    rows = [line.split() for table in tables for line in table]
    return {x[1].partition(":")[0] for x in rows if x[3] == "0A" and f"socket:[{x[9]}]" in sockets}


def test_one_machine_listens_on_loopback_alone_and_a_stopped_rank_is_named(launch, out):
    job = launch(ENDLESS, "timeout=8s", "--spec", "spec.yaml")
    job.until(lambda: pid(1) and lines(out))
    assert listening(job.alive()) == {"0100007F"}
    os.kill(pid(1), signal.SIGSTOP)
    status, said = job.end()
    assert status == 1 and said.count("fn-parallel:") == said.count("rank 1 has been silent") == 1


def test_a_closed_pipe_ends_no_run(out):
    command = [sys.executable, "-m", "fn_parallel", "train", "run.yaml", "--spec", "spec.yaml"]
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run(command, stdout=writing, stderr=writing, env=os.environ | ON_CPU)
    os.close(writing)
    assert done.returncode == 0 and (out / "done").exists()


@pytest.mark.parametrize("fault", ["exception", "death"])
@pytest.mark.parametrize("own", [True, False], ids=["own ranks", "torchrun"])
def test_a_fault_on_one_rank_ends_all_and_is_told_once(launch, out, own, fault):
    job = launch("--spec", "three.yaml", launcher=() if own else torchrun(3), fault=fault)
    job.until(Path("faulted").exists)
    status, said = job.end()
    assert status == 1 and said.count("fn-parallel:") == said.count("fn-parallel: rank 1 ") == 1
    assert said.count("ZeroDivisionError: on purpose") == (fault == "exception")
    assert "gloo" not in said.lower().partition("fn-parallel:")[2]  # what rank 2 saw of it


@pytest.mark.parametrize("send", [(os.killpg, signal.SIGINT), (os.kill, signal.SIGUSR1)])
def test_ctrl_c_or_a_signal_to_the_launcher_saves_and_exits(launch, out, send):
    job = launch(ENDLESS, "--spec", "spec.yaml")
    job.until(lambda: lines(out))
    send[0](job.process.pid, send[1])
    status, said = job.end()
    assert status == 0 and "Stopped by SIG" in said and "Traceback" not in said, said
    assert runs.saved(out)[-1] == lines(out) and not (out / "done").exists()


def test_running_out_of_memory_or_disk_is_told_without_a_traceback(out, capsys):
    keys = "zero", "remat", "offload", "split", "sequence", "pipeline", "micro_batches"
    for error, words in [
        (torch.OutOfMemoryError("Tried to allocate 2 GiB."), ["2 GiB", *map('"{}"'.format, keys)]),
        (OSError(errno.ENOSPC, "No space left on device"), ["No space left"]),
    ]:
        with mock.patch.object(Trainer, "step", side_effect=error):
            assert in_process("train", "run.yaml") == 1
        said = capsys.readouterr().err
        assert all(word in said for word in ["rank 0", *words]) and "Traceback" not in said


@pytest.mark.parametrize(
    ("training", "again"), [("true", True), ("touch done", False), ("false", False)]
)
def test_the_slurm_script_queues_again_only_after_a_clean_stop(tmp_path, training, again):
    for name, body in {"srun": training, "scontrol": 'echo "$@" | tee -a asked'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.defpath}", "SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n[1-2]"}
    done = subprocess.run([ROOT / "examples/slurm.sh", ".", "run.yaml"], cwd=tmp_path, env=env)
    assert ("requeue 7" in (tmp_path / "asked").read_text()) == again
    assert done.returncode == (training == "false")
