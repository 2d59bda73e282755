"""A step's time and peak memory under recomputation, offload and sharding, beside `plan`'s peak.

    python -m benchmarks.memory [CASE ...]

Without a GPU it only predicts. "large" needs 110 GiB on the host.
"""

import argparse
import gc
import math
import statistics
import time
from dataclasses import replace

import torch

from benchmarks import ours
from benchmarks.workloads import WORKLOADS, Workload
from fn_parallel import tools
from fn_parallel.core.room import FIRST

WARM_UP_STEPS, TIMED_STEPS = 2, 3
MOE, DENSE = WORKLOADS["moe"], WORKLOADS["dense"]
CASES = {
    "moe": MOE,
    "moe-selective": replace(MOE, spec={"remat": "selective"}),
    "moe-full": replace(MOE, spec={"remat": "full"}),
    "dense": DENSE,
    "dense-selective": replace(DENSE, spec={"remat": "selective"}),
    "dense-full": replace(DENSE, spec={"remat": "full"}),
    "dense-optimizer": replace(DENSE, spec={"offload": "optimizer"}),
    "dense-all": replace(DENSE, spec={"offload": "all"}),
    "rank-moe": WORKLOADS["rank-moe"],
    "large": replace(MOE.with_layers(12), rows=16, spec={"remat": "full", "offload": "all"}),
}


def predicted(workload: Workload, expert_room: float | None = None) -> int:
    job, shape = (
        ours.job_of(workload, workload.rows),
        (workload.batch * workload.ranks, workload.seq_len),
    )
    planned = tools.plan(job, ours.spec_of(workload), shape, expert_room=expert_room or FIRST)
    return planned.ranks[0].peak


def measured(workload: Workload) -> tuple[float, int, float | None]:
    """The median step's seconds, the peak of allocated bytes, and any room for split experts."""
    step, seconds = ours.build(workload, workload.rows), list[float]()
    size = WARM_UP_STEPS + TIMED_STEPS, workload.batch * workload.ranks, workload.seq_len + 1
    for tokens in torch.randint(
        workload.config["vocab_size"], size, generator=torch.manual_seed(1)
    ):
        if len(seconds) == 1:  # a replay allocates nothing, so its recording counts
            torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        loss, norm = step(tokens)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
        if not math.isfinite(loss + norm):
            raise SystemExit(f"the loss is {loss} and the norm {norm}.")
    peak, room = torch.cuda.max_memory_allocated(), vars(step)["expert_room"]
    return statistics.median(seconds[WARM_UP_STEPS:]), peak, room


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}")
    names = parser.parse_args().cases or list(CASES)
    if unknown := set(names) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    print("| case | predicted GiB | peak GiB | ms | tokens/s a rank |\n| --- |", "---: | " * 4)
    for name in names:
        workload, cells, room = CASES[name], " | | ", None
        if torch.cuda.is_available():
            seconds, peak, room = measured(workload)
            cells = f"{peak / 2**30:.1f} | {1e3 * seconds:.0f} | {workload.tokens / seconds:,.0f}"
            gc.collect()
            torch.cuda.empty_cache()
        print(f"| {name} | {predicted(workload, room) / 2**30:.1f} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
