"""What saving and reading data take from training on a GPU.

    python -m benchmarks.stalls [--layers 4]

The model is the `dense` workload's, and its rows are packed from documents of random lengths.
A save's stall is what it adds to the step after it. All timed steps are on the same rows.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

import fn_parallel as fp
from benchmarks.ours import ALONE
from benchmarks.workloads import WORKLOADS
from fn_parallel import models, optim, tools
from fn_parallel.storage import checkpoint

SAVES = 3


def timed(action: Callable[[], Any], into: list[float]) -> Any:
    torch.cuda.synchronize()
    start, result = time.perf_counter(), action()
    torch.cuda.synchronize()
    into.append(1e3 * (time.perf_counter() - start))
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4)
    work = WORKLOADS["dense"].with_layers(parser.parse_args().layers)
    job = tools.Job(models.from_config(work.config), optim.adamw(1e-4), "bf16", 2)
    step = fp.jit(lambda state, batch: job.step(state, batch)[0])
    names = "a step", "reading its rows", "a plain copy", "a save and a step", "a later step"
    steps, reads, copies, saves, during = ms = [list[float]() for _ in names]
    with fp.Mesh.open(ALONE.mesh) as mesh, tempfile.TemporaryDirectory() as folder:
        rng = np.random.default_rng(0)
        ids = rng.integers(1, work.config["vocab_size"], 2**24, np.int32)
        np.save(file := Path(folder, "ids.npy"), ids * (rng.random(len(ids)) > 1 / 2000))
        rows = fp.data.read(file, work.seq_len, eos=0)
        batches = fp.data.batches(rows, ALONE, mesh, work.batch, seed=0)
        state = job.start(ALONE, mesh)
        checkpoint.reserve(state)  # as `train` does

        def train() -> None:
            nonlocal state
            state = step(state, batch)

        def save_and_train() -> checkpoint.Saving:
            saving = fp.save(state, f"{folder}/{state.step}", background=True)
            train()
            return saving

        for _ in range(20):
            batch = timed(lambda: next(batches), reads)
        for i in range(12):
            timed(train, steps if i > 2 else [])
        for _ in range(SAVES):
            saving = timed(save_and_train, saves)
            while not saving.done():
                timed(train, during)
        held = [x.local for x in fp.leaves(state).values() if isinstance(x, fp.Sharded)]
        pinned = [torch.empty(x.shape, pin_memory=True) for x in held]
        for _ in range(3):
            timed(lambda: torch._foreach_copy_(pinned, held, non_blocking=True), copies)
    print(f"The state is {sum(x.nbytes for x in held) / 2**30:.1f} GiB.")
    print("| | times | median ms | most ms |\n| --- | ---: | ---: | ---: |")
    for name, each in zip(names, ms, strict=True):
        print(f"| {name} | {len(each)} | {statistics.median(each):.1f} | {max(each):.1f} |")
    print(f"A save's stall: {statistics.median(saves) - statistics.median(steps):.1f} ms.")


if __name__ == "__main__":
    main()
