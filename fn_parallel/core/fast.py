"""When a fast path may stand in for its plain twin."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._C import _functorch

# One graph for each kind of block and shape of micro-batch. Past the limit torch runs eagerly.
MAX_GRAPHS = 64


def transformed() -> bool:
    """Whether a `torch.func` transform is running. Fast paths have a first derivative only."""
    return torch._C._are_functorch_transforms_active()


def levels(kind: str) -> set[int]:
    """The depths at which transforms of a kind are running: "Grad", "Jvp" or "Vmap"."""
    running = _functorch.get_interpreter_stack() or []
    return {transform.level() for transform in running if transform.key().name == kind}


def tracking(x: Tensor) -> set[int]:
    """The depths of the transforms that record `x` for reverse mode; 0 is plain autograd."""
    found = set()
    while _functorch.is_functorch_wrapped_tensor(x):
        found |= {_functorch.maybe_get_level(x)} if x.requires_grad else set()
        x = _functorch.get_unwrapped(x)
    return found | {0} if x.requires_grad else found


def peek(x: Tensor) -> np.ndarray:
    """The values of a tensor on the host, to check them. Under `vmap`, those of all examples."""
    while _functorch.is_functorch_wrapped_tensor(x):
        x = _functorch.get_unwrapped(x)
    with torch._C._DisableFuncTorch():
        return x.numpy()


def on_gpu(x: Tensor) -> bool:
    return x.is_cuda


def has_kernels(x: Tensor) -> bool:
    return on_gpu(x) and x.numel() > 0 and not transformed()


def applies(x: Tensor) -> bool:
    """Whether compiled blocks and 16-bit kernels serve this activation."""
    return x.dtype in (torch.bfloat16, torch.float16) and has_kernels(x)


@torch.compiler.assume_constant_result
def before_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) < (9, 0)


def hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


@torch.compiler.assume_constant_result
def beats_cublas(device: torch.device) -> bool:
    """Whether our fused dense matmuls are the faster. They are tuned for Hopper alone."""
    return device.type != "cuda" or hopper(device)


@lru_cache(maxsize=32)
def compiled(fn: Callable[..., Any], dynamic: bool | None) -> Callable[..., Any]:
    limit = torch._dynamo.config.patch(recompile_limit=MAX_GRAPHS)
    return limit(torch.compile(fn, dynamic=dynamic))


def refuse_second_order() -> None:
    """For the backward of a fast path, whose result autograd would take for a constant."""
    if torch.is_grad_enabled():
        raise RuntimeError("create_graph=True is not supported here: use torch.func transforms.")


def wide(dtype: torch.dtype) -> torch.dtype:
    """The type of masters, sums and statistics when computing in `dtype`."""
    return torch.promote_types(dtype, torch.float32)


def to_device(x: Tensor, device: torch.device) -> Tensor:
    """Copy without making the host wait for the GPU."""
    if device.type == "cuda" and not x.is_cuda and not transformed():
        x = _pinned(x) if x.dtype in (torch.int64, torch.bool) else x.contiguous().pin_memory()
    return x.to(device, non_blocking=device.type == "cuda")


@torch.compiler.disable
def _pinned(ids: Tensor) -> Tensor:
    """Copied by one thread. torch would use every core, and wait some ms for any that is busy."""
    pinned = torch.empty(ids.shape, dtype=ids.dtype, pin_memory=True)
    pinned.numpy()[...] = ids.numpy()
    return pinned
