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
from fn_parallel.train import stop, trackers
from fn_parallel.train.held_out import Evaluator
from fn_parallel.train.metrics import Log
from fn_parallel.train.out import Saver, best
from fn_parallel.train.progress import progress
from fn_parallel.train.trainer import Trainer

LAG = {"cuda": 1}  # steps left unread, by the type of device
LEFT_OUT = {"loss": math.nan, "grad_norm": math.nan, "lr": 0.0, "tokens": 0, "skipped": True}
OnStep = Callable[[fp.State, dict[str, Any]], Any]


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


def _so_far(out: Path, evaluate: Evaluator, mesh: fp.Mesh) -> tuple[float, bool]:
    """The lowest held-out loss that `out` has saved, and whether it has no checkpoint at all."""
    seen = None
    if mesh.rank == 0:
        found = best(out, evaluate.fingerprint)
        seen = found[0] if found else math.inf, not checkpoint.of_run(out)
    lowest, is_first = mesh.exchange(seen)[0]
    return lowest, is_first


@pulse.watched(False)
def _call(on_step: OnStep | None, state: fp.State, line: dict[str, Any], saver: Saver) -> None:
    """The callback may raise in order to stop the run, which must not lose a save."""
    if saver.mesh.size > 1:  # after an exception, the other ranks could be in any collective
        saver.wait()
    try:
        if on_step:
            on_step(fp.State(*state[:4]), line)
    except (Exception, SystemExit):
        saver.wait()
        raise


def loop(
    trainer: Trainer,
    state: fp.State,
    batches: Iterator[fp.Batch],
    evaluate: Evaluator | None,
    saver: Saver,
    deadline: float,
    on_step: OnStep | None = None,
) -> tuple[int, str | None]:
    """Train and save. Returns the last step, and the cause of any early stop.

    On a GPU a step is read once the next is queued, so that the card never waits. Only an
    evaluation or a save catches up, since a state is saved only if all its steps were sound.
    """
    run, mesh = trainer.run, saver.mesh
    assert run.steps is not None
    held = [x.local.nbytes for x in fp.leaves(state).values() if isinstance(x, fp.Sharded)]
    calls_back = any(mesh.exchange(bool(on_step)))  # a script may give it to rank 0 alone
    clock, lag = stop.Clock(deadline, sum(held)), 0 if calls_back else LAG.get(mesh.device.type, 0)
    checkpoint.reserve(state)
    flops = trainer.model._flops(state.params)
    queued: list[Reading] = []
    lowest, is_first = _so_far(saver.out, evaluate, mesh) if evaluate else (math.inf, False)
    with ExitStack() as stack:
        stack.enter_context(pulse.watched())
        caught = stack.enter_context(catching())
        before = {"eval_loss_before": evaluate.loss(state)} if evaluate and is_first else {}
        previous, left_out = Reading({}, mesh.device), set(run.skip_steps)
        if mesh.rank == 0:
            log = stack.enter_context(closing(Log(Path(run.out), state.step, run.tensorboard)))
            track = stack.enter_context(trackers.following(run))
            show = stack.enter_context(progress(state.step, run.steps))
        while True:
            pulse.moved()
            batch = next(batches)
            if state.step + 1 in left_out:
                state, metrics = state._replace(step=state.step + 1), dict(LEFT_OUT)
            else:
                state, metrics = trainer.step(state, batch)
            if room := trainer.step.expert_room:
                metrics["expert_room"] = room
            work: dict[str, Any] = {
                "tokens_per_second": len(batch) * batch.arrays["tokens"].shape[1]
            }
            work["real_tokens_per_second"] = batch.real_tokens
            if state.step in left_out:
                work = dict.fromkeys(work, 0)
            queued.append(Reading({"step": state.step} | metrics, mesh.device, work))
            saver.poll()
            mine = caught[0] if caught else "time_limit" if clock.is_up() else None
            own = flops(batch.arrays["positions"]) if flops and state.step not in left_out else 0
            causes, amounts = zip(*mesh.exchange([mine, own]), strict=True)  # between hosts alone
            cause = next(filter(None, causes), None)
            if flops:  # ranks that have the same rows share their work
                sharing = mesh.size // batch.axes.size if batch.held else mesh.size
                queued[-1].work["tflops"] = sum(amounts) / sharing / 1e12 / mesh.size
            last = state.step == run.steps
            saves = last or cause or state.step % run.checkpoint.every == 0
            evaluates = run.eval and (last or state.step % run.eval.every == 0)
            held_out = None

            while len(queued) > (0 if saves or evaluates else lag):
                line, previous = queued[0].after(previous), queued.pop(0)
                rescaled = line.get("skipped") and line.get("loss_scale", 0) > 1
                line, before = line | before, {}
                if not (
                    rescaled
                    or line["step"] in left_out
                    or math.isfinite(line["loss"] + line["grad_norm"])
                ):
                    saver.wait()  # that one is of an earlier, sound step
                    raise Diverged(
                        "step {step} diverged: loss {loss}, gradient norm {grad_norm}. "
                        "It was not saved.".format(**line)
                    )
                clock.latest["step"] = line["seconds"]
                if evaluate and evaluates and not queued:
                    began, line["eval_loss"] = time.monotonic(), evaluate.loss(state)
                    if line["eval_loss"] < lowest:
                        saves, lowest = True, line["eval_loss"]
                    if math.isfinite(line["eval_loss"]):
                        held_out = {"loss": line["eval_loss"], "rows": evaluate.fingerprint}
                    clock.latest["eval"] = time.monotonic() - began
                    previous = Reading({}, mesh.device)
                if mesh.rank == 0:
                    with pulse.watched(False):  # a reader may be slow, as `less` is
                        log.write(line)
                        show(line)
                        track(line)
                if calls_back:
                    _call(on_step, state, line, saver)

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
                    saver.start(state, held_out)
            clock.latest["save"] = saver.seconds or clock.latest["save"]
            if last or cause:
                saver.wait()
                return state.step, None if last else cause
