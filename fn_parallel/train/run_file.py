"""The run file: what to compute. See docs/run.md."""

import copy
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from fn_parallel import InputError, optim
from fn_parallel.core import settings
from fn_parallel.core.errors import suggest
from fn_parallel.core.settings import Amount, Count, Fraction, Positive, Settings, Text, Whole
from fn_parallel.optim.schedules import Kind, Schedule
from fn_parallel.train import stop
from fn_parallel.train.inputs import Data, Paths

OPTIMIZERS = "adamw", "sgd", "muon"
MAX_TOKENS = 2**28  # in a step; a rank may hold a step's token ids


class Optimizer(Settings, frozen=True):
    name: Text = "adamw"
    lr: Amount | None = None
    lr_scale: dict[str, Amount] = msgspec.field(default_factory=dict)
    betas: tuple[Fraction, Fraction] = (0.9, 0.95)
    eps: Positive = 1e-8
    momentum: Fraction = 0.0
    weight_decay: Amount = 0.1
    clip: Positive | None = 1.0
    norm: Annotated[float, Meta(gt=0)] | Literal["inf"] = 2.0
    schedule: Kind = "constant"
    warmup: Whole = 0
    min_lr: Amount = 0.0
    decay_until: Count | None = None
    decay_steps: Whole | None = None

    def __post_init__(self) -> None:
        if self.name not in OPTIMIZERS and not self.name.endswith(".py"):
            raise InputError(
                f'name "{self.name}" is not one of {", ".join(OPTIMIZERS)}, or a .py file.'
                + suggest(self.name, OPTIMIZERS)
            )

    def rate(self) -> Schedule:
        return optim.schedule(
            self.schedule,
            self.lr or 0.0,
            warmup=self.warmup,
            min_lr=self.min_lr,
            decay_until=self.decay_until,
            decay_steps=self.decay_steps,
        )


class Moe(Settings, frozen=True):
    balance: Amount | None = None
    balance_over: Literal["micro_batch", "sequence"] = "micro_batch"
    z_loss: Amount = 0.0
    bias_rate: Amount | None = None


class Lora(Settings, frozen=True):
    rank: Count = 16
    alpha: Positive | None = None
    targets: str | list[str] | None = None
    also_train: str | list[str] = msgspec.field(default_factory=list)


class Dpo(Settings, frozen=True, tag_field="name", tag="dpo"):
    beta: Positive = 0.1


class Distill(Settings, frozen=True, tag_field="name", tag="distill"):
    teacher: Text
    temperature: Positive = 1.0
    weight: Annotated[float, Meta(ge=0, le=1)] = 1.0

    def __post_init__(self) -> None:
        if not self.weight and self.temperature != 1:
            raise InputError("temperature has no effect with a weight of 0. Remove it")


class Eval(Settings, frozen=True):
    path: Paths
    every: Count = 500
    rows: Count | None = None

    def data(self, training: Data) -> Data:
        """The held-out files, cut into rows as the training data is."""
        pack = training.pack and True  # in file order, so that its first rows are a fair sample
        return msgspec.structs.replace(training, path=self.path, shuffle=False, pack=pack)


class Checkpoint(Settings, frozen=True):
    every: Count = 500
    keep: Count | None = None


class Run(Settings, frozen=True, kw_only=True):
    model: Text
    revision: Text | None = None
    config: dict[str, Any] = msgspec.field(default_factory=dict)
    tokenizer: Text | None = None
    new_tokens: list[Text] = msgspec.field(default_factory=list)
    data: Data
    eval: Eval | None = None
    steps: Count | None = None
    epochs: Annotated[float, Meta(gt=0, le=2**20)] | None = None
    time_limit: Text | Positive | None = None
    timeout: Text | Positive = "10m"
    batch: Count = 16
    micro_batches: Count = 1
    precision: Literal["fp64", "fp32", "bf16", "fp16", "fp8"] | None = None
    seed: Whole = 0
    trainable: str | list[str] = msgspec.field(default_factory=lambda: ["*"])
    lora: Lora | None = None
    objective: Dpo | Distill | Text | None = None
    optimizer: Optimizer = Optimizer()
    moe: Moe = Moe()
    mtp: Amount = 0.0
    checkpoint: Checkpoint = Checkpoint()
    deterministic: bool = False
    tensorboard: bool = False
    trackers: list[Literal["wandb", "mlflow"]] = msgspec.field(default_factory=list)
    skip_steps: list[Count] = msgspec.field(default_factory=list)
    resume_from: Text | None = None
    out: Text = "runs/my-run"

    def __post_init__(self) -> None:
        if self.steps and self.epochs:
            raise InputError('give "steps" or "epochs", not both')
        if self.time_limit is not None:
            stop.seconds(self.time_limit, "time_limit")
        stop.seconds(self.timeout, "timeout")
        if isinstance(self.objective, str) and not self.objective.endswith(".py"):
            raise InputError(
                "objective is a .py file, {name: dpo} or {name: distill, teacher: MODEL}"
            )
        if self.rows * self.data.seq_len > MAX_TOKENS:
            raise InputError(f"batch times data.seq_len is over {MAX_TOKENS} tokens, the limit")

    @property
    def has_pairs(self) -> bool:
        return isinstance(self.objective, Dpo)

    @property
    def rows(self) -> int:
        """In a step."""
        return self.batch * (1 + self.has_pairs)

    @property
    def other_tokenizer(self) -> str | None:
        """With new tokens, the model has taken it in."""
        return None if self.new_tokens else self.tokenizer

    @property
    def code(self) -> list[Path]:
        """The Python files that it names."""
        names = self.model, self.objective, self.optimizer.name
        return [Path(x).expanduser() for x in names if isinstance(x, str) and x.endswith(".py")]


def read(
    file: Path | None,
    overrides: Sequence[str],
    base: Mapping[str, Any] | None = None,
    needs_data: bool = True,
) -> Run:
    """A run from a file, or else from `base`, with `key=value` overrides."""
    with settings.blame(file):
        data = settings.read(file, Run) if file else copy.deepcopy(dict(base or {}))
        if file and file.is_file() and settings.format_of(file) == 1:
            _migrate(data)
    seen = set()
    for override in overrides:
        path, _, text = override.partition("=")
        with settings.blame(override):
            if path in seen:
                raise InputError(f'"{path}" is given twice; each key may appear once.')
            seen.add(path)
            *parents, name = path.split(".")
            node = data
            for parent in parents:
                node[parent] = {} if node.get(parent) is None else copy.copy(node[parent])
                if not isinstance(node := node[parent], dict):
                    raise InputError(f'"{parent}" is a single value, with no keys inside it.')
            node[name] = settings.parse_value(text, Run, path.split("."))
    # Either way of giving the length replaces the other.
    for given, other in (("steps", "epochs"), ("epochs", "steps")):
        if given in seen and other not in seen and data[given] is not None:
            data.pop(other, None)
    if not needs_data and isinstance(keys := data.get("data") or {}, dict):
        data["data"] = {"path": "unread"} | keys
    sources = [str(file)] * bool(file) + ["the command line"] * bool(overrides)
    with settings.blame(" with ".join(sources) or "the run"):
        return settings.convert(data, Run)


def by_key(keys: Any, prefix: str = "") -> dict[str, str]:
    """Each value as JSON, by dotted key."""
    found: dict[str, str] = {}
    for name, value in msgspec.structs.asdict(keys).items():
        if isinstance(value, Settings) and name not in ("path", "objective"):
            found |= by_key(value, f"{prefix}{name}.")
        else:
            found[prefix + name] = json.dumps(msgspec.to_builtins(value), ensure_ascii=False)
    return found


def _migrate(keys: dict[str, Any]) -> None:
    """From format 1, whose runs cut long records and wrote a decay_until for any schedule."""
    if isinstance(data := keys.get("data"), dict):
        data.setdefault("too_long", "cut")
    optimizer = keys.get("optimizer")
    if isinstance(optimizer, dict) and optimizer.get("schedule") == "constant":
        optimizer["decay_until"] = None
