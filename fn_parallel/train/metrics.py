"""A run's metrics.jsonl, with each step once, and its TensorBoard logs."""

import codecs
import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from fn_parallel.storage import durable

FILE = "metrics.jsonl"
OURS = re.compile(rb'\{"step": \d+, "loss": [^,]+, "grad_norm": [^,]+, "lr": [^,]+, "tokens": ')


def read(out: Path) -> Iterator[tuple[dict[str, Any], bytes]]:
    """Each step's metrics and their line. One that is blank, or that a kill tore, is left out."""
    for line in _lines(out):
        with suppress(ValueError):
            if isinstance(metrics := json.loads(line), dict) and type(metrics.get("step")) is int:
                yield metrics, line.rstrip() + b"\n"


def _lines(out: Path) -> Iterator[bytes]:
    """Without the mark that an editor may put first, or the zeros that a crash may leave."""
    with (out / FILE).open("rb") as file:
        yield from (line.removeprefix(codecs.BOM_UTF8).rpartition(b"\0")[2] for line in file)


def is_ours(out: Path) -> bool:
    """Whether the file has only our lines, but for one that a kill tore or a crash left blank."""
    with (out / FILE).open("rb") as file:
        for line in (line.removeprefix(codecs.BOM_UTF8) for line in file):
            torn = b'{"step": '.startswith(line[:9]) and not line.endswith(b"\n")
            if not (OURS.match(line) or torn or b"\0" in line or line.isspace()):
                return False
    return True


class Log:
    """The metrics of the steps after `start`, in place of any that an earlier launch left."""

    def __init__(self, out: Path, start: int, tensorboard: bool) -> None:
        (out / FILE).touch()
        durable.write(out / FILE, (line for metrics, line in read(out) if metrics["step"] <= start))
        self.file = (out / FILE).open("a")
        self.board = None
        if tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self.board = SummaryWriter(str(out / "tensorboard"), purge_step=start + 1)

    def write(self, metrics: Mapping[str, Any]) -> None:
        # JSON has no word for a number that is not finite, such as the norm of a skipped step.
        plain = json.loads(json.dumps(metrics), parse_constant=lambda _: None)
        print(json.dumps(plain), file=self.file, flush=True)
        if self.board:
            for tag, number in scalars(metrics).items():
                self.board.add_scalar(tag, number, metrics["step"])

    def sync(self) -> None:
        """Before a save: a checkpoint must not outlive the lines of its steps."""
        os.fsync(self.file.fileno())
        if self.board:
            self.board.flush()

    def close(self) -> None:
        self.file.close()
        if self.board:
            self.board.close()


def scalars(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Each finite number of a line but its step, under a tag of its own."""
    named = ((name, value) for name, value in metrics.items() if name != "step")
    return {tag: float(x) for name, value in named for tag, x in _tagged(name, value)}


def _tagged(tag: str, value: Any) -> Iterator[tuple[str, float]]:
    if isinstance(value, list):
        for i, item in enumerate(value):
            yield from _tagged(f"{tag}/{i}", item)
    elif math.isfinite(value):
        yield tag, value
