"""A run's metrics: written to a file, and shown as a bar on a terminal or else as plain lines."""

import json
import statistics
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from rich.progress import BarColumn, Progress, TextColumn

LINE_SECONDS = 2.0  # the least time between plain lines, the last apart


class Reading:
    """Some numbers and the moment when they were ready, without waiting for later GPU work."""

    def __init__(self, numbers: torch.Tensor) -> None:
        self.numbers, self.time = numbers.to("cpu", non_blocking=True), time.perf_counter()
        self.event = torch.cuda.Event(enable_timing=True) if numbers.is_cuda else None
        if self.event is not None:
            self.event.record()

    def after(self, earlier: "Reading") -> tuple[list[float], float]:
        """The numbers, and the seconds since an earlier reading."""
        if self.event is None or earlier.event is None:
            return self.numbers.tolist(), self.time - earlier.time
        self.event.synchronize()
        return self.numbers.tolist(), earlier.event.elapsed_time(self.event) / 1000


@contextmanager
def progress(steps: int, file: Path, speak: bool) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Yields the function to call with each step's metrics. One rank should `speak`."""
    if not speak:
        yield lambda _: None
        return
    terminal = sys.stdout.isatty()
    count = TextColumn("step {task.completed}/{task.total}")
    bar = Progress(count, BarColumn(None), TextColumn("{task.description}"))
    task = bar.add_task("", total=steps)
    recent: deque[float] = deque(maxlen=21)
    printed = -LINE_SECONDS

    def record(metrics: Mapping[str, Any]) -> None:
        nonlocal printed
        print(json.dumps(metrics), file=log, flush=True)
        step, now = metrics["step"], time.monotonic()
        recent.append(metrics["seconds"])
        # The median, so that a first step that compiles does not inflate the estimate.
        left = timedelta(seconds=round(statistics.median_low(recent) * (steps - step)))
        text = (
            f"loss {metrics['loss']:.4f}  norm {metrics['grad_norm']:.3g}  "
            f"{metrics['tokens_per_second']:,.0f} tokens/s  {left} left"
        )
        if terminal:
            bar.update(task, completed=step, description=text)
        elif step == steps or now - printed >= LINE_SECONDS:
            print(f"step {step}/{steps}  {text}", flush=True)
            printed = now

    with file.open("w") as log, bar if terminal else nullcontext():
        yield record
