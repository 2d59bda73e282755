"""A step's arguments and results as a skeleton and a list of leaves.

Unlike torch's pytrees, this looks into a `Batch` and stops at a `Sharded`. It runs before every
replay while the GPU waits, so skeletons are plain tuples, which are quick to make and compare.
"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree

from fn_parallel.core.batch import Batch
from fn_parallel.core.layout import Sharded

Skeleton = tuple[Any, Any, list[Any]] | None  # a node's type, context and children; or a leaf


def flatten(tree: Any, leaves: list[Any]) -> Skeleton:
    """The skeleton of a tree, whose leaves are appended to `leaves`."""
    if isinstance(tree, Batch):
        parts = dict(tree.arrays), tree.targets, tree.real_tokens
        context = tree.axes, tree.first_row, tree.sequence
        return Batch, context, [flatten(part, leaves) for part in parts]
    if isinstance(tree, (Sharded, Tensor)) or (kind := node_type(tree)) is None:
        leaves.append(tree)
        return None
    children, context = pytree.SUPPORTED_NODES[kind].flatten_fn(tree)
    return kind, context, [flatten(child, leaves) for child in children]


def unflatten(skeleton: Skeleton, leaves: Iterator[Any]) -> Any:
    if skeleton is None:
        return next(leaves)
    kind, context, below = skeleton
    children = [unflatten(child, leaves) for child in below]
    if kind is not Batch:
        return pytree.SUPPORTED_NODES[kind].unflatten_fn(children, context)
    (arrays, targets, real_tokens), (axes, first_row, sequence) = children, context
    return Batch(arrays, axes, targets, first_row, real_tokens, sequence)


def node_type(tree: Any) -> Any:
    """The type that torch's pytrees know a container by, or None for a leaf."""
    kind = pytree._get_node_type(tree)
    return kind if kind in pytree.SUPPORTED_NODES else None


def batch_meshes(skeleton: Skeleton) -> list[Any]:
    if skeleton is None:
        return []
    kind, context, below = skeleton
    if kind is Batch:
        return [context[0].mesh]
    return [mesh for child in below if child for mesh in batch_meshes(child)]
