"""The step benchmark refuses to compare trainers whose work differs."""

import math
from dataclasses import replace

import pytest
import torch

from benchmarks import ours
from benchmarks.results import FAILED, OUT_OF_MEMORY, Case, Timing, problems
from benchmarks.workloads import WORKLOADS

OURS, PEER = Case("fn-parallel", "moe", 4, 4), Case("torchtitan", "moe", 4, 16)
TIMING = Timing("a machine", 3.0, 2.0, 4.0, None, 9.0, 1.0, loss=10.0, norm=0.2)


@pytest.mark.parametrize(
    ("peer", "words"),
    [
        (replace(TIMING, loss=10.04, norm=0.209), []),
        (OUT_OF_MEMORY, []),
        (FAILED, ["failed"]),
        (replace(TIMING, loss=10.06), ["first loss"]),
        (replace(TIMING, loss=math.nan, norm=0.189), ["first loss", "first norm"]),
    ],
)
def test_unequal_work_or_a_failed_trainer_is_a_problem(peer, words):
    found = problems({OURS: TIMING, PEER: peer})
    assert all(word in problem for word, problem in zip(words, found, strict=True))


@pytest.mark.slow
def test_a_lone_rank_takes_its_steps_under_jit():
    lone = replace(WORKLOADS["cpu"].with_layers(1), seq_len=8, precision="bf16")
    lone = replace(lone, spec=WORKLOADS["rank-moe"].spec)
    step = ours.build(lone, lone.rows)
    tokens = torch.arange(9).repeat(lone.batch * lone.ranks, 1)
    assert all(step(tokens)[0].isfinite() for _ in range(3))
