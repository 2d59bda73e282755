"""The function that `jit` returns: which program serves a call, and what the ranks agree on."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial, update_wrapper
from types import MethodType
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor

from fn_parallel import _torch
from fn_parallel.core import fast, recording
from fn_parallel.core.errors import InputError
from fn_parallel.core.layout import Sharded
from fn_parallel.core.mesh import Mesh
from fn_parallel.core.room import Room
from fn_parallel.engine import donation
from fn_parallel.engine.jit import graphs
from fn_parallel.engine.jit.call import Arguments, Readings, Trace, result_of, tensor_of
from fn_parallel.engine.jit.replay import Recording
from fn_parallel.engine.jit.watch import Watch

P = ParamSpec("P")
R = TypeVar("R")

MOST_PROGRAMS = 16  # of one function; the one that has been idle longest goes
FIRST, SECOND, LATER = range(3)  # a program's calls
UNDER_MODE = -1  # a call under a dispatch mode, such as a FLOP counter, which cannot see a replay
Faults = tuple[Any, Any, bool]  # the user's fault and our obstacle, or None; and if it first looped
AGAIN: Any = object()  # the result of a try that changed nothing


def jit(step: Callable[P, R], donate: int | None = 0, *, fallback: bool = False) -> "Jitted[P, R]":
    """The same pure function, recorded in a CUDA graph at its second call and then replayed.

    `donate` is the positional argument that it may overwrite, as with `fp.donate`, or None. Tensors
    and numbers in the arguments are inputs on the device, and numbers come out as numbers. Other
    shapes, other arguments, or another value in its closure or globals are recorded anew.

    A step that reads a tensor's value, or that issues other operations at its second call, raises
    an InputError, on a CPU too. With `fallback` it runs unrecorded instead, and says why once.

    >>> job = tools.Job(model, optim.adamw(1e-3))
    >>> state, outcome = fp.jit(job.step)(job.start(spec, mesh), batch)
    >>> state.step
    1
    """
    return Jitted(step, donate, fallback)


@dataclass(eq=False)
class Program:
    """What is known of the step, for one key and one state of its surroundings."""

    key: Any
    surroundings: list[Any]
    first_call: int  # its number among the function's, by which ranks know the same program
    calls: int = FIRST
    unrecorded: bool = False
    loops: bool = True  # over its micro-batches; if not, each is recorded
    log: list[Any] | None = None
    remembered: list[Any] = field(default_factory=list)
    constants: dict[Any, Tensor] = field(default_factory=dict)
    recording: Recording | None = None
    copied: set[int] = field(default_factory=set)
    returned: dict[int, int] = field(default_factory=dict)  # its latest outputs, by their addresses
    fed_back: dict[int, int] = field(default_factory=dict)

    def drop(self) -> None:
        if self.recording:
            self.recording.drop()
        self.recording = None


class Jitted(Generic[P, R]):
    """`expert_room` is the capacity for split experts. `clear` frees the recordings' memory."""

    def __init__(self, step: Callable[P, R], donate: int | None, fallback: bool) -> None:
        update_wrapper(self, step, updated=())
        self._step, self._donate, self._fallback = step, donate, fallback
        self._programs: list[Program] = []  # the latest to be used comes first
        self._meshes: dict[Mesh, None] = {}  # that it has communicated on
        self._room, self._said = Room(), set[str]()
        self._calls = self._misses = self._failures = 0
        self.recordings = 0  # how often it has begun one

    @property
    def expert_room(self) -> float | None:
        """The capacity for split experts' tokens, over an even routing's need; or None."""
        return self._room.experts if self._room.routes else None

    def clear(self) -> None:
        """Forget all recordings. Each rank must call it."""
        while self._programs:
            self._programs.pop().drop()

    def __get__(self, owner: Any, _: Any = None) -> Any:
        return self if owner is None else MethodType(self, owner)

    def __reduce__(self) -> tuple[Any, ...]:
        return Jitted, (self._step, self._donate, self._fallback)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if fast.transformed() or recording.current():
            return self._step(*args, **kwargs)
        donation.check_position(self._donate, args)
        given = Arguments(self._step, self._donate, args, kwargs)
        if given.offloads:
            self._say("runs unrecorded, since it offloads its state to the host.", given)
        while not (given.offloads or given.differentiated or given.device.type == "meta"):
            program, call = self._program(given)
            if program.unrecorded:
                break
            if call == UNDER_MODE:
                graphs.before_running(given.device)
                result = donation.begin(self._step, self._donate, args, kwargs).finish()
                self._look_again(given)
                return result
            if (result := self._try(program, call, given)) is not AGAIN:
                return result
        return donation.begin(self._step, self._donate, args, kwargs).finish()

    def _program(self, given: Arguments) -> tuple[Program, int]:
        """The program for these arguments, and which of its calls this is on the latest rank."""
        self._calls += 1
        key, values = (given.key, _settings()), given.surroundings.values
        program = next(
            (x for x in self._programs if (x.key, x.surroundings) == (key, values)), None
        )
        if program and program.recording:
            if moved := program.recording.moved(given):
                # Leaves that move at every call are copied in. One move, as by a load, is not that.
                program.copied |= moved if program.recording.replays == 1 else set()
            if moved or program.recording.dropped:
                program.drop()
        captures = program and graphs.available(given.device) and not program.recording
        latest = UNDER_MODE if _torch.dispatch_modes() else SECOND if captures else LATER
        mine = (program.first_call, min(program.calls, latest)) if program else None
        found = self._exchange(mine, given)
        if program:
            self._programs.remove(program)
        if program is None or any(x is None or x[0] != program.first_call for x in found):
            program.drop() if program else self._missed(given, key)
            program, found = Program(key, values, self._calls), [(self._calls, FIRST)]
            self.recordings += 1
        else:
            self._misses = 0
        self._programs.insert(0, program)
        while len(self._programs) > MOST_PROGRAMS:
            self._programs.pop().drop()
        return program, min(call for _, call in found)

    def _try(self, program: Program, call: int, given: Arguments) -> Any:
        """Run or replay the step. If all ranks find it sound, update the state."""
        finish: Callable[[list[Any]], tuple[Any, list[Any]]]
        if call == FIRST or not graphs.available(given.device):
            readings, faults, finish = self._run(program, call, given)
        elif call == SECOND and not self._capture(program, given):
            return AGAIN
        else:
            assert program.recording
            program.recording.start(given)
            readings, faults = program.recording.readings, (None, None, False)
            finish = partial(program.recording.finish, given)
        needs, refusal, numbers = readings.take()
        found = self._exchange([needs, refusal, faults], given)
        needs = {name: max(x[0].get(name, 0) for x in found) for x in found for name in x[0]}
        if refusal := next((x[1] for x in found if x[1]), None):
            if call == FIRST:
                self._programs.remove(program)
            raise InputError(refusal)
        if self._gives_up(program, [x[2] for x in found], given):
            return AGAIN
        if not self._room.fits(needs):
            self.clear()
            return AGAIN
        result, outputs = finish(numbers)
        if _torch.dispatch_modes():  # this first call compiled nothing, so it does not count
            program.log = None
        else:
            program.calls = min(LATER, program.calls + 1)
        if not program.recording or program.recording.replays == 1:
            leaves = [(j, x) for j, x in enumerate(outputs) if isinstance(x, Sharded)]
            program.returned = {x.local.data_ptr(): j for j, x in leaves if x.local.numel()}
        if self._room.shrinks(needs):
            self.clear()
        return result

    def _run(self, program: Program, call: int, given: Arguments) -> tuple[Readings, Any, Any]:
        """The step in Python, with its kernels run as they come."""
        graphs.before_running(given.device)
        inputs = {i: given.on_device(i) for i in given.inputs}
        run = self._new_run(program, given, inputs, watched=call < LATER)
        with graphs.on_capture_stream(given.device):
            trace = Trace(given, inputs, run)
        faults = self._after(program, given, run)

        def finish(numbers: list[Any]) -> tuple[Any, list[Any]]:
            with graphs.on_capture_stream(given.device):
                trace.finish()
            unchanged = {id(x): given.leaves[i] for i, x in inputs.items() if type(x) is Tensor}
            outputs = [unchanged.get(id(x), x) for x in trace.outputs]
            return result_of(trace.structure, outputs, numbers), outputs

        return trace.readings, faults, finish

    def _capture(self, program: Program, given: Arguments) -> bool:
        """Whether all ranks now have a recording."""
        program.drop()
        graphs.before_capturing(given.device)
        for i in given.donated:
            if isinstance(leaf := given.leaves[i], Sharded):
                j = program.returned.get(leaf.local.data_ptr())
                program.fed_back |= {} if j is None else {j: i}
        inputs = {
            i: given.on_device(i, i in program.copied or not isinstance(given.leaves[i], Sharded))
            for i in given.inputs
        }
        run, failure = self._new_run(program, given, inputs, watched=True), None
        watch, run.capturing = run.watch, True
        try:
            program.recording = Recording(given, inputs, run, program.copied, program.fed_back)
        except torch.OutOfMemoryError:
            run.obstacle = "leaves too little memory for a recording."
        except Exception as error:
            failure = f"cannot be captured: {type(error).__name__}: {error}"
        # An error's way out of the step is no second call, though the watch took it for one.
        run.watch = None if failure else watch
        found = self._exchange([failure, self._after(program, given, run)], given)
        failure = next((x[0] for x in found if x[0]), None)
        # Once may be chance, such as a kernel that had yet to be compiled.
        self._failures = self._failures + 1 if failure else 0
        faults = [x[1] for x in found] + [(failure, None, False)] * (self._failures > 1)
        if self._gives_up(program, faults, given):
            return False
        if failure:
            self._programs.remove(program)
            program.drop()
        return not failure

    def _new_run(
        self, program: Program, given: Arguments, inputs: dict[int, Any], watched: bool
    ) -> recording.Run:
        known = [*map(tensor_of, inputs.values()), *given.surroundings.tensors]
        watch = Watch(given.device, known, program.log) if watched else None
        kept = program.remembered, program.constants
        return recording.Run(self._room, *kept, watch=watch, may_loop=program.loops)

    def _after(self, program: Program, given: Arguments, run: recording.Run) -> Faults:
        """Note what a run of Python showed. Returns its `Faults`."""
        for mesh in run.meshes:
            if mesh not in self._meshes:
                self._meshes[mesh] = None
                mesh.before_closing(self._leave)
        self._look_again(given)
        if run.watch and program.log is None:
            program.log = run.watch.log
        return run.watch and run.watch.fault, run.obstacle, run.looped and program.calls == FIRST

    def _look_again(self, given: Arguments) -> None:
        """What the step itself did to its surroundings, such as count its runs, is no change."""
        before, given.surroundings = given.surroundings.values, given.look_around()
        for other in self._programs:
            if other.surroundings == before:
                other.surroundings = given.surroundings.values

    def _gives_up(self, program: Program, faults: list[Faults], given: Arguments) -> bool:
        """Given each rank's `Faults`: raise, or say whether to try again in another way."""
        fault, obstacle, looped = (
            next(filter(None, each), None) for each in zip(*faults, strict=True)
        )
        if not (fault or obstacle):
            return False
        program.drop()
        if looped and not obstacle:  # its Python may only need to know which micro-batch it has
            program.loops, program.log, program.remembered = False, None, []
            return True
        if not (obstacle or self._fallback):
            self._programs.remove(program)
            raise InputError(f"fp.jit cannot record a step that {fault}")
        self._say(f"runs unrecorded, since it {obstacle or fault}", given)
        program.unrecorded = True
        return True

    def _exchange(self, value: Any, given: Arguments) -> list[Any]:
        """The values of all ranks that take part in the step."""
        found = [value]
        for mesh in [x for x in self._meshes if x in given.meshes or not given.meshes]:
            found = [each for some in mesh.exchange(found) for each in some]
        return found

    def _leave(self, mesh: Mesh) -> None:
        """NCCL cannot close a group while a graph holds its kernels."""
        self.clear()
        del self._meshes[mesh]

    def _missed(self, given: Arguments, key: Any) -> None:
        self._misses += 1
        if self._misses == MOST_PROGRAMS and self._programs:
            latest = self._programs[0]
            pairs = zip(given.surroundings.values, latest.surroundings, strict=False)
            name = next((now[0] for now, then in pairs if now != then), None)
            cause = "its arguments' shapes change" if key != latest.key else f"{name} changes"
            self._say(f"is never replayed, since {cause} at every call.", given)

    def _say(self, why: str, given: Arguments) -> None:
        if why not in self._said and not any(mesh.rank for mesh in given.meshes):
            print(f"Note: the step under fp.jit {why}", file=sys.stderr)
        self._said.add(why)


def _settings() -> tuple[Any, ...]:
    """torch's switches that choose kernels."""
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        torch.get_default_dtype(),
        torch.are_deterministic_algorithms_enabled(),
        torch.backends.cuda.matmul.fp32_precision,
        torch.backends.cuda.cudnn_sdp_enabled(),
    )
