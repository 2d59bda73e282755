"""The process that times one case. `benchmarks.step` starts it, and tells it when to begin."""

import importlib
import json
import statistics
import sys
import time
from dataclasses import asdict
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity

import fn_parallel as fp
from benchmarks import ours
from benchmarks.results import OUT_OF_MEMORY, Case, Timing
from benchmarks.workloads import TRAINERS, Step, Workload

WARM_UP_STEPS = 2  # the first compiles, and the second records
KERNELS_LISTED = 40


def load(case: Case) -> ModuleType:
    """What every trainer may do off the clock: imports, and starting idle compile workers."""
    if case.workload.device == "cuda":
        if not torch.cuda.is_available():
            sys.exit(f'"{case.name}" needs a CUDA GPU. Without one, try --workloads cpu.')
        _start_compiler()
    return importlib.import_module(TRAINERS[case.trainer])


def measure(trainer: ModuleType, case: Case, profile: bool) -> Timing:
    workload = case.workload
    on_gpu = workload.device == "cuda"
    generator = torch.Generator().manual_seed(1)  # the same tokens for all, apart from the weights
    shape = (WARM_UP_STEPS + workload.steps, workload.batch * workload.ranks, workload.seq_len + 1)
    batches = torch.randint(workload.config["vocab_size"], shape, generator=generator)
    torch.manual_seed(0)

    def now() -> float:
        if on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    torch.zeros((), device=workload.device)  # making the CUDA context is no trainer's cost
    start = now()
    step: Step = trainer.build(workload, case.rows)
    build_s = now() - start
    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    loss, norm = map(float, step(batches[0]))
    first_step_s, first_reserved = now() - start, torch.cuda.max_memory_reserved() / 2**30
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()  # a replay allocates nothing, so its recording counts
    ms = []
    for tokens in batches[1:]:
        start = now()
        step(tokens)
        ms.append(1e3 * (now() - start))

    second_ms, *ms = ms
    peak, reserved = torch.cuda.max_memory_allocated() / 2**30, torch.cuda.memory_reserved() / 2**30
    # Under simulated links, kernels that share the SMs take longer: their sum would tell nothing.
    kernels = _kernels(step, batches[0], on_gpu) if profile or not workload.links else []
    if profile:
        print(f"Slowest kernels of {case.model}, {case.trainer}, {case.rows} rows:")
        for each, count, name in kernels[:KERNELS_LISTED]:
            print(f"{each:8.2f} ms {count:6} x {name[:110]}")
    device = torch.cuda.get_device_name() if on_gpu else f"CPU, {torch.get_num_threads()} threads"
    room = getattr(step, "expert_room", None)
    planned = ours.planned_gib(workload, case.rows, room) if on_gpu and trainer is ours else None
    return Timing(
        machine=f"{device}, torch {torch.__version__}",
        ms=statistics.median(ms),
        fastest_ms=min(ms),
        slowest_ms=max(ms),
        peak_gib=peak if on_gpu else None,
        first_step_s=first_step_s,
        build_s=build_s,
        loss=loss,
        norm=norm,
        kernel_ms=sum(each for each, *_ in kernels) if not workload.links else None,
        second_step_s=second_ms / 1e3,
        reserved_gib=(first_reserved, reserved),
        tflop=_tflop(workload, case.rows),
        expert_room=room,
        planned_gib=planned,
    )


def _tflop(workload: Workload, rows: int) -> float:
    """Of a rank's step, as `fn-parallel train` counts them: only in a built-in family."""
    model, mesh = ours.job_of(workload, rows).model, fp.Mesh({"dp": 1}, 0, torch.device("meta"))
    flops = model._flops(model._blank(ours.ALONE, mesh, "bf16"))
    if flops is None:
        return 0.0
    return flops(torch.tensor(workload.positions(rows))) * (workload.batch // rows) / 1e12


def _start_compiler() -> None:
    import torch._inductor.compile_fx  # noqa: F401
    from torch._inductor.async_compile import AsyncCompile

    AsyncCompile.warm_pool()
    AsyncCompile.wait_pool_ready()


def _kernels(step: Step, tokens: Tensor, on_gpu: bool) -> list[tuple[float, int, str]]:
    """Of one more step, slowest first: the ms, the number of launches, and the name."""
    activity = ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU
    with torch.profiler.profile(activities=[activity]) as profiler:
        step(tokens)
        if on_gpu:
            torch.cuda.synchronize()
    kernels = [
        ((e.self_device_time_total if on_gpu else e.self_cpu_time_total) / 1e3, e.count, e.key)
        for e in profiler.key_averages()
    ]
    return sorted((k for k in kernels if k[0] > 0), reverse=True)


def _ran_out_of_memory(error: Exception) -> bool:
    # By message: Inductor wraps torch's exception, and cuBLAS and cuDNN raise their own.
    signs = ("out of memory", "alloc_failed", "allocation_failed")
    return any(sign in str(error).lower() for sign in signs)


def main(request: str) -> None:
    fields, profile, result_file = json.loads(request)
    case = Case(**fields)
    trainer = load(case)
    if not sys.stdin.readline():  # the run ended before this case's turn
        return
    try:
        result = json.dumps(asdict(measure(trainer, case, profile)))
    except Exception as error:
        if not _ran_out_of_memory(error):
            raise
        result = json.dumps(OUT_OF_MEMORY)
    Path(result_file).write_text(result)


if __name__ == "__main__":
    main(sys.argv[1])
