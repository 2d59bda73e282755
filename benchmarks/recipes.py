"""Plans the files under recipes/, and prints the table of docs/recipes.md. It needs no GPU or hub.

python -m benchmarks.recipes [qwen3-0.6b/1-gpu ...]
"""

import json
import math
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import fn_parallel as fp
from benchmarks.configs import LLAMA_8B, QWEN3_MOE, QWEN3_SMALL
from fn_parallel import tools
from fn_parallel.train import run_file
from fn_parallel.train.trainer import job_of, resolved

ROOT = Path(__file__).parent.parent
LIMIT = 0.9 * 80  # GiB of an H100
ROOM = 2.0  # of split experts' buffers, for the peak under a skewed routing

LLAMA_70B = LLAMA_8B | {
    "hidden_size": 8192,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "intermediate_size": 28_672,
}
GPT_OSS_120B: dict[str, Any] = {
    "model_type": "gpt_oss",
    "vocab_size": 201_088,
    "hidden_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_local_experts": 128,
}
GPT_OSS_20B = GPT_OSS_120B | {"num_hidden_layers": 24, "num_local_experts": 32}
QWEN3_5_MOE: dict[str, Any] = {  # the text model, without multi-token prediction
    "model_type": "qwen3_5_moe_text",
    "vocab_size": 248_320,
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_attention_heads": 16,
    "num_experts": 256,
}
KIMI_K2: dict[str, Any] = {
    "model_type": "kimi_k2",
    "vocab_size": 163_840,
    "hidden_size": 7168,
    "num_hidden_layers": 61,
    "first_k_dense_replace": 1,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "intermediate_size": 18_432,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 384,
    "n_group": 1,
    "topk_group": 1,
}

# Each hub id's sizes, and the billions of parameters that they must come to.
MODELS: dict[str, tuple[dict[str, Any], float]] = {
    "Qwen/Qwen3-0.6B": (QWEN3_SMALL, 0.6),
    "meta-llama/Llama-3.1-8B-Instruct": (LLAMA_8B, 8.0),
    "meta-llama/Llama-3.3-70B-Instruct": (LLAMA_70B, 70.6),
    "Qwen/Qwen3-30B-A3B": (QWEN3_MOE, 30.5),
    "Qwen/Qwen3.5-35B-A3B": (QWEN3_5_MOE, 34.7),
    "openai/gpt-oss-20b": (GPT_OSS_20B, 20.9),
    "openai/gpt-oss-120b": (GPT_OSS_120B, 116.8),
    "moonshotai/Kimi-K2-Instruct": (KIMI_K2, 1026.4),
}


def file_of(name: str) -> Path:
    return ROOT / "recipes" / f"{name}.yaml"


def run_of(name: str, *overrides: str) -> run_file.Run:
    return run_file.read(file_of(name), list(overrides))


def spec_of(name: str) -> Path:
    """The spec file that the recipe's first line ends with."""
    return ROOT / file_of(name).read_text().splitlines()[0].split()[-1]


def gpus_of(name: str) -> int:
    return int(file_of(name).stem.split("-")[0])


def names() -> list[str]:
    found = [f"{x.parent.name}/{x.stem}" for x in ROOT.glob("recipes/*/*-gpu*.yaml")]
    return sorted(found, key=lambda x: (list(MODELS).index(run_of(x).model), gpus_of(x)))


def parallelism(spec: fp.Spec) -> str:
    """The spec in the usual words. Its axes must have their customary names."""
    rows = math.prod(int(spec.mesh[axis]) for axis in spec.batch)
    zero = "HSDP" if spec.zero.over else "FSDP" if spec.zero.stage == 3 else "ZeRO-1"
    words = [f"{zero} {rows}"] if spec.zero.stage else []
    words += [f"{x.upper()} {spec.mesh[x]}" for x in ("ep", "tp", "pp") if x in spec.mesh]
    words += ["SP"] * bool(spec.sequence) + ["recomputation"] * (spec.remat != "none")
    return ", ".join(words) or "none"


def settings(name: str) -> str:
    """The cells of the recipe's row that need no plan."""
    run, spec = run_of(name), spec_of(name)
    links = f"[{name}](../recipes/{name}.yaml) | [{spec.stem}](../recipes/specs/{spec.name})"
    return f"| {links} | {gpus_of(name)} | {parallelism(fp.Spec.load(spec))} | {run.batch} |"


def peaks(name: str) -> list[float]:
    """The worst rank's GiB as `plan` gives them, and with more room if tokens travel to experts."""
    sizes, billions = MODELS[run_of(name).model]
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(sizes | {"dtype": "bfloat16"}))
        run = run_of(name, f"model={folder}")
        job = job_of(*resolved(run))
        spec, rows = fp.Spec.load(spec_of(name)), (run.rows, run.data.seq_len)
        plans = [tools.plan(job, spec, rows)]
        if plans[0].expert_room:
            plans.append(tools.plan(job, spec, rows, expert_room=ROOM))
    count = sum(math.prod(x.shape) for path, x in plans[0].leaves.items() if "_lora_" not in path)
    if round(count / 1e9, 1) != billions:
        raise ValueError(f"{name} has {count:,} parameters, not {billions} billion.")
    return [x.ranks[0].peak / 2**30 for x in plans]


def main() -> None:
    print(f"| recipe | spec | GPUs | parallelism | global batch | peak, GiB | at room {ROOM:g} |")
    print("| --- | --- | ---: | --- | ---: | ---: | ---: |")
    too_large = []
    for name in sys.argv[1:] or names():
        peak, *skewed = peaks(name)
        print(settings(name), f"{peak:.1f} |", *(f"{x:.1f}" for x in skewed), "|", flush=True)
        too_large += [name] * (peak > LIMIT)
    if too_large:
        sys.exit(f"Over {LIMIT:g} GiB: {', '.join(too_large)}")


if __name__ == "__main__":
    main()
