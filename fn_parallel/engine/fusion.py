"""Elementwise work on leaves, put off until it is read and then done in one pass.

An optimizer is a chain of small rules. Run one by one, each would read and write every weight.
Here a rule only records its call, and reading a result runs all the calls behind it together.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import count
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from fn_parallel.core import fast
from fn_parallel.core.layout import Sharded
from fn_parallel.engine.offload import in_pieces

Rule = Callable[..., tuple[Tensor, ...]]
Scalar = float | Tensor
Operand = Sharded | Scalar
Program = tuple[tuple[Rule, tuple[int, ...]], ...]  # each rule, with the registers that it reads
Outputs = tuple[tuple[int, torch.dtype | None], ...]  # registers, each with any type to cast to
LANES = 32  # a fixed last dimension lets one kernel with wide loads serve every size
CPU_PIECE = 2**17  # elements taken at a time, so that the temporaries stay in cache


@dataclass(eq=False)
class Call:
    rule: Rule
    operands: Sequence[Operand]
    versions: list[tuple[Sharded, int]]  # of the leaves that were already computed
    # Weak, so that the operands are freed as soon as no result waits for them.
    results: list[ref[Pending]] = field(default_factory=list)


@dataclass(eq=False)
class Pending:
    """The `Source` of one result of a call. Once computed, it holds the tensor instead."""

    state: Call | Tensor
    index: int
    working_dtype: torch.dtype | None = None  # a fused pass also writes a copy in this type
    working: tuple[Tensor, int] | None = None  # that copy, and the version of the result it is of

    def __call__(self) -> Tensor:
        if isinstance(self.state, Call):
            compute([self])
        assert isinstance(self.state, Tensor)
        return self.state


def elementwise(rule: Rule, leaves: Sequence[Any], *scalars: Scalar, results: int = 1) -> list[Any]:
    """`rule(*tensors, *scalars)` on leaves of one layout, fused with the rules around it.

    The rule returns new tensors. The first flows on; any others are state, and are stored in the
    same pass. It should be a module-level function, since it is compiled once.
    """
    if not all(isinstance(leaf, Sharded) for leaf in leaves):
        return list(rule(*leaves, *scalars))
    layout = leaves[0].layout
    if not layout.held:  # empty, as most leaves are on any one stage of a pipeline
        return [Sharded(leaves[0].local, layout) for _ in range(results)]
    operands = (*leaves, *scalars)
    tensors = [_value(x) for x in operands if not pending(x)]
    if fast.transformed() or any(isinstance(x, Tensor) and x.requires_grad for x in tensors):
        values = list(map(_value, operands))
        if layout.offload != "none":
            values = [x.cpu() if isinstance(x, Tensor) else x for x in values]
        return [Sharded(x, layout) for x in rule(*values)]
    ready = [x for x in leaves if not pending(x)]
    call = Call(rule, operands, [(x, x.local._version) for x in ready])
    sources = [Pending(call, index) for index in range(results)]
    call.results = [ref(source) for source in sources]
    return [Sharded(source, layout) for source in sources]


def scaled(leaf: Any, factor: Scalar) -> Any:
    """`leaf * factor`, which costs no pass of its own."""
    return elementwise(_multiply, [leaf], factor)[0]


def added(weight: Any, update: Any) -> Any:
    """`weight + update`, in the pass that makes the update."""
    return elementwise(_add, [weight, update])[0]


def widened(leaf: Sharded) -> Sharded:
    """A 16-bit leaf in float32, which costs no pass of its own."""
    return elementwise(_widen, [leaf])[0]


def factored(leaf: Any) -> tuple[Tensor, tuple[Any, ...]]:
    """A tensor and some scalars whose product is the leaf, without multiplying them out."""
    call = pending(leaf)
    if call is None or call.rule not in (_multiply, _widen):
        return leaf.local, ()
    x, factors = factored(call.operands[0])
    return x, (*factors, *call.operands[1:])


def pending(leaf: Any) -> Call | None:
    """The call that a leaf waits for, if any."""
    if isinstance(leaf, Sharded) and isinstance(leaf.value, Pending):
        return leaf.value.state if isinstance(leaf.value.state, Call) else None
    return None


def working_copy(master: Sharded) -> Tensor:
    """A master in the type to compute in: the optimizer's copy, if it left one that is current."""
    x, source = master.local.detach(), master.value
    if isinstance(source, Pending) and source.working and source.working[1] == x._version:
        x = source.working[0].detach()
    if master.layout.offload != "none":
        x = x.to(master.layout.mesh.device, non_blocking=True)
    return x.to(master.layout.dtype)


def trace(sources: Sequence[Pending]) -> tuple[list[Call], list[Sharded]]:
    """The calls behind some results, in an order that can run, and the leaves that they read."""
    ordered = (call for x in sources if isinstance(x.state, Call) for call in _behind(x.state))
    calls = list(dict.fromkeys(ordered))
    read = (x for call in calls for x in call.operands if isinstance(x, Sharded) and not pending(x))
    return calls, list(dict.fromkeys(read))


def _behind(call: Call) -> Iterator[Call]:
    for earlier in filter(None, map(pending, call.operands)):
        yield from _behind(earlier)
    yield call


def compute(sources: Sequence[Pending], spare: Collection[Sharded] = ()) -> None:
    """Compute results of one shape in one pass, over the memory of `spare` inputs."""
    calls, leaves = trace(sources)
    if any(x.local._version != version for call in calls for x, version in call.versions):
        raise RuntimeError("a leaf was changed in place before an update made from it was read.")
    scalars = [x for call in calls for x in call.operands if not isinstance(x, Sharded)]
    tensors = list({id(x): x for x in scalars if isinstance(x, Tensor)}.values())
    numbers = tuple(x for x in scalars if not isinstance(x, Tensor))
    program, registers = _assemble(calls, [*leaves, *tensors], len(numbers))
    wanted = [x for x in registers if x.index or x in sources]
    layout, values = leaves[0].layout, [leaf.local for leaf in leaves]
    if layout.offload == "none" and _on_host(calls, wanted, spare):
        return
    first = values[0]
    dtype = fast.wide(first.dtype)
    free = [i for i, leaf in enumerate(leaves) if leaf in spare and values[i].dtype == dtype]
    reused = tuple(free[: len(wanted)]) if _alike(values) else ()
    results = [values[i] for i in reused]
    copied = [x for x in wanted if x.working_dtype not in (None, dtype)]
    copied = copied if fast.on_gpu(first) or layout.offload != "none" else []
    outputs = [(registers[x], None) for x in wanted]
    casts = [(registers[x], x.working_dtype) for x in copied]
    run = partial(_pass, program, (*outputs, *casts), tensors, numbers)
    with torch.no_grad():
        if layout.offload != "none":
            device, new = layout.mesh.device, [None] * (len(wanted) - len(reused))
            copies = [torch.empty(first.shape, dtype=cast, device=device) for _, cast in casts]
            _on_device(numbers, dtype, device)  # cached now, ahead of the streams that share it
            results = in_pieces(partial(run, ()), values, [*results, *new, *copies], device)
        elif len(reused) == len(wanted) and first.is_cpu and not fast.on_gpu(first):
            for pieces in zip(*[x.view(-1).split(CPU_PIECE) for x in values], strict=True):
                run(reused, pieces)
        else:
            results += run(reused, values)
    for source, result in zip(wanted, results, strict=False):
        source.state = result
    for source, copy in zip(copied, results[len(wanted) :], strict=True):
        source.working = copy, source()._version


def _pass(
    program: Program,
    outputs: Outputs,
    scalars: list[Tensor],
    numbers: tuple[float, ...],
    reused: tuple[int, ...],
    values: Sequence[Tensor],
) -> list[Tensor]:
    """`_run`, as one kernel where the tensors suit it."""
    first, size = values[0], values[0].numel()
    if not (fast.on_gpu(first) and _alike(values) and size % LANES == 0 and size > LANES):
        return _run(program, outputs, [*values, *scalars], numbers, reused)
    rows = [x.view(-1, LANES).detach() for x in values]
    for x in rows:
        torch._dynamo.maybe_mark_dynamic(x, 0)
    vector = _on_device(numbers, fast.wide(first.dtype), first.device)
    fresh = fast.compiled(_run, None)(program, outputs, [*rows, *scalars], vector, reused)
    return [x.view(first.shape) for x in fresh]


def _alike(values: Sequence[Tensor]) -> bool:
    dtype = fast.wide(values[0].dtype)
    return all(x.is_contiguous() and fast.wide(x.dtype) == dtype for x in values)


def _on_host(calls: list[Call], wanted: list[Pending], spare: Collection[Sharded]) -> bool:
    """Nothing is compiled for the host, so there a rule may bring a kernel of its own.

    `rule.in_place(grad, *state, weight, *scalars)` overwrites the state, and adds the update to
    the weight. Returns whether that was all the work, and so is done.
    """
    call, last = calls[-2:] if calls[1:] else calls * 2
    kernel = getattr(call.rule, "in_place", None)
    if kernel is None or last.rule is not _add or pending(last.operands[1]) is not call:
        return False
    grad, *own = [x for x in call.operands if isinstance(x, Sharded)]
    results = [weak() for weak in (*call.results[1:], *last.results)]
    if results != wanted or last.operands[0] is not own[-1]:
        return False
    dtype = fast.wide(own[-1].local.dtype)
    if any(fast.on_gpu(x.local) or x.local.dtype != dtype for x in own):
        return False
    tensors = [(x.local if x in spare else x.local.clone()).contiguous() for x in own]
    x, factors = factored(grad)
    factor = math.prod(float(factor) for factor in factors)
    for piece, *rest in zip(*[x.flatten().split(CPU_PIECE) for x in (x, *tensors)], strict=True):
        kernel(piece.to(dtype) * factor, *rest, *call.operands[len(own) + 1 :])
    for result, tensor in zip(wanted, tensors, strict=True):
        result.state = tensor
    return True


def _assemble(
    calls: list[Call], inputs: list[Any], numbers: int
) -> tuple[Program, dict[Pending, int]]:
    """The program, and the register of each result that is still awaited.

    The registers hold the inputs, the Python numbers, and then each call's results.
    """
    given = {id(x): i for i, x in enumerate(inputs)}
    next_number, next_result = count(len(inputs)), count(len(inputs) + numbers)
    program = []
    registers: dict[Pending, int] = {}

    def register(x: Any) -> int:
        if not isinstance(x, Sharded | Tensor):
            return next(next_number)
        source: Any = x.value if isinstance(x, Sharded) else None
        return registers[source] if pending(x) else given[id(x)]

    for call in calls:
        program.append((call.rule, tuple(map(register, call.operands))))
        for weak in call.results:
            result, place = weak(), next(next_result)
            if result and result.state is call:
                registers[result] = place
    return tuple(program), registers


def _run(
    program: Program,
    outputs: Outputs,
    tensors: list[Tensor],
    numbers: Any,
    reused: tuple[int, ...],
) -> list[Tensor]:
    """Write the first outputs over the `reused` tensors, and return the others."""
    registers = [*tensors, *[numbers[i] for i in range(len(numbers))]]
    for rule, reads in program:
        registers += rule(*[registers[i] for i in reads])
    results = [registers[i] if dtype is None else registers[i].to(dtype) for i, dtype in outputs]
    for i, target in enumerate(reused):
        tensors[target].copy_(results[i])
    return results[len(reused) :]


@lru_cache(maxsize=8)  # the leaves of a step share a few sets of numbers
def _on_device(numbers: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return fast.to_device(torch.tensor(numbers, dtype=dtype), device)


def _value(operand: Operand) -> Scalar:
    return operand.local if isinstance(operand, Sharded) else operand


def _multiply(x: Tensor, factor: Scalar) -> tuple[Tensor]:
    return (x * factor,)


def _add(weight: Tensor, update: Tensor) -> tuple[Tensor]:
    return (weight + update,)


def _widen(x: Tensor) -> tuple[Tensor]:
    return (x.float(),)
