"""Which of a row's tokens each rank holds. A token's place in its row is its *column*."""

from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from fn_parallel.core import recording
from fn_parallel.core.mesh import Axes, Mesh


@dataclass(frozen=True)
class Sequence:
    """The axes that split positions, by the way that attention reaches across them.

    Along `ring` a rank holds an early and a late run of columns, so that all have the same causal
    work. That share is cut into consecutive parts along `all_to_all`, and those along `gather`.
    """

    ring: Axes
    all_to_all: Axes
    gather: Axes

    @classmethod
    def whole(cls, mesh: Mesh) -> Self:
        return cls(mesh.axes(), mesh.axes(), mesh.axes())

    @property
    def axes(self) -> Axes:
        return self.ring | self.all_to_all | self.gather

    def pad(self, x_BS: Tensor, fill: int) -> Tensor:
        """Whole rows, made just long enough to split evenly."""
        missing = -x_BS.shape[1] % (self.axes.size * min(2, self.ring.size))
        return F.pad(x_BS, (0, missing), value=fill) if missing else x_BS

    def local_positions(self, x_BS: Tensor, fill: int) -> Tensor:
        """This rank's columns of whole rows."""
        x_BS = self.pad(x_BS, fill)
        if self.axes.size == 1:
            return x_BS
        return x_BS[:, recording.to_device(self.columns(x_BS.shape[1]), x_BS.device)]

    def columns(self, length: int, *joined: Axes) -> Tensor:
        """This rank's columns of a padded row, once gathered along each of `joined` in turn."""
        grid = torch.arange(length)
        if self.ring.size > 1:
            early, late = grid.view(2, self.ring.size, -1)
            grid = torch.cat([early, late.flip(0)], 1)
        names = [*self.ring.names, *self.all_to_all.names, *self.gather.names]
        kept = [name for axes in reversed(joined) for name in axes.names]
        fixed = [name for name in names if name not in kept]
        mesh = self.ring.mesh
        grid = grid.view(*[mesh.shape[name] for name in names], -1)
        grid = grid.permute(*map(names.index, fixed + kept), -1)
        return grid[tuple(mesh.axes(name).index for name in fixed)].flatten()
