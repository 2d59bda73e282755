"""Which containers are pytree nodes, and how optree walks them.

Dicts keep their order, and None is a leaf, as in torch's pytrees. `torch.func` knows only those,
so a node is registered with both libraries, and one that torch alone knows is a node here too.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import optree
import torch
from torch import Tensor

from fn_parallel import _torch

Tree = Any
NAMESPACE = "fn_parallel"
IsLeaf = Callable[[Any], bool] | None

# optree sorts a dict's keys, except within this context. It is never left.
_KEEP_DICT_ORDER = ExitStack()
_KEEP_DICT_ORDER.enter_context(optree.dict_insertion_ordered(True, namespace=NAMESPACE))
_FROM_TORCH: set[Any] = set()  # the kinds in torch's registry that optree has been told of


def register(
    cls: type,
    take_apart: Callable[[Any], tuple[list[Any], Any, Sequence[str]]],
    put_together: Callable[[Any, Any], Any],
) -> None:
    """`take_apart(x) -> (children, context, their names)` and `put_together(context, children)`."""

    def with_keys(x: Any) -> tuple[list[Any], Any]:
        children, context, names = take_apart(x)
        return list(zip(map(_torch.AttributeKey, names), children, strict=True)), context

    optree.register_pytree_node(
        cls, take_apart, put_together, path_entry_type=optree.GetAttrEntry, namespace=NAMESPACE
    )
    _torch.register_pytree_node(
        cls,
        lambda x: take_apart(x)[:2],
        lambda children, context: put_together(context, list(children)),
        flatten_with_keys_fn=with_keys,
    )


def flatten(tree: Tree, is_leaf: IsLeaf = None) -> tuple[list[Any], optree.PyTreeSpec]:
    """The leaves, and the structure whose `unflatten` makes such a tree of others."""
    if len(_FROM_TORCH) != len(_torch.PYTREE_NODES):
        _register_torchs_nodes()
    return optree.tree_flatten(tree, is_leaf, none_is_leaf=True, namespace=NAMESPACE)


def map_trees(fn: Callable[..., Any], tree: Tree, *rest: Tree, is_leaf: IsLeaf = None) -> Tree:
    if torch.compiler.is_compiling():  # torch 2.11 would cut the graph at optree
        return _torch.tree_map(fn, tree, *rest, is_leaf=is_leaf)
    found, structure = flatten(tree, is_leaf)
    return structure.unflatten(map(fn, found, *map(structure.flatten_up_to, rest)))


def tensors(tree: Tree) -> list[Tensor]:
    return [x for x in flatten(tree)[0] if isinstance(x, Tensor)]


def map_only(kind: Any, fn: Callable[[Any], Any], tree: Tree) -> Tree:
    """Apply `fn` to the leaves of some types."""
    return map_trees(lambda x: fn(x) if isinstance(x, kind) else x, tree)


def _register_torchs_nodes() -> None:
    for kind, node in list(_torch.PYTREE_NODES.items()):
        if isinstance(kind, type) and not optree.register_pytree_node.get(
            kind, namespace=NAMESPACE
        ):
            take_apart, put_together = partial(_take_apart, node), partial(_put_together, node)
            optree.register_pytree_node(kind, take_apart, put_together, namespace=NAMESPACE)
        _FROM_TORCH.add(kind)


def _take_apart(node: Any, x: Any) -> tuple[Any, ...]:
    if node.flatten_with_keys_fn is None:
        return node.flatten_fn(x)
    keys = [key for key, _ in node.flatten_with_keys_fn(x)[0]]
    names = [getattr(k, "name", getattr(k, "key", getattr(k, "idx", k))) for k in keys]
    return *node.flatten_fn(x), names


def _put_together(node: Any, context: Any, children: Any) -> Any:
    return node.unflatten_fn(list(children), context)
