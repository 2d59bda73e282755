"""A step's arguments and results as a structure and a list of leaves.

Unlike other trees, these are opened at a `Batch`, whose arrays and counts are inputs of a replay.
"""

from typing import Any, NamedTuple

from optree import PyTreeSpec

from fn_parallel.core import trees
from fn_parallel.core.batch import Batch
from fn_parallel.core.mesh import Mesh


class Structure(NamedTuple):
    tree: PyTreeSpec
    # By their places among the tree's leaves: each batch's names of arrays, and its other fields.
    batches: dict[int, tuple[Any, ...]]

    @property
    def meshes(self) -> list[Mesh]:
        return [axes.mesh for _, axes, *_ in self.batches.values()]

    def unflatten(self, leaves: list[Any]) -> Any:
        own, rest = leaves[: self.tree.num_leaves], iter(leaves[self.tree.num_leaves :])
        for i, (names, axes, first_row, *others) in self.batches.items():
            arrays = {name: next(rest) for name in names}
            own[i] = Batch(arrays, axes, next(rest), first_row, next(rest), *others)
        return self.tree.unflatten(own)


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    """A batch leaves None in its place, and its parts come after all the other leaves."""
    leaves, structure = trees.flatten(tree)
    batches = {i: x for i, x in enumerate(leaves) if isinstance(x, Batch)}
    for i, x in batches.items():
        leaves[i] = None
        leaves += [*x.arrays.values(), x.targets, x.real_tokens]
    fields = {
        i: (list(x.arrays), x.axes, x.first_row, x.sequence, x.held, x.group)
        for i, x in batches.items()
    }
    return leaves, Structure(structure, fields)
