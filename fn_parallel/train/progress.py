"""A run's progress: a bar on a terminal, or else plain lines."""

import statistics
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any

from rich.progress import BarColumn, Progress, TextColumn

LINE_SECONDS = 2.0  # the least time between plain lines, the last and evaluations apart
CENTURY = timedelta(days=36_525).total_seconds()


@contextmanager
def progress(start: int, steps: int) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Yields the function to call with each step's metrics."""
    terminal = sys.stdout.isatty()
    count = TextColumn("step {task.completed}/{task.total}")
    bar = Progress(count, BarColumn(None), TextColumn("{task.description}"), redirect_stderr=False)
    task = bar.add_task("", total=steps, completed=start)
    recent: deque[float] = deque(maxlen=21)
    printed = -LINE_SECONDS

    def show(metrics: Mapping[str, Any]) -> None:
        nonlocal printed
        step, now = metrics["step"], time.monotonic()
        recent.append(metrics["seconds"])
        # The median, so that a first step that compiles does not inflate the estimate.
        seconds = round(statistics.median_low(recent) * (steps - step))
        left = timedelta(seconds=seconds) if seconds < CENTURY else "over 100 years"
        text = (
            f"loss {metrics['loss']:.4f}  norm {metrics['grad_norm']:.3g}  "
            f"{metrics['tokens_per_second']:,.0f} tokens/s  {left} left"
        )
        if "eval_loss_before" in metrics:
            print(
                f"step {step - 1}/{steps}  eval loss {metrics['eval_loss_before']:.4f}", flush=True
            )
        if terminal:
            bar.update(task, completed=step, description=text)
        elif step == steps or now - printed >= LINE_SECONDS:
            print(f"step {step}/{steps}  {text}", flush=True)
            printed = now
        if "eval_loss" in metrics:
            print(f"step {step}/{steps}  eval loss {metrics['eval_loss']:.4f}", flush=True)

    with bar if terminal else nullcontext():
        yield show
