"""A step as two graphs, and the memory that they read and write."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from fn_parallel.core import donated, recording
from fn_parallel.core.layout import Sharded
from fn_parallel.core.numbers import Number
from fn_parallel.engine.jit import graphs
from fn_parallel.engine.jit.call import Arguments, Trace, result_of, tensor_of


class Recording:
    """`Sharded` inputs are read where they lie, unless they are `copied`, as all others are.

    It keeps their addresses alone, so a state that the caller drops is freed. `fed_back` has, for
    some outputs, the input that the caller makes of it: the update writes it there.
    """

    def __init__(
        self,
        given: Arguments,
        inputs: dict[int, Any],
        run: recording.Run,
        copied: Collection[int],
        fed_back: Mapping[int, int],
    ) -> None:
        sharded = {i: x.local for i, x in inputs.items() if isinstance(x, Sharded)}
        self.buffers = {
            i: tensor_of(x) for i, x in inputs.items() if i not in sharded or i in copied
        }
        self.addresses = {i: x.data_ptr() for i, x in sharded.items() if i not in copied}
        self.step, self.replays = graphs.Graph(given.device), 0
        run.cut = self.step.cut
        trace = self.step.capture(lambda: Trace(given, inputs, run))
        self.structure, self.readings = trace.structure, trace.readings
        spare = {i for i in self.addresses if inputs[i] in trace.donation.leaves}
        homes = {j: i for j, i in fed_back.items() if i in spare}
        self.update = graphs.Graph(given.device)
        outputs, self.overwritten = self.update.capture(
            lambda: _finished(trace, inputs, sharded, homes)
        )
        # An output is an input's tensor, by its place; or else lies in the pool, to be copied out.
        places = {id(x): i for i, x in inputs.items() if type(x) is Tensor}
        places |= {id(x): i for i, x in sharded.items() if i in self.addresses}
        self.outputs: list[tuple[Any, ...]] = []
        for x in outputs:
            layout, x = (x.layout, x.local) if isinstance(x, Sharded) else (None, x)
            self.outputs.append(
                (layout, *((None, places[id(x)]) if id(x) in places else (x, None)))
            )

    def moved(self, given: Arguments) -> set[int]:
        """The inputs that are not where it would read them."""
        return {i for i, at in self.addresses.items() if given.parts[i].data_ptr() != at}

    @property
    def dropped(self) -> bool:
        return self.step.dropped or self.update.dropped

    def drop(self) -> None:
        self.step.drop()
        self.update.drop()

    def start(self, given: Arguments) -> None:
        """Replay the step, up to its update."""
        for i, buffer in self.buffers.items():
            if isinstance(leaf := given.leaves[i], Sharded | Tensor):
                # The host waits for this step before it returns, so the source cannot change early.
                buffer.copy_(tensor_of(leaf).detach(), non_blocking=True)
            else:
                buffer.fill_(leaf)
        self.step.replay()
        self.replays += 1

    def finish(self, given: Arguments, numbers: list[Any]) -> tuple[Any, list[Any]]:
        """Replay the update. Returns the step's result, and its leaves."""
        self.update.replay()
        torch.autograd.graph.increment_version([given.parts[i] for i in self.overwritten])
        when = donated.now()
        for i in self.overwritten:
            donated.overwritten(given.parts[i], when)
        outputs: list[Any] = []
        for layout, x, place in self.outputs:
            if place is not None:
                x = given.parts.get(place, given.leaves[place])
            elif isinstance(x, Tensor) and not isinstance(x, Number):
                x = _copy(x)
            outputs.append(x if layout is None else Sharded(x, layout))
        return result_of(self.structure, outputs, numbers), outputs


def _finished(
    trace: Trace, inputs: dict[int, Any], sharded: dict[int, Tensor], homes: Mapping[int, int]
) -> tuple[list[Any], set[int]]:
    """The outputs after the update, and the inputs that it overwrites.

    An output that has a home among the inputs is moved there.
    """
    replaced, outputs = trace.capture_update(), list(trace.outputs)
    moving = {
        j: i
        for j, i in homes.items()
        if isinstance(x := outputs[j], Sharded)
        and (x.local.shape, x.local.dtype) == (sharded[i].shape, sharded[i].dtype)
        and x.local is not sharded[i]
        and sharded[i].is_contiguous()
    }
    taken = {sharded[i].untyped_storage().data_ptr() for i in moving.values()}
    for j, x in enumerate(outputs):
        if isinstance(x, Sharded | Tensor) and tensor_of(x).untyped_storage().data_ptr() in taken:
            outputs[j] = Sharded(x.local.clone(), x.layout) if isinstance(x, Sharded) else x.clone()
    for j, i in moving.items():
        outputs[j] = Sharded(sharded[i].copy_(outputs[j].local), outputs[j].layout)
    return outputs, {i for i in sharded if inputs[i] in replaced} | set(moving.values())


def _copy(x: Tensor) -> Tensor:
    """A clone, which stays as small as `x` if that is one value expanded: a frozen gradient."""
    if x.numel() > 1 and not any(x.stride()):
        return x[(0,) * x.ndim].clone().expand(x.shape)
    return x.detach().clone()
