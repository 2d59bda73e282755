"""The time and memory of preparing a corpus, and one of ten times its size. Linux only.

python -m benchmarks.prepare --megabytes 1000
"""

import argparse
import json
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import suppress
from itertools import islice, pairwise
from pathlib import Path
from pydoc_data.topics import topics

import fn_parallel as fp
from fn_parallel.data.tokenizer import Tokenizer

ROWS, SEQ_LEN = 64, 2048  # of a step


def write(file: Path, megabytes: float) -> None:
    """Documents of random paragraphs of Python's help text."""
    rng, paragraphs = random.Random(0), "\n\n".join(topics.values()).split("\n\n")

    def text(most: int) -> str:
        return "\n\n".join(rng.choices(paragraphs, k=rng.randint(1, most)))

    with file.open("wb") as out:
        while out.tell() < megabytes * 1e6:
            if file.suffix == ".txt":
                line = text(16)
            elif file.stem == "text":
                line = json.dumps({"text": text(16)})
            else:
                roles = ["user", "assistant"] * rng.randint(1, 4)
                line = json.dumps({"messages": [{"role": x, "content": text(3)} for x in roles]})
            out.write(line.encode() + b"\n")


def read(file: Path, tokenizer: Path) -> fp.data.Dataset:
    return fp.data.read(file, SEQ_LEN, tokenizer=tokenizer, workers=len(os.sched_getaffinity(0)))


def prepare(file: Path, tokenizer: Path) -> None:
    read(file, tokenizer)


def usage(pid: int) -> dict[int, tuple[float, int]]:
    """The CPU seconds and peak resident bytes of a process and of each one below it."""
    found = {}
    with suppress(OSError, IndexError):  # it may end at any moment
        ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        peak = Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]
        found[pid] = sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK"), 1024 * int(peak)
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in children.read_text().split():
                found |= usage(int(child))
    return found


def measure(file: Path, tokenizer: Path) -> str:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        pid = fresh.submit(os.getpid).result()
        used, start = usage(pid), time.perf_counter()
        imports, work = used[pid][0], fresh.submit(prepare, file, tokenizer)
        while not wait([work], 0.1).done:
            used |= usage(pid)
        wall, _ = time.perf_counter() - start, work.result()
        cpu, peak = map(sum, zip(*(used | usage(pid)).values(), strict=True))

    start = time.perf_counter()
    dataset = read(file, tokenizer)
    times = [time.perf_counter()]
    batches = fp.data.batches(dataset, fp.Spec(mesh={"a": 1}), fp.Mesh({"a": 1}), ROWS, seed=0)
    times += [time.perf_counter() for _ in islice(batches, 50)]
    step = statistics.median(b - a for a, b in pairwise(times))
    return (
        f"| {file.name} | {file.stat().st_size / 1e6:,.0f} | {dataset.tokens / 1e6:,.1f} "
        f"| {wall:.1f} | {cpu - imports:.1f} | {peak / 2**20:,.0f} "
        f"| {1e3 * (times[0] - start):.0f} | {1e3 * step:.1f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=1000, help="of the larger corpus")
    parser.add_argument("--file", choices=["text.jsonl", "text.txt", "chat.jsonl"])
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    tokenizer = Tokenizer(options.tokenizer).folder
    print("| file | MB | M tokens | wall s | CPU s | peak MiB | reopen ms | batch ms |")
    print("| --- " * 8 + "|")
    for megabytes in (options.megabytes / 10, options.megabytes):
        with tempfile.TemporaryDirectory() as folder:
            os.environ["FN_PARALLEL_CACHE"] = folder
            write(file := Path(folder, options.file or "text.jsonl"), megabytes)
            time.sleep(2)  # the digest of a younger file is not kept
            print(measure(file, tokenizer), flush=True)


if __name__ == "__main__":
    main()
