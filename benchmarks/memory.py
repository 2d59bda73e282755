"""A step's time and peak memory under recomputation, offload and sharding, beside `plan`'s peak.

    python -m benchmarks.memory [CASE ...]

Without a GPU it only predicts. "large" needs 110 GiB on the host.
"""

import argparse
import gc
import math
import os
import statistics
import time
from dataclasses import replace
from typing import Any, NamedTuple

import torch

import fn_parallel as fp
from benchmarks import ours
from benchmarks.ranks import LoneMesh
from benchmarks.workloads import CLIP_NORM, WORKLOADS, Workload
from fn_parallel import models, optim, tools

WARM_UP_STEPS, TIMED_STEPS = 2, 3
MOE, DENSE = WORKLOADS["moe"], WORKLOADS["dense"]
QWEN3 = replace(MOE, config=MOE.config | {"vocab_size": 151_936}, batch=64).with_layers(48)
EIGHT = {"mesh": {"ep": 8}, "batch": "ep", "split": {"experts": "ep"}, "zero": {"stage": 3}}


class Case(NamedTuple):
    workload: Workload
    rows: int  # in a micro-batch, over all ranks
    spec: dict[str, Any]


CASES = {
    "moe": Case(MOE, MOE.rows, {}),
    "moe-selective": Case(MOE, MOE.rows, {"remat": "selective"}),
    "moe-full": Case(MOE, MOE.rows, {"remat": "full"}),
    "dense": Case(DENSE, DENSE.rows, {}),
    "dense-selective": Case(DENSE, DENSE.rows, {"remat": "selective"}),
    "dense-full": Case(DENSE, DENSE.rows, {"remat": "full"}),
    "dense-optimizer": Case(DENSE, DENSE.rows, {"offload": "optimizer"}),
    "dense-all": Case(DENSE, DENSE.rows, {"offload": "all"}),
    "qwen3": Case(QWEN3, 32, EIGHT | {"remat": "full"}),
    "large": Case(MOE.with_layers(12), MOE.batch, {"remat": "full", "offload": "all"}),
}


def predicted(workload: Workload, rows: int, spec: fp.Spec) -> int:
    tx = optim.chain(optim.clip_by_global_norm(CLIP_NORM), optim.adamw(1e-3))
    job = tools.Job(models.from_config(workload.config), tx, "bf16", workload.batch // rows)
    return tools.plan(job, spec, (workload.batch, workload.seq_len)).ranks[0].peak


def measured(workload: Workload, rows: int, spec: fp.Spec) -> tuple[float, int]:
    """The median step's seconds, and the peak of allocated bytes."""
    shape: Any = spec.mesh
    step = ours.build_on(workload, rows, spec, LoneMesh(shape, 0, torch.device("cuda", 0)))
    size, seconds = (WARM_UP_STEPS + TIMED_STEPS, workload.batch, workload.seq_len + 1), []
    for tokens in torch.randint(
        workload.config["vocab_size"], size, generator=torch.manual_seed(1)
    ):
        torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        loss, norm = step(tokens)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
        if not math.isfinite(loss + norm):
            raise SystemExit(f"the loss is {loss} and the norm {norm}.")
    return statistics.median(seconds[WARM_UP_STEPS:]), torch.cuda.max_memory_allocated()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}")
    names = parser.parse_args().cases or list(CASES)
    if unknown := set(names) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    # Split experts allocate other sizes in every layer, which would fragment a full card.
    os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    print("| case | predicted GiB | peak GiB | ms | tokens/s a rank |\n| --- |", "---: | " * 4)
    for name in names:
        workload, rows, keys = CASES[name]
        spec, cells = fp.Spec.from_dict({"mesh": {"dp": 1}} | keys), " | | "
        if torch.cuda.is_available():
            seconds, peak = measured(workload, rows, spec)
            rate = workload.tokens / spec.min_ranks / seconds
            cells = f"{peak / 2**30:.1f} | {1e3 * seconds:.0f} | {rate:,.0f}"
            gc.collect()
            torch.cuda.empty_cache()
        print(f"| {name} | {predicted(workload, rows, spec) / 2**30:.1f} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
