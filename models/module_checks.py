"""What a module must not do, since `functional_call` or several ranks would get it wrong."""

import gc
from collections import Counter
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from fn_parallel import InputError

# Where `functional_call` puts other weights, or where an RNN then looks again by itself.
SWAPPED = ("_parameters", "_buffers", "_modules", "_flat_weights")


def check_module(module: nn.Module, tensors: dict[str, Tensor]) -> None:
    for name, child in module.named_modules():
        if isinstance(child, nn.modules.batchnorm._BatchNorm) and child.training:
            raise InputError(
                f"{name} mixes a batch's rows, which ranks split. Put it in eval mode."
            )
    if getattr(module, "is_gradient_checkpointing", False):
        raise InputError("turn off the module's gradient checkpointing, and use the spec's remat.")
    for name, x in module.named_parameters():
        if x.is_complex():
            raise InputError(f"{name} is complex. Keep it as torch.view_as_real gives it.")
        if x._backward_hooks or x._post_accumulate_grad_hooks:
            raise InputError(f"{name} has a hook, which would not run. Change grads in your step.")
    if not tensors or any(x.is_meta for x in tensors.values()):
        raise InputError("the module has no weights to start from. Build it on the CPU.")
    starts = Counter(x.data_ptr() for x in tensors.values() if x.numel())
    if shared := [path for path, x in tensors.items() if starts[x.data_ptr()] > 1]:
        raise InputError(
            f"{shared[0]} and {shared[1]} share memory. To tie them, make them one Parameter."
        )


def check_copy(copy: nn.Module, module: nn.Module, tensors: dict[str, Tensor]) -> None:
    """A copy must reach weights through attributes alone. Its functions are the original's."""
    names = {id(x): name or "the module" for name, x in (*module.named_modules(), *tensors.items())}
    names |= {id(x): name for name, x in copy.state_dict(keep_vars=True).items() if name in tensors}
    seen: set[int] = set()
    for owner, child in copy.named_modules():
        for key, value in vars(child).items():
            for x in () if key in SWAPPED else _reached(value, seen):
                if id(x) in names:
                    where = f"{owner}.{key}".lstrip(".")
                    raise InputError(
                        f"{where} holds on to {names[id(x)]}, in a closure or a container, and "
                        "would miss the weights that are trained. Use a method, or an attribute."
                    )


def _reached(start: Any, seen: set[int]) -> Iterator[Any]:
    waiting = [start]
    while waiting:
        yield (x := waiting.pop())
        if id(x) in seen or isinstance(x, Tensor | nn.Module | type | ModuleType):
            continue
        seen.add(id(x))
        if isinstance(x, FunctionType):
            yield from (x.__globals__.get(name) for name in x.__code__.co_names)
            waiting += [x.__closure__, x.__defaults__, x.__kwdefaults__]
        else:
            waiting += gc.get_referents(x)


def mixes_documents(module: nn.Module, weights: dict[str, Tensor]) -> bool:
    """Whether a transformers model lets a row's first document change the second one's logits."""
    device = next(iter(weights.values())).device
    # Its grouped experts lack float64.
    weights = {name: x.float() if x.itemsize == 8 else x for name, x in weights.items()}
    with torch.no_grad(), torch._C._DisableFuncTorch():
        # The first two rows are the same, and show what rounding alone can do.
        ids = torch.tensor([[3, 4, 5, 6], [3, 4, 5, 6], [7, 8, 5, 6]], device=device)
        positions = torch.tensor([[0, 1, 0, 1]] * 3, device=device)
        given = {"input_ids": ids, "position_ids": positions, "use_cache": False}
        one, same, other = functional_call(module, weights, (), given, tie_weights=False).logits
        noise = (one - same).norm() + torch.finfo(one.dtype).eps * one[2:].norm()
        return bool((one - other)[2:].norm() > 4 * noise)
