"""A config and its files as a model, with no weight held before `load`."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
import safetensors.torch
import torch
from torch import Tensor

from fn_parallel import Mesh, Sharded
from fn_parallel.core.settings import blame, convert
from fn_parallel.models.carried import Carried
from fn_parallel.models.families.family import Fp8
from fn_parallel.models.initial import stored_in
from fn_parallel.models.pieces import Naming
from fn_parallel.models.via_transformers import building, names, roles
from fn_parallel.models.via_transformers.model import CausalLM, adopted
from fn_parallel.storage import copies, hub


def fp8_block(config: Mapping[str, Any]) -> tuple[int, int] | None:
    with blame("quantization_config"):
        given = config.get("quantization_config")
        return hub.fp8_block(msgspec.structs.asdict(convert(given, Fp8))) if given else None


def from_config(
    config: dict[str, Any],
    constants: bytes | None = None,
    weights: Callable[[], Path] | None = None,
) -> CausalLM:
    """With the `constants` of a checkpoint, or with a function that finds a folder of weights."""
    block, (module, inits) = fp8_block(config), building.skeleton(config)
    for name in roles.idle(module):
        module.get_parameter(name).requires_grad_(False)

    def opened() -> hub.Tensors:
        assert weights
        return hub.Tensors(weights(), block)

    @cache
    def planned() -> tuple[Naming, set[str]]:
        return names.of_files(module, opened()) if weights else (names.usual(module), set())

    def read(leaves: dict[str, Sharded], mesh: Mesh) -> None:
        with mesh.agree():
            planned()[0].read(tensors := opened(), leaves)
        copies.check_same([tensors.folder / x for x in hub.weight_files(tensors.folder)], mesh)

    def dtypes(mesh: Mesh) -> dict[str, torch.dtype]:
        with mesh.agree():
            return planned()[0].dtypes(opened(), fresh)

    # Integer buffers are no leaves, and some hold tables that were learnt or drawn.
    whole: dict[str, Tensor] = safetensors.torch.load(constants) if constants else {}
    if weights and (
        wanted := {n for n, x in module.state_dict().items() if not x.is_floating_point()}
    ):
        source = opened()
        whole = {
            x.path: source.raw(x.tensor).clone() for x in planned()[0].pieces if x.path in wanted
        }
    module.load_state_dict(whole, strict=False, assign=True)

    model = adopted(module, None, config)
    fresh = {path: replace(x, init=inits[path], stored=None) for path, x in model.params.items()}
    model = replace(
        model,
        params=stored_in(fresh, read, dtypes) if weights else fresh,
        _hf_config=config,
        _fresh=fresh,
        _read=bool(weights),
        _naming=lambda: planned()[0],
        _carried=Carried(opened, lambda name: name in planned()[1], block) if weights else None,
    )
    return model._as_asked()
