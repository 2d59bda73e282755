"""Elementwise work on leaves, put off until it is read and then done in one pass.

An optimizer is a chain of small rules. Run one by one, each would read and write every weight.
Here a rule only records its call, and reading a result runs all the calls behind it together.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import count
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from fn_parallel import _torch
from fn_parallel.core import donated, fast, numbers, recording
from fn_parallel.core.layout import Sharded
from fn_parallel.core.mesh import Mesh
from fn_parallel.core.trees import Tree, map_leaves
from fn_parallel.engine.offload import in_pieces

Rule = Callable[..., tuple[Tensor, ...]]
Scalar = Any  # a Python number, a `Number`, or a tensor
Operand = Any  # a `Sharded` leaf, or a scalar
Program = tuple[tuple[Rule, tuple[int, ...]], ...]  # each rule, with the registers that it reads
Outputs = tuple[tuple[int, torch.dtype | None], ...]  # registers, each with any type to cast to
LANES = 32  # a fixed last dimension lets one kernel with wide loads serve every size
CPU_PIECE = 2**17  # elements taken at a time, so that the temporaries stay in cache


@dataclass(eq=False)
class Call:
    rule: Rule
    operands: Sequence[Operand]
    versions: list[tuple[Sharded, int]]  # of the leaves that were already computed
    replaces: Sequence[Sharded | None]  # for each result, the leaf whose memory suits it
    # Weak, so that the operands are freed as soon as no result waits for them.
    results: list[ref[Pending]] = field(default_factory=list)


@dataclass(eq=False)
class Pending:
    """The `Source` of one result of a call. Once computed, it holds the tensor instead."""

    state: Call | Tensor
    index: int
    working_dtype: torch.dtype | None = None  # an offloaded pass leaves the GPU a copy in this type
    working: Tensor | None = None  # that copy
    made_at: int = 0  # when it was computed

    def __call__(self) -> Tensor:
        self.working = None  # whoever gets the tensor may write to it, in ways that leave no trace
        if isinstance(self.state, Call):
            compute([self])
        assert isinstance(self.state, Tensor)
        donated.check(self.state, self.made_at)
        return self.state

    def keep(self, result: Tensor) -> None:
        self.state, self.made_at = result, donated.now()


def elementwise(rule: Rule, leaves: Sequence[Any], *scalars: Scalar, results: int = 1) -> list[Any]:
    """`rule(*tensors, *scalars)` on leaves of one layout, fused with the rules around it.

    The rule returns new tensors. The first flows on. Any others are state: each is the next value
    of the leaf in its place, and is stored in the same pass. The rule should be a module-level
    function, since it is compiled once.
    """
    recording.note(rule.__name__, scalars)
    if not all(isinstance(leaf, Sharded) for leaf in leaves):
        return list(_at_once(rule, leaves, scalars, leaves[0].device))
    layout = leaves[0].layout
    if not layout.held:  # empty, as most leaves are on any one stage of a pipeline
        return [Sharded(leaves[0].local, layout) for _ in range(results)]
    operands = (*leaves, *scalars)
    for state in filter(pending, leaves[1:results]):  # or updates that nobody reads would pile up
        compute([state.value])
    ready = {leaf: leaf.local for leaf in leaves if not pending(leaf)}
    if fast.transformed() or any(
        getattr(x, "requires_grad", 0) for x in (*ready.values(), *scalars)
    ):
        values = [leaf.local.to(layout.device) for leaf in leaves]
        return [Sharded(x, layout) for x in _at_once(rule, values, scalars, layout.device)]
    versions = [(leaf, _torch.version(x)) for leaf, x in ready.items()]
    call = Call(rule, operands, versions, [None, *leaves[1:results]])
    sources = [Pending(call, index) for index in range(results)]
    call.results = [ref(source) for source in sources]
    return [Sharded(source, layout) for source in sources]


def _at_once(
    rule: Rule, values: Sequence[Tensor], scalars: Sequence[Scalar], device: torch.device
) -> tuple[Tensor, ...]:
    dtype = fast.accumulation_dtype(values[0].dtype)
    each = [numbers.scalar(x, dtype, device) if numbers.is_number(x) else x for x in scalars]
    return rule(*values, *(x.cpu() if device.type == "cpu" else x for x in each))


def scaled(leaf: Any, factor: Scalar) -> Any:
    """`leaf * factor`, which costs no pass of its own."""
    return elementwise(_multiply, [leaf], factor)[0]


def added(weight: Any, update: Any) -> Any:
    """`weight + update`, in the pass that makes the update: now, or as a donating step returns."""
    new = _replacing(weight, elementwise(_add, [weight, update])[0])
    if not pending(new):
        return new
    if pending(weight) or not donated.is_donated(peek(weight)):
        return Sharded(new.local, new.layout)
    if weight.layout.offload == "optimizer":
        new.value.working_dtype = weight.layout.dtype
    return new


def chosen(condition: Any, new: Tree, old: Tree) -> Tree:
    """`new if condition else old`, leaf by leaf, where the condition may be on the device."""

    def choose(new: Any, old: Any) -> Any:
        if new is old:
            return new
        if not isinstance(new, Sharded):
            return numbers.where(condition, new, old)
        if condition.is_cpu and not fast.on_gpu(condition):  # no wait, and no pass, is needed
            return new if bool(condition) else old
        return _replacing(old, elementwise(_where, [new, old], numbers.plain(condition))[0])

    if not isinstance(condition, Tensor):
        return new if condition else old
    with recording.unwatched():
        return map_leaves(choose, new, old)


def zeros_unless(condition: Any, tree: Tree) -> Tree:
    """The tree if the condition holds, and else zeros that take no memory."""

    def choose(leaf: Any) -> Any:
        if not isinstance(leaf, Sharded):
            return leaf if condition is True else torch.where(torch.as_tensor(condition), leaf, 0)
        if isinstance(condition, Tensor) and fast.on_gpu(condition):
            return elementwise(_or_zero, [leaf], numbers.plain(condition))[0]
        if condition:
            return leaf
        layout = leaf.layout
        zero = torch.zeros((), dtype=fast.accumulation_dtype(layout.dtype), device=layout.device)
        return Sharded(zero.expand(layout.local_shape), layout)

    with recording.unwatched():
        return map_leaves(choose, tree)


def _replacing(old: Any, new: Any) -> Any:
    if call := pending(new):
        call.replaces = [old]
    return new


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


def peek(leaf: Sharded) -> Tensor:
    """`leaf.local`, for code that neither writes to it nor hands it out: a working copy stays."""
    source = leaf.value
    if isinstance(source, Pending) and isinstance(source.state, Tensor):
        donated.check(source.state, source.made_at)
        return source.state
    return leaf.local


def working_copy(master: Sharded) -> Tensor:
    """A master in the type to compute in: the optimizer's copy, if it left one that is current."""
    copy = master.value.working if isinstance(master.value, Pending) else None
    x = peek(master)  # which also refuses a master that was donated
    x = (x if copy is None else copy).detach()
    if master.layout.offload != "none":
        x = x.to(master.layout.mesh.device, non_blocking=True)
    return x.to(master.layout.dtype)


def trace(sources: Sequence[Pending]) -> tuple[list[Call], list[Sharded]]:
    """The calls behind some results, in an order that can run, and the leaves that they read."""
    calls: dict[Call, None] = {}
    for source in sources:
        _visit(source.state, calls)
    read = (x for call in calls for x in call.operands if isinstance(x, Sharded) and not pending(x))
    return list(calls), list(dict.fromkeys(read))


def _visit(call: Call | Tensor | None, ordered: dict[Call, None]) -> None:
    if isinstance(call, Call) and call not in ordered:
        for operand in call.operands:
            _visit(pending(operand), ordered)
        ordered[call] = None


@recording.unwatched()
def compute(sources: Sequence[Pending], spare: Collection[Sharded] = ()) -> None:
    """Compute results of one shape in one pass, over the `spare` inputs that they replace."""
    calls, leaves = trace(sources)
    if any(_torch.version(x.local) != version for call in calls for x, version in call.versions):
        raise RuntimeError("a leaf was changed in place before an update made from it was read.")
    scalars = [x for call in calls for x in call.operands if not isinstance(x, Sharded)]
    tensors = list({id(x): x for x in scalars if not numbers.is_number(x)}.values())
    given = tuple(filter(numbers.is_number, scalars))
    program, registers = _assemble(calls, [*leaves, *tensors], len(given))
    # To store: the results that were asked for, and any state that no later rule consumes.
    consumed = {x.value for call in calls for x in call.operands if pending(x)}
    wanted = [x for x in registers if x in sources or (x.index and x not in consumed)]
    layout, values = leaves[0].layout, [leaf.local for leaf in leaves]
    if layout.offload == "none" and _on_host(calls, wanted, spare):
        return
    first = values[0]
    dtype = fast.accumulation_dtype(first.dtype)
    # A result takes the memory of the donated leaf that it replaces, if that suits it.
    free = {x: i for i, x in enumerate(leaves) if x in spare and values[i].dtype == dtype}
    homes: dict[Pending, int] = {}
    for source in wanted if _alike(values) else ():
        assert isinstance(source.state, Call)
        if (old := source.state.replaces[source.index]) in free:
            homes[source] = free.pop(old)
    wanted.sort(key=lambda source: source not in homes)
    reused = tuple(homes.values())
    results = [values[i] for i in reused]
    copied = [x for x in wanted if x.working_dtype not in (None, dtype)]
    outputs = [(registers[x], None) for x in wanted]
    casts = [(registers[x], x.working_dtype) for x in copied]
    run = partial(_pass, layout.mesh, program, (*outputs, *casts), tensors, given)
    with torch.no_grad():
        if layout.offload != "none":
            device, new = layout.mesh.device, [None] * (len(wanted) - len(reused))
            copies = [torch.empty(first.shape, dtype=cast, device=device) for _, cast in casts]
            _vector(given, dtype, device)  # cached now, ahead of the streams that share it
            results = in_pieces(partial(run, ()), values, [*results, *new, *copies], device)
        elif len(reused) == len(wanted) and first.is_cpu and not fast.on_gpu(first):
            for pieces in zip(*[x.view(-1).split(CPU_PIECE) for x in values], strict=True):
                run(reused, pieces)
        else:
            results += run(reused, values)
    for source, result in zip(wanted, results, strict=False):
        source.keep(result)
    for source, copy in zip(copied, results[len(wanted) :], strict=True):
        source.working = copy


def _pass(
    mesh: Mesh,
    program: Program,
    outputs: Outputs,
    scalars: list[Tensor],
    given: tuple[Scalar, ...],
    reused: tuple[int, ...],
    values: Sequence[Tensor],
) -> list[Tensor]:
    """`_run`, as one kernel where the tensors suit it."""
    first, size = values[0], values[0].numel()
    vector = _vector(given, fast.accumulation_dtype(first.dtype), first.device)
    if not (fast.on_gpu(first) and _alike(values) and size % LANES == 0 and size > LANES):
        return _run(program, outputs, [*values, *scalars], vector, reused)
    rows = [x.view(-1, LANES).detach() for x in values]
    for x in rows:
        _torch.prefer_dynamic(x, 0)
    fresh = mesh._compiled(_run, None)(program, outputs, [*rows, *scalars], vector, reused)
    return [x.view(first.shape) for x in fresh]


def _alike(values: Sequence[Tensor]) -> bool:
    dtype = fast.accumulation_dtype(values[0].dtype)
    return all(x.is_contiguous() and fast.accumulation_dtype(x.dtype) == dtype for x in values)


def _on_host(calls: list[Call], wanted: list[Pending], spare: Collection[Sharded]) -> bool:
    """Nothing is compiled for the host, so there a rule may bring a kernel of its own.

    `rule.in_place(grad, factors, *state, weight, scalars)` overwrites the state, and adds the
    update to the weight. Returns whether that was all the work, and so is done.
    """
    if len(calls) < 2:
        return False
    call, last = calls[-2:]  # the optimizer's rule, and the addition of its update
    kernel = getattr(call.rule, "in_place", None)
    if kernel is None or last.rule is not _add or pending(last.operands[1]) is not call:
        return False
    grad, *own = [x for x in call.operands if isinstance(x, Sharded)]
    results = [weak() for weak in (*call.results[1:], *last.results)]
    if results != wanted or last.operands[0] is not own[-1]:
        return False
    dtype = fast.accumulation_dtype(own[-1].local.dtype)
    if any(fast.on_gpu(x.local) or x.local.dtype != dtype for x in own):
        return False
    tensors = [(x.local if x in spare else x.local.clone()).contiguous() for x in own]
    x, factors = factored(grad)
    scalars = tuple(call.operands[len(own) + 1 :])
    vector = partial(_vector, dtype=torch.float64, device=x.device)
    kernel(x, vector(factors), *tensors, vector(scalars))
    for result, tensor in zip(wanted, tensors, strict=True):
        result.keep(tensor)
    return True


def _assemble(
    calls: list[Call], inputs: list[Any], given: int
) -> tuple[Program, dict[Pending, int]]:
    """The program, and the register of each result that is still awaited.

    The registers hold the inputs, the `given` numbers, and then each call's results.
    """
    places = {id(x): i for i, x in enumerate(inputs)}
    next_number, next_result = count(len(inputs)), count(len(inputs) + given)
    program = []
    registers: dict[Pending, int] = {}

    def register(x: Any) -> int:
        if numbers.is_number(x):
            return next(next_number)
        source: Any = x.value if isinstance(x, Sharded) else None
        return registers[source] if pending(x) else places[id(x)]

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
    given: Any,
    reused: tuple[int, ...],
) -> list[Tensor]:
    """Write the first outputs over the `reused` tensors, and return the others."""
    registers = [*tensors, *[given[i] for i in range(len(given))]]
    for rule, reads in program:
        registers += rule(*[registers[i] for i in reads])
    results = [registers[i] if dtype is None else registers[i].to(dtype) for i, dtype in outputs]
    for i, target in enumerate(reused):
        tensors[target].copy_(results[i])
    return results[len(reused) :]


def _vector(scalars: tuple[Scalar, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Some scalars as one tensor. The leaves of a step share a few of these."""
    if (run := recording.current()) is None and not any(isinstance(x, Tensor) for x in scalars):
        return _on_device(scalars, dtype, device)
    shared = run.shared if run else {}
    if (key := (dtype, *((id(x),) if isinstance(x, Tensor) else x for x in scalars))) not in shared:
        each = [numbers.scalar(x, dtype, device) for x in (*scalars, 0)]  # never an empty list
        shared[key] = torch.stack(each)[:-1], scalars  # which keep their ids while they live
    return shared[key][0]


@lru_cache(maxsize=8)
def _on_device(given: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return recording.to_device(torch.tensor(given, dtype=dtype), device)


def _multiply(x: Tensor, factor: Scalar) -> tuple[Tensor]:
    return (x * factor,)


def _add(weight: Tensor, update: Tensor) -> tuple[Tensor]:
    return (weight + update,)


def _where(new: Tensor, old: Tensor, condition: Tensor) -> tuple[Tensor]:
    return (torch.where(condition, new, old),)


def _or_zero(x: Tensor, condition: Tensor) -> tuple[Tensor]:
    return (torch.where(condition, x, 0),)


def _widen(x: Tensor) -> tuple[Tensor]:
    return (x.float(),)
