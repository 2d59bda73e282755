"""Whether a run is the one that made a checkpoint."""

import json
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from fn_parallel import InputError
from fn_parallel.cli.run import Run, read

DATA = "data.sha256"  # in a checkpoint: the fingerprint of its training data
# The keys that leave the numbers of the steps so far alone. data.path is judged by its contents.
FREE = (
    "steps",
    "epochs",
    "micro_batches",
    "eval",
    "checkpoint",
    "time_limit",
    "deterministic",
    "tensorboard",
    "out",
    "data.path",
)


def continued(run: Run, folder: Path) -> Run:
    """The run with its open choices as they were first made, unless it differs from that one."""
    first = read(folder / "run.yaml", [])
    until = run.optimizer.decay_until or first.optimizer.decay_until
    optimizer = replace(run.optimizer, decay_until=until)
    run = replace(run, precision=run.precision or first.precision, optimizer=optimizer)
    was, now = _by_key(first), _by_key(run)
    changed = [
        f"{key} is {now.get(key, 'set')} but was {was.get(key, 'set')}"
        for key in (now if now.keys() == was.keys() else ["lora"])
        if now.get(key) != was.get(key)
    ]
    if changed:
        raise InputError(
            f"{folder} is from another run: {'; '.join(changed)}. To continue it, change that "
            f'back. To start anew, choose another "out", with model={folder} for its weights.'
        )
    return run


def notes(run: Run, folder: Path) -> list[str]:
    """What an allowed change does to the numbers from here on."""
    was = read(folder / "run.yaml", []).micro_batches
    if was == run.micro_batches or not run.moe.balance or run.moe.balance_over != "micro_batch":
        return []
    return [f"micro_batches was {was}. The balance loss is over each, so its numbers will differ."]


def check_data(run: Run, fingerprint: str, folder: Path) -> None:
    if (folder / DATA).exists():
        same = (folder / DATA).read_text() == fingerprint
    else:  # the earliest checkpoints of format 1
        same = read(folder / "run.yaml", []).data.path == run.data.path
    if not same:
        raise InputError(
            f"data.path does not hold the data that {folder} was trained on. The same data may "
            f'move, but not change. For other data, choose another "out", with model={folder}.'
        )


def _by_key(settings: Any, prefix: str = "") -> dict[str, str]:
    """The values that must not change, by dotted key."""
    found: dict[str, str] = {}
    for name, value in msgspec.structs.asdict(settings).items():
        if (key := prefix + name) not in FREE:
            nested = isinstance(value, msgspec.Struct)
            found |= _by_key(value, f"{key}.") if nested else {key: json.dumps(value)}
    return found
