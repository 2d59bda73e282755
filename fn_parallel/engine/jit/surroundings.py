"""The values that a function can read beside its arguments. A recording holds only while they do.

The walk follows closures, defaults and the globals that the code names, into containers and into
other functions. Of any other object it follows the attributes that the code names. It does not
follow the globals of installed packages, nor their objects' data, which is the same at every call.
"""

import dataclasses
import dis
import enum
import inspect
import site
import sysconfig
from functools import lru_cache, partial
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fn_parallel import _torch
from fn_parallel.core.layout import Sharded
from fn_parallel.core.mesh import Mesh
from fn_parallel.engine.jit.trees import flatten

VALUES = (type(None), int, str, bytes, range, enum.Enum, PurePath, torch.dtype, torch.device)
MOST_ITEMS = 2**16  # of a container or an array, past which it counts as one object
INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
INSTALLED += (site.getusersitepackages(), *torch.__path__)
MISSING = object()


class Same:
    """Equal only to itself, whatever its `==` does. It keeps the object, and so its id, alive."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and self.value is other.value


class Surroundings:
    """`values` has a name and something to compare for all that is found from the `roots`."""

    def __init__(self, *roots: Any) -> None:
        self.values: list[tuple[str, Any]] = []
        self.tensors: list[Tensor] = []
        self.meshes: list[Mesh] = []
        self._seen: dict[int, Any] = {}
        self._names: dict[str, None] = {}  # of the attributes that the code reads, in order
        self._objects: list[tuple[str, Any, set[str]]] = []  # each with the attributes followed
        for root in roots:
            self._visit("an argument", root)
        # An attribute may lead to more code, which names more attributes.
        while any([self._follow(*each) for each in self._objects]):  # noqa: C419
            pass

    def _visit(self, name: str, x: Any) -> None:
        if isinstance(x, VALUES):
            return self.values.append((name, (type(x), x)))
        if isinstance(x, float | complex | np.generic):
            return self.values.append((name, repr(x)))  # so that a NaN equals itself
        if id(x) in self._seen:
            return self.values.append((name, self._seen[id(x)][0]))
        self._seen[id(x)] = len(self.values), x
        if isinstance(x, Sharded):
            self.meshes.append(x.layout.mesh)
            self.values.append((name, (x.layout, x.layout.settings)))
            self._visit(name, x.local)
        elif isinstance(x, Tensor):
            # A replay reads a GPU's tensor in place. It has a copy of the host's.
            self.tensors.append(x)
            self.values.append((name, (Same(x), x.data_ptr() if x.is_cuda else _contents(x))))
        elif isinstance(x, np.ndarray):
            self.values.append((name, x.tobytes() if x.size <= MOST_ITEMS else Same(x)))
        elif isinstance(x, FunctionType):
            self._function(name, x)
        elif isinstance(x, MethodType):
            self._all(name, MethodType, [x.__func__, x.__self__])
        elif isinstance(x, partial):
            self._all(name, partial, [x.func, x.args, x.keywords])
        elif isinstance(x, list | tuple | dict | set | frozenset):
            if len(x) > MOST_ITEMS:
                return self.values.append((name, (Same(x), len(x))))
            self._all(name, (type(x), len(x)), [*x, *x.values()] if isinstance(x, dict) else x)
        else:
            leaves, structure = flatten(x)
            self.meshes += structure.meshes
            if structure.tree.is_leaf() and not structure.batches:
                return self._object(name, x)
            self._all(name, structure, leaves)

    def _all(self, name: str, kind: Any, parts: Any) -> None:
        self.values.append((name, kind))
        for part in parts:
            self._visit(name, part)

    def _function(self, name: str, f: FunctionType) -> None:
        self._all(name, Same(f.__code__), [f.__defaults__, f.__kwdefaults__])
        for free, cell in zip(f.__code__.co_freevars, f.__closure__ or (), strict=True):
            try:
                self._visit(free, cell.cell_contents)
            except ValueError:  # not assigned yet
                self._visit(free, MISSING)
        if not (_is_ours(f.__module__) or f.__code__.co_filename.startswith(INSTALLED)):
            global_names, attributes = _named(f.__code__)
            self._names |= dict.fromkeys(attributes)
            for each in global_names:
                self._visit(each, f.__globals__.get(each, MISSING))

    def _object(self, name: str, x: Any) -> None:
        self.meshes += [x] if isinstance(x, Mesh) else []
        module = x.__name__ if isinstance(x, ModuleType) else type(x).__module__
        is_record = dataclasses.is_dataclass(x) and not isinstance(x, type)
        fields = [getattr(x, f.name, None) for f in dataclasses.fields(x)] if is_record else []
        if _is_ours(module):  # immutable, but a model or a job may hold the user's functions
            self._all(name, Same(x), list(filter(_may_hold_code, fields)))
        elif is_record:
            self._all(name, type(x), fields)
            self._objects.append((name, x, set()))
        else:
            self.values.append((name, Same(x)))
            if not (getattr(x, "__file__", None) or "").startswith(INSTALLED):
                self._objects.append((name, x, set()))

    def _follow(self, name: str, x: Any, followed: set[str]) -> bool:
        """Visit the attributes that are newly named, with no property run. Were there any?"""
        new = [each for each in ("__call__", *self._names) if each not in followed]
        followed.update(new)
        own = getattr(x, "__dict__", {})
        for each in new:
            if each in own or hasattr(type(x), each):
                found = inspect.getattr_static(x, each, MISSING)
                found = getattr(x, each, MISSING) if inspect.ismemberdescriptor(found) else found
                self._visit(f"{name}.{each}", found.fget if isinstance(found, property) else found)
        return bool(new)


def _may_hold_code(x: Any) -> bool:
    """A function, a model, an optimizer, or a tuple of layers."""
    return callable(x) or hasattr(x, "_loss") or (isinstance(x, tuple) and any(map(callable, x)))


def _is_ours(module: str | None) -> bool:
    return (module or "").partition(".")[0] == "fn_parallel"


def _contents(x: Tensor) -> Any:
    if x.numel() > MOST_ITEMS or x.is_meta or x.layout != torch.strided:
        return None if x.is_inference() else _torch.version(x)
    return x.shape, x.detach().contiguous().view(-1).view(torch.uint8).numpy().tobytes()


@lru_cache(maxsize=1024)
def _named(code: CodeType) -> tuple[list[str], list[str]]:
    """The globals and the attributes that some code reads, with the functions defined in it."""
    steps = list(dis.get_instructions(code))
    global_names = [x.argval for x in steps if x.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    attributes = [x.argval for x in steps if x.opname in ("LOAD_ATTR", "LOAD_METHOD")]
    for inner in (_named(x) for x in code.co_consts if isinstance(x, CodeType)):
        global_names, attributes = global_names + inner[0], attributes + inner[1]
    return list(dict.fromkeys(global_names)), list(dict.fromkeys(attributes))
