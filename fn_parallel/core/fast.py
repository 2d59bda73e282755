"""When a fast path may stand in for its plain twin."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from fn_parallel import _torch
from fn_parallel.core import recording

# One graph for each kind of block and shape of micro-batch. Past the limit torch runs eagerly.
MAX_GRAPHS = 64


def transformed() -> bool:
    """Whether a `torch.func` transform is running. Fast paths have a first derivative only."""
    return _torch.transforms_active()


def levels(kind: str) -> set[int]:
    """The depths at which transforms of a kind are running: "Grad", "Jvp" or "Vmap"."""
    running = _torch.running_transforms() or []
    return {transform.level() for transform in running if transform.key().name == kind}


def tracking(x: Tensor) -> set[int]:
    """The depths of the transforms that record `x` for reverse mode; 0 is plain autograd."""
    found = set()
    while _torch.is_wrapped(x):
        found |= {_torch.level_of(x)} if x.requires_grad else set()
        x = _torch.unwrap(x)
    return found | {0} if x.requires_grad else found


def on_gpu(x: Tensor) -> bool:
    """In a plan, the meta device stands for a GPU."""
    return x.is_cuda or x.is_meta


def has_kernels(x: Tensor) -> bool:
    return on_gpu(x) and x.numel() > 0 and not transformed()


def applies(x: Tensor) -> bool:
    """Whether compiled blocks and 16-bit kernels serve this activation."""
    return x.dtype in (torch.bfloat16, torch.float16) and has_kernels(x)


@torch.compiler.assume_constant_result
def before_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) < (9, 0)


def lacks_fp8(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9)


def hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


@torch.compiler.assume_constant_result
def beats_cublas(device: torch.device) -> bool:
    """Whether our fused dense matmuls are the faster. They are tuned for Hopper alone."""
    return device.type != "cuda" or hopper(device)


def _can_compile() -> bool:
    """Torch runs a function eagerly under a transform or a dispatch mode, and ever after.

    Besides being slow, a rank that did so would round differently from its replicas.
    """
    if torch.compiler.is_compiling():
        return True
    return not transformed() and all(x.ignore_compile_internals() for x in _torch.dispatch_modes())


def compiled(fn: Callable[..., Any], dynamic: bool | None) -> Callable[..., Any]:
    """It chooses now, not at each call, so that a block is recomputed as it was computed."""
    return _compiled(fn, dynamic) if _can_compile() else recording.unwatched()(fn)


@lru_cache(maxsize=32)
def _compiled(fn: Callable[..., Any], dynamic: bool | None) -> Callable[..., Any]:
    limit = _torch.recompile_limit(MAX_GRAPHS)
    return recording.unwatched()(limit(torch.compile(fn, dynamic=dynamic)))


def refuse_second_order() -> None:
    """For the backward of a fast path, whose result autograd would take for a constant."""
    if torch.is_grad_enabled():
        raise RuntimeError("create_graph=True is not supported here: use torch.func transforms.")


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type of masters, sums and statistics when computing in `dtype`."""
    return torch.promote_types(dtype, torch.float32)
