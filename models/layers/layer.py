"""What a layer is, and how to find the layers within one."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

from torch import Tensor

from fn_parallel.core.trees import Tree
from fn_parallel.models.layers.context import Context


class Layer(Protocol):
    """A frozen value that describes its parameters, and is a pure function of them."""

    @property
    def params(self) -> Tree:
        """A tree of `Param`s."""

    def __call__(self, p: Any, x_TD: Tensor, at: Context) -> tuple[Any, Any]:
        """`y_TD` and `stats`, given weights laid out like `params`. `stats` is sums, or None."""


def is_layer(x: object) -> bool:
    return callable(x) and (hasattr(type(x), "params") or hasattr(x, "params"))


def is_built_in(layer: object) -> bool:
    return type(layer).__module__.startswith(f"{__package__}.")


def parts(layer: Any) -> dict[str, Any]:
    """The layers in a dataclass's fields: by the field's name, a dict's keys or "name.0"."""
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
            changes[field] = whole if isinstance(value, dict | tuple | list) else members[field]
    return dataclasses.replace(layer, **changes) if changes else layer


def walk(layer: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every layer within one, with its path."""
    for name, part in parts(layer).items():
        yield prefix + name, part
        yield from walk(part, f"{prefix}{name}.")


def _fields(layer: Any) -> dict[str, Any]:
    fields = dataclasses.fields(layer) if dataclasses.is_dataclass(layer) else ()
    return {field.name: getattr(layer, field.name) for field in fields if field.init}


def _members(field: str, value: Any) -> dict[str, Any]:
    if isinstance(value, tuple | list):
        return {f"{field}.{i}": each for i, each in enumerate(value)}
    return value if isinstance(value, dict) else {field: value}
