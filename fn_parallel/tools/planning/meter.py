"""Torch's operators run on shapes alone, with their memory and arithmetic counted.

The meta device stands for the GPU. Large tensors on the host have a size and no memory
behind it. Small ones, such as token ids and sinks, are computed as usual.
"""

import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fn_parallel import InputError, _torch
from fn_parallel.core import tape

aten = torch.ops.aten
META, HOST = torch.device("meta"), torch.device("cpu")
MANY = list, tuple
SMALL = 2**10  # floats on the host
MATMULS = {aten.mm: 0, aten.bmm: 0, aten.addmm: 1, aten.addmm_: 1, aten.baddbmm: 1}
MATMULS[_torch.scaled_mm] = 0
FREE = _torch.UNSAFE_VIEW.default, aten.promote_types.default
FACTORIES = {aten.empty, aten.empty_strided, aten.zeros, aten.ones, aten.full}
FACTORIES |= {aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full}
BY_DATA = "cannot plan {}, whose shape depends on the data."
MOST_SHAPES = 2**16
_SHAPES: dict[Any, Any] = {}  # the outline of each operator's result


class Kind(NamedTuple):
    is_free: bool
    is_ours: bool
    fuses: bool
    reduces: bool
    mutates: bool


@cache  # torch is slow to answer these
def _kind(func: Any) -> Kind:
    return Kind(
        func.is_view or func in FREE,
        func.namespace == "fn_parallel",
        torch.Tag.pointwise in func.tags or func is _torch.CAST.default,
        torch.Tag.reduction in func.tags,
        _torch.schema(func).is_mutable,
    )


class Block:
    """Some memory. In a compiled graph it is not taken until a kernel needs it as an operand."""

    def __init__(self, size: int, purpose: str, made_of: list[Tensor] | None) -> None:
        self.size, self.purpose, self.made_of = size, purpose, made_of
        self.watch: object = None  # a weak reference to the storage, which frees this


class Meter(_torch.BareDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.blocks: dict[int, Block] = {}
        self.now: Counter[str] = Counter()
        self.compiled, self.purpose = (
            False,
            "buffers",
        )  # what is running, and what its memory is for
        self.reset()

    @contextmanager
    def within(self, **state: Any) -> Iterator[None]:
        """Set `compiled` or `purpose` for a while."""
        before = {name: getattr(self, name) for name in state}
        vars(self).update(state)
        try:
            yield
        finally:
            vars(self).update(before)

    def reset(self) -> None:
        self.peak, self.most, self.host, self.flops = Counter[str](), 0, 0, 0

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, kind = kwargs or {}, _kind(func)
        if func is aten.split_with_sizes.default and not _adds_up(*args, **kwargs):
            raise InputError(BY_DATA.format(func))
        if kind.is_free:
            return func(*args, **kwargs)
        if kind.is_ours:
            return self._inside(func, args, kwargs)
        tensors = [x for x in _flat((*args, *kwargs.values())) if isinstance(x, Tensor)]
        device = kwargs.get("device") or (META if any(x.is_meta for x in tensors) else HOST)
        real = device.type == "cpu" and not any(map(_unknown, tensors))
        if real and not (func.overloadpacket in FACTORIES and _is_large(func, args, kwargs)):
            return self._counted(func(*args, **kwargs), tensors, None)
        if func is _torch.ITEM.default:
            return 1
        if not ((fuses := kind.fuses) or kind.reduces):
            for x in tensors:
                self.take(x)
            self.flops += _flops(func, args)
        if kind.mutates:
            return kwargs.get("out", args[0] if _torch.schema(func).returns else None)
        out = self._result(func, args, kwargs, device)
        # The compiler makes an elementwise function of one tensor again wherever it is read.
        lazy = self.compiled and fuses and sum(x.numel() == out.numel() for x in tensors) == 1
        self._counted(out, tensors, tensors if lazy else None)
        if not (fuses and self.compiled):
            self.note_peak()
        return out

    def _inside(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Our own operators run their Python, for its temporaries. Kernels are not launched."""
        for x in _flat(args):
            if isinstance(x, Tensor):
                self.take(x)
        self.flops += _flops(func, args)
        with self.within(compiled=False), self:
            return _torch.python_body(func)(*args, **kwargs)

    def _result(self, func: Any, args: Any, kwargs: Any, device: Any) -> Any:
        """Most of torch's rules for shapes are slow Python, and all layers ask the same."""
        key = func, torch.get_default_dtype(), _signature(args), _signature(tuple(kwargs.items()))
        if key not in _SHAPES:
            if len(_SHAPES) == MOST_SHAPES:
                _SHAPES.clear()
            on_meta = kwargs | ({"device": "meta"} if "device" in kwargs else {})
            given = _on_meta(args)
            if func.overloadpacket in MATMULS and func.overloadpacket is not _torch.scaled_mm:
                # A module's factors may differ in type, as the meta device has no autocast.
                types = [x.dtype for x in given if isinstance(x, Tensor)]
                dtype = min(types, key=lambda x: x.itemsize)
                given = [x.to(dtype) if isinstance(x, Tensor) else x for x in given]
            try:
                _SHAPES[key] = _outline(func(*given, **on_meta))
            except NotImplementedError:
                raise InputError(BY_DATA.format(func)) from None
        return _made(_SHAPES[key], device)

    def _counted(self, out: Any, inputs: list[Tensor], made_of: list[Tensor] | None) -> Any:
        for x in _flat([out]):
            if not (isinstance(x, Tensor) and _unknown(x)):
                continue
            if (key := _torch.storage_id(x)) not in self.blocks:
                storage = x.untyped_storage()
                block = Block(storage.nbytes(), self.purpose if x.is_meta else "host", made_of)
                self.blocks[key] = block
                self.now[block.purpose] += 0 if made_of else block.size
                block.watch = weakref.ref(storage, partial(self._free, key))
        return out

    def take(self, x: Tensor) -> None:
        if (block := self.blocks.get(_torch.storage_id(x))) and block.made_of:
            self.now[block.purpose] += block.size
            block.made_of = None

    def _free(self, key: int, _: object) -> None:
        block = self.blocks.pop(key)
        self.now[block.purpose] -= 0 if block.made_of else block.size

    def resized(self, x: Tensor, size: int) -> None:
        if block := self.blocks.get(_torch.storage_id(x)):
            self.now[block.purpose] += size - block.size
            block.size = size

    def label(self, x: Tensor, purpose: str) -> None:
        self.take(x)
        if x.is_meta and (block := self.blocks.get(_torch.storage_id(x))):
            self.now[block.purpose] -= block.size
            self.now[purpose] += block.size
            block.purpose = purpose

    def note_peak(self) -> None:
        self.host = max(self.host, self.now["host"])
        if (total := self.now.total() - self.now["host"]) > self.most:
            self.most, self.peak = total, self.now.copy()


def _unknown(x: Tensor) -> bool:
    if x.is_meta or not x.is_floating_point():
        return x.is_meta
    return x.numel() > SMALL or hasattr(x.untyped_storage(), "is_absent")


def _is_large(func: Any, args: Any, kwargs: Any) -> bool:
    return _unknown_on_host(func(*_on_meta(args), **kwargs | {"device": "meta"}))


def _unknown_on_host(like: Tensor) -> bool:
    return like.numel() > SMALL and like.is_floating_point()


def _flat(values: Any) -> list[Any]:
    return [x for v in values for x in (v if isinstance(v, MANY) else (v,))]


def _signature(x: Any) -> Any:
    if isinstance(x, Tensor):
        return x.shape, x.stride(), x.dtype
    return tuple(map(_signature, x)) if isinstance(x, MANY) else (type(x), x)


def _adds_up(x: Tensor, sizes: list[int], dim: int = 0) -> bool:
    """Sizes that were read from a tensor do not, since each value here reads as 1."""
    return sum(sizes) == x.shape[dim]


def _on_meta(x: Any) -> Any:
    if isinstance(x, Tensor):
        return x.to("meta")
    return type(x)(map(_on_meta, x)) if isinstance(x, list | tuple) else x


def _outline(out: Any) -> Any:
    if isinstance(out, Tensor):
        return {"size": out.shape, "stride": out.stride(), "dtype": out.dtype}
    return type(out)(map(_outline, out)) if isinstance(out, list | tuple) else out


def _made(outline: Any, device: Any) -> Any:
    if isinstance(outline, dict):
        x = torch.empty_strided(**outline, device=META)
        if device.type == "meta":
            return x
        if _unknown_on_host(x):
            nothing = _torch.storage_without_memory(x.untyped_storage().nbytes())
            nothing.is_absent = True  # so that no small view of it is read
            return torch.empty(0, dtype=x.dtype).set_(nothing, 0, x.shape, x.stride())
        return torch.empty_strided(**outline).fill_(1)  # a norm or a count, read on the host
    many = isinstance(outline, list | tuple)
    return tuple(_made(each, device) for each in outline) if many else outline


def _flops(func: Any, args: Any) -> int:
    """Of matmuls, of attention's causal half, and of the experts that tokens chose."""
    if (first := MATMULS.get(func.overloadpacket)) is not None:
        return 2 * args[first].numel() * args[first + 1].shape[-1]
    if func.overloadpacket is _torch.efficient_attention:  # under a mask, it skips nothing
        return 4 * args[0].numel() * args[1].shape[2]
    if func.overloadpacket is _torch.efficient_attention_backward:
        return 10 * args[1].numel() * args[2].shape[2]
    match _torch.schema(func).name:
        case "fn_parallel::attention":
            return 2 * args[0].numel() * args[1].shape[1]
        case "fn_parallel::attention_backward":
            return 5 * args[1].numel() * args[2].shape[1]
        case "fn_parallel::swiglu":
            return 4 * len(args[0]) * args[1].numel()
        case "fn_parallel::swiglu_backward" | "fn_parallel::head" | "fn_parallel::head_backward":
            return 2 * len(args[0]) * args[1].numel()
        case "fn_parallel::ragged" | "fn_parallel::fp8_outer_":
            return 2 * args[0].numel() * args[1].shape[1]
        case "fn_parallel::fp8_ragged":
            return 2 * args[0].numel() * args[2].shape[1]
        case "fn_parallel::adapted_product_kernel":
            return 2 * len(args[0][0]) * sum(w.numel() for w in args[1])
        case "fn_parallel::adapters_from_outputs":
            return 4 * len(args[1][0]) * sum(b.numel() for b in args[3])
        case "fn_parallel::adapters_through_swiglu":
            gate, up, down = (thin.shape[1] for thin in args[3])
            return 2 * args[1].numel() * (2 * gate + 2 * up + down)
        case (
            "fn_parallel::ragged_outer_"
            | "fn_parallel::add_head_gradient"
            | "fn_parallel::adapters_from_input"
        ):
            return 2 * args[1].numel() * args[2].shape[1]
        case "fn_parallel::experts":
            return (4 if args[8] and tape.recomputing() else 6) * args[7] * args[3][0][0].numel()
        case "fn_parallel::experts_backward":
            return (6 + 2 * sum(args[5])) * args[6][0].shape[1] * args[3][0][0].numel()
    return 0
