"""Each kernel that a card would launch compiles for it, within its shared memory."""

import json
import os
import subprocess
import sys

import pytest

from tests.commands import ROOT

# The most that one block may ask for, by compute capability, from CUDA's programming guide.
LIMITS = {80: 163 * 1024, 86: 99 * 1024, 89: 99 * 1024, 100: 227 * 1024, 120: 99 * 1024}
ALL = {"rotary", "attention", "top_k", "loss", "norm", "delta", "decode", "convolution"}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Triton is only for Linux")
def test_every_kernel_fits_each_card():
    env = {name: x for name, x in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.cards", *map(str, LIMITS)]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for card, limit in LIMITS.items():
        needs = json.loads(done.stdout)[str(card)]
        experts = {"ragged"} if card < 90 else {"ragged", "rows", "grouped", "swiglu"}
        casts = {"casts"} if card >= 89 else set()
        assert {name.partition(".")[0] for name in needs} == ALL | experts | casts
        assert max(needs.values()) <= limit, (card, needs)
