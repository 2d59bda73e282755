"""Elementwise work on leaves, put off until it is read and then done in one pass.

An optimizer is a chain of small rules. Run one by one, each would read and write every weight.
Here a rule only records its call, and reading a result runs all the calls behind it together.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from fn_parallel.core import fast
from fn_parallel.core.layout import Sharded

Rule = Callable[..., tuple[Tensor, ...]]
Scalar = float | Tensor
Operand = Sharded | Scalar
LANES = 32  # a fixed last dimension lets one kernel with wide loads serve every size


@dataclass(eq=False)
class Call:
    rule: Rule
    operands: Sequence[Operand]
    # Weak, so that the operands are freed as soon as no result waits for them.
    results: list[ref[Pending]] = field(default_factory=list)


@dataclass(eq=False)
class Pending:
    """The `Source` of one result of a call. Once computed, it holds the tensor instead."""

    state: Call | Tensor
    index: int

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
    layout, operands = leaves[0].layout, (*leaves, *scalars)
    tensors = [_value(x) for x in operands if not pending(x)]
    if fast.transformed() or any(isinstance(x, Tensor) and x.requires_grad for x in tensors):
        return [Sharded(x, layout) for x in rule(*map(_value, operands))]
    call = Call(rule, operands)
    sources = [Pending(call, index) for index in range(results)]
    call.results = [ref(source) for source in sources]
    return [Sharded(source, layout) for source in sources]


def scaled(leaf: Any, factor: Scalar) -> Any:
    """`leaf * factor`, which costs no pass of its own."""
    return elementwise(_multiply, [leaf], factor)[0]


def factored(leaf: Any) -> tuple[Tensor, tuple[Any, ...]]:
    """A tensor and some scalars whose product is the leaf, without multiplying them out."""
    call = pending(leaf)
    if call is None or call.rule is not _multiply:
        return leaf.local, ()
    x, factors = factored(call.operands[0])
    return x, (*factors, call.operands[1])


def pending(leaf: Any) -> Call | None:
    """The call that a leaf waits for, if any."""
    if isinstance(leaf, Sharded) and isinstance(leaf.value, Pending):
        return leaf.value.state if isinstance(leaf.value.state, Call) else None
    return None


def trace(sources: Sequence[Pending]) -> tuple[list[Call], list[Sharded]]:
    """The calls behind some results, in an order that can run, and the leaves that they read."""
    calls: list[Call] = []
    inputs: list[Sharded] = []

    def visit(call: Call | Tensor) -> None:
        if isinstance(call, Call) and call not in calls:
            for operand in call.operands:
                if earlier := pending(operand):
                    visit(earlier)
                elif isinstance(operand, Sharded) and operand not in inputs:
                    inputs.append(operand)
            calls.append(call)

    for source in sources:
        visit(source.state)
    del visit  # a recursive closure is a cycle, and this one would keep gradients alive
    return calls, inputs


def compute(sources: Sequence[Pending], spare: Collection[Sharded] = ()) -> None:
    """Compute results of one shape in one pass, on a GPU over the memory of `spare` inputs."""
    calls, leaves = trace(sources)
    scalars = [x for call in calls for x in call.operands if not isinstance(x, Sharded)]
    tensors = list({id(x): x for x in scalars if isinstance(x, Tensor)}.values())
    numbers = tuple(x for x in scalars if not isinstance(x, Tensor))

    # Registers hold the leaves, the scalar tensors, the numbers, then each call's results.
    registers: dict[object, int] = {id(x): i for i, x in enumerate([*leaves, *tensors])}
    next_number, size = len(registers), len(registers) + len(numbers)
    program, wanted = [], {}
    for call in calls:
        reads = []
        for x in call.operands:
            if isinstance(x, Sharded | Tensor):
                reads.append(registers[_key(x)])
            else:
                reads.append(next_number)
                next_number += 1
        program.append((call.rule, tuple(reads)))
        for index, result in enumerate(weak() for weak in call.results):
            registers[result] = size + index
            if result and result.state is call and (index or result in sources):
                wanted[result] = size + index
        size += len(call.results)

    values = [leaf.local for leaf in leaves]
    first, outputs = values[0], tuple(wanted.values())
    alike = all(x.is_contiguous() and x.dtype == first.dtype for x in values)
    with torch.no_grad():
        if fast.on_gpu(first) and alike and first.numel() % LANES == 0 and first.numel() > LANES:
            reused = [i for i, leaf in enumerate(leaves) if leaf in spare][: len(outputs)]
            rows = [x.view(-1, LANES).detach() for x in values]
            for x in rows:
                torch._dynamo.maybe_mark_dynamic(x, 0)
            vector = _on_device(numbers, first.dtype, first.device)
            fresh = _compiled()(tuple(program), outputs, [*rows, *tensors], vector, tuple(reused))
            results = [values[i] for i in reused] + [x.view(first.shape) for x in fresh]
        else:
            results = _run(program, outputs, [*values, *tensors], numbers, ())
    for source, result in zip(wanted, results, strict=True):
        source.state = result


def _run(
    program: Sequence[tuple[Rule, tuple[int, ...]]],
    outputs: tuple[int, ...],
    tensors: list[Tensor],
    numbers: Any,
    reused: tuple[int, ...],
) -> list[Tensor]:
    registers = [*tensors, *[numbers[i] for i in range(len(numbers))]]
    for rule, reads in program:
        registers += rule(*[registers[i] for i in reads])
    for target, output in zip(reused, outputs[: len(reused)], strict=True):
        tensors[target].copy_(registers[output])
    return [registers[i] for i in outputs[len(reused) :]]


@cache
def _compiled() -> Callable[..., list[Tensor]]:
    return fast.compiled(_run, dynamic=None)


@lru_cache(maxsize=8)  # the leaves of a step share a few sets of numbers
def _on_device(numbers: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return fast.to_device(torch.tensor(numbers, dtype=dtype), device)


def _key(operand: Sharded | Tensor) -> object:
    return operand.value if isinstance(operand, Sharded) and pending(operand) else id(operand)


def _value(operand: Operand) -> Scalar:
    return operand.local if isinstance(operand, Sharded) else operand


def _multiply(x: Tensor, factor: Scalar) -> tuple[Tensor]:
    return (x * factor,)
