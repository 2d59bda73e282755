"""A loop that `jit` records once, so that a recording does not grow with the micro-batches."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from fn_parallel.core import nodes, recording
from fn_parallel.core.numbers import Number
from fn_parallel.core.trees import Tree


def repeat(body: Callable[[Any], Tree], count: int, device: torch.device) -> list[Tree]:
    """`[body(i) for i in range(count)]`, where each `i` after the first may be on the device.

    The body returns a tree of tensors. From its second turn on, it may change what outlives it only
    in place, and it must leave nothing in flight.
    """
    run = recording.current()
    if run is None or not run.may_loop or count < 3:
        return [body(i) for i in range(count)]
    run.looped, start = True, len(run.checks)
    first, end = body(0), len(run.checks)
    results, structure = nodes.flatten(first)
    like = results + [x for _, some in run.checks[start:] for x in some]
    # Made ahead of the loop, or each turn's temporaries could lie where these do.
    kept = [torch.empty(count - 1, *x.shape, dtype=x.dtype, device=device) for x in like]
    turn = torch.zeros(1, dtype=torch.int64, device=device)
    asked, shared, inputs, logged = run.asked, run.shared, run.inputs, run.logged()
    run.cut(count - 1)
    for i in range(1 if run.capturing else count - 1):
        run.asked, run.shared, run.inputs = asked, dict(shared), set(inputs)
        # As with a step's calls, the second turn is compared with the first, and no later one.
        with run.watch.again(logged) if run.watch and i == 1 else _watched(i == 0):
            found = nodes.flatten(body(Number.of(turn[0] + 1)))[0]
            found += [x for _, some in run.checks[end:] for x in some]
            del run.checks[end:]
            for buffer, x in zip(kept, found, strict=True):
                buffer.index_copy_(0, turn, recording.to_device(x, device)[None])
            turn += 1
    run.cut(1)
    run.shared, run.inputs, checked = shared, inputs, iter(kept[len(results) :])
    run.checks += [(judge, [next(checked) for _ in some]) for judge, some in run.checks[start:]]
    later = zip(*(buffer.unbind() for buffer in kept[: len(results)]), strict=True)
    return [first, *(structure.unflatten(list(each)) for each in later)]


def _watched(wanted: bool) -> AbstractContextManager[None]:
    return nullcontext() if wanted else recording.unwatched()
