"""The weights, precision, optimizer and loop that the peers share.

In bf16 this is faster than either peer's own mixed precision, so their times are not those
of their defaults.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import fn_parallel as fp
from benchmarks.configs import INIT_STD
from benchmarks.workloads import (
    BETAS,
    CLIP_NORM,
    EPS,
    LEARNING_RATE,
    WEIGHT_DECAY,
    Step,
    Workload,
)
from fn_parallel import models

# (inputs, labels), each [rows, seq_len] -> this micro-batch's share of the step's mean loss
Loss = Callable[[Tensor, Tensor], Tensor]
# Applies the gradients, clears them and returns their norm before clipping.
Update = Callable[[], Tensor]


@torch.no_grad()
def set_weights(model: nn.Module, embedding: Tensor, workload: Workload) -> None:
    """Draw the workload's matrices in its precision, and refuse a model of another size."""
    count = sum(p.numel() for p in model.parameters() if p.ndim > 1)
    described = fp.leaves(models.from_config(workload.config).params).values()
    ours = [[dim.size * dim.unit for dim in param.dims] for param in described]
    if count != (expected := sum(math.prod(shape) for shape in ours if len(shape) > 1)):
        raise ValueError(f"the peer built {count:,} weights, not {expected:,}")
    for name, p in model.named_parameters():
        if p.ndim > 1 and "bias" not in name:  # the others have their family's usual start
            p.normal_(std=workload.embedding_std if p is embedding else INIT_STD)
        if workload.precision != "fp32":
            p.data = p.data.bfloat16()  # parameters alone: RoPE's buffers must stay wide


def make_step(model: nn.Module, loss: Loss, workload: Workload, rows: int) -> Step:
    params: list[Tensor] = [p for p in model.parameters() if p.requires_grad]
    update = _mixed_update(params) if workload.precision != "fp32" else _adamw(params, fused=None)
    on_gpu = workload.device == "cuda"

    def step(tokens: Tensor) -> tuple[Tensor, Tensor]:
        mean = torch.zeros((), device=workload.device)
        # cuDNN's attention saves the peers 40 to 80 ms a step over flash on an H100.
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION) if on_gpu else nullcontext():
            for micro in tokens.to(workload.device, non_blocking=True).split(rows):
                share = loss(micro[:, :-1].clone(), micro[:, 1:].clone())
                share.backward()
                mean += share.detach()
        return mean, update()

    return step


def _adamw(params: list[Tensor], fused: bool | None) -> Update:
    optimizer = torch.optim.AdamW(params, LEARNING_RATE, BETAS, EPS, WEIGHT_DECAY, fused=fused)

    def update() -> Tensor:
        norm = nn.utils.clip_grad_norm_(params, CLIP_NORM, foreach=fused)
        optimizer.step()
        optimizer.zero_grad()
        return norm

    return update


def _mixed_update(params: list[Tensor]) -> Update:
    """Fused AdamW on fp32 masters of bf16 parameters, with gradients summed in fp32."""
    masters = {p: p.detach().float() for p in params}
    update_masters = _adamw(list(masters.values()), fused=True)
    # Eager kernels that mix dtypes do not vectorise; compiled ones run at the memory's speed.
    add = _for_any_shape(lambda target, source: target.add_(source))
    cast = _for_any_shape(lambda target, source: target.copy_(source))

    # The first call fixes a kernel's launch configuration, which should suit the largest weight.
    largest = max(params, key=Tensor.numel)
    add(masters[largest].clone(), largest)
    cast(masters[largest], largest)
    cast(largest, masters[largest])

    def move_gradient(p: Tensor) -> None:
        master, gradient = masters[p], p.grad
        assert gradient is not None
        if master.grad is None:
            master.grad = torch.empty_like(master)
            cast(master.grad, gradient)
        else:
            add(master.grad, gradient)
        p.grad = None

    summed_by_peer = [p for p in params if p.grad_dtype == torch.float32]
    for p in params:
        if p.grad_dtype != torch.float32:
            p.register_post_accumulate_grad_hook(move_gradient)

    def update() -> Tensor:
        for p in summed_by_peer:
            masters[p].grad, p.grad = p.grad, None
        norm = update_masters()
        for p in params:
            cast(p, masters[p])
        return norm

    return update


def _for_any_shape(write: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], None]:
    """Compile an elementwise write once for weights of all shapes."""
    compiled = torch.compile(write)

    @torch.no_grad()
    def run(target: Tensor, source: Tensor) -> None:
        # A static width of 32 tells Inductor that wide loads are safe at any dynamic height.
        views = [x.view(-1, 32).detach() for x in (target, source)]
        for view in views:
            torch._dynamo.maybe_mark_dynamic(view, 0)
        compiled(*views)

    return run
