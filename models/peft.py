"""LoRA's matrices as an adapter for peft, on the modules that transformers 5 has."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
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
        if not path.startswith("layers.") or path.endswith(("_conv", "_bias")):
            raise InputError(f"peft cannot adapt {path} as it was trained. Export it merged.")
        name = _in_module(family, place := family.place(path)).removesuffix(".weight")
        if name.endswith(".experts"):
            found[path] = fused(name, path.rpartition(".")[2])
        else:
            found[path] = place._replace(name=name)
    return found


def _in_module(family: Family, place: Place) -> str:
    name = family.module_prefix() + place.name.removeprefix(family.text_prefix())
    return name.replace(".block_sparse_moe.", ".mlp.")


def whole_names(family: Family, paths: Sequence[str]) -> dict[str, str]:
    """See `Model._module_names`."""
    found = {"lm_head.weight": "head" if "head" in paths else "embed"}
    for path in (path for path in paths if path != "head"):
        place = family.place(path)
        if (
            place.parts == 1
            and ".experts" not in place.name
            and not (place.transposed and "_bias" not in path)
        ):
            found[_in_module(family, place)] = path
    return found


def to_save(
    names: Mapping[str, str], full: Collection[str], targets: Collection[str]
) -> dict[str, str]:
    """Of `names`, all the tensors of the modules that have a leaf that is trained in full."""
    modules = {name.rpartition(".")[0] for name, path in names.items() if path in full}
    saved = {name: path for name, path in names.items() if name.rpartition(".")[0] in modules}
    inner = {x for x in modules if f"{x}.weight" in saved and not re.search(r"\.(gate|router)$", x)}
    for path in [*full, *saved.values()]:
        own = [name.rpartition(".")[0] for name in saved if saved[name] == path]
        if path in targets or not own or not inner.issuperset(own):
            raise InputError(f"peft cannot hold {path} as it was trained. Export it merged.")
    return saved


def write(
    folder: Path,
    where: Mapping[str, Place],
    pairs: Mapping[str, tuple[Tensor, Tensor]],
    sizes: Mapping[str, tuple[int, float]],
    full: Mapping[str, Tensor],
    sparse: bool,
    origin: Mapping[str, str | None],
) -> None:
    """Matrices that transformers keeps as one get one adapter, of the sum of their ranks.

    `sizes` has each one's rank and alpha, and `full` the tensors of whole modules. `sparse` says
    that the model has experts, and `origin` where its weights are.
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
    tensors |= {f"base_model.model.{name}": x for name, x in full.items()}
    rank, alpha = next(iter(sizes.values()))
    together = {
        name: [sizes[path] for path in pairs if where[path].name == name] for name in joined
    }
    # In an MoE, peft before 0.22 takes an MLP's modules for the experts, and skips them. A router
    # is no linear module. So these are named by their weights.
    pattern = r"\.((gate|up|down)_proj|gate|router)$"
    bare = [name for name in joined if sparse and re.search(pattern, name) and name not in experts]
    summed = {
        re.escape(name) + r"(\.weight)?" * (name in bare): [sum(x) for x in zip(*some, strict=True)]
        for name, some in together.items()
    }
    others = {name: x for name, x in summed.items() if x != [rank, alpha]}
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        **origin,
        "r": rank,
        "lora_alpha": alpha,
        "target_modules": [name for name in joined if name not in experts + bare],
        "target_parameters": experts + [f"{name}.weight" for name in bare] or None,
        "rank_pattern": {name: x[0] for name, x in others.items()},
        "alpha_pattern": {name: x[1] for name, x in others.items()},
        "modules_to_save": sorted({name.rpartition(".")[0] for name in full}) or None,
        "fan_in_fan_out": any(x.transposed and x.name not in experts for x in where.values()),
    }
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2))
    hub.write_tensors(tensors, folder / "adapter_model.safetensors")
