"""An MoE trained from scratch on the bytes of a text, by us and by transformers with torch.optim.

python -m benchmarks.curve TEXT --width 64 --length 64 --steps 300 --picture curve.png
"""

import argparse
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import transformers
from matplotlib.figure import Figure
from torch import Tensor

import fn_parallel as fp
from fn_parallel import models, optim, tools

SPEC, ROWS, WARMUP = fp.Spec(mesh={"dp": 1}), 16, 20


def config(width: int) -> dict[str, Any]:
    return {
        "model_type": "qwen3_moe",
        "vocab_size": 256,
        "hidden_size": width,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": width // 4,
        "num_experts": 16,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": width,
        "norm_topk_prob": True,
    }


def ours(job: tools.Job, batches: list[fp.Batch]) -> Iterator[Tensor]:
    @fp.jit
    def step(state: fp.State, batch: fp.Batch) -> tuple[fp.State, Tensor]:
        state, outcome = job.step(state, batch)
        return state, outcome.loss

    state = job.start(SPEC, batches[0].axes.mesh)
    for batch in batches:
        state, loss = step(state, batch)
        yield loss


def theirs(folder: Path, rate: Any, batches: list[fp.Batch]) -> Iterator[Tensor]:
    device = batches[0].axes.mesh.device
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.to(device)
    groups = [
        {"params": [p for p in model.parameters() if (p.ndim > 1) == on], "weight_decay": 0.1 * on}
        for on in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    for step, batch in enumerate(batches, 1):
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = model(batch["tokens"], labels=batch["tokens"], use_cache=False).loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for group in optimizer.param_groups:
            group["lr"] = rate(step)
        optimizer.step()
        yield loss.detach()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--width", type=int, default=768, help="768 gives 121M parameters")
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--precisions", nargs="+", default=[None], help="ours, such as bf16 fp8")
    parser.add_argument("--picture", type=Path, default=Path("curve.png"))
    args = parser.parse_args()
    text = torch.tensor(list(args.text.read_bytes()))
    rows = text[: len(text) // args.length * args.length].view(-1, args.length)
    rate = optim.schedule("cosine", 0.2 / args.width, warmup=WARMUP, decay_until=args.steps)
    tx = optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(rate))
    job = tools.Job(models.from_config(config(args.width)), tx)
    with fp.Mesh.open(SPEC.mesh) as mesh, tempfile.TemporaryDirectory() as scratch:
        batches = list(islice(fp.data.batches(rows, SPEC, mesh, ROWS, seed=0), args.steps))
        job.model.export(job.model.load(SPEC, mesh), start := Path(scratch, "start"))
        runs = {
            f"fn-parallel {name or ''}".strip(): ours(replace(job, precision=name), batches)
            for name in args.precisions
        }
        runs["transformers"] = theirs(start, rate, batches)
        curves = {name: torch.stack(list(losses)).cpu() for name, losses in runs.items()}
    figure = Figure(figsize=(7, 3.2), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "step", "ylabel": "loss"})
    for name, losses in curves.items():
        width = 0.8 if name == "transformers" else 2.5
        axes.plot(range(1, args.steps + 1), losses, label=name, linewidth=width)
        print(f"{name}: {losses[0]:.4f} at first, {losses[-20:].mean():.4f} over the last 20 steps")
    axes.legend()
    figure.savefig(args.picture)
    apart = (torch.stack([*curves.values()]) - curves["transformers"]).abs().max()
    print(f"largest difference from transformers in a step: {apart:.4f}")


if __name__ == "__main__":
    main()
