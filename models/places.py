"""Where a leaf is among the tensors of a Hugging Face folder."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from fn_parallel import Sharded
from fn_parallel.core.layout import Box
from fn_parallel.storage import hub


class Part(NamedTuple):
    """What to read of a leaf, and where to."""

    shape: tuple[int, ...]
    box: Box
    out: Tensor

    @classmethod
    def of(cls, leaf: Sharded | None, shape: tuple[int, ...]) -> Self:
        """For no leaf it is empty, and reading it only checks the tensor."""
        if leaf is None:
            return cls(shape, (slice(0, 0),) * len(shape), torch.empty((0,) * len(shape)))
        box = leaf.layout.box if leaf.layout.held else (slice(0, 0),) * len(shape)
        out = leaf.local if leaf.layout.held else torch.empty((0,) * len(shape))
        return cls(leaf.layout.shape, box, out)


class Place(NamedTuple):
    """A tensor's outputs are `groups` of `parts` equal runs. A leaf has `runs` of each."""

    name: str
    part: int = 0  # the first of them
    parts: int = 1
    transposed: bool = False  # whether the files have a matrix's inputs first
    runs: int = 1
    groups: int = 1
    axis: int = -2  # of the leaf's outputs, unless it is a vector

    @classmethod
    def parse(cls, text: str) -> Self:
        """A name, with ".T" if it is transposed, and then ":i/n" for part i of n."""
        name, _, share = text.partition(":")
        part, parts = map(int, (share or "0/1").split("/"))
        return cls(name.removesuffix(".T"), part, parts, name.endswith(".T"))

    @classmethod
    def among(cls, name: str, sizes: Sequence[int], index: int, **more: Any) -> Self:
        """Where a group's outputs are those of several leaves, of these relative sizes."""
        return cls(name, sum(sizes[:index]), sum(sizes), runs=sizes[index], **more)

    def outputs(self, size: int) -> Tensor:
        """Which of the tensor's are the leaf's `size` outputs."""
        every = torch.arange(size // self.runs * self.parts).view(self.groups, self.parts, -1)
        return every[:, self.part : self.part + self.runs].flatten()

    def read(self, tensors: hub.Tensors, part: Part) -> None:
        shape, box, out = list(part.shape), list[slice | Tensor](part.box), part.out
        if self.parts > 1:
            axis = self._axis(len(shape))
            box[axis] = self.outputs(shape[axis])[box[axis]]
            shape[axis] = shape[axis] // self.runs * self.parts
        if self.transposed and len(shape) > 1:
            shape[-2:], box[-2:], out = shape[:-3:-1], box[:-3:-1], out.mT
        tensors.read(self.name, shape, tuple(box), out)

    def joined(self, pieces: Sequence[Tensor]) -> Tensor:
        """The tensor, from all of its leaves in order."""
        x, axis = pieces[0], self._axis(pieces[0].ndim)
        if self.parts > 1:
            grouped = [piece.unflatten(axis, (self.groups, -1)) for piece in pieces]
            x = torch.cat(grouped, axis + 1).flatten(axis, axis + 1)
        return x.mT if self.transposed and x.ndim > 1 else x

    def _axis(self, dims: int) -> int:
        return self.axis % dims
