"""Trace one step on NCCL, and show how much computing ran under each kind of collective.

    torchrun --nproc-per-node 2 -m benchmarks.overlap [TRACE.json]

The ranks may share one GPU. That shows what overlaps what, but nothing about a link's speed.
"""

import sys

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

import fn_parallel as fp
from benchmarks.ranks import share_gpus
from benchmarks.workloads import WORKLOADS
from fn_parallel import models

CONFIG = WORKLOADS["moe"].config | {"num_experts": 16, "num_hidden_layers": 3, "vocab_size": 4096}
SPEC = {"mesh": {"ep": "auto"}, "batch": "ep", "split": {"experts": "ep"}, "zero": {"stage": 3}}
KINDS = {
    "AllGather": "ZeRO-3 gathers",
    "ReduceScatter": "gradient reductions",
    "SendRecv": "the experts' all-to-all",
}
MATMULS = ("nvjet", "gemm", "_matmul", "_gate_and_up", "_weight_gradient", "_exponentials", "sdpa")


def main() -> None:
    share_gpus()
    spec, model = fp.Spec.from_dict(SPEC), models.from_config(CONFIG)
    with fp.Mesh.open(spec.mesh) as mesh:
        params = model.load(spec, mesh)
        ids = torch.randint(4096, (mesh.size, 2048), generator=torch.Generator().manual_seed(0))
        batch, gradient = fp.data.batch(ids, spec, mesh), fp.value_and_grad(model.loss)
        gradient(params, batch)
        torch.cuda.synchronize()
        with profile(activities=[ProfilerActivity.CUDA]) as trace:
            gradient(params, batch)
            torch.cuda.synchronize()
    if mesh.rank == 0:
        kernels = [event for event in trace.events() if event.device_type == DeviceType.CUDA]
        report([(k.name, k.time_range.start, k.time_range.end) for k in kernels])
        for path in sys.argv[1:]:
            trace.export_chrome_trace(path)


def report(kernels: list[tuple[str, float, float]]) -> None:
    matmuls = [kernel for kernel in kernels if any(word in kernel[0] for word in MATMULS)]
    print("| collective | kernels | with a matmul running beside them |\n| --- | ---: | ---: |")
    for kind, label in KINDS.items():
        spans = [(a, b) for name, a, b in kernels if name.startswith("ncclDev") and kind in name]
        covered = sum(any(a < end and start < b for _, start, end in matmuls) for a, b in spans)
        print(f"| {label} | {len(spans)} | {covered} |")


if __name__ == "__main__":
    main()
