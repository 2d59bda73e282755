"""Models that start from another: with a changed config, more rows, or leaves taken from it."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

import fn_parallel as fp
from fn_parallel import InputError, Mesh, Param, Sharded
from fn_parallel.core.errors import suggest
from fn_parallel.core.layout import as_sharded
from fn_parallel.core.params import Reader
from fn_parallel.core.trees import Tree, with_leaves

ROPE = "rope_scaling", "rope_parameters"
UNSCALED = {"rope_type", "type", "rope_theta", "partial_rotary_factor"}
SCALING = {"factor", "original_max_position_embeddings", "attention_factor", "truncate"}
SCALING |= {"beta_fast", "beta_slow", "mscale", "mscale_all_dim", "short_factor", "long_factor"}
SCALING |= {"low_freq_factor", "high_freq_factor"}


def changed(config: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Mappings are merged. Beside towers, a key is the text model's if it can be."""
    config, changes = copy.deepcopy(dict(config)), dict(changes)
    if isinstance(text := config.get("text_config"), dict):
        inner = {key: x for key, x in changes.items() if key in text or key not in config}
        config["text_config"] = changed(text, inner | (changes.pop("text_config", None) or {}))
        changes = {key: x for key, x in changes.items() if key in config}
    # RoPE's settings have two names, and one that was in use must stay so, or it would be lost.
    name = next((key for key in ROPE if config.get(key)), None)
    for key, value in changes.items():
        key = name if name and key in ROPE else key
        if key == "rope_theta" and name and key in config[name]:
            config[name][key] = value
        elif key in ROPE and value is None and "rope_theta" in (config.get(key) or {}):
            value = {"rope_type": "default", "rope_theta": config.pop(key)["rope_theta"]}
        elif key in ROPE and isinstance(value, Mapping) and "type" in value:
            value = {**value, "rope_type": value["type"]}
        is_inner = isinstance(value, Mapping) and isinstance(config.get(key), dict)
        config[key] = changed(config[key], value) if is_inner else value
    return config


def check_inner(was: Mapping[str, Any], now: Mapping[str, Any], changes: Mapping[str, Any]) -> None:
    """Refuse a key within a changed mapping that nothing would read."""
    was, now = ({**x, **(x.get("text_config") or {})} for x in (was, now))
    for name, inner in {**changes, **(changes.get("text_config") or {})}.items():
        if name in ROPE and isinstance(inner, Mapping):
            old, new = (x.get(ROPE[0]) or x.get(ROPE[1]) or {} for x in (was, now))
            _check_rope(name, old, new, inner)
        elif isinstance(inner, Mapping) and name != "text_config" and was.get(name):
            _check_known(name, inner, set(was[name]))


def _check_rope(name: str, was: Any, now: Any, changes: Mapping[str, Any]) -> None:
    _check_known(name, changes, {*was, *UNSCALED, *SCALING})
    for key, value in changes.items():
        if isinstance(value, Mapping):  # for one kind of layer
            _check_rope(f"{name}.{key}", was.get(key) or {}, now[key], value)
        elif key in SCALING and now.get("rope_type", now.get("type")) in (None, "default"):
            raise InputError(
                f"config: {name}.{key} has no effect without a rope_type, such as yarn."
            )


def _check_known(name: str, changes: Mapping[str, Any], known: set[str]) -> None:
    for key in (key for key in changes if key not in known):
        raise InputError(f'config: {name} has no field "{key}".{suggest(key, known)}')


def grown(params: Tree, new: Mapping[str, Param]) -> Tree:
    """With the shapes of `new`, whose tables have more rows: each the mean of the old ones."""
    found = {}
    for path, old in fp.leaves(params).items():
        if old.sizes != new[path].sizes:
            stored = old.stored and old.stored._replace(
                read=_Grown(old.stored.read, old.sizes), dtypes=_wide
            )
            found[path] = replace(old, shape=new[path].shape, stored=stored)
    return with_leaves(params, found)


def _wide(mesh: Mesh) -> dict[str, torch.dtype]:
    return {}


@dataclass(frozen=True)
class _Grown:
    """Each rank reads the whole table, on the host, for its mean."""

    read: Reader
    sizes: tuple[int, ...]

    def __call__(self, leaves: dict[str, Sharded], mesh: Mesh) -> None:
        for path, leaf in leaves.items():
            table = torch.empty(leaf.layout.shape, dtype=leaf.local.dtype)
            old, new = table.tensor_split([self.sizes[0]])
            self.read({path: as_sharded(old, mesh)}, mesh)
            new.copy_(old.mean(0, dtype=torch.float64))
            if leaf.layout.held:
                leaf.local.copy_(table[leaf.layout.box])


def taken(params: Tree, source: Tree, path_there: Callable[[str], str | None]) -> Tree:
    theirs, found = fp.leaves(source), {}
    for path, own in fp.leaves(params).items():
        if (name := path_there(path)) is None:
            found[path] = replace(own, stored=None)
        elif name not in theirs or not (stored := theirs[name].stored):
            raise InputError(f'the source has no weights at "{name}".{suggest(name, theirs)}')
        elif own.sizes == theirs[name].sizes:
            found[path] = replace(own, stored=stored)
        elif own.sizes[1:] == theirs[name].sizes and own.dims[0].name == "experts":
            found[path] = replace(own, stored=stored._replace(read=_Repeated(stored.read)))
        else:
            raise InputError(
                f"{path} is {own.sizes}, but the source's {name} is {theirs[name].sizes}."
            )
    return with_leaves(params, found)


@dataclass(frozen=True)
class _Repeated:
    read: Reader

    def __call__(self, leaves: dict[str, Sharded], mesh: Mesh) -> None:
        ones = {}
        for path, leaf in leaves.items():
            at = leaf.layout
            stored = at.stored if at.stored_dim else mesh.axes()
            one = replace(
                at,
                dims=at.dims[1:],
                split=at.split[1:],
                stored=stored,
                stored_dim=max(0, at.stored_dim - 1),
            )
            ones[path] = Sharded(leaf.local.new_empty(one.local_shape), one)
        self.read(ones, mesh)
        for path, leaf in leaves.items():
            leaf.local.copy_(ones[path].local)
