"""The types that a model's leaves are computed in, kept in and exported in."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import fn_parallel as fp
from fn_parallel import InputError, Layout, Mesh
from fn_parallel.core import fast
from fn_parallel.core.trees import Tree, hidden_matrices, with_leaves
from fn_parallel.storage.hub import fp8_block

PRECISIONS = {
    "fp64": torch.float64,
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp8": torch.bfloat16,  # but for the blocks' matmuls
}
DTYPE_KEYS = "torch_dtype", "dtype"


def default_precision(mesh: Mesh) -> Any:
    return "bf16" if mesh.device.type == "cuda" else "fp32"


def in_fp8(layouts: Tree, mesh: Mesh) -> Tree:
    """The blocks' matrices, but routers. Adapters are too thin to gain."""
    if fast.lacks_fp8(mesh.device):
        raise InputError("this GPU has no fp8, which came with Ada and Hopper. Use bf16.")
    named = fp.leaves(layouts)
    paths = hidden_matrices({path: x.dims for path, x in named.items() if not x.buffer})
    paths = {path for path in paths if not re.search(r"router|\.gate\.|lora_", path)}
    if not paths:
        raise InputError("fp8 is for the matrices of blocks, and this model has none. Use bf16.")
    return with_leaves(layouts, {path: replace(named[path], fp8=True) for path in paths})


def stored_dtypes(params: Tree, config: Mapping[str, Any], mesh: Mesh) -> dict[str, torch.dtype]:
    """Of the frozen leaves that are read. A plan reads nothing."""
    named = fp.leaves(params).items()
    stored = {path: x.stored for path, x in named if x.stored and x.frozen and not x.buffer}
    if mesh.device.type == "meta":  # only float32 holds an fp8 weight times its scale
        is_fp8 = fp8_block(config.get("quantization_config") or {})
        dims = {path: x.dims for path, x in named if is_fp8 and path in stored}
        return dict.fromkeys(hidden_matrices(dims), torch.float32)
    found = {ask: ask(mesh) for ask in dict.fromkeys(x.dtypes for x in stored.values()) if ask}
    return {
        path: found[x.dtypes].get(x.path, torch.float32) for path, x in stored.items() if x.dtypes
    }


def with_frozen_dtypes(
    layouts: dict[str, Layout], stored: Mapping[str, torch.dtype], config: Mapping[str, Any]
) -> dict[str, Layout]:
    """A frozen leaf keeps the type that it is stored in, or else has the config's."""
    usual = config_dtype(config)
    frozen = {path: x for path, x in layouts.items() if not (x.trainable or x.buffer)}
    return layouts | {p: replace(x, kept_as=stored.get(p, usual)) for p, x in frozen.items()}


def config_dtype(config: Mapping[str, Any]) -> torch.dtype | None:
    configs = config, config.get("text_config") or {}
    name = next((x[key] for x in configs for key in DTYPE_KEYS if x.get(key)), None)
    return {str(known): known for known in PRECISIONS.values()}.get(f"torch.{name}")


def with_dtype(config: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    config = config | dict.fromkeys(DTYPE_KEYS, str(dtype).removeprefix("torch."))
    text = config.get("text_config")
    return config | {"text_config": with_dtype(text, dtype)} if isinstance(text, dict) else config


def narrowed(path: str, x: Tensor, dtype: torch.dtype) -> Tensor:
    if x.numel() and math.inf > max(-x.min(), x.max()) > torch.finfo(dtype).max:
        raise InputError(f"{path} has a value that {dtype} cannot hold. Export in a wider type.")
    return x.to(dtype)
