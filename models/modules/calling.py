"""One call of a module on given leaves, with its blocks run by the engine."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import count
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.attention import SDPBackend, sdpa_kernel

import fn_parallel as fp
from fn_parallel import InputError, Sharded, _torch
from fn_parallel.core import fast, nodes, recording
from fn_parallel.core.trees import Tree, block_of
from fn_parallel.engine.blocks import run_block
from fn_parallel.models.modules.copies import Copies
from fn_parallel.models.modules.random_draws import from_here
from fn_parallel.ops.weights import Adapted, transposed

Around = Callable[[nn.Module], AbstractContextManager[Any]]  # a call of the copy that runs
NOT_THE_USERS = frozenset([*vars(nn.Module()), _torch.MODULE_CALL])  # of a module's attributes


def call(
    copies: Copies,
    training: bool,
    leaves: Tree,
    device: torch.device,
    around: Around,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """`leaves` has a leaf for each float in the state dict. The module keeps its other buffers."""
    dtype = min((leaf.layout.dtype for leaf in leaves.values()), key=lambda d: d.itemsize)
    with recording.unwatched():
        module = copies.for_use(training, dtype, device)
    others = {
        name: x.to(device, dtype if dtype.itemsize == 8 and x.is_floating_point() else x.dtype)
        for name, x in module.named_buffers()
        if name not in leaves
    }
    if dtype == torch.float64 and hasattr(module, "set_experts_implementation"):
        cast(Any, module).set_experts_implementation("eager")  # the others lack float64
    weights = _blocks(module, leaves)
    names = {module.get_submodule(name[:-1]): name for name in weights}
    with ExitStack() as stack:
        for (block, name), after in zip(names.items(), [*names.values(), ""][1:], strict=True):
            # The parts of one block are gathered together, and kept from each to the next.
            ahead = None if block_of(after) == block_of(name) else weights.get(after)
            own = weights[name], _inside(name, others)
            stack.enter_context(_diverted(block, *own, ahead, copies.recomputes and training))
        if dtype.itemsize == 2 and device.type != "meta":  # buffers stay in float32
            stack.enter_context(torch.autocast(device.type, dtype, cache_enabled=False))
        if fast.transformed():
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))  # the only one with every derivative
        # torch's fused encoder layer, which it takes in evaluation, knows nothing of autocast.
        mha = torch.backends.mha
        stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        stack.enter_context(around(module))
        stack.enter_context(copies.guard())
        tensors = {n: _Unread.of(x, n) if block_of(n) else x for n, x in leaves.items()}
        return _apply(module, tensors, others, args, kwargs)


def _blocks(module: nn.Module, leaves: Tree) -> dict[str, Tree]:
    """The leaves of each innermost block. One with no `forward` has its members stand in."""
    found = list(dict.fromkeys(filter(None, map(block_of, leaves))))

    def called(name: str) -> list[str]:
        block = module.get_submodule(name[:-1])
        if type(block).forward is not nn.Module.forward:
            return [name]
        return [x for child, _ in block.named_children() for x in called(f"{name}{child}.")]

    inner = [name for name in found if sum(other.startswith(name) for other in found) == 1]
    return {x: held for name in inner for x in called(name) if (held := _inside(x, leaves))}


def _inside(prefix: str, named: dict[str, Any]) -> dict[str, Any]:
    return {name[len(prefix) :]: x for name, x in named.items() if name.startswith(prefix)}


@contextmanager
def _diverted(
    block: nn.Module, weights: Tree, others: Tree, after: Tree, recompute: bool
) -> Iterator[None]:
    """Calls of a block go through the engine, which gathers, frees and recomputes it."""

    @torch.compiler.disable  # the user may have compiled the module
    def divert(*args: Any, **kwargs: Any) -> Any:
        found, runs = {part: _attributes(part) for part in block.modules()}, count()
        draws = from_here()

        def run(weights: Tree) -> Any:
            diversion = vars(block).pop(
                _torch.MODULE_CALL, None
            )  # gone already, in a recomputation
            again = next(runs) > 0
            now = _swap(found) if again else {}  # which must find what the first run found
            try:
                with draws if again else nullcontext():
                    result = _apply(block, weights, others, args, kwargs)
                return result, _side_results(block, result)
            finally:
                _swap(now)
                if diversion:
                    vars(block)[_torch.MODULE_CALL] = diversion

        return run_block(run, weights, after, recompute)[0]

    vars(block)[_torch.MODULE_CALL] = divert
    try:
        yield
    finally:
        del vars(block)[_torch.MODULE_CALL]


def _side_results(block: nn.Module, result: Any) -> list[Any]:
    """Attributes that may hold what it computed. The backward pass can enter it by those too."""
    holders = [*block.modules(), *nodes.flatten(result)[0]]
    return [x for each in holders if hasattr(each, "__dict__") for x in _attributes(each).values()]


def _attributes(holder: Any) -> dict[str, Any]:
    return {name: x for name, x in vars(holder).items() if name not in NOT_THE_USERS}


def _swap(wanted: dict[nn.Module, dict[str, Any]]) -> dict[nn.Module, dict[str, Any]]:
    """Give modules these attributes and no others, and return those that they had."""
    had = {part: _attributes(part) for part in wanted}
    for part, named in wanted.items():
        for name in had[part]:
            del vars(part)[name]
        vars(part).update(named)
    return had


def _apply(module: nn.Module, leaves: Tree, others: Tree, args: Any, kwargs: Any) -> Any:
    tensors = {n: x if isinstance(x, Tensor) else _given(x, n) for n, x in leaves.items()} | others
    own = [n for n, x in leaves.items() if isinstance(x, Sharded) and x.layout.buffer]
    before = {
        n: (tensors[n], _torch.version(tensors[n]), tensors[n].clone()) for n in (*own, *others)
    }
    result = functional_call(module, tensors, args, kwargs, tie_weights=False)
    for name, (x, version, values) in before.items():
        # A write through `.data` leaves the version alone.
        blind = x.is_meta or x.layout != torch.strided or fast.transformed()
        with recording.unwatched():
            same = blind or recording.capturing() or x.allclose(values, 0, 0, equal_nan=True)
        is_cast = getattr(tensors[name], "dtype", x.dtype) != x.dtype  # as to its inputs' type
        if not (tensors[name] is x or is_cast) or _torch.version(x) != version or not same:
            raise InputError(
                f"the module changes its buffer {name} as it runs, so its ranks would drift apart. "
                "Return such statistics in the loss's aux."
            )
    return result


def without_autocast(x: Tensor) -> AbstractContextManager[Any]:
    """For our own ops within a module, which choose their types themselves."""
    return nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)


def _given(leaf: Sharded, path: str) -> Tensor:
    """Experts are read as leaves, which know where the others are, as are `linear`'s own kinds."""
    are_experts = any(dim.name == "experts" for dim in leaf.layout.dims)
    return _Unread.of(leaf, path) if are_experts or _needs_linear(leaf) else _weight(leaf)


def _weight(leaf: Sharded) -> Tensor:
    x = fp.gather(leaf).local
    if leaf.layout.buffer:
        return x.clone()  # the state's own must not change
    # Autocast on a CPU leaves norms alone, and they refuse a float32 input to a narrower weight.
    return x.to(fast.accumulation_dtype(x.dtype)) if x.is_cpu and x.ndim == 1 else x


def _needs_linear(leaf: Sharded) -> bool:
    """fp8, or an adapter, most of which its sum with the matrix would lose in 16 bits."""
    return isinstance(leaf, Adapted) or leaf.layout.fp8


def _for_linear(x: Any) -> Any:
    return fp.gather(x.leaf) if isinstance(x, _Unread) and _needs_linear(x.leaf) else None


def _linear(x: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor:
    with without_autocast(x):
        y = fp.ops.linear(x.to(weight.layout.dtype), weight)
    return y if bias is None else y + bias.to(y.dtype)


class _Unread(Tensor):
    """A block's weight as seen from outside the block. It is gathered only if it is used."""

    leaf: Sharded
    path: str

    @classmethod
    def of(cls, leaf: Sharded, path: str) -> Tensor:
        stand_in = torch.empty(0).as_subclass(cls)
        stand_in.leaf, stand_in.path = leaf, path
        return stand_in

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and not kwargs and (found := _for_linear(args[1])):
            return _linear(args[0], found, *args[2:])
        if func is torch.addmm and not kwargs and (found := _for_linear(args[2])):
            return _linear(args[1], transposed(found), args[0])
        args, kwargs = nodes.map_only(cls, cls.read, (args, kwargs))
        return func(*args, **kwargs or {})

    def read(self) -> Tensor:
        in_function = not (_torch.forward_mode_enabled() or torch.is_inference_mode_enabled())
        if in_function and (not isinstance(self.leaf, Sharded) or self.leaf.layout.trainable):
            raise InputError(
                f"an autograd.Function got {self.path} outside a call of its block, and its "
                "gradient would be lost. Call the block, or pass the weight times 1."
            )
        return _weight(self.leaf)
