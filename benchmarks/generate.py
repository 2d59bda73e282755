"""Greedy generation beside transformers', with its default cache and with a static one, compiled.

python -m benchmarks.generate
python -m benchmarks.generate --layers 1 --prompts 2 --new-tokens 16    # a trial on a CPU
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

import fn_parallel as fp
from benchmarks import configs
from fn_parallel import models

SPEC, PROMPT_TOKENS = fp.Spec(mesh={"dp": 1}), 128


def seconds(generate: Callable[[], list[list[int]]]) -> float:
    """The median of three calls, after one that compiles. A call ends by reading its tokens."""
    found = []
    for _ in range(4):
        began = time.perf_counter()
        generate()
        found.append(time.perf_counter() - began)
    return statistics.median(found[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=configs.LLAMA_1B["num_hidden_layers"])
    parser.add_argument("--prompts", type=int, default=64)
    parser.add_argument("--new-tokens", type=int, default=128)
    args = parser.parse_args()
    config: dict[str, Any] = configs.LLAMA_1B | {"num_hidden_layers": args.layers}
    ids = torch.randint(1, config["vocab_size"], (args.prompts, PROMPT_TOKENS))
    with fp.Mesh.open(SPEC.mesh) as mesh:
        model, count = models.from_config(config), args.new_tokens
        params = model.load(SPEC, mesh, "bf16")
        ours = seconds(lambda: model.generate(params, ids.tolist(), SPEC, max_new_tokens=count))
        print(f"fn-parallel: {1000 * ours:.0f} ms")
        with mesh.device:
            theirs: Any = transformers.LlamaForCausalLM(transformers.LlamaConfig(**config))
        theirs.bfloat16().eval()
        keys: Any = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False}
        keys |= {"attention_mask": torch.ones_like(ids, device=mesh.device), "pad_token_id": 0}
        for cache in "dynamic", "static":  # on a GPU, transformers compiles for the second itself

            def generate(cache: str = cache) -> Any:
                given = ids.to(mesh.device)
                return theirs.generate(given, cache_implementation=cache, **keys).tolist()

            taken = seconds(generate)
            print(f"transformers, {cache} cache: {1000 * taken:.0f} ms, {taken / ours:.2f} of ours")


if __name__ == "__main__":
    main()
