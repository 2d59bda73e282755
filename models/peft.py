"""LoRA's matrices as an adapter for peft, on the modules that transformers 5 has."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from fn_parallel import InputError
from fn_parallel.models.families.family import Family
from fn_parallel.models.hub_names import fused
from fn_parallel.models.places import Place
from fn_parallel.storage import hub


def places(family: Family, targets: Sequence[str]) -> dict[str, Place]:
    """Where transformers keeps each target: in a module's weight, or in the experts' tensors."""
    found = {}
    for path in targets:
        if not path.startswith("layers.") or path.endswith(("router", "_conv", "_bias")):
            raise InputError(f"peft cannot adapt {path} as it was trained. Export it merged.")
        place = family.place(path)
        name = family.module_prefix() + place.name.removeprefix(family.text_prefix())
        name = name.replace(".block_sparse_moe.", ".mlp.").removesuffix(".weight")
        if name.endswith(".experts"):
            found[path] = fused(name, path.rpartition(".")[2])
        else:
            found[path] = place._replace(name=name)
    return found


def write(
    folder: Path,
    where: Mapping[str, Place],
    pairs: Mapping[str, tuple[Tensor, Tensor]],
    rank: int,
    alpha: float,
    sparse: bool,
    origin: Mapping[str, str | None],
) -> None:
    """Matrices that transformers keeps as one get one adapter, of the sum of their ranks.

    `sparse` says that the model has experts, and `origin` where its weights are.
    """
    joined: dict[str, list[tuple[Tensor, Tensor]]] = {}
    for path, (a, b) in pairs.items():
        place, size = where[path], b.shape[-2]
        spread = b.new_zeros(*b.shape[:-2], size // place.runs * place.parts, b.shape[-1])
        joined.setdefault(place.name, []).append((a, spread.index_copy(-2, place.outputs(size), b)))
    tensors, experts = {}, [name for name in joined if joined[name][0][0].ndim == 3]
    for name, some in joined.items():
        a, b = torch.cat([a for a, _ in some], -2), torch.cat([b for _, b in some], -1)
        if name in experts:
            a, b = a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)
            name, _, tensor = name.rpartition(".")
            # peft wraps the module once for each tensor, the last outermost.
            name += ".base_layer" * (tensor != "down_proj" and f"{name}.down_proj" in joined)
        for letter, x in ("A", a), ("B", b):
            tensors[f"base_model.model.{name}.lora_{letter}.weight"] = x.contiguous()
    counts = {re.escape(name): len(some) for name, some in joined.items() if some[1:]}
    # In an MoE, peft before 0.22 takes any module of these names for the experts, and skips it.
    mlps = [name for name in joined if sparse and re.search(r"\.(gate|up|down)_proj$", name)]
    mlps = [name for name in mlps if name not in experts]
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        **origin,
        "r": rank,
        "lora_alpha": alpha,
        "target_modules": [name for name in joined if name not in experts + mlps],
        "target_parameters": experts + [f"{name}.weight" for name in mlps] or None,
        "rank_pattern": {name: count * rank for name, count in counts.items()},
        "alpha_pattern": {name: count * alpha for name, count in counts.items()},
        "fan_in_fan_out": any(x.transposed and x.name not in experts for x in where.values()),
    }
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2))
    hub.write_tensors(tensors, folder / "adapter_model.safetensors")
