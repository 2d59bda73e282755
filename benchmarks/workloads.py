"""The work that every trainer is given, and the contract of a trainer.

A trainer is a module with `build(workload: Workload, rows: int) -> Step`, where `rows` is the
number of a rank's rows in a micro-batch. A step is forward and backward with no auxiliary loss,
then clipping and the optimizer.
"""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Literal, Self

from benchmarks import configs
from benchmarks.configs import INIT_STD

if TYPE_CHECKING:  # the process that only starts the others does not wait for torch to load
    from torch import Tensor

# Host int64 tokens [batch * ranks, seq_len + 1] -> (mean loss, gradient norm before clipping).
Step = Callable[["Tensor"], tuple["Tensor", "Tensor"]]

TRAINERS = {
    "fn-parallel": "benchmarks.ours",
    "transformers": "benchmarks.peer_transformers",
    "torchtitan": "benchmarks.peer_torchtitan",
}
OURS_ALONE, WITH_TRANSFORMERS = ("fn-parallel",), ("fn-parallel", "transformers")

LEARNING_RATE = 1e-6  # tiny, or steps on random tokens would skew the routing as they are timed
BETAS = (0.9, 0.95)
EPS = 1e-8
WEIGHT_DECAY = 0.01
CLIP_NORM = 1.0
LORA_RANK = 16
MEDIAN_DOCUMENT = 600  # tokens; the lengths are log-normal


@dataclass(frozen=True)
class Workload:
    config: dict[str, Any]  # a Hugging Face config.json
    seq_len: int
    batch: int  # a rank's rows in a step
    rows: int  # a rank's rows in the workload's own micro-batch
    larger_rows: tuple[int, ...] = ()  # other micro-batches that every trainer may try
    device: Literal["cuda", "cpu"] = "cuda"
    precision: Literal["fp8", "bf16", "fp32"] = "bf16"  # masters, sums and moments are fp32
    trainers: tuple[str, ...] = WITH_TRANSFORMERS
    packed: bool = False
    chat: bool = False  # the first half of each document is a prompt, and has no targets
    lora: bool = False
    objective: bool = False  # the same loss, as a user's function of the log-probabilities
    optimizer: Literal["adamw", "muon", "lion"] = "adamw"
    spec: dict[str, Any] = field(default_factory=dict)  # with a mesh, its first rank runs alone
    links: bool = False  # whether that rank's collectives take a simulated time
    steps: int = 5  # that are timed

    @property
    def layers(self) -> int:
        return int(self.config["num_hidden_layers"])

    @property
    def ranks(self) -> int:
        return math.prod(self.spec.get("mesh", {}).values())

    @property
    def is_moe(self) -> bool:
        return self.config["model_type"] not in ("llama", "qwen3")

    @property
    def tokens(self) -> int:
        """Tokens that a rank reads in a step."""
        return self.batch * self.seq_len

    @property
    def embedding_std(self) -> float:
        # Beside small embeddings attention's output makes all tokens alike to the router.
        # The published rates have an even routing, which in 48 layers takes larger ones still.
        return 100.0 if self.links else 1.0 if self.is_moe else INIT_STD

    def with_layers(self, layers: int) -> Self:
        return replace(self, config=self.config | {"num_hidden_layers": layers})

    def positions(self, rows: int) -> list[list[int]]:
        """Of a micro-batch. All have the same documents, so that no peer has to compile again."""
        draw, found = random.Random(0), [list[int]() for _ in range(rows)]
        for row in found:
            while (left := self.seq_len - len(row)) > 0:
                length = math.ceil(draw.lognormvariate(math.log(MEDIAN_DOCUMENT), 1))
                row += range(min(length, left) if self.packed else left)
        return found

    def counted(self, rows: int) -> list[list[bool]]:
        """Which of those positions have a target."""
        found = []
        for row in self.positions(rows):
            lengths = [x + 1 for x, after in pairwise([*row, 0]) if not after]
            found.append([i >= n // 2 or not self.chat for n in lengths for i in range(n)])
        return found


def _alone(config: dict[str, Any], seq_len: int, batch: int, rows: int, **keys: Any) -> Workload:
    return Workload(config, seq_len, batch, rows, trainers=OURS_ALONE, **keys)


_EIGHT = {"mesh": {"ep": 8}, "batch": "ep", "split": {"experts": "ep"}, "zero": {"stage": 3}}
_SIXTEEN = _EIGHT | {"mesh": {"dp": 2, "ep": 8}, "batch": ["dp", "ep"], "zero": {"stage": 1}}
_ZERO3 = {"mesh": {"dp": 8}, "batch": "dp", "zero": {"stage": 3}}
_FULL, _TWELVE = {"remat": "full"}, {"num_hidden_layers": 12}
_STREAMED = _FULL | {"offload": "all"}
_BF16 = {"dtype": "bfloat16"}  # as the models' files have it, and so as LoRA holds frozen weights

WORKLOADS = {
    "moe": Workload(configs.CUT_MOE, 4096, 16, 4, (8, 16), trainers=tuple(TRAINERS)),
    "dense": Workload(configs.LLAMA_1B, 4096, 16, 2, (4, 8), trainers=tuple(TRAINERS), steps=3),
    "small-sft": Workload(configs.QWEN3_SMALL, 2048, 8, 2, packed=True),
    "small-chat": Workload(configs.QWEN3_SMALL, 2048, 8, 2, packed=True, chat=True),
    "packed-dense": Workload(configs.LLAMA_1B, 4096, 16, 8, packed=True, steps=3),
    "wide": Workload(configs.LLAMA_8B | {"num_hidden_layers": 8}, 8192, 8, 1, steps=3),
    "latent": Workload(configs.CUT_LATENT, 4096, 16, 8),
    "gpt-oss": Workload(configs.CUT_GPT_OSS, 4096, 16, 4),
    "hybrid-moe": Workload(configs.CUT_HYBRID, 4096, 16, 4),
    "via-transformers": Workload(configs.CUT_ERNIE, 4096, 16, 4),
    "lora-8b": Workload(configs.LLAMA_8B | _BF16, 4096, 4, 1, packed=True, lora=True, steps=3),
    "lora-moe": Workload(configs.CUT_MOE | _TWELVE | _BF16, 4096, 4, 2, packed=True, lora=True),
    "lora-30b": _alone(
        configs.QWEN3_MOE | _BF16, 4096, 4, 1, packed=True, lora=True, spec=_FULL, steps=3
    ),
    "remat-dense": Workload(configs.LLAMA_1B, 4096, 16, 8, spec=_FULL, steps=3),
    "selective-dense": _alone(configs.LLAMA_1B, 4096, 16, 8, spec={"remat": "selective"}, steps=3),
    "offload-dense": _alone(configs.LLAMA_1B, 4096, 16, 8, spec={"offload": "optimizer"}, steps=3),
    "streamed-dense": _alone(configs.LLAMA_1B, 4096, 16, 8, spec=_STREAMED, steps=3),
    # Its state needs 110 GiB on the host.
    "streamed-moe": _alone(configs.CUT_MOE | _TWELVE, 4096, 16, 16, spec=_STREAMED, steps=3),
    "objective-dense": _alone(configs.LLAMA_1B, 4096, 16, 2, objective=True, steps=3),
    "muon-moe": _alone(configs.CUT_MOE, 4096, 16, 16, optimizer="muon"),
    "lion-moe": _alone(configs.CUT_MOE, 4096, 16, 16, optimizer="lion"),
    "rank-moe": _alone(configs.QWEN3_MOE | _TWELVE, 4096, 8, 4, spec=_EIGHT | _FULL),
    "rank-moe-kept": _alone(configs.QWEN3_MOE | _TWELVE, 4096, 8, 1, spec=_EIGHT),
    "rank-8b": _alone(configs.LLAMA_8B, 8192, 2, 1, spec=_ZERO3, steps=3),
    # The settings in which Automodel and Megatron-Bridge publish their rates.
    "linked-8": _alone(configs.QWEN3_MOE, 4096, 64, 4, spec=_EIGHT | _FULL, links=True, steps=1),
    "linked-16": _alone(configs.QWEN3_MOE, 4096, 64, 1, spec=_SIXTEEN, links=True, steps=1),
    # So little arithmetic that its first step shows how compile time grows with --layers.
    "small": Workload(configs.SMALL_MOE, 1024, 8, 4),
    "cpu": Workload(configs.SMALL_MOE, 256, 4, 2, device="cpu", precision="fp32"),
}
WORKLOADS |= {
    f"{name}-fp8": replace(WORKLOADS[name], precision="fp8", trainers=trainers)
    for name, trainers in [
        ("dense", WITH_TRANSFORMERS),
        ("wide", WITH_TRANSFORMERS),
        ("moe", OURS_ALONE),
    ]
}
