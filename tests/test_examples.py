"""Each example prints on several ranks what it prints on one, and does what it says."""

import contextlib
import io
import math
import os
import re
import runpy
import sys
from unittest import mock

import pytest

from tests.commands import ROOT

pytestmark = pytest.mark.slow
SPLIT = {
    "custom_router": "expert_parallel",
    "own_module": "zero3",
    "hessian": "expert_parallel",
    "per_example_clipping": "expert_parallel",
    "dpo": "everything",
    "grpo": "expert_parallel",
    "upcycle": "expert_parallel",
    "lion": "everything",
    "other_router": "everything",
    "gated_attention": "everything",
}


def script(spec, mesh, *argv):
    """As torchrun would run it, on the pool's ranks, which have torch loaded already."""
    with (
        mock.patch.dict(os.environ, WORLD_SIZE=str(mesh.size)),
        mock.patch.object(sys, "argv", list(map(str, argv))),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        runpy.run_path(str(argv[0]), run_name="__main__")
    return [float(x) for x in re.findall(r"-?\d+\.\d+", printed.getvalue())]


@pytest.mark.parametrize("name", SPLIT)
def test_an_example_gives_one_devices_numbers(ranks, name):
    file, specs = ROOT / f"examples/{name}.py", ROOT / "examples/specs"
    alone = ranks({"mesh": {"a": 1}}, script, file, specs / "data_parallel.yaml")[0]
    count = 8 if SPLIT[name] == "everything" else 4
    split = ranks({"mesh": {"a": count}}, script, file, specs / f"{SPLIT[name]}.yaml")[0]
    assert len(alone) >= 8 and split == pytest.approx(alone, rel=1e-3, abs=2e-3)
    if name == "hessian":
        assert alone[-1] == pytest.approx(alone[-2], rel=0.02) and alone[-1] > max(0, alone[0])
    elif name == "grpo":
        assert alone[-1] > 2 * alone[0]
    else:
        assert name != "upcycle" or alone[1] == pytest.approx(alone[0], abs=1e-4)
        assert alone[-1] < 0.9 * alone[0]
    assert name != "dpo" or alone[0] == pytest.approx(math.log(2), abs=1e-4)
