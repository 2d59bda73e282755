"""A folder that peft wrote, as a model with LoRA that can be trained on."""

import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import msgspec
import torch
from torch import Tensor

import fn_parallel as fp
from fn_parallel import InputError, Mesh, Sharded
from fn_parallel.core.settings import Count, Positive, Text, blame, convert
from fn_parallel.core.trees import is_table
from fn_parallel.models import low_rank
from fn_parallel.models.families.towers import PREFIXES
from fn_parallel.models.initial import stored_in
from fn_parallel.models.low_rank import A, B
from fn_parallel.models.model import Model
from fn_parallel.models.places import Place
from fn_parallel.storage import hub

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
MERGE = "Merge it with peft first."
# These only say which tensors there are, or are idle unless another option is on.
IDLE = {
    *("auto_mapping", "inference_mode", "peft_version", "task_type", "fan_in_fan_out"),
    *("target_modules", "target_parameters", "exclude_modules", "modules_to_save"),
    *("layers_to_transform", "layers_pattern", "rank_pattern", "ensure_weight_tying"),
    *("megatron_core", "qalora_group_size", "eva_config"),
}


class Config(msgspec.Struct, frozen=True, kw_only=True):
    peft_type: Literal["LORA"]
    base_model_name_or_path: Text
    revision: Text | None = None
    r: Count = 8
    lora_alpha: Positive = 8
    alpha_pattern: dict[str, Positive] | None = None
    use_rslora: bool = False
    bias: Literal["none"] = "none"
    # The others change the base's weights too.
    init_lora_weights: bool | Literal["gaussian", "eva", "orthogonal"] = True

    def alpha(self, module: str, rank: int) -> float:
        """As ours is, over the rank."""
        own = (
            x
            for key, x in (self.alpha_pattern or {}).items()
            if any(re.fullmatch(rf"(.*\.)?({key})", x) for x in (module, f"{module}.weight"))
        )
        return next(own, self.lora_alpha) * (math.sqrt(rank) if self.use_rslora else 1)


def read(folder: Path, base_of: Callable[[str, str | None], Model]) -> Model:
    given = hub.read_json(folder / CONFIG)
    with blame(folder / CONFIG):
        config = convert(given, Config)
        for key in (
            key for key, x in given.items() if x and key not in {*IDLE, *Config.__struct_fields__}
        ):
            raise InputError(f'"{key}" is not supported. To train on without it, turn it off.')
        base = base_of(config.base_model_name_or_path, config.revision)
    if not (folder / WEIGHTS).exists():
        raise InputError(f"{folder} has no {WEIGHTS}, and pickles are never read.")
    files = hub.Tensors(folder, files=[WEIGHTS])
    # peft may save a module that was trained in full twice, and the base's original beside it.
    kept = (name for name in files.files if ".original_module." not in name)
    saved = {x.removeprefix("base_model.model.").replace(".modules_to_save.", "."): x for x in kept}
    tensors = {_plain(name): files.raw(x).clone() for name, x in saved.items()}
    with blame(folder / WEIGHTS):
        unused = set(tensors)
        sizes, values = _factors(base, config, tensors, unused)
        full = _whole(base, tensors, unused)
        for name in sorted(unused):
            raise InputError(f"{_why_unused(name, tensors[name], base)}. {MERGE}")
        if not sizes:
            raise InputError("it has no adapter.")
    values |= full

    def fill(leaves: dict[str, Sharded], mesh: Mesh) -> None:
        for path, leaf in leaves.items():
            if leaf.layout.held:
                leaf.local.copy_(values[path][leaf.layout.box])

    if tokenizer := hub.read_files(folder, hub.TOKENIZER_FILES):  # which it was trained with
        own = {name: x for name, x in base._files.items() if hub.is_of_the_model(name)}
        has_all = "tokenizer.json" in tokenizer
        base = replace(base, _files=own | tokenizer, _folder=folder) if has_all else base
    model = low_rank.adapted(base, sizes, full)
    stored = {path: model.params[path] for path in values}
    dtypes = {path: x.dtype for path, x in values.items()}
    return replace(
        model, params=model.params | stored_in(stored, fill, lambda _: dtypes), _read=True
    )


def _why_unused(name: str, x: Tensor, base: Model) -> str:
    if table := re.search(r"(lm_head|embed\w*|wte)\.(lora_|base_layer)", name):
        return f"it adapts {table[1]}, and here an embedding or a head cannot be a target"
    leaf = fp.leaves(base.params).get(base._module_names().get(name, ""))
    if leaf is not None and is_table(leaf.dims):
        return f'its "{name}" has {len(x):,} rows of tokens, and its base has {leaf.sizes[0]:,}'
    return f'its base has no place for "{name}"'


def _plain(name: str) -> str:
    """Whether or not the text model was loaded beside its towers."""
    return next((f"model.{name.removeprefix(x)}" for x in PREFIXES if name.startswith(x)), name)


def _factors(
    base: Model, config: Config, tensors: Mapping[str, Tensor], unused: set[str]
) -> tuple[dict[str, low_rank.Size], dict[str, Tensor]]:
    """Matrices that share one of peft's adapters each get a copy of their part of it."""
    sizes, values = {}, dict[str, Tensor]()
    for path, param in fp.leaves(base.params).items():
        place: Any = None
        with suppress(InputError):
            place = base._adapter_places([path])[path] if len(param.shape) > 1 else None
        if place is None or not (found := _pair(place, param.sizes, tensors)):
            continue
        name, a, b = found
        unused -= {f"{name}.lora_A.weight", f"{name}.lora_B.weight"}
        scale = config.alpha(place.name, rank := a.shape[-2]) / rank
        b = b[..., place.outputs(param.sizes[-2]), :]
        if place.parts > 1 and (used_R := b.flatten(0, -2).any(0)).any():  # as we export them
            a, b = a[..., used_R, :], b[..., used_R]
        sizes[path] = a.shape[-2], scale * a.shape[-2]
        values |= {path + A: a, path + B: b}
    return sizes, values


def _pair(place: Place, shape: tuple[int, ...], tensors: Mapping[str, Tensor]) -> Any:
    """The name and the factors of the adapter that fits a leaf's tensor, if there is one."""
    *stack, outputs, inputs = shape
    outputs, module = outputs // place.runs * place.parts, _plain(place.name)
    around = module.rpartition(".")[0]  # peft wraps the experts' module once for each tensor
    for name in [f"{around}.base_layer", around] if stack else [module]:
        a, b = (tensors.get(f"{name}.lora_{letter}.weight") for letter in "AB")
        if (
            a is None
            or b is None
            or a.ndim != 2
            or (a.shape[1], *b.shape) != (inputs, outputs, len(a))
        ):
            continue
        if not stack:
            return name, a, b
        if len(a) % stack[0] == 0:
            return (
                name,
                a.unflatten(0, (stack[0], -1)),
                b.unflatten(1, (-1, stack[0])).permute(2, 0, 1),
            )
    return None


def _whole(base: Model, tensors: Mapping[str, Tensor], unused: set[str]) -> dict[str, Tensor]:
    """The leaves of `modules_to_save`."""
    params, names, found = fp.leaves(base.params), base._module_names(), dict[str, Tensor]()
    for name, path in names.items():
        if (x := tensors.get(_plain(name))) is not None and x.shape == params[path].sizes:
            found[path] = x
            unused.discard(_plain(name))
    for name, path in names.items():
        if path in found and not torch.equal(
            tensors.get(_plain(name), torch.empty(0)), found[path]
        ):
            raise InputError(f"it unties {name}, which its base ties. {MERGE}")
    return found
