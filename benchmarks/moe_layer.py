"""Time one layer of routed experts, forward and backward, beside transformers'.

    python -m benchmarks.moe_layer
    python -m benchmarks.moe_layer --liger    # Liger's too, which compiles for some minutes

All get the same bfloat16 inputs and routing, and the run fails if their results differ. Peak memory
is what a pass allocates, weight gradients included.
"""

import argparse
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

import fn_parallel as fp
from fn_parallel.core.sums import GradientSum, WithSink

Pass = Callable[[], Sequence[Tensor]]
RESULTS = "y", "dx", "dweights", "dgate", "dup", "ddown"


class Shape(NamedTuple):
    T: int
    D: int
    F: int
    E: int
    K: int


SHAPES = {
    "Qwen3-30B-A3B": Shape(T=65_536, D=2048, F=768, E=128, K=8),
    # Top-8 of 256 leaves a token two of this rank's 64 experts on average. Here every token has
    # exactly two, because Liger cannot skip a pair whose expert is elsewhere.
    "DeepSeek-V3, 64 of 256 experts": Shape(T=65_536, D=7168, F=2048, E=64, K=2),
}
# The spread of a bias for each expert, added to the router's standard normal logits.
SKEWS = {"even": 0.0, "skewed": 0.5}


class Inputs(NamedTuple):
    dy_TD: Tensor
    x_TD: Tensor
    experts_TK: Tensor
    weights_TK: Tensor
    gate_EFD: Tensor
    up_EFD: Tensor
    down_EDF: Tensor


def draw(shape: Shape, skew: float) -> Inputs:
    T, D, F, E, K = shape
    torch.manual_seed(0)
    normal = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    logits_TK, experts_TK = (normal(T, E).float() + skew * normal(E)).topk(K)
    matrices = (normal(size).mul_(0.02) for size in [(E, F, D), (E, F, D), (E, D, F)])
    return Inputs(
        normal(T, D), normal(T, D), experts_TK, logits_TK.softmax(1).bfloat16(), *matrices
    )


def ours(inputs: Inputs) -> Pass:
    """The public op, on weights as `value_and_grad` hands them over for one micro-batch."""
    dy_TD, x_TD, experts_TK, weights_TK, *matrices = inputs
    (E, F, D), mesh = inputs.gate_EFD.shape, fp.Mesh({"dp": 1}, device=x_TD.device)
    e, f = fp.Dim("experts", E), fp.Dim("expert_mlp", F)
    described = [fp.Param((e, f, D), 0.0), fp.Param((e, f, D), 0.0), fp.Param((e, D, f), 0.0)]
    layouts = fp.Spec(mesh={"dp": 1}).resolve(described, mesh, x_TD.dtype)
    sums = [GradientSum(tuple(w.shape), w.dtype, fp.Mesh(device=w.device)) for w in matrices]
    gate, up, down = (
        fp.Sharded(WithSink(w.detach().requires_grad_(), total.sink), layout)
        for w, layout, total in zip(matrices, layouts, sums, strict=True)
    )
    x_TD, weights_TK = x_TD.detach().requires_grad_(), weights_TK.float().requires_grad_()
    leaves = x_TD, weights_TK, *(total.sink for total in sums)

    def run() -> Sequence[Tensor]:
        y_TD = fp.ops.routed_experts(x_TD, experts_TK, weights_TK, gate, up, down, mesh.axes())
        dx_TD, dweights_TK, *_ = torch.autograd.grad(y_TD, leaves, dy_TD)
        return y_TD.detach(), dx_TD, dweights_TK, *(total.take() for total in sums)

    return run


def peer(module_class: Any, inputs: Inputs, *, compiled: bool) -> Pass:
    from transformers import Qwen3MoeConfig

    E, F, D = inputs.gate_EFD.shape
    config: dict[str, Any] = {"num_experts": E, "moe_intermediate_size": F, "hidden_size": D}
    config["experts_implementation"] = "grouped_mm"
    with torch.device("meta"):
        module = module_class(Qwen3MoeConfig(**config))
    module.gate_up_proj = torch.nn.Parameter(torch.cat([inputs.gate_EFD, inputs.up_EFD], 1))
    module.down_proj = torch.nn.Parameter(inputs.down_EDF)
    if compiled:
        module.compile(fullgraph=True, dynamic=False)
    x_TD, weights_TK = (x.detach().requires_grad_() for x in (inputs.x_TD, inputs.weights_TK))
    leaves = x_TD, weights_TK, module.gate_up_proj, module.down_proj

    def run() -> Sequence[Tensor]:
        y_TD = module(x_TD, inputs.experts_TK, weights_TK)
        dx_TD, dweights_TK, dgate_up, ddown = torch.autograd.grad(y_TD, leaves, inputs.dy_TD)
        return y_TD.detach(), dx_TD, dweights_TK, *dgate_up.chunk(2, 1), ddown

    return run


def transformers(inputs: Inputs) -> Pass:
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    return peer(Qwen3MoeExperts, inputs, compiled=True)


def liger(inputs: Inputs) -> Pass:
    from liger_kernel.transformers.swiglu import LigerExperts

    return peer(LigerExperts, inputs, compiled=False)


def shorten_liger_tuning() -> None:
    """Liger still tries all its 200 candidate kernels for each shape, but three times each."""
    from liger_kernel.ops import fused_moe_kernels

    for kernel in vars(fused_moe_kernels).values():
        if isinstance(kernel, triton.runtime.Autotuner):
            kernel.do_bench = lambda run, quantiles: [milliseconds(run, warmups=0, repeats=3)]


def milliseconds(run: Callable[[], object], warmups: int = 5, repeats: int = 15) -> float:
    """The median over passes run back to back, which hold the card at its power limit."""
    for _ in range(warmups):
        run()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    events[0].record()
    for event in events[1:]:
        run()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(a.elapsed_time(b) for a, b in pairwise(events))


def peak_gib(run: Pass) -> float:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return (torch.cuda.max_memory_allocated() - before) / 2**30


def difference(results: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest relative difference. Exits if bfloat16's rounding cannot explain it."""
    worst = 0.0
    for name, a, b in zip(RESULTS, results, expected, strict=True):
        relative = float((a.float() - b).norm() / b.float().norm())
        if not relative < 0.03:
            raise SystemExit(f"{name} differs from ours by {relative:.1%}: the work is not equal")
        worst = max(worst, relative)
    return worst


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--liger", action="store_true")
    contenders = {"fn-parallel": ours, "transformers, compiled": transformers}
    if parser.parse_args().liger:
        shorten_liger_tuning()
        contenders["Liger"] = liger
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| layer | routing (max/mean load) | experts | ms | TFLOP/s | peak GiB | differs by |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    for layer, shape in SHAPES.items():
        flops = 18 * shape.T * shape.K * shape.D * shape.F
        for routing, skew in SKEWS.items():
            inputs = draw(shape, skew)
            load = inputs.experts_TK.flatten().bincount(minlength=shape.E).float()
            expected = ours(inputs)()
            for name, build in contenders.items():
                run = build(inputs)
                differs = difference(run(), expected)
                ms = milliseconds(run)
                print(
                    f"| {layer} | {routing} ({load.max() / load.mean():.1f}) | {name} | {ms:.1f} "
                    f"| {flops / ms / 1e9:.0f} | {peak_gib(run):.1f} | {differs:.1%} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
