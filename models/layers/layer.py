"""What a layer is, and how to find the layers within one."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

from torch import Tensor

from fn_parallel import InputError
from fn_parallel.core.trees import Tree
from fn_parallel.models.layers.context import Context


class Layer(Protocol):
    """A frozen value that describes its parameters, and is a pure function of them."""

    @property
    def params(self) -> Tree:
        """A tree of `Param` objects."""

    def __call__(self, p: Any, x_TD: Tensor, at: Context) -> tuple[Any, Any]:
        """`y_TD` and `stats`, given weights laid out like `params`. `stats` is sums, or None."""


def call(name: str, layer: Layer, p: Any, x_TD: Tensor, at: Context) -> tuple[Tensor, Any]:
    """`layer(p, x_TD, at)`, with its result checked, and in the type of its input."""
    found = layer(p, x_TD, at)
    if not (isinstance(found, tuple) and len(found) == 2):
        raise InputError(f"the layer {name} must return (y, stats), where stats may be None.")
    if not (isinstance(found[0], Tensor) and found[0].shape == x_TD.shape):
        raise InputError(f"the layer {name} must return a tensor of the shape that it is given.")
    return found[0].to(x_TD.dtype), found[1]


def is_layer(x: object) -> bool:
    return callable(x) and (hasattr(type(x), "params") or hasattr(x, "params"))


def is_built_in(layer: object) -> bool:
    return type(layer).__module__.startswith(f"{__package__}.")


def identity(layer: Any) -> tuple[Any, ...]:
    """Equal for layers of the same types and fields. A layer itself may have no hash."""
    return repr(layer), type(layer), *(type(part) for _, part in walk(layer))


def parts(layer: Any) -> dict[str, Any]:
    """The layers in a layer's fields: by the field's name, a dict's keys or "name.0"."""
    return {
        name: part
        for field, value in _fields(layer).items()
        for name, part in _members(field, value).items()
        if is_layer(part)
    }


def with_parts(layer: Any, new: Mapping[str, Any]) -> Any:
    """The layer with some of its `parts` exchanged."""
    changes: dict[str, Any] = {}
    for field, value in _fields(layer).items():
        if not new.keys().isdisjoint(members := _members(field, value)):
            members = {name: new.get(name, old) for name, old in members.items()}
            whole = members if isinstance(value, dict) else tuple(members.values())
            changes[field] = members[field] if is_layer(value) else whole
    if not changes:
        return layer
    if dataclasses.is_dataclass(type(layer)):
        return dataclasses.replace(layer, **changes)
    if isinstance(layer, tuple):
        return type(layer)(**_fields(layer) | changes)
    vars(changed := copy.copy(layer)).update(changes)
    return changed


def walk(layer: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every layer within one, with its path."""
    for name, part in parts(layer).items():
        yield prefix + name, part
        yield from walk(part, f"{prefix}{name}.")


def _fields(layer: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(layer):
        return {x.name: getattr(layer, x.name) for x in dataclasses.fields(layer) if x.init}
    return layer._asdict() if hasattr(layer, "_asdict") else getattr(layer, "__dict__", {})


def _members(field: str, value: Any) -> dict[str, Any]:
    if isinstance(value, tuple | list) and not is_layer(value):
        return {f"{field}.{i}": each for i, each in enumerate(value)}
    return value if isinstance(value, dict) else {field: value}
