"""Pytrees with dotted leaf paths. They are torch's own, so `torch.func` takes them as they are."""

import dataclasses
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import nullcontext
from fnmatch import fnmatchcase
from typing import Any, TypeVar, dataclass_transform

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from fn_parallel.core import fast, host
from fn_parallel.core.errors import InputError, suggest
from fn_parallel.core.layout import Dim, Sharded, borrow, storage_id

Tree = Any
T = TypeVar("T")


@dataclass_transform(frozen_default=True)
def node(cls: type[T]) -> type[T]:
    """Make a class a frozen dataclass and a pytree node. A field that is None is no leaf."""
    frozen: Any = dataclasses.dataclass(frozen=True)(cls)
    fields = [field.name for field in dataclasses.fields(frozen)]

    def flatten(tree: Any) -> tuple[list[Any], tuple[str, ...]]:
        names = tuple(name for name in fields if getattr(tree, name) is not None)
        return [getattr(tree, name) for name in names], names

    def with_keys(tree: Any) -> tuple[list[Any], tuple[str, ...]]:
        children, names = flatten(tree)
        return list(zip(map(pytree.GetAttrKey, names), children, strict=True)), names

    def unflatten(children: Iterable[Any], names: tuple[str, ...]) -> Any:
        return frozen(**dict.fromkeys(fields) | dict(zip(names, children, strict=True)))

    pytree.register_pytree_node(frozen, flatten, unflatten, flatten_with_keys_fn=with_keys)
    return frozen


def tree_map(fn: Callable[..., Any], tree: Tree, *rest: Tree) -> Tree:
    """Apply `fn` to the tensors of some trees. `Sharded` leaves keep the first tree's layouts."""
    found = pytree.tree_leaves(tree, is_leaf=_is_leaf)
    # So that a function which closes over a norm or a loss works on offloaded leaves too.
    offloaded = any(_is_leaf(x) and x.layout.device != x.layout.mesh.device for x in found)
    with host.WithScalars() if offloaded else nullcontext():
        mapped = pytree.tree_map(fn, tree, *rest)
    if not any(map(_is_leaf, found)) or fast.transformed() or torch.compiler.is_compiling():
        return mapped
    # Where `fn` gave back its argument or a view of it, a donation must reach both trees.
    given = pytree.tree_leaves((tree, rest), is_leaf=_is_leaf)
    owners = {_storage(x): x for x in given if _is_leaf(x)}

    def linked(x: Any) -> Any:
        shared = _is_leaf(x) and (storage := _storage(x)) and owners.get(storage)
        return borrow(shared, x.local, x.layout) if shared else x

    return map_leaves(linked, mapped)


def _storage(leaf: Sharded) -> int | None:
    """None for a sparse tensor, and for what torch puts in a leaf's place, as `vmap` does."""
    is_dense = isinstance(x := leaf.local, Tensor) and x.layout == torch.strided
    return storage_id(x) if is_dense else None


def leaves(tree: Tree) -> dict[str, Any]:
    """Each leaf by its path, such as "layers.0.attn.q". A `Sharded` counts as a leaf."""
    found = pytree.tree_leaves_with_path(tree, is_leaf=_is_leaf)
    named = {".".join(map(_name, keys)): leaf for keys, leaf in found}
    if len(named) < len(found):
        raise InputError("two leaves of the tree have the same dotted path; rename one.")
    return named


def map_leaves(fn: Callable[[Any], Any], tree: Tree) -> Tree:
    """Like `tree_map`, but `fn` gets each `Sharded` whole."""
    return pytree.tree_map(fn, tree, is_leaf=_is_leaf)


def with_leaves(tree: Tree, new: Mapping[str, Any]) -> Tree:
    """The tree with the leaves at some paths replaced."""
    values = iter([new.get(path, leaf) for path, leaf in leaves(tree).items()])
    return map_leaves(lambda _: next(values), tree)


def match(pattern: str, paths: Collection[str], where: str) -> set[str]:
    """The paths that an fnmatch pattern selects. There must be some."""
    found = {pattern} if pattern in paths else {p for p in paths if fnmatchcase(p, pattern)}
    if not found:
        examples = ", ".join(list(paths)[:4])
        raise InputError(
            f'{where}: "{pattern}" matches no leaf. Leaves have paths such as {examples}.'
            + suggest(pattern, paths)
        )
    return found


def select(patterns: str | Sequence[str], paths: Collection[str], where: str) -> set[str]:
    """The paths that some pattern selects and no "!pattern" excludes."""
    patterns = [patterns] if isinstance(patterns, str) else patterns
    included = [match(p, paths, where) for p in patterns if not p.startswith("!")]
    excluded = [match(p[1:], paths, where) for p in patterns if p.startswith("!")]
    chosen = set(paths) if excluded and not included else set().union(*included)
    return chosen.difference(*excluded)


def block_of(path: str) -> str | None:
    """The block that a leaf is in: such as "layers.3.", or else up to the path's first number."""
    found = re.match(r"(?:.*?\.)??layers\.\d+\.", path) or re.match(r"(?:.*?\.)??\d+\.", path)
    return found[0] if found else None


def hidden_matrices(dims: Mapping[str, tuple[Dim, ...]]) -> set[str]:
    """The paths of blocks' matrices, less tables, and routers by our name or others'.

    Checkpoints of Muon and LoRA hold tensors for just these, so the choice cannot change.
    """
    routers = ".router", ".router.weight", ".gate.weight"
    inside = {path for path in dims if block_of(path) and not path.endswith(routers)}
    return {path for path in inside if len(dims[path]) in (2, 3) and not is_table(dims[path])}


def is_table(dims: tuple[Dim, ...]) -> bool:
    """An embedding or a head. A module's has "tokens", which no spec can split."""
    return any(dim.name in ("vocab", "tokens") for dim in dims)


def _is_leaf(x: Any) -> bool:
    return isinstance(x, Sharded)


def _name(key: Any) -> str:
    return str(getattr(key, "name", getattr(key, "key", getattr(key, "idx", key))))
