"""A changed block, taken out of its model with random weights, for trials."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

import fn_parallel as fp
from fn_parallel.models import probe
from fn_parallel.models.decoder import Decoder, seeds_of
from fn_parallel.models.initial import drawn
from fn_parallel.models.layers import Context
from fn_parallel.models.layers.layer import call, identity, parts


class LoneBlock:
    """`name` is its path. The last norm counts as a block. Blocks of one `kind` behave alike."""

    def __init__(self, decoder: Decoder, name: str) -> None:
        self.name, self.layer = name, parts(decoder)[name]
        self.decoder = replace(decoder, layers=(self.layer,))
        self.kind = identity(self.layer), name.partition(".")[0]
        self.described = {"layer": self.layer.params}  # a tree, even for a norm's one leaf

    @cached_property
    def weights(self) -> Any:
        """In float32 on the CPU, in the memory of about one matrix."""
        return probe.weights(self.described, partial(_vectors, fp.leaves(self.described)))["layer"]

    def inputs(self, length: int) -> Tensor:
        """Two random ones, each [T, D]."""
        width = self.decoder.stream if self.name.startswith("layers.") else self.decoder.width
        generator = torch.Generator().manual_seed(0)
        return torch.randn(2, length, width, generator=generator, dtype=torch.float32)

    def context(
        self,
        positions: Sequence[Sequence[int]],
        key: Tensor | None = None,
        spec: fp.Spec = probe.SPEC,
        mesh: fp.Mesh = probe.MESH,
    ) -> Context:
        positions_BS = torch.tensor(positions)
        batch = fp.data.batch(positions_BS, spec, mesh, positions=positions_BS)
        return replace(self.decoder.context(batch, torch.float32), seeds=seeds_of(batch, key, 1)[0])

    def __call__(self, x_TD: Tensor, at: Context) -> tuple[Tensor, Any]:
        return call(self.name, self.layer, self.weights, x_TD, at)


def changed_blocks(decoder: Decoder, changed: list[str]) -> dict[str, LoneBlock]:
    """Those that have one of some paths in them, by their own."""
    names = [x for x in parts(decoder) if any(f"{path}.".startswith(f"{x}.") for path in changed)]
    return {name: LoneBlock(decoder, name) for name in names}


def _vectors(params: dict[str, fp.Param], layouts: dict[str, fp.Layout]) -> dict[str, fp.Sharded]:
    """A trainable one is about 1, since a gate that starts nearly closed would hide its path."""

    def about_one(key: Tensor, positions: Tensor) -> Tensor:
        return 0.5 + fp.uniform(key, positions)

    own = {path: params[path] for path in layouts}
    trained = {p: replace(x, init=about_one) for p, x in own.items() if not (x.buffer or x.frozen)}
    return drawn(own | trained, layouts, seed=0)
