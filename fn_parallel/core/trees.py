"""Pytrees with dotted leaf paths."""

import dataclasses
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import nullcontext
from fnmatch import fnmatchcase
from typing import Any, TypeAlias, TypeVar, dataclass_transform

import optree
import torch

from fn_parallel.core import host, nodes, partwise
from fn_parallel.core.errors import InputError, suggest
from fn_parallel.core.layout import Dim, Sharded

Tree: TypeAlias = Any
T = TypeVar("T")


@dataclass_transform(frozen_default=True)
def node(cls: type[T]) -> type[T]:
    """Make a class a frozen dataclass and a pytree node. A field that is None is no leaf.

    >>> @fp.node
    ... class Linear:
    ...     weight: torch.Tensor
    ...     bias: torch.Tensor | None = None
    >>> list(fp.leaves(Linear(torch.ones(2))))
    ['weight']
    """
    frozen: Any = dataclasses.dataclass(frozen=True)(cls)
    fields = [field.name for field in dataclasses.fields(frozen)]

    def take_apart(tree: Any) -> tuple[list[Any], tuple[str, ...], tuple[str, ...]]:
        names = tuple(name for name in fields if getattr(tree, name) is not None)
        return [getattr(tree, name) for name in names], names, names

    def put_together(names: tuple[str, ...], children: Sequence[Any]) -> Any:
        return frozen(**dict.fromkeys(fields) | dict(zip(names, children, strict=True)))

    nodes.register(frozen, take_apart, put_together)
    return frozen


@node
class Biased:
    """A leaf that has this node's own path, and its bias, whose path has "_bias" added."""

    weight: Any
    bias: Any


def tree_map(fn: Callable[..., Any], tree: Tree, *rest: Tree) -> Tree:
    """Apply `fn` to the tensors of some trees. `Sharded` leaves keep the first tree's layouts.

    `fn` takes one tensor from `tree` and one from each of `rest`, which must lie alike. It sees
    only this rank's part of a leaf, so reducing over a dimension that is split is refused.

    >>> zeros = fp.tree_map(torch.sub, params, params)
    >>> zeros["embed"].layout == params["embed"].layout
    True
    """
    if torch.compiler.is_compiling():
        return nodes.map_trees(fn, tree, *rest)
    found = flatten(tree)[0]
    # So that a function which closes over a norm or a loss works on offloaded leaves too.
    offloaded = any(x.layout.device != x.layout.mesh.device for x in filter(_is_sharded, found))
    with host.WithScalars() if offloaded else nullcontext():
        return nodes.map_trees(partwise.checked(fn, found), tree, *rest)


def leaves(tree: Tree) -> dict[str, Any]:
    """Each leaf by its path, such as "layers.0.attn.q". A `Sharded` counts as a leaf.

    >>> fp.leaves({"layers": [{"up": 1}, {"up": 2}]})
    {'layers.0.up': 1, 'layers.1.up': 2}
    """
    return _by_path(*flatten(tree))


def _by_path(found: list[Any], structure: optree.PyTreeSpec) -> dict[str, Any]:
    named = dict(zip(map(_path, structure.accessors()), found, strict=True))
    if len(named) < len(found):
        raise InputError("two leaves of the tree have the same dotted path; rename one.")
    return named


def flatten(tree: Tree) -> tuple[list[Any], optree.PyTreeSpec]:
    """The leaves, of which a `Sharded` is one, and the structure that can `unflatten` others."""
    return nodes.flatten(tree, _is_sharded)


def sharded_leaves(tree: Tree) -> list[Sharded]:
    return list(filter(_is_sharded, flatten(tree)[0]))


def map_leaves(fn: Callable[..., Any], tree: Tree, *rest: Tree) -> Tree:
    """Like `tree_map`, but `fn` gets each `Sharded` whole."""
    return nodes.map_trees(fn, tree, *rest, is_leaf=_is_sharded)


def with_leaves(tree: Tree, new: Mapping[str, Any]) -> Tree:
    """The tree with the leaves at some paths replaced."""
    found, structure = flatten(tree)
    return structure.unflatten([new.get(p, x) for p, x in _by_path(found, structure).items()])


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


def first_matches(patterns: Iterable[str], paths: Collection[str], where: str) -> list[set[str]]:
    """For each pattern, the paths that it matches and no earlier one does. There must be some."""
    found: list[set[str]] = []
    for pattern in patterns:
        found.append(match(pattern, paths, where).difference(*found))
        if not found[-1]:
            raise InputError(f'{where}: "{pattern}" matches only leaves that are taken.')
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
    routers = ".router", ".router.weight", ".gate.weight", ".moe.shared_router"
    others: tuple[str, ...] = (
        *routers,
        ".experts.gate_bias",
        ".experts.up_bias",
        ".experts.down_bias",
    )
    others += ".delta.q_conv", ".delta.k_conv", ".delta.v_conv"
    inside = {path for path in dims if block_of(path) and not path.endswith(others)}
    return {path for path in inside if len(dims[path]) in (2, 3) and not is_table(dims[path])}


def is_table(dims: tuple[Dim, ...]) -> bool:
    """An embedding or a head. A module's has "tokens", which no spec can split."""
    return any(dim.name in ("vocab", "tokens") for dim in dims)


def _is_sharded(x: Any) -> bool:
    return isinstance(x, Sharded)


def _path(steps: optree.PyTreeAccessor) -> str:
    names: list[str] = []
    for step in steps:
        if step.type is Biased and names:
            names[-1] += "_bias" * (step.entry == "bias")
        else:
            names.append(
                str(step.field if isinstance(step, optree.NamedTupleEntry) else step.entry)
            )
    return ".".join(names)
