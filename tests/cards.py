"""Compile the kernels that some steps would launch on a card, with no GPU, and print their needs.

python -m tests.cards 80 89
"""

import importlib
import json
import pkgutil
import sys
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import fn_parallel as fp
from fn_parallel import models, optim, tools
from fn_parallel.core import fast
from fn_parallel.ops import kernels
from fn_parallel.ops.kernels import decode

BASE = {"vocab_size": 4096, "num_hidden_layers": 1, "intermediate_size": 1024}
BASE |= {"num_attention_heads": 8, "num_key_value_heads": 2}
MOE = {"model_type": "qwen3_moe", "moe_intermediate_size": 768, "num_experts": 128}
# The widest norms that each number of stages serves, and the widest heads, with dropout.
WIDE = BASE | MOE | {"hidden_size": 8192, "head_dim": 256, "attention_dropout": 0.1}
NARROW = BASE | {"model_type": "llama", "hidden_size": 4096, "head_dim": 128}
OTHERS = [{"model_type": "qwen3_5_text", "linear_key_head_dim": size} for size in (128, 256)]
OTHERS += [{"model_type": "gpt_oss"}]
MODULES = [
    importlib.import_module(f"{kernels.__name__}.{x.name}")
    for x in pkgutil.iter_modules(kernels.__path__)
]


def launches(capability):
    """A plan runs the real step's Python on shapes alone."""
    found = []

    def launch(kernel, *_):
        return lambda *args, **options: found.append((kernel, args, options))

    is_hopper = capability == 90
    answers = {"hopper": is_hopper, "beats_cublas": is_hopper, "before_hopper": capability < 90}
    with mock.patch.multiple(fast, **{k: lambda _, x=x: x for k, x in answers.items()}):
        for module in MODULES:
            module.launch = launch
        moe, dense = models.from_config(WIDE), models.from_config(NARROW)
        others = [models.from_config(NARROW | x) for x in OTHERS]
        jobs = [(x, "bf16") for x in (moe, models.lora(moe, targets="*.experts.*"), dense, *others)]
        jobs += [(models.lora(dense, rank), "bf16") for rank in (16, 32, 64)]
        for model, precision in jobs + [(moe, "fp8"), (dense, "fp8")] * (capability >= 89):
            job = tools.Job(model, optim.muon(1e-3), precision)
            tools.plan(job, fp.Spec(mesh={"a": 1}), (1, 4096))
        for size in 128, 256:  # generation, which no plan runs
            q, kv = (torch.empty(1, 1, n, size, device="meta").half() for n in (64, 1))
            decode.attend((q, kv, kv), kv, kv, q.new_empty(1, 1).long(), 1, q.new_empty(64))
    return found


def shared_memory(capability):
    """The most bytes that each kernel takes."""
    card = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: capability,
        get_current_stream=lambda _: 0,
    )
    triton.runtime.driver.set_active(card)
    needs = {}
    for kernel, args, options in launches(capability):
        compiled = kernel.run(*args, grid=None, warmup=True, **options)
        name = f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}"
        needs[name] = max(needs.get(name, 0), compiled.metadata.shared)
    return needs


if __name__ == "__main__":
    print(json.dumps({name: shared_memory(int(name)) for name in sys.argv[1:]}))
