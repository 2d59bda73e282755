"""A config that can be read as plain JSON values, and refuses to be changed."""

import copy
from typing import Any, NoReturn


def read_only(value: Any) -> Any:
    """`dict(...)`, `**`, `|` and `copy.deepcopy` of the result give values of the caller's own."""
    if isinstance(value, dict):
        return _Mapping(copy.deepcopy(value))
    return _List(copy.deepcopy(value)) if isinstance(value, list) else value


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise TypeError(
        "a model's hf_config is read-only. For another config, make another model: "
        "models.from_config(model.hf_config | changes), or edit a copy of its folder."
    )


class _Mapping(dict[str, Any]):
    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __getitem__(self, key: str) -> Any:
        return read_only(super().__getitem__(key))

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


class _List(list[Any]):
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse

    def __reduce__(self) -> Any:
        return list, (list(self),)
