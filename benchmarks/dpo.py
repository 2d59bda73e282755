"""DPO by `train` beside TRL's trainer, on the same weights and the same file of pairs.

python -m benchmarks.dpo
python -m benchmarks.dpo --median 400    # lengths that vary as real records' do
python -m benchmarks.dpo --layers 1 --pairs 2 --length 32 --plain-peer    # a trial on a CPU

Each trainer has a process of its own, in which it first trains one layer on the same pairs: a peer
that pads to the longest row is slow at each new length. A time is the median of the steps after
the first three.
"""

import argparse
import gc
import json
import multiprocessing
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

from benchmarks import configs
from fn_parallel import train

STEPS, WARM_STEPS, RATE, WORDS = 10, 3, 1e-4, 50_000
Steps = list[tuple[float, float]]  # each one's seconds and loss


def write_inputs(folder: Path, layers: int, args: argparse.Namespace) -> None:
    """A model whose tokens are words. By default, a record fills from half to all of a row."""
    words = {"<end>": 0} | {f"w{i}": i for i in range(1, WORDS)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<end>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"eos_token": "<end>", "pad_token": "<end>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special)
    tokenizer.save_pretrained(folder / "model")
    keys: Any = configs.QWEN3_SMALL | {"num_hidden_layers": layers, "eos_token_id": 0}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**keys))
    model.save_pretrained(folder / "model")
    draw, quarter = random.Random(0), args.length // 4

    def text(count: int) -> str:
        return "".join(f" w{draw.randrange(1, WORDS)}" for _ in range(count))

    def lengths() -> list[int]:
        """Of a prompt and its two answers."""
        if not args.median:
            return [quarter, *(draw.randrange(quarter, 3 * quarter) for _ in range(2))]
        size = args.median * draw.lognormvariate(0, 0.7)
        drawn = (size * share * draw.lognormvariate(0, 0.4) for share in (0.25, 0.75, 0.75))
        return [min(1 + int(x), n * quarter - 1) for x, n in zip(drawn, (1, 3, 3), strict=True)]

    with (folder / "pairs.jsonl").open("w") as file:
        for _ in range(STEPS * args.pairs):
            record = dict(zip(("prompt", "chosen", "rejected"), map(text, lengths()), strict=True))
            print(json.dumps(record), file=file)


def ours(folder: Path, args: argparse.Namespace) -> Steps:
    train.run(
        {
            "model": folder / "model",
            "data": {"path": folder / "pairs.jsonl", "seq_len": args.length, "shuffle": False},
            "objective": {"name": "dpo"},
            "optimizer": {"lr": RATE, "schedule": "constant"},
            "batch": args.pairs,
            "steps": STEPS,
            "out": folder / "ours",
        },
        {"mesh": {"dp": 1}},
    )
    lines = map(json.loads, (folder / "ours/metrics.jsonl").read_text().splitlines())
    return [(line["seconds"], line["loss"]) for line in lines]


def theirs(folder: Path, args: argparse.Namespace, compiled: bool, liger: bool) -> Steps:
    """With float32 weights under autocast, a bf16 reference and no recomputation."""
    import datasets
    import trl

    on_gpu, ends, losses = torch.cuda.is_available(), [time.perf_counter()], []

    class Clock(transformers.TrainerCallback):
        def on_log(self, *_: Any, **given: Any) -> None:  # which has waited for the step's loss
            if "loss" in given["logs"]:
                ends.append(time.perf_counter())
                losses.append(float(given["logs"]["loss"]))

    settings = trl.DPOConfig(
        str(folder / "theirs"),
        per_device_train_batch_size=args.pairs,
        max_steps=STEPS,
        max_length=args.length,
        learning_rate=RATE,
        lr_scheduler_type="constant",
        adam_beta2=0.95,
        weight_decay=0.1,
        train_sampling_strategy="sequential",
        bf16=on_gpu,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        pad_to_multiple_of=args.length if compiled else None,
        use_liger_kernel=liger,
    )
    load: Any = transformers.AutoModelForCausalLM.from_pretrained
    policy = load(folder / "model")
    reference = load(folder / "model", dtype=torch.bfloat16 if on_gpu else torch.float32)
    for layer in [*policy.model.layers, *reference.model.layers] * compiled:
        layer.compile()  # TRL's own loss is fused already
    trainer = trl.DPOTrainer(
        policy,
        reference,
        args=settings,
        train_dataset=datasets.Dataset.from_json(str(folder / "pairs.jsonl"), cache_dir=folder),
        processing_class=transformers.PreTrainedTokenizerFast.from_pretrained(folder / "model"),
        callbacks=[Clock()],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return list(zip((b - a for a, b in pairwise(ends)), losses, strict=True))


def after_warm_up(trainer: Callable[..., Steps], scratch: Path, *options: Any) -> Steps:
    trainer(scratch / "warm-up", *options)
    gc.collect()
    return trainer(scratch / "timed", *options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=configs.QWEN3_SMALL["num_hidden_layers"])
    parser.add_argument("--pairs", type=int, default=8, help="in a step")
    parser.add_argument("--length", type=int, default=1024, help="of the longest row")
    parser.add_argument("--median", type=int, help="of log-normal lengths, in place of even ones")
    parser.add_argument("--plain-peer", action="store_true", help="neither compiled nor with Liger")
    args = parser.parse_args()
    cases: dict[str, Any] = {"fn-parallel": [ours], "TRL": [theirs, False, False]}
    if not args.plain_peer:
        cases |= {"TRL, compiled": [theirs, True, False], "TRL with Liger": [theirs, False, True]}
    spawn, found = multiprocessing.get_context("spawn"), {}
    with tempfile.TemporaryDirectory() as scratch:
        write_inputs(Path(scratch, "warm-up"), 1, args)
        write_inputs(Path(scratch, "timed"), args.layers, args)
        for name, (trainer, *options) in cases.items():
            with ProcessPoolExecutor(1, spawn) as process:
                timing = process.submit(after_warm_up, trainer, Path(scratch), args, *options)
                steps = timing.result()
            found[name] = statistics.median(x for x, _ in steps[WARM_STEPS:])
            print(
                f"{name}: {1000 * found[name]:.0f} ms, {found[name] / found['fn-parallel']:.2f} "
                f"of ours; last loss {steps[-1][1]:.4f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
