"""The host memory that saving, loading and exporting take, beside the size of the model.

    python -m benchmarks.checkpoint [--layers 24] [--ranks 4]

A layer is 256 MiB of float32, stored by ZeRO-3 over CPU ranks. Memory is a rank's anonymous
resident memory, the weights included, over what it had before them. It is sampled from outside;
pages of mapped files are the kernel's cache, and do not count. The files take twice the model.
"""

import argparse
import json
import multiprocessing
import os
import re
import tempfile
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from pathlib import Path

import torch
import torch.distributed as dist

import fn_parallel as fp
from fn_parallel import models
from fn_parallel.train.export import export

CONFIG = {
    "model_type": "llama",
    "vocab_size": 1024,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 16,
}
SPEC = {"mesh": {"dp": "auto"}, "batch": "dp", "zero": {"stage": 3}}


def resident(pid: int | None) -> float:
    """In GiB."""
    found = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) / 2**20 if found else 0.0


def work(layers: int, folder: Path, environment: dict[str, str], pipe: Connection) -> None:
    os.environ.update(environment)
    torch.set_num_threads(1)
    spec, config = fp.Spec.from_dict(SPEC), CONFIG | {"num_hidden_layers": layers}
    saved, exported = folder / "checkpoint", folder / "exported"

    def phase(name: str, action: Callable[[], object]) -> None:
        mesh.exchange(None)
        pipe.send(name)
        pipe.recv()
        action()
        pipe.send(None)
        pipe.recv()

    def save() -> None:
        params = models.from_config(config)._blank(spec, mesh, "fp32")
        for leaf in fp.leaves(params).values():
            leaf.local.fill_(1.0)
        files = {"model/config.json": json.dumps(config).encode()}
        fp.save({"params": params}, saved, files, background=True).wait()

    with fp.Mesh.open(spec.mesh, device="cpu") as mesh:
        phase("idle", lambda: None)
        phase("save in the background", save)
        phase("load a checkpoint", lambda: models.from_pretrained(saved).load(spec, mesh))
        phase("export", lambda: export(saved, exported, None, None) if mesh.rank == 0 else None)
        phase("load a hub folder", lambda: models.from_pretrained(exported).load(spec, mesh))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--ranks", type=int, default=4)
    args = parser.parse_args()
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port)}
    shared |= {"WORLD_SIZE": str(args.ranks), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(2**20)  # so that one phase leaves none to the next
    context = multiprocessing.get_context("spawn")
    processes = {}
    names: dict[object, str | None] = {}  # of the phase that each rank is in
    peaks: dict[str | None, float] = {}
    with tempfile.TemporaryDirectory() as folder:
        for rank in range(args.ranks):
            ours, theirs = context.Pipe()
            given = args.layers, Path(folder), shared | {"RANK": str(rank)}, theirs
            processes[ours] = context.Process(target=work, args=given, daemon=True)
            processes[ours].start()
            theirs.close()
        while processes:
            ready = wait(list(processes), 0.005)
            for pipe, process in list(processes.items()):
                if name := names.get(pipe):
                    peaks[name] = max(peaks.get(name, 0.0), resident(process.pid))
                try:
                    if pipe in ready:
                        names[pipe] = pipe.recv()
                        pipe.send(None)
                except EOFError:
                    processes.pop(pipe).join()
                    assert process.exitcode == 0
    idle, size = peaks.pop("idle"), args.layers / 4
    print(f"The model is {size:.1f} GiB, and a rank's share {size / args.ranks:.2f}.")
    print("| action | most on any rank, GiB |\n| --- | ---: |")
    for name, peak in peaks.items():
        print(f"| {name} | {peak - idle:.2f} |")


if __name__ == "__main__":
    main()
