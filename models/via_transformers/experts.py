"""Our routed experts in transformers' registry, and the routers and selection biases beside them.

What a call needs is left in attributes, which a block's recomputation finds as they were.
"""

import copy
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.integrations import moe

import fn_parallel as fp
from fn_parallel import Axes
from fn_parallel.core import fast
from fn_parallel.models.layers.moe import Routing, routing_of
from fn_parallel.models.layers.router import Choices
from fn_parallel.models.modules.calling import without_autocast
from fn_parallel.ops.moe.experts import Experts
from fn_parallel.ops.moe.routing import through
from fn_parallel.ops.weights import transposed

NAME = "fn_parallel"
BIASES = "e_score_correction_bias", "expert_bias"


class Stack(NamedTuple):
    """The paths of a layer's experts, of the module with its router's matrix, and of its bias."""

    path: str
    router: str | None
    selection_bias: str | None


class _Call(NamedTuple):
    axes: Axes  # that split the tokens
    real_BS: Tensor | None  # if statistics are wanted
    sigmoid: bool
    router: Any


def find(module: nn.Module) -> list[Stack]:
    """The experts that transformers lets us run, unless something has been put around them."""
    found = []
    for path, part in module.named_modules():
        is_theirs = type(part).__module__.startswith("transformers.") and hasattr(part, "has_gate")
        if not is_theirs or path.endswith("base_layer") or not hasattr(part, "is_concatenated"):
            continue
        if {name for name, _ in part.named_parameters()} != set(_names(part)):
            continue
        count, above = len(part.down_proj), path[: path.rfind(".") + 1]
        near = module.get_submodule(above[:-1]).state_dict(prefix=above)
        routers = [
            name.removesuffix(".weight")
            for name, x in near.items()
            if re.fullmatch(r"(gate|router)(\.\w+)*\.weight", name[len(above) :])
            and x.ndim == 2
            and len(x) == count
        ]
        biases = [name for name, x in near.items() if name.endswith(BIASES) and x.numel() == count]
        found.append(Stack(path, routers[-1] if routers else None, next(iter(biases), None)))
    return found


def leaves(module: nn.Module, stacks: list[Stack]) -> list[str]:
    return [f"{x.path}.{name}" for x in stacks for name in _names(module.get_submodule(x.path))]


def _names(part: Any) -> list[str]:
    matrices = ["gate_up_proj" if part.has_gate else "up_proj", "down_proj"]
    return matrices + [f"{name}_bias" for name in matrices if part.has_bias]


def install(module: nn.Module, stacks: list[Stack]) -> None:
    for stack in stacks:
        part: Any = module.get_submodule(stack.path)
        part.config = copy.copy(part.config)  # the others keep their implementation
        part.config._experts_implementation_internal = NAME
        if stack.router:
            module.get_submodule(stack.router).register_forward_pre_hook(_note_input)


def _note_input(router: nn.Module, args: tuple[Any, ...]) -> None:
    if "fn_parallel_input" in vars(router):
        vars(router)["fn_parallel_input"] = args[0]


@contextmanager
def routed(
    stacks: list[Stack],
    axes: Axes,
    real_BS: Tensor | None,
    sigmoid: Mapping[str, bool],
    found: list[tuple[Routing, Choices]],
    module: nn.Module,
) -> Iterator[None]:
    """Given `real`, each layer that runs adds to `found`."""
    parts = [vars(module.get_submodule(stack.path)) for stack in stacks]
    routers = [
        module.get_submodule(x.router) if x.router and real_BS is not None else None for x in stacks
    ]
    for stack, part, router in zip(stacks, parts, routers, strict=True):
        part["fn_parallel_call"] = _Call(axes, real_BS, sigmoid.get(stack.path, False), router)
        if router is not None:
            vars(router)["fn_parallel_input"] = None
    try:
        yield
    finally:
        for part, router in zip(parts, routers, strict=True):
            del part["fn_parallel_call"]
            found += [part.pop("fn_parallel_found")] if "fn_parallel_found" in part else []
            if router is not None:
                del vars(router)["fn_parallel_input"]


def _forward(
    part: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    call, experts = vars(part)["fn_parallel_call"], _experts(part)
    x_TD = hidden_states.to(experts.matrices[-1].layout.dtype)
    chosen_TK, weights_TK = (
        top_k_index.long(),
        top_k_weights.to(fast.accumulation_dtype(x_TD.dtype)),
    )
    with without_autocast(x_TD):
        if call.router is not None:
            chosen = Choices(chosen_TK, weights_TK, _logits(call.router, x_TD), call.sigmoid)
            vars(part)["fn_parallel_found"] = routing_of(chosen, call.real_BS), chosen
        return through(experts, x_TD, chosen_TK, weights_TK, call.axes).to(hidden_states.dtype)


def _logits(router: Any, x_TD: Tensor) -> Tensor:
    """Made again, since routers differ in what they return. Some are read and never called."""
    given, wide = vars(router)["fn_parallel_input"], fast.accumulation_dtype(x_TD.dtype)
    x_TD = x_TD if given is None else given.flatten(0, -2)
    bias_E = getattr(router, "bias", None)
    return F.linear(
        x_TD.to(wide), router.weight.to(wide), None if bias_E is None else bias_E.to(wide)
    )


def _experts(part: Any) -> Experts:
    first, down, *biases = (fp.gather(getattr(part, name).leaf) for name in _names(part))
    if part.is_transposed:
        first, down = transposed(first), transposed(down)
    is_usual = part.has_gate and type(part)._apply_gate is moe._default_apply_gate
    is_usual = is_usual and isinstance(part.act_fn, SiLUActivation | nn.SiLU) and not biases
    if is_usual:
        return Experts((first, down))
    return Experts((first, down), tuple(biases), part._apply_gate if part.has_gate else part.act_fn)


def uses_sigmoid(chosen: Choices) -> bool:
    """Whether the weights are nearer to the sigmoids of the logits than to their softmax."""
    logits_TK = chosen.logits_TE.gather(1, chosen.experts_TK)
    if logits_TK.shape[1] == 1:
        return torch.allclose(chosen.weights_TK, logits_TK.sigmoid(), 1e-3)
    shares_TK = F.normalize(chosen.weights_TK, 1)
    by_sigmoid, by_softmax = F.normalize(logits_TK.sigmoid(), 1), logits_TK.softmax(1)
    return bool((shares_TK - by_sigmoid).norm() < (shares_TK - by_softmax).norm())


moe.ExpertsInterface.register(NAME, _forward)
