"""One call of a step under `jit`: its arguments, and a run of its Python on them."""

import enum
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fn_parallel import _torch
from fn_parallel.core import recording
from fn_parallel.core.errors import InputError
from fn_parallel.core.layout import Sharded
from fn_parallel.core.numbers import DTYPES, Number, plain
from fn_parallel.core.reverse import in_order
from fn_parallel.engine import donation
from fn_parallel.engine.fusion import peek
from fn_parallel.engine.jit.surroundings import Surroundings
from fn_parallel.engine.jit.trees import Structure, flatten

CONSTANTS = (type(None), int, float, str, bytes, enum.Enum, torch.dtype, torch.device)


class Arguments:
    """Tensors and numbers are `inputs`. All else is in the `key`, with the inputs' shapes."""

    def __init__(
        self, step: Callable[..., Any], donate: int | None, args: Any, kwargs: Any
    ) -> None:
        self.step, self.donate = step, donate
        self.leaves: list[Any] = []
        self.names = list(kwargs)
        self.structures: list[tuple[Structure, int, int]] = []  # each with its run of the leaves
        self.donated = range(0)
        for position, argument in enumerate([*args, *kwargs.values()]):
            start, (found, structure) = len(self.leaves), flatten(argument)
            self.leaves += found
            self.structures.append((structure, start, len(self.leaves)))
            if position == donate:
                self.donated = range(start, len(self.leaves))
        # The GPU waits for all this, so a state's many leaves are gone through as little as may be.
        self.parts = {i: peek(x) for i, x in enumerate(self.leaves) if isinstance(x, Sharded)}
        layouts = [self.leaves[i].layout for i in self.parts]
        rest = {i: x for i, x in enumerate(self.leaves) if i not in self.parts}
        shapes = {i: _shape(x, i in self.donated) for i, x in rest.items()}
        self.inputs = [*self.parts, *(i for i in rest if shapes[i] is not None)]  # their places
        self.others = [x for i, x in rest.items() if shapes[i] is None]
        kinds = [(x.shape, x.dtype, x.stride()) for x in self.parts.values()]
        self.key = (
            self.names,
            self.structures,
            layouts,
            [x.settings for x in layouts],
            kinds,
            shapes,
        )
        self.surroundings = self.look_around()
        self.offloads = any(layout.offload != "none" for layout in layouts)
        meshes = [x.stored.mesh for x in layouts] + [
            m for x, *_ in self.structures for m in x.meshes
        ]
        self.meshes = list(dict.fromkeys(meshes + self.surroundings.meshes))
        tensors = [x for x in rest.values() if isinstance(x, Tensor)]
        devices = [x.device for x in (*self.meshes, *tensors, *self.surroundings.tensors)]
        self.device = next((x for x in devices if x.type != "cpu"), torch.device("cpu"))
        self.differentiated = torch.is_grad_enabled() and any(
            x.requires_grad for x in (*self.parts.values(), *tensors)
        )

    def look_around(self) -> Surroundings:
        return Surroundings(self.step, *self.others)

    def on_device(self, i: int, copy: bool = False) -> Any:
        """An input as the step sees it."""
        leaf = self.leaves[i]
        if not isinstance(leaf, Sharded | Tensor):
            return Number.of(torch.full((), leaf, dtype=_shape(leaf, True), device=self.device))
        x = tensor_of(leaf)
        # Inputs are told apart by identity, and those that are one tensor now may not be next time.
        x = x if self._first_places[id(x)] == i else x.detach()
        if isinstance(leaf, Sharded):
            return Sharded(x.clone() if copy else x, leaf.layout)
        return x.to(self.device, copy=copy, memory_format=torch.contiguous_format).contiguous()

    @cached_property
    def _first_places(self) -> dict[int, int]:
        return {id(self.parts.get(i, self.leaves[i])): i for i in reversed(self.inputs)}


class Trace:
    """The step's Python, run on some `inputs` up to its update of the donated leaves."""

    def __init__(self, given: Arguments, inputs: dict[int, Any], run: recording.Run) -> None:
        tensors = [tensor_of(x) for x in inputs.values()]
        versions = [_torch.version(x) for x in tensors if not x.is_inference()]
        run.inputs = {x.untyped_storage().data_ptr() for x in inputs.values() if type(x) is Tensor}
        leaves = [inputs.get(i, leaf) for i, leaf in enumerate(given.leaves)]
        values = [x.unflatten(leaves[start:stop]) for x, start, stop in given.structures]
        args = values[: len(values) - len(given.names)]
        kwargs = dict(zip(given.names, values[len(args) :], strict=True))
        # On a thread of autograd's own, a backward pass would not know that it is being recorded.
        with recording.running(run), in_order(), run.watch or nullcontext():
            self.donation = donation.begin(given.step, given.donate, args, kwargs)
        self.run = run
        self.outputs, self.structure = flatten(self.donation.result)
        if run.watch:
            run.watch.note("its result", repr(self.structure), self.outputs)
            if versions != [_torch.version(x) for x in tensors if not x.is_inference()]:
                run.watch.found("changes an argument in place. Return a new tensor instead.")
            for x in self.outputs:
                is_given = any(x is other for other in given.others)
                if not (isinstance(x, (Sharded, Tensor, *CONSTANTS)) or is_given):
                    run.watch.found(f"returns a {type(x).__name__}. Make it a tree, with fp.node.")
        self.readings = Readings(run, [plain(x) for x in self.outputs if isinstance(x, Number)])

    def finish(self) -> None:
        """Update the donated leaves, and compute any other pending result."""
        self.run.watch = None
        with recording.running(self.run):
            self.donation.finish()

    def capture_update(self) -> set[Sharded]:
        """The same while no kernel runs, so no leaf is given up. Returns those that it will be."""
        self.run.watch = None
        with recording.running(self.run):
            return self.donation.overwrite()


class Readings:
    """All that the host reads after a step, joined into one tensor for each dtype."""

    def __init__(self, run: recording.Run, numbers: list[Tensor]) -> None:
        self.needs, self.judges = list(run.needs), [(f, len(some)) for f, some in run.checks]
        tensors = [*run.needs.values(), *(x for _, some in run.checks for x in some), *numbers]
        self.places = [((x.dtype, x.device), x.shape) for x in tensors]
        kinds: dict[Any, list[Tensor]] = {}
        for (kind, _), x in zip(self.places, tensors, strict=True):
            kinds.setdefault(kind, []).append(x.detach().flatten())
        self.joined = {kind: torch.cat(some) for kind, some in kinds.items()}

    def take(self) -> tuple[dict[str, float], str | None, list[Any]]:
        """Wait for the step. Returns its needs, any check's refusal, and its numbers."""
        flat = {kind: iter(x.tolist()) for kind, x in self.joined.items()}
        arrays: Iterator[np.ndarray] = (
            np.reshape(list(islice(flat[kind], shape.numel())), shape)
            for kind, shape in self.places
        )
        needs, refusal = {name: next(arrays).item() for name in self.needs}, None
        for judge, count in self.judges:
            try:
                judge(*islice(arrays, count))
            except InputError as error:
                refusal = refusal or str(error)
        return needs, refusal, [x.item() for x in arrays]


def result_of(structure: Structure, outputs: Sequence[Any], numbers: list[Any]) -> Any:
    """The step's result, with Python's numbers in place of those on the device."""
    read = iter(numbers)
    return structure.unflatten([next(read) if isinstance(x, Number) else x for x in outputs])


def tensor_of(leaf: Sharded | Tensor) -> Tensor:
    return leaf.local if isinstance(leaf, Sharded) else leaf


def _shape(leaf: Any, is_donated: bool) -> Any:
    """What a recording depends on, of a tensor or a number. None for any other leaf."""
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.dtype
    if isinstance(leaf, np.number):
        leaf = leaf.item()
    # A bool is a switch between two programs, unless it is part of the state.
    return None if isinstance(leaf, bool) and not is_donated else DTYPES.get(type(leaf))
