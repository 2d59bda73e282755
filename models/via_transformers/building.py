"""A config as a module with no weights, and the values that fresh weights start from."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from fn_parallel import InputError, _torch
from fn_parallel.core.errors import suggest
from fn_parallel.models.families import FAMILIES
from fn_parallel.models.layers.leaves import Normal

MAX_LAYERS = 2**12
Init = float | Callable[[Tensor, Tensor], Tensor]


def skeleton(given: Mapping[str, Any], architecture: Any = None) -> tuple[Any, dict[str, Init]]:
    """A module whose parameters are on the meta device, and each one's initialiser, by name."""
    kind = given.get("model_type")
    if not (isinstance(kind, str) and (architecture or kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)):
        code = " Its code is in its repository, and such code is never run." * ("auto_map" in given)
        raise InputError(
            f'model_type "{kind}" is not one of {", ".join(FAMILIES)}, nor a causal language model '
            f"of transformers {transformers.__version__}.{code}"
            + suggest(str(kind), [*FAMILIES, *MODEL_FOR_CAUSAL_LM_MAPPING_NAMES])
        )
    try:
        vetted = json.loads(json.dumps(given), object_hook=_vetted)
        config = transformers.CONFIG_MAPPING[kind].from_dict(vetted)
        if config.is_encoder_decoder and not architecture:
            raise InputError(
                f"this {kind} model has an encoder, and so is no causal language model."
            )
        make = getattr(architecture, "_from_config", transformers.AutoModelForCausalLM.from_config)
        with torch.device("meta"), torch.random.fork_rng([]):
            module = make(config, dtype=torch.float32)
        return module, _initialised(module)
    except InputError:
        raise
    except Exception as error:  # of any kind, from a model's own checks or from its arithmetic
        said = " ".join(str(error).split())
        raise InputError(f"transformers cannot build it: {type(error).__name__}: {said}") from None


def _vetted(part: dict[str, Any]) -> Any:
    """An object of a config. An implementation may name a hub repository, whose code would run."""
    if list(part) == ["__float__"]:  # how transformers writes an infinity
        return float(part["__float__"])
    for key, x in part.items():
        if key.endswith(("_layers", "_layer")) and isinstance(x, int) and x > MAX_LAYERS:
            raise InputError(f"{key} is {x}, and the limit is {MAX_LAYERS}.")
    ends = "_implementation", "_implementation_internal", "auto_map", "quantization_config"
    return {key: x for key, x in part.items() if not key.endswith(ends)}


def _initialised(module: Any) -> dict[str, Init]:
    """Give the buffers their values, and note what is done to each parameter meanwhile."""
    for part in module.modules():
        for name, x in part.named_buffers(recurse=False):
            setattr(
                part,
                name,
                torch.full_like(x, torch.nan if x.is_floating_point() else 0, device="cpu"),
            )
    for x in (*module.modules(), *module.parameters()):
        vars(x).pop("_is_hf_initialized", None)
    with torch.random.fork_rng([]), _Noting(module) as noted:
        torch.manual_seed(0)
        module.initialize_weights()
    for name, x in module.named_buffers():
        if x.isnan().any():
            x.copy_(_as_built(module)[name])
        if name.endswith(".tid2eid"):  # DeepSeek-V4's experts for each token, which it leaves at 0
            x.copy_(torch.arange(x.numel()).view_as(x) % module.config.n_routed_experts)
    found = {name: _Own(module, name) for name, _ in module.named_buffers(remove_duplicate=False)}
    named = module.named_parameters(remove_duplicate=False)
    return {
        n: _Own(module, n) if (x := noted.last.get(id(p))) is None else x for n, p in named
    } | found


class _Noting(_torch.DispatchMode):
    """`last` has a parameter's initialiser, or None if its last change was no plain one."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.last: dict[int, Init | None] = {}
        self.tables = {id(x.weight) for x in module.modules() if isinstance(x, nn.Embedding)}
        self.owners = {x.untyped_storage(): id(x) for x in module.parameters()}

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if not (name.endswith("_") and (owner := self.owners.get(args[0].untyped_storage()))):
            return func(*args, **kwargs or {})
        if id(args[0]) != owner:  # of a part; a table's row for padding is left as it was drawn
            self.last[owner] = self.last.get(owner) if owner in self.tables else None
        elif name == "normal_" and not any(args[1:2]):
            self.last[owner] = Normal(args[2] if args[2:] else 1.0)
        else:
            value = args[1] if name == "fill_" else 0.0 if name == "zero_" else None
            self.last[owner] = float(value) if isinstance(value, int | float) else None
        return args[0]


@dataclass(frozen=True)
class _Own:
    """The module's own code draws the whole leaf, on the host of each rank."""

    module: nn.Module
    name: str

    def __call__(self, key: Tensor, positions: Tensor) -> Tensor:
        return _whole(self, int(key)).flatten()[positions.cpu()].to(positions.device)


@lru_cache(maxsize=1)
def _whole(leaf: _Own, seed: int) -> Tensor:
    *steps, name = leaf.name.split(".")
    around = [leaf.module.get_submodule(".".join(steps[:i])) for i in range(len(steps) + 1)]
    if not (empty := getattr(around[-1], name)).is_meta:
        return empty
    setattr(around[-1], name, x := nn.Parameter(torch.full(empty.shape, torch.nan)))
    try:
        with torch.random.fork_rng([]), torch.no_grad():
            torch.manual_seed(seed)
            for i in reversed(range(len(around))):
                models = [m for m in around[: i + 1] if isinstance(m, transformers.PreTrainedModel)]
                models[-1]._init_weights(around[i])
    finally:
        setattr(around[-1], name, empty)
    if not x.isnan().any():
        return x.detach()
    kind: Any = (type(around[-1]), name) if x.ndim > 1 else None
    if (found := _as_built(leaf.module, kind)[leaf.name]).is_meta:
        raise InputError(f"transformers has no initialiser for {leaf.name}. Give it weights.")
    return found


@lru_cache(maxsize=2)
def _as_built(module: Any, kind: tuple[type, str] | None = None) -> dict[str, Tensor]:
    """For what only a constructor sets. Each matrix not of that `kind` is dropped when made."""

    def dropped(owner: nn.Module, name: str, x: Tensor | None) -> Any:
        if x is None or x.ndim < 2 or x.is_meta or (type(owner), name) == kind:
            return x
        return nn.Parameter(x.to("meta"))

    with (
        nn.modules.module.register_module_parameter_registration_hook(dropped),
        torch.random.fork_rng([]),
    ):
        torch.manual_seed(0)
        built = type(module)(module.config)
    return {name: x.detach() for name, x in (*built.named_parameters(), *built.named_buffers())}
