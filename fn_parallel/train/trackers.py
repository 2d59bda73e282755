"""A run's metrics, sent to wandb or MLflow. Each is set up by its own environment variables.

Each has a thread of its own, so one that is slow or has failed costs the run nothing.
"""

import os
import queue
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fn_parallel.core.errors import printable
from fn_parallel.train.metrics import scalars
from fn_parallel.train.run_file import Run, by_key

PATIENCE = 30.0  # seconds that the end of a run waits for each
Lines = Iterable[tuple[int, dict[str, float]]]


def _wandb(run: Run, known: str | None, keep: Callable[[str], Any], lines: Lines) -> None:
    import wandb

    name, config = os.environ.get("WANDB_NAME", Path(run.out).name), by_key(run)
    options: Any = {"dir": os.environ.get("WANDB_DIR", run.out), "settings": {"console": "off"}}
    with wandb.init(id=known, resume="allow", name=name, config=config, **options) as tracked:
        keep(tracked.id)
        for step, numbers in lines:
            tracked.log(numbers, step=step)


def _mlflow(run: Run, known: str | None, keep: Callable[[str], Any], lines: Lines) -> None:
    import mlflow

    with mlflow.start_run(known, run_name=None if known else Path(run.out).name) as tracked:
        keep(tracked.info.run_id)
        if not known:  # it refuses to change one, and a resume may
            mlflow.log_params(by_key(run))
        for step, numbers in lines:
            mlflow.log_metrics(numbers, step)


TRACKERS = {"wandb": _wandb, "mlflow": _mlflow}


@contextmanager
def following(run: Run) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Yields the function to call with each step's metrics. A resume goes on in the same record."""
    queues: dict[str, queue.SimpleQueue[Any]] = {name: queue.SimpleQueue() for name in run.trackers}

    def follow(name: str, waiting: queue.SimpleQueue[Any]) -> None:
        file = Path(run.out) / f".{name}-id"
        try:
            known = file.read_text() if file.exists() else None
            TRACKERS[name](run, known, file.write_text, iter(waiting.get, None))
        except Exception as error:  # of any kind, from a client or its server
            del queues[name]
            said = printable(" ".join(str(error).split()))
            print(
                f"Note: {name} has failed, and the run goes on without it: {said}", file=sys.stderr
            )

    def send(metrics: Mapping[str, Any]) -> None:
        for waiting in list(queues.values()):
            waiting.put((metrics["step"], scalars(metrics)))

    threads = [threading.Thread(target=follow, args=x, daemon=True) for x in queues.items()]
    for thread in threads:
        thread.start()
    try:
        yield send
    finally:
        for waiting in list(queues.values()):
            waiting.put(None)
        for thread in threads:
            thread.join(PATIENCE)
