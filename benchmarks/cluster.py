"""What one rank of a large job spends on a checkpoint's headers, and on a step's rows.

    python -m benchmarks.cluster

The other ranks are simulated: what they would send is made beforehand, and takes no time to come.
Each case has a process of its own, whose memory is the growth of its peak.
"""

import json
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch.distributed.checkpoint import HuggingFaceStorageReader

import fn_parallel as fp
from fn_parallel.data.loading import schedule
from fn_parallel.storage import shards

SAVERS, LEAVES = 256, 1600  # about the state of Qwen3-30B-A3B under ZeRO-3
RANKS, ROWS, SEQ_LEN = 1024, 8, 4096
SHUFFLED = 10**7
SHAPES = {f"params.layers.{i}.weight": [SAVERS, 1 + i % 8] for i in range(LEAVES)}

Work = Callable[[], object]


class Told(fp.Mesh):
    """Its peers have said what is in `said`."""

    said = "[]"

    def exchange(self, value: Any) -> list[Any]:
        return [value] if value is None else [value, *json.loads(self.said)]


def write(folder: Path) -> None:
    parts = {path: torch.zeros(1, size) for path, (_, size) in SHAPES.items()}
    files = [folder / f"shard-{rank + 1:05}-00001.safetensors" for rank in range(SAVERS)]
    for rank, file in enumerate(files):
        where = {path: {"saved_offsets": [rank, 0]} for path in SHAPES}
        save_file(parts, file, {shards.WHERE: json.dumps(where)})
    index = shards.Index(files, SHAPES, fp.Mesh())
    said = [[index._header(i, 2)] for i in range(1, SAVERS)]
    (folder / "said.json").write_text(json.dumps(said))
    np.save(folder / "ids.npy", np.arange(RANKS * ROWS * SEQ_LEN, dtype=np.uint16) % 601)
    fp.data.read(folder / "ids.npy", SEQ_LEN, eos=0)


def their_headers(folder: Path) -> Work:
    return HuggingFaceStorageReader(str(folder)).read_metadata


def our_headers(folder: Path) -> Work:
    mesh = Told({"dp": SAVERS})
    mesh.said = (folder / "said.json").read_text()
    return lambda: shards.Index(sorted(folder.glob("shard-*")), SHAPES, mesh)


def all_rows(folder: Path, micro_batches: int | None = None) -> Work:
    spec, data = (
        fp.Spec(mesh={"dp": RANKS}, batch=["dp"]),
        fp.data.read(folder / "ids.npy", SEQ_LEN, eos=0),
    )
    mesh = fp.Mesh({"dp": RANKS})
    return fp.data.batches(
        data, spec, mesh, RANKS * ROWS, seed=0, micro_batches=micro_batches
    ).__next__


def own_rows(folder: Path) -> Work:
    return all_rows(folder, 2)


def shuffle(_: Path) -> Work:
    return schedule(SHUFFLED, 1, seed=0).__next__


def measure(case: Callable[[Path], Work], folder: Path) -> tuple[float, float]:
    torch.set_num_threads(1)
    work = case(folder)
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again
    before, start = _peak(), time.perf_counter()
    work()
    return time.perf_counter() - start, _peak() - before


def _peak() -> float:
    """In MiB."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def main() -> None:
    cases = {
        f"the headers of {SAVERS} shards, by DCP's reader": their_headers,
        "the same, shared among the ranks": our_headers,
        f"a step's rows for {RANKS} ranks": all_rows,
        "a rank's own": own_rows,
        f"shuffling {SHUFFLED:,} rows": shuffle,
    }
    print("| | seconds | MiB |\n| --- | ---: | ---: |")
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as name:
        os.environ["FN_PARALLEL_CACHE"] = f"{name}/cache"
        write(Path(name))
        with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
            for title, case in cases.items():
                seconds, memory = pool.submit(measure, case, Path(name)).result()
                print(f"| {title} | {seconds:.3f} | {memory:.0f} |", flush=True)


if __name__ == "__main__":
    main()
