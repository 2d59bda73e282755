"""The acceptance table: `verify` of a Mixtral under many specs and precisions, over several seeds.

    torchrun --nproc-per-node 8 -m benchmarks.acceptance [SEEDS] [--ranks 4]

The data axis fills `--ranks`, and cases run side by side on the ranks that there are.
"""

import argparse
import sys
from typing import Any

import torch

import fn_parallel as fp
from benchmarks.ranks import share_gpus
from fn_parallel import models, optim, tools
from fn_parallel.cli.tables import table

CONFIG = {
    "model_type": "mixtral",
    "vocab_size": 131,
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_local_experts": 8,
    "initializer_range": 0.05,
}
ROWS = {"mesh": {"dp": "auto"}, "batch": "dp"}
EXPERTS = {"mesh": {"dp": "auto", "ep": 2}, "batch": ["dp", "ep"], "split": {"experts": "ep"}}
DENSE = dict.fromkeys(["heads", "vocab"], "tp")
TENSOR = {"mesh": {"tp": 2}, "split": DENSE | {"expert_mlp": "tp"}}
ONE, TWO, THREE = ({"zero": {"stage": stage}} for stage in (1, 2, 3))
ALL = {
    "mesh": {"pp": 2, "ep": 2, "tp": 2},
    "batch": "ep",
    "sequence": {"tp": "gather"},
    "split": DENSE | {"experts": "ep", "expert_mlp": "tp"},
    "pipeline": {"axis": "pp"},
    "remat": "full",
}


def positions(method: str) -> dict[str, Any]:
    return EXPERTS | {"batch": "dp", "sequence": {"ep": method}}


def stages(schedule: str) -> dict[str, Any]:
    pipeline = {"axis": "pp", "schedule": schedule}
    return {"mesh": {"pp": 2, "dp": "auto"}, "batch": "dp", "pipeline": pipeline}


CASES: list[tuple[str, str, dict[str, Any]]] = [
    ("one device", "bf16", {"mesh": {"dp": 1}}),
    ("data", "fp32", ROWS),
    ("data, ZeRO-1", "bf16", ROWS | ONE),
    ("data, ZeRO-2", "fp16", ROWS | TWO),
    ("data, ZeRO-3, full recomputation", "bf16", ROWS | THREE | {"remat": "full"}),
    ("data, ZeRO-1, optimizer offloaded", "bf16", ROWS | ONE | {"offload": "optimizer"}),
    ("data, ZeRO-3, all offloaded", "fp16", ROWS | THREE | {"offload": "all"}),
    ("tensor 2", "bf16", TENSOR),
    ("tensor 2, gathered positions", "fp32", TENSOR | {"sequence": {"tp": "gather"}}),
    ("data x experts 2, ZeRO-1", "bf16", EXPERTS | ONE),
    ("data x experts 2, selective recomputation", "fp16", EXPERTS | {"remat": "selective"}),
    ("data x experts and all-to-all positions 2", "bf16", positions("all_to_all")),
    ("data x experts and ring 2, ZeRO-2", "bf16", positions("ring") | TWO),
    ("1F1B 2 x data, ZeRO-1", "bf16", stages("1f1b") | ONE),
    ("interleaved 2 x data, ZeRO-3", "fp32", stages("interleaved") | THREE),
    ("zero-bubble 2 x data", "fp16", stages("zero_bubble")),
    ("1F1B 2 x experts 2 x tensor 2, ZeRO-1, recomputation", "bf16", ALL | ONE),
]


def report(keys: dict[str, Any], precision: str, seed: int, mesh: fp.Mesh) -> tools.Report:
    model = models.from_config(CONFIG).balanced(balance=0.01)
    tx = optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(1e-3))
    rows = torch.randint(131, (2, 8, 32), generator=torch.Generator().manual_seed(seed))
    job = tools.Job(model, tx, precision, micro_batches=2, seed=seed)
    return tools.verify(job, fp.Spec.from_dict(keys), list(rows), mesh=mesh, cache="acceptance 1")


def cells(reports: list[tools.Report]) -> list[str]:
    for each in reports:
        if not each.passed:
            print(each, file=sys.stderr)
    ratios = [pair for each in reports for pair in each.ratios.items()]
    worst = [
        f"{max((x for what, x in ratios if what.startswith(kind)), default=0):.2f}"
        for kind in ("loss", "norm", "gradient", "update")
    ]
    return [f"{sum(each.passed for each in reports)} of {len(reports)}", *worst]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("seeds", nargs="?", type=int, default=5)
    parser.add_argument("--only", nargs="+", default=[""], help="words in the cases to run")
    args, found = parser.parse_args(), {}
    share_gpus()
    with fp.Mesh.open({"all": "auto"}) as world:
        chosen = [case for case in CASES if any(word in case[0] for word in args.only)]
        for i, (name, precision, keys) in enumerate(chosen):
            size = fp.Spec.from_dict(keys).ranks_in(args.ranks)
            groups = [range(first, first + size) for first in range(0, world.size - size + 1, size)]
            if groups and world.rank in (ranks := groups[i % len(groups)]):
                with fp.Mesh.open(keys["mesh"], ranks=ranks) as mesh:
                    reports = [report(keys, precision, seed, mesh) for seed in range(args.seeds)]
                if mesh.rank == 0:
                    found[name] = cells(reports)
                    print(f"{name}:", *found[name], file=sys.stderr)
        found = {name: row for some in world.exchange(found) for name, row in some.items()}
    if world.rank == 0:
        lines = [(name, kind, *found.get(name, ["not run", *[""] * 4])) for name, kind, _ in CASES]
        print(table(["spec", "in", "passed", "loss", "norm", "gradient", "update"], lines))


if __name__ == "__main__":
    main()
