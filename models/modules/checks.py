"""What a module must not do, since `functional_call` or several ranks would get it wrong."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from fn_parallel import InputError, _torch

HOOKED = (
    "{} has a hook, which would not run: no rank has a weight's whole gradient in the backward "
    "pass. Remove it, and change the grads in your step or with an optimizer's transformation."
)


def check_module(module: nn.Module, tensors: dict[str, Tensor]) -> None:
    for name, child in module.named_modules():
        if isinstance(child, _torch.BatchNorm) and child.training:
            raise InputError(
                f"{name} mixes a batch's rows, which ranks split. Put it in eval mode."
            )
    for name, x in module.named_parameters():
        if x.is_complex() and x.requires_grad:
            raise InputError(f"{name} is complex. Keep it as torch.view_as_real gives it.")
        if _torch.weight_hooks(x) or _on_accumulator(x):
            raise InputError(HOOKED.format(name))
    starts = Counter(x.data_ptr() for x in tensors.values() if x.numel() and not x.is_meta)
    if shared := [path for path, x in tensors.items() if starts[x.data_ptr()] > 1]:
        raise InputError(
            f"{shared[0]} and {shared[1]} share memory. To tie them, make them one Parameter."
        )


def _on_accumulator(x: Tensor) -> bool:
    """A node does not show its hooks, but the handle of one more knows where all are kept."""
    if not x.requires_grad or x.is_inference():
        return False
    node = torch.autograd.graph.get_gradient_edge(x).node
    with node.register_hook(print) as after, node.register_prehook(print) as before:
        return any(len(handle.hooks_dict_ref() or ()) > 1 for handle in (before, after))


class Hooks:
    """Those of a module when it was copied. Any that it gets later are not on the copies."""

    def __init__(self, module: nn.Module) -> None:
        self.weights = dict(module.named_parameters())
        self.parts = [
            (name or "the module", hooks, dict(hooks))
            for name, part in module.named_modules()
            for hooks in _torch.hooks(part)
        ]

    def check(self) -> None:
        for name in (name for name, x in self.weights.items() if _torch.weight_hooks(x)):
            raise InputError(HOOKED.format(name))
        for name, now, then in self.parts:
            if now.keys() != then.keys() and _of_the_user(now) != _of_the_user(then):
                raise InputError(
                    f"the hooks of {name} changed after from_module copied it. Set them first."
                )


def _of_the_user(hooks: dict[int, Any]) -> set[int]:
    """transformers adds hooks of its own to a model when it is first asked for hidden states."""
    homes = {key: getattr(hook, "__module__", None) or "" for key, hook in hooks.items()}
    return {key for key, home in homes.items() if not home.startswith("transformers.")}
