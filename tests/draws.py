"""Seeded draws of a model, a batch and a whole spec. Run it to count the pairs of features met."""

import random
import sys
from itertools import combinations, product

import torch

from tests import oracle

TWO, FOUR, EIGHT = {"a": 2}, {"a": 2, "b": 2}, {"a": 2, "b": 2, "c": 2}
MESHES = [TWO, {"a": 3}, FOUR, FOUR, {"a": 4, "b": 1}, {"a": 5}, {"a": 3, "b": 2}, EIGHT, EIGHT]
VARIANTS = [{}, {"tie_word_embeddings": True, "num_hidden_layers": 3}, {"num_hidden_layers": 5}]
SCHEDULES = ["1f1b", "interleaved", "zero_bubble"]
METHODS = ["gather", "all_to_all", "ring"]
PATTERNS = ["embed", "layers.0.*", "layers.*.attn.[kv]*", "*.down", "layers.1.attn.q"]
# Those whose modules in transformers a test can hook, and give packed rows.
WHOLE = [family for family in oracle.FAMILIES if family not in oracle.CUT_UP]


def draw(seed, families=WHOLE):
    """A family and its config, a spec, the rows, and the number of micro-batches."""
    rng = random.Random(seed)
    mesh = FOUR if torch.cuda.is_available() else rng.choice(MESHES)
    roles = {
        axis: rng.choice(["batch", "batch", "pipeline", "pipeline", None, None, *METHODS])
        for axis in mesh
    }
    staged = next((axis for axis in mesh if roles[axis] == "pipeline"), None)
    free = [axis for axis in mesh if axis != staged]

    def some(axes=free):
        return [axis for axis in axes if rng.random() < 0.5]

    def split():
        experts = some()
        dense = {name: some() for name in ("heads", "mlp", "vocab")}
        return dense | {
            "experts": experts,
            "expert_mlp": some([a for a in free if a not in experts]),
        }

    spec = {
        "mesh": mesh,
        "batch": [axis for axis in free if roles[axis] in ("batch", "pipeline")],
        "sequence": {axis: role for axis, role in roles.items() if role in METHODS},
        "split": split(),
        "zero": {"stage": rng.randrange(4), "over": rng.choice([None, None, some()])},
        "pipeline": staged and {"axis": staged, "schedule": rng.choice(SCHEDULES)},
        "remat": rng.choice(["none", "selective", "full"]),
        "offload": rng.choice(["none", "optimizer", "all"]),
        "leaves": {p: {"split": split()} for p in rng.sample(PATTERNS, rng.choice([0, 0, 1, 2]))},
    }
    rows = oracle.rows(rng.randint(1, 9), rng.randint(4, 15), seed, packed=rng.random() < 0.5)
    return rng.choice(families), rng.choice(VARIANTS), spec, rows, rng.randint(1, 5)


def features(seed):
    """What a draw really uses, by group. Two features of one group cannot meet."""
    family, config, spec, rows, micro_batches = draw(seed)
    real = {axis for axis, size in spec["mesh"].items() if size > 1}
    sparse = any("expert" in key for key in oracle.FAMILIES[family])
    on = {f"split {name}": real & set(axes) for name, axes in spec["split"].items()}
    on = {name: axes for name, axes in on.items() if sparse or "expert" not in name}
    on |= {spec["sequence"][axis]: True for axis in real & set(spec["sequence"])}
    on |= {
        "batch": real & set(spec["batch"]),
        "leaves": spec["leaves"],
        "packed": (rows[2][:, 1:] == 0).any(),
    }
    on |= {"tied": config.get("tie_word_embeddings"), "micro-batches": micro_batches > 1}
    found = {(name, "on") for name, used in on.items() if used}
    found |= {(key, spec[key]) for key in ("remat", "offload") if spec[key] != "none"}
    found |= {("zero", str(spec["zero"]["stage"])), ("family", family)}
    if spec["pipeline"] and spec["pipeline"]["axis"] in real:
        found.add(("pipeline", spec["pipeline"]["schedule"]))
    return found


if __name__ == "__main__":
    drawn = [features(seed) for seed in range(int(sys.argv[1]))]
    every = sorted(set().union(*drawn))
    dense = [
        ("family", f) for f, keys in oracle.FAMILIES.items() if not any("expert" in k for k in keys)
    ]
    never = set(product(dense, [("split experts", "on"), ("split expert_mlp", "on")]))
    possible = {pair for pair in combinations(every, 2) if pair[0][0] != pair[1][0]} - never
    met = {pair for some in drawn for pair in combinations(sorted(some), 2)}
    print(f"{len(every)} features, {len(met)} of {len(possible)} pairs. Missing: {possible - met}")
