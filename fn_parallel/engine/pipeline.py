"""The executor that runs any schedule. Without a pipeline, there is one stage with one chunk."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fn_parallel.core import transfers
from fn_parallel.core.collectives import all_to_all
from fn_parallel.core.layout import Layout, Pipeline
from fn_parallel.engine.schedules import Action, program, receiver
from fn_parallel.engine.workspace import Pass, Workspace


def execute(
    pipeline: Pipeline,
    workspace: Workspace,
    micro_batches: int,
    forward: Callable[[int, bool], Tensor],
    seed: Tensor,
) -> None:
    """Take the gradient of each `forward(micro_batch, is_last_chunk) * seed` into the workspace."""
    stages, chunks, split = pipeline.axes, pipeline.chunks, pipeline.schedule == "zero_bubble"
    passes: dict[tuple[int, int], tuple[Pass, Tensor]] = {}
    inbox: dict[Action | None, transfers.Transfer] = {}
    outbox: dict[Action, Tensor] = {}
    sending: dict[str, Callable[[], Any]] = {}
    for verb, action in program(
        pipeline.schedule, stages.size, chunks, micro_batches, stages.index
    ):
        kind, i, chunk = action
        target = receiver(action, chunks)
        if verb == "receive":
            inbox[target] = transfers.receive(stages, chunk % stages.size)
        elif verb == "send":
            assert target is not None
            sending.pop(kind, lambda: None)()  # the one before, whose memory can then go
            sending[kind] = transfers.send(outbox.pop(action), stages, target.chunk % stages.size)
        elif kind == "weights":
            workspace.finish(passes.pop((i, chunk))[0])
        elif kind == "forward":
            current = workspace.begin(chunk)
            current.input = inbox.pop(action).wait().requires_grad_() if chunk else None
            with torch.enable_grad():
                passes[i, chunk] = current, forward(i, target is None)
            if target:
                if current.output is None:
                    raise RuntimeError("under a pipeline, a loss must run its blocks in `scan`.")
                outbox[action] = current.output.detach()
        else:
            current, total = passes[i, chunk] if split else passes.pop((i, chunk))
            roots = [(total, seed.to(total.dtype).expand_as(total))]
            if current.output is not None:
                roots.append((current.output, inbox.pop(action).wait()))
            workspace.backward(current, roots, split)
            if current.input is not None:
                outbox[action] = (
                    torch.zeros_like(current.input)
                    if current.input.grad is None
                    else current.input.grad
                )
            current.input = current.output = None
            del roots, total
    for wait in sending.values():
        wait()


def sum_over_stages(x: Tensor, layout: Layout) -> Tensor:
    """A gradient's sum over the stages that hold its leaf, with the same bits on each."""
    if len(layout.holders) == 1:
        return x
    counts = [x.numel() * (stage in layout.holders) for stage in range(layout.stages.size)]
    copies = x.to(layout.mesh.device).flatten().repeat(len(layout.holders))
    terms = all_to_all(copies, layout.stages, counts, counts)
    return terms.view(len(layout.holders), *x.shape).sum(0).to(x.device)
