"""Running the command line as a user does."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from fn_parallel.cli.main import main

ROOT = Path(__file__).parent.parent
ON_CPU = {"CUDA_VISIBLE_DEVICES": ""}  # a machine may have fewer GPUs than a test has ranks


def python(*args, cwd=None, env=ON_CPU, status=0):
    command = [sys.executable, *map(str, args)]
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | env, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def cli(*args, **options):
    return python("-m", "fn_parallel", *args, **options)


def in_process(*args):
    """The exit status of a command that needs no other ranks."""
    with (
        mock.patch.object(sys, "argv", ["fn-parallel", *map(str, args)]),
        pytest.raises(SystemExit) as done,
    ):
        main()
    return done.value.code


def torchrun(ranks, *args, **options):
    launcher = "-m", "torch.distributed.run", "--nproc-per-node", ranks
    return python(*launcher, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", *args, **options)


def metrics(out):
    lines = (out / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line, parse_constant=pytest.fail) for line in lines]  # NaN is not JSON
