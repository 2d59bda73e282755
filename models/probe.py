"""Which tokens a user's model reads to make a prediction, found by trying it on one short row.

The loss may have other terms, such as a balance loss, that rightly read every token. So a
prediction is seen as the difference between the losses of two labels, in which those cancel.
"""

import math
import statistics
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from itertools import product
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

import fn_parallel as fp
from fn_parallel import Batch, Layout, Mesh, Sharded, Spec
from fn_parallel.core import recording
from fn_parallel.core.batch import IGNORE
from fn_parallel.core.trees import Tree, with_leaves

T = TypeVar("T")
Weights = Callable[[], Tree]
SPEC, MESH = Spec(mesh={"dp": 1}), Mesh({"dp": 1})
# Two documents of four tokens. The second one's first two predictions are watched.
ROW = [3, 4, 5, 6, 7, 4, 6, 5]
OTHER_END = [3, 4, 5, 6, 7, 4, 3, 1]
OTHER_START = [6, 7, 1, 5, 7, 4, 6, 5]
LABELS = [4, 6], [5, 3], [2, 7]
SHIFT = 16  # from the start of one random matrix to that of the next
MAX_FROZEN = 2**28  # elements of frozen matrices that keep their values, since they may be masks

SEES_TARGETS = (
    "the model reads later tokens, so it would see its own targets and learn nothing. Give it a "
    "causal mask (is_decoder=True for BERT and its kin), or an objective of your own."
)
MIXES = "the model reads across the documents that are packed in a row"


class Reach(NamedTuple):
    """Each is None if the model could not be tried, or if its loss ignores the targets."""

    later_tokens: bool | None = None
    other_documents: bool | None = None

    def check(self, batch: Any) -> None:
        """Refuse rows that the model would get wrong. Every rank has all, so all refuse."""
        if not (any(self) and isinstance(batch, Batch)):
            return
        arrays = [batch.arrays.get(name) for name in ("tokens", "targets", "positions")]
        if any(x is None or x.is_meta for x in arrays):
            return
        tokens, targets, positions = (x for x in arrays if x is not None)
        learnt = targets[..., :-1] != IGNORE
        if self.later_tokens:
            next_token = ((targets[..., :-1] == tokens[..., 1:]) | ~learnt).all()
            recording.refuse(learnt.any() & next_token, SEES_TARGETS)
        if self.other_documents:
            packed = ~positions[..., 1:].all() & ~(learnt.any() & bool(self.later_tokens))
            recording.refuse(packed, f"{MIXES}. Give it one to a row, with pack=False.")


def reach(loss: Callable[..., Any], make: Weights, vocab: int | None, length: int = 0) -> Reach:
    """On this process's CPU, with no collectives, and with memory for about one matrix."""

    def losses(params: Tree, batch: Callable[[list[int], list[int]], Batch]) -> Reach:
        mean, rows = fp.evaluate(loss), (ROW, OTHER_END, OTHER_START)
        found = [[float(mean(params, batch(row, x))[0]) for x in LABELS] for row in rows]
        return _judge(torch.tensor(found, dtype=torch.float64))

    return attempt(losses, make, vocab, length) or Reach()


def attempt(
    use: Callable[..., T], make: Weights, known_vocab: int | None, length: int = 0
) -> T | None:
    """`use(params, batch)` on the first kind of row that the model takes, if any.

    `batch(row, labels)` makes that kind. A model may have a tiny vocabulary, or need its `length`.
    """

    def batch(vocab: int, size: int, row: list[int], labels: list[int]) -> Batch:
        ids, positions = torch.tensor(row).repeat(size)[:size], torch.arange(size)
        wanted = torch.full([size], IGNORE)
        wanted[5:7], positions[4:] = torch.tensor(labels) % vocab, torch.arange(size - 4)
        return fp.data.batch(ids[None] % vocab, SPEC, MESH, wanted[None], positions[None])

    sizes = [len(ROW), *[length] * (length > len(ROW))]
    with torch.random.fork_rng([]), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        params = cache(make)
        for size, vocab in product(sizes, [known_vocab] if known_vocab else [8, 2]):
            with suppress(Exception):  # it takes other arrays, or runs only on a GPU
                return use(params(), partial(batch, vocab, size))
    return None


def _judge(losses: Tensor) -> Reach:
    base, other_end, other_start = losses[:, 1:] - losses[:, :1]
    rounding = 32 * torch.finfo(torch.float32).eps * losses.abs().max()
    if not base.norm() > rounding:
        return Reach()
    limit = rounding + 1e-4 * base.norm()
    return Reach(bool((other_end - base).norm() > limit), bool((other_start - base).norm() > limit))


def weights(described: Tree, values: Callable[[dict[str, Layout]], dict[str, Sharded]]) -> Tree:
    """Random matrices, all views of one run of numbers. A model's own may hide a path at first.

    `values` gives the model's own for the other leaves.
    """
    params = fp.leaves(described)
    layouts = fp.leaves(SPEC.resolve(described, MESH, torch.float32))
    sizes = {path: math.prod(layout.shape) for path, layout in layouts.items()}
    few_frozen = sum(sizes[path] for path, x in params.items() if x.frozen) < MAX_FROZEN
    kept = {
        path: layouts[path]
        for path, x in params.items()
        if x.buffer or len(x.shape) < 2 or (x.frozen and few_frozen)
    }
    found = values(kept)
    normal = partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    for path, leaf in found.items():
        if not (params[path].buffer or params[path].frozen or (leaf.local.abs() > 0.01).any()):
            leaf.local.copy_(0.1 * normal(leaf.local.shape))  # a gate that starts nearly closed
    if matrices := [path for path in params if path not in kept]:
        width = statistics.median(min(layouts[path].shape[-2:]) for path in matrices)
        views = {path: _strides(layouts[path]) for path in matrices}
        numbers = normal([max(span for _, span in views.values()) + SHIFT * len(matrices)])
        numbers *= 0.5 / math.sqrt(max(1, width))
        for i, path in enumerate(matrices):
            view = numbers.as_strided(layouts[path].shape, views[path][0], SHIFT * i)
            found[path] = Sharded(view, layouts[path])
    return with_leaves(described, found)


def _strides(layout: Layout) -> tuple[list[int], int]:
    """Those of a random matrix, and how many numbers it spans. Experts overlap, as matrices do."""
    strides = [math.prod(layout.shape[i + 1 :]) for i in range(len(layout.shape))]
    if layout.dims[0].name == "experts":
        return [SHIFT, *strides[1:]], strides[0] + SHIFT * layout.shape[0]
    return strides, math.prod(layout.shape)
