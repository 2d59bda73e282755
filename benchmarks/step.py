"""Time a training step of fn-parallel beside its peers, each case in a process of its own.

    python -m benchmarks.step                                # moe and dense, on a GPU
    python -m benchmarks.step --workloads small-sft latent linked-8
    python -m benchmarks.step --workloads cpu
    python -m benchmarks.step --workloads small --layers 4 48
    python -m benchmarks.step --cases fn-parallel:moe:16 torchtitan:moe:8 --profile

Exits with 1 if a trainer fails, or if the first loss or gradient norm shows that the work differs.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

from benchmarks.results import FAILED, Case, Results, Timing, line, problems, speedups, table
from benchmarks.workloads import TRAINERS, WORKLOADS

CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.step",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    flag = parser.add_argument
    flag("--workloads", nargs="+", choices=WORKLOADS, help="default: moe dense")
    flag("--trainers", nargs="+", choices=TRAINERS, help="default: all that run the workload")
    flag("--own-rows", action="store_true", help="skip the larger micro-batches")
    flag("--cases", nargs="+", metavar="TRAINER:WORKLOAD[:ROWS]", help="run these and no others")
    flag("--layers", nargs="+", type=int, metavar="N", help="depths, in place of the workload's")
    flag("--profile", action="store_true", help="list the slowest kernels of one more step")
    flag("--cache", type=Path, metavar="DIR", help="keep compile caches here, not start them empty")
    return parser


def choose_cases(args: argparse.Namespace) -> list[Case]:
    if args.cases and (args.workloads or args.trainers or args.own_rows):
        raise ValueError("--cases takes the place of --workloads, --trainers and --own-rows")
    if args.layers and min(args.layers) < 1:
        raise ValueError("--layers must be 1 or more")
    chosen = [_parse_case(text) for text in args.cases] if args.cases else list(_grid(args))
    if not chosen:
        raise ValueError("none of these trainers runs these workloads")
    cases = [
        Case(trainer, name, layers, rows)
        for trainer, name, rows in chosen
        for layers in args.layers or [WORKLOADS[name].layers]
    ]
    return list(dict.fromkeys(cases))


def _grid(args: argparse.Namespace) -> Iterator[tuple[str, str, int]]:
    for name in args.workloads or ["moe", "dense"]:
        workload = WORKLOADS[name]
        for rows in [workload.rows, *([] if args.own_rows else workload.larger_rows)]:
            for trainer in args.trainers or TRAINERS:
                if trainer in workload.trainers:
                    yield trainer, name, rows


def _parse_case(text: str) -> tuple[str, str, int]:
    trainer, _, rest = text.partition(":")
    name, _, rows = rest.partition(":")
    if name not in WORKLOADS:
        raise ValueError(f"{text}: the workload, after the colon, is one of {', '.join(WORKLOADS)}")
    workload = WORKLOADS[name]
    if trainer not in workload.trainers:
        raise ValueError(f"{text}: the trainers of {name} are {', '.join(workload.trainers)}")
    divisors = [str(n) for n in range(1, workload.batch + 1) if workload.batch % n == 0]
    if rows and rows not in divisors:
        raise ValueError(f"{text}: the rows in a micro-batch are one of {', '.join(divisors)}")
    return trainer, name, int(rows or workload.rows)


def run(cases: list[Case], profile: bool, cache: Path | None) -> Results:
    """Time the cases in turn, and print each result as it arrives."""
    results: Results = {}
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        processes: dict[int, subprocess.Popen[bytes]] = {}

        def start(i: int) -> None:
            if i in processes or i == len(cases):
                return
            caches = cache.resolve() if cache else scratch / str(i)
            request = json.dumps([asdict(cases[i]), profile, str(scratch / f"{i}.json")])
            process = subprocess.Popen(
                [sys.executable, "-u", "-m", "benchmarks.measure", request],
                stdin=subprocess.PIPE,
                env=os.environ | {name: str(caches / name.lower()) for name in CACHES},
            )
            processes[i] = stack.enter_context(process)
            stack.callback(process.kill)

        for i, case in enumerate(cases):
            start(i)
            if case.workload.device == "cuda":  # on a CPU it would take cores from this case
                start(i + 1)  # imports take as long as a case, and use no GPU memory
            processes[i].communicate(b"begin\n")
            results[case] = _read_result(scratch / f"{i}.json")
            print(line(case, results[case]), flush=True)
    return results


def _read_result(file: Path) -> Timing | str:
    result = json.loads(file.read_text()) if file.exists() else FAILED
    return result if isinstance(result, str) else Timing(**result)


def main() -> None:
    parser = make_parser()
    args = parser.parse_args()
    try:
        cases = choose_cases(args)
    except ValueError as error:
        parser.error(str(error))
    results = run(cases, args.profile, args.cache)
    machines = sorted({r.machine for r in results.values() if isinstance(r, Timing)})
    caches = "kept" if args.cache else "empty"
    print("", "; ".join([*machines, f"compile caches {caches}"]), "", table(results), sep="\n")
    print("", *speedups(results), sep="\n", flush=True)
    if found := problems(results):
        sys.exit("\n".join(found))


if __name__ == "__main__":
    main()
