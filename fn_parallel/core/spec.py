"""The spec file."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import msgspec
import torch

from fn_parallel.core import settings
from fn_parallel.core.errors import InputError, suggest
from fn_parallel.core.mesh import Mesh
from fn_parallel.core.resolve import layouts
from fn_parallel.core.spec_keys import Keys, Names, Split, listed
from fn_parallel.core.trees import Tree, leaves, with_leaves

DIMENSIONS = ("vocab", "heads", "mlp", "experts", "expert_mlp")
MAX_AXES = 8  # every subset of the axes gets its process groups up front
MAX_RANKS = 2**17


class Spec(Keys, frozen=True, dict=True):
    """Where and how a job runs. Its numbers never depend on this. See docs/spec.md.

    Its arguments are the file's keys, and are checked as those are.

    >>> fp.Spec(mesh={"dp": 2, "tp": 4}, batch="dp", zero={"stage": 3}).min_ranks
    8
    """

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read and validate a YAML file."""
        with settings.blame(path):
            spec = cls.from_dict(settings.read(path))
        vars(spec)["source"] = path
        return spec

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """Validate a mapping with the keys of the YAML file."""
        return settings.convert(_without_nulls(data), cls)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy sent to another rank still knows its file."""
        return self.from_dict, (msgspec.to_builtins(self),), vars(self)

    def __post_init__(self) -> None:
        try:
            given = msgspec.to_builtins(self, enc_hook=_as_dict)
        except TypeError as error:
            raise InputError(f"a spec holds text, numbers, lists and dicts. {error}.") from None
        checked = settings.convert(_without_nulls(given), Keys)  # a constructor checks no type
        for name, value in msgspec.structs.asdict(checked).items():
            msgspec.structs.force_setattr(self, name, value)
        sizes = list(self.mesh.values())
        if not 0 < len(sizes) <= MAX_AXES:
            raise InputError(f"mesh must have 1 to {MAX_AXES} axes, as in {{dp: 2}}.")
        if sizes.count("auto") > 1:
            raise InputError('only one size in mesh may be "auto".')
        if self.min_ranks > MAX_RANKS:
            raise InputError(f"mesh has more than {MAX_RANKS} ranks, the limit.")
        if self.pipeline:
            self._check_axes("pipeline.axis", self.pipeline.axis)
        self._check_cut("batch", self.batch)
        self._check_cut("sequence", list(self.sequence))
        for name in set(listed(self.batch)) & set(self.sequence):
            raise InputError(f'axis "{name}" is in both batch and sequence. Keep it in one.')
        self._check_axes("zero.over", self.zero.over or [])
        self._check_split("split", self.split)
        for pattern, rule in self.leaves.items():
            self._check_split(f'leaves."{pattern}".split', rule.split or {})
            self._check_axes(f'leaves."{pattern}".replicated', rule.replicated or [])

    def _check_axes(self, where: str, names: Names) -> None:
        for name in listed(names):
            if name not in self.mesh:
                raise InputError(
                    f'{where} names axis "{name}", but the mesh has {", ".join(self.mesh)}.'
                    + suggest(name, self.mesh)
                )
            if listed(names).count(name) > 1:
                raise InputError(f'{where} names axis "{name}" twice.')

    def _check_cut(self, where: str, names: Names) -> None:
        self._check_axes(where, names)
        if self.pipeline and self.pipeline.axis in listed(names):
            raise InputError(
                f'{where} names "{self.pipeline.axis}", the axis of the pipeline, whose stages '
                "hold different layers. Use another axis."
            )

    def _check_split(self, where: str, split: Split) -> None:
        for name, axes in split.items():
            if name not in DIMENSIONS:
                raise InputError(
                    f'{where} names dimension "{name}", but models have {", ".join(DIMENSIONS)}.'
                    + suggest(name, DIMENSIONS)
                )
            self._check_cut(f"{where}.{name}", axes)

    @property
    def min_ranks(self) -> int:
        """The ranks in the mesh, counting an "auto" axis as 1."""
        return math.prod(size for size in self.mesh.values() if isinstance(size, int))

    def ranks_in(self, available: int) -> int:
        """How many it takes, of some that an "auto" axis may spread over."""
        spread = available // self.min_ranks if "auto" in self.mesh.values() else 1
        return self.min_ranks * max(1, spread)

    @property
    def source(self) -> str:
        """What messages call this spec."""
        return str(vars(self).get("source", "spec"))

    def resolve(self, params: Tree, mesh: Mesh, dtype: torch.dtype = torch.float32) -> Tree:
        """A `Layout` for each `Param` in the tree, for computing in `dtype`."""
        with settings.blame(self.source):
            return with_leaves(params, layouts(self, leaves(params), mesh, dtype))


def _as_dict(x: Any) -> dict[Any, Any]:
    if not isinstance(x, Mapping):
        raise TypeError(f"It cannot hold a {type(x).__name__}")
    return dict(x)


def _without_nulls(data: Mapping[str, Any]) -> dict[str, Any]:
    optional = "sequence", "remat", "offload"  # null is the same as leaving them out
    return {key: value for key, value in data.items() if value is not None or key not in optional}
