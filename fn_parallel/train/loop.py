"""The loop around the step: metrics, evaluation, checkpoints and stopping."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import fn_parallel as fp
from fn_parallel.core import host
from fn_parallel.core.errors import Failure
from fn_parallel.launch import pulse
from fn_parallel.launch.ranks import catching
from fn_parallel.storage import checkpoint
from fn_parallel.train import stop
from fn_parallel.train.metrics import Log
from fn_parallel.train.out import Saver
from fn_parallel.train.progress import progress
from fn_parallel.train.trainer import Trainer

LAG = {"cuda": 1}  # steps left unread, by the type of device


class Diverged(Failure):
    """A step's loss or gradient is not finite."""


class Reading:
    """A step's metrics and the moment when they were ready, without waiting for later GPU work."""

    def __init__(self, metrics: dict[str, Any], device: torch.device, work: Any = ()) -> None:
        self.work = dict(work)  # the amounts that are reported as rates
        self.metrics = {
            name: x.to("cpu", non_blocking=True, copy=True) if isinstance(x, Tensor) else x
            for name, x in metrics.items()
        }
        self.time = time.perf_counter()
        self.event = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        if self.event is not None:
            self.event.record()

    def after(self, earlier: "Reading") -> dict[str, Any]:
        """The metrics as plain numbers, with the seconds since an earlier reading."""
        seconds = self.time - earlier.time
        if self.event is not None and earlier.event is not None:
            self.event.synchronize()
            seconds = earlier.event.elapsed_time(self.event) / 1000
        plain = {k: x.tolist() if isinstance(x, Tensor) else x for k, x in self.metrics.items()}
        return plain | {"seconds": seconds} | {name: x / seconds for name, x in self.work.items()}


def _is_finite(state: fp.State, mesh: fp.Mesh) -> bool:
    """Of all that is trained, on all ranks. A sound gradient can still give a bad update."""
    host.settle(mesh.device)
    named = fp.leaves(state).values()
    parts = [x.local for x in named if isinstance(x, fp.Sharded) and x.layout.trainable]
    ends = [torch.stack(x.aminmax()).isfinite().all().to(mesh.device) for x in parts if x.numel()]
    return all(mesh.exchange(not ends or bool(torch.stack(ends).all())))


def loop(
    trainer: Trainer,
    state: fp.State,
    batches: Iterator[fp.Batch],
    evaluate: Callable[[Any], float] | None,
    saver: Saver,
    deadline: float,
) -> tuple[int, str | None]:
    """Train and save. Returns the last step, and the cause of any early stop.

    On a GPU a step is read once the next is queued, so that the card never waits. Only an
    evaluation or a save catches up, since a state is saved only if all its steps were sound.
    """
    run, mesh = trainer.run, saver.mesh
    assert run.steps is not None
    held = [x.local.nbytes for x in fp.leaves(state).values() if isinstance(x, fp.Sharded)]
    clock, lag = stop.Clock(deadline, sum(held)), LAG.get(mesh.device.type, 0)
    checkpoint.reserve(state)
    flops = trainer.model._flops(state.params)
    queued: list[Reading] = []
    previous = Reading({}, mesh.device)
    with ExitStack() as stack:
        stack.enter_context(pulse.watched())
        caught = stack.enter_context(catching())
        if mesh.rank == 0:
            log = stack.enter_context(closing(Log(Path(run.out), state.step, run.tensorboard)))
            show = stack.enter_context(progress(state.step, run.steps))
        while True:
            pulse.moved()
            state, metrics = trainer.step(state, batch := next(batches))
            if room := trainer.step.expert_room:
                metrics["expert_room"] = room
            work: dict[str, Any] = {"tokens_per_second": run.batch * run.data.seq_len}
            work["real_tokens_per_second"] = batch.real_tokens
            queued.append(Reading({"step": state.step} | metrics, mesh.device, work))
            saver.poll()
            mine = caught[0] if caught else "time_limit" if clock.is_up() else None
            own = flops(batch.arrays["positions"]) if flops else 0
            causes, amounts = zip(*mesh.exchange([mine, own]), strict=True)  # between hosts alone
            cause = next(filter(None, causes), None)
            if flops:  # ranks that have the same rows share their work
                sharing = mesh.size // batch.axes.size if batch.held else mesh.size
                queued[-1].work["tflops"] = sum(amounts) / sharing / 1e12 / mesh.size
            last = state.step == run.steps
            saves = last or cause or state.step % run.checkpoint.every == 0
            evaluates = run.eval and (last or state.step % run.eval.every == 0)

            while len(queued) > (0 if saves or evaluates else lag):
                line, previous = queued[0].after(previous), queued.pop(0)
                rescaled = line.get("skipped") and line["loss_scale"] > 1
                if not (rescaled or math.isfinite(line["loss"] + line["grad_norm"])):
                    saver.wait()  # that one is of an earlier, sound step
                    raise Diverged(
                        "step {step} diverged: loss {loss}, gradient norm {grad_norm}. "
                        "It was not saved.".format(**line)
                    )
                clock.latest["step"] = line["seconds"]
                if evaluate and evaluates and not queued:
                    began, line["eval_loss"] = time.monotonic(), evaluate(state.params)
                    clock.latest["eval"] = time.monotonic() - began
                    previous = Reading({}, mesh.device)
                if mesh.rank == 0:
                    with pulse.watched(False):  # a reader may be slow, as `less` is
                        log.write(line)
                        show(line)

            if saves and not _is_finite(state, mesh):
                saver.wait()
                raise Diverged(
                    f"step {state.step} diverged: its update left numbers that are not finite. "
                    "It was not saved."
                )
            if saves:
                with pulse.watched(False):
                    if mesh.rank == 0:
                        log.sync()
                    saver.start(state)
            clock.latest["save"] = saver.seconds or clock.latest["save"]
            if last or cause:
                saver.wait()
                return state.step, None if last else cause
