"""A module's leaves as the tensors of its source, which may have them cut apart or joined."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fn_parallel import InputError, Sharded
from fn_parallel.core.layout import Box
from fn_parallel.storage import hub


class Piece(NamedTuple):
    """A tensor that overlaps a leaf. If it has a dimension less, it is one of a stack."""

    tensor: str
    shape: tuple[int, ...]
    path: str
    at: tuple[int, ...]  # where its first element lies in the leaf, or would

    def overlap(self, box: Box) -> tuple[Box, tuple[Any, ...]] | None:
        """What it has of a box of the leaf: where in the tensor, and where in the box."""
        stacked = len(self.at) - len(self.shape)
        own, there = [], []
        for at, size, cut in zip(self.at, (1,) * stacked + self.shape, box, strict=True):
            if (start := max(at, cut.start)) >= (stop := min(at + size, cut.stop)):
                return None
            own.append(slice(start - at, stop - at))
            there.append(slice(start - cut.start, stop - cut.start))
        return tuple(own[stacked:]), (*(cut.start for cut in there[:stacked]), *there[stacked:])


@dataclass(frozen=True)
class Naming:
    """It is plain data, so an export from a checkpoint needs neither the source nor its code."""

    pieces: Sequence[Piece]

    @classmethod
    def stored(cls, pieces: Sequence[Any]) -> "Naming":
        return cls([Piece(name, tuple(x), path, tuple(at)) for name, x, path, at in pieces])

    def about(self) -> dict[str, Any]:
        return {"pieces": self.pieces}

    def read(self, tensors: hub.Tensors, leaves: Mapping[str, Sharded]) -> None:
        seen: dict[tuple[str, tuple[int, ...]], str] = {}
        for piece in self.pieces:
            if (leaf := leaves.get(piece.path)) is None:
                continue
            tensors.check(piece.tensor, piece.shape)
            if not (found := piece.overlap(leaf.layout.box)):
                continue
            out = leaf.local[found[1]]
            if (first := seen.setdefault(piece[2:], piece.tensor)) == piece.tensor:
                tensors.read(piece.tensor, piece.shape, found[0], out)
                continue
            tensors.read(piece.tensor, piece.shape, found[0], other := torch.empty_like(out))
            if not other.equal(out):
                raise InputError(
                    f"{tensors.folder}: config.json ties {piece.tensor} to {first}, but they "
                    'differ. Set "tie_word_embeddings" to false.'
                )

    def dtypes(self, tensors: hub.Tensors, paths: Collection[str]) -> dict[str, torch.dtype]:
        found: dict[str, torch.dtype] = {}
        for piece in (piece for piece in self.pieces if piece.path in paths):
            tensors.check(piece.tensor, piece.shape)
            dtype = tensors.dtype_of_latest()
            found[piece.path] = torch.promote_types(found.get(piece.path, dtype), dtype)
        return found

    def named(self, wholes: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """A leaf that no piece is of keeps its path."""
        by_leaf, missing = defaultdict(list), Counter(piece.tensor for piece in self.pieces)
        for piece in self.pieces:
            by_leaf[piece.path].append(piece)
        begun: dict[str, Tensor] = {}
        for path, x in wholes:
            if path not in by_leaf:
                yield path, x
            for piece in by_leaf.get(path, ()):
                if piece.tensor not in begun:
                    begun[piece.tensor] = x.new_empty(piece.shape)
                if found := piece.overlap(tuple(slice(0, size) for size in x.shape)):
                    begun[piece.tensor][found[0]] = x[found[1]]
                missing[piece.tensor] -= 1
                if not missing[piece.tensor]:
                    yield piece.tensor, begun.pop(piece.tensor)

    def write_adapter(self, wholes: Iterable[tuple[str, Tensor]], folder: Path) -> None:
        raise InputError("the model has no LoRA to export as an adapter.")

    def misfits(self, shapes: Mapping[str, tuple[int, ...]]) -> set[str]:
        """The leaves that the pieces do not fill, and those that share a tensor with more in it."""
        filled, used, wrong = Counter[str](), Counter[str](), set()
        places = set()
        for piece in self.pieces:
            whole = tuple(slice(0, size) for size in shapes[piece.path])
            found = piece.overlap(whole) if len(piece.at) == len(whole) else None
            size = math.prod(cut.stop - cut.start for cut in found[0]) if found else 0
            filled[piece.path] += size * (piece[2:] not in places)
            used[piece.tensor] += size
            places.add(piece[2:])
        wrong = {x.path for x in self.pieces if used[x.tensor] != math.prod(x.shape)}
        return wrong | {path for path, shape in shapes.items() if filled[path] != math.prod(shape)}
