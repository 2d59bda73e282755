"""Cases, their results, and what is said about them."""

import math
from dataclasses import dataclass

from benchmarks.workloads import WORKLOADS, Workload

OURS = "fn-parallel"
OUT_OF_MEMORY = "out of memory"
FAILED = "failed"

# Each trainer draws its own weights, so equal work agrees only this closely.
LOSS_TOLERANCE = 0.005
NORM_TOLERANCE = 0.05


@dataclass(frozen=True)
class Case:
    trainer: str
    name: str  # of the workload
    layers: int
    rows: int

    @property
    def workload(self) -> Workload:
        return WORKLOADS[self.name].with_layers(self.layers)

    @property
    def model(self) -> str:
        """Cases of one model do the same work."""
        usual = self.layers == WORKLOADS[self.name].layers
        name = f"{self.name}, simulated" if self.workload.links else self.name
        return name if usual else f"{name} ({self.layers} layers)"


@dataclass(frozen=True)
class Timing:
    machine: str
    ms: float  # the median step
    fastest_ms: float
    slowest_ms: float
    peak_gib: float | None  # torch does not count a CPU's memory
    first_step_s: float  # from before the build, so that no compiling can hide there
    build_s: float
    loss: float
    norm: float
    kernel_ms: float | None = None  # the profiler's sum
    second_step_s: float = 0.0  # in which fn-parallel records
    reserved_gib: tuple[float, float] = (0.0, 0.0)  # at the most in the first step, and at the end
    tflop: float = 0.0
    expert_room: float | None = None
    planned_gib: float | None = None  # the peak that `plan` predicts


Results = dict[Case, Timing | str]  # a string is OUT_OF_MEMORY or FAILED


def line(case: Case, result: Timing | str) -> str:
    title = f"{case.model}, {case.trainer}, {case.rows} rows"
    if isinstance(result, str):
        return f"{title}: {result}"
    reserved = "reserved {:.1f}, then {:.1f}".format(*result.reserved_gib)
    peak = "" if result.peak_gib is None else f", {result.peak_gib:.1f} GiB ({reserved})"
    room = f", expert room {result.expert_room:g}" if result.expert_room else ""
    return (
        f"{title}: {result.ms:.1f} ms ({result.fastest_ms:.1f} to {result.slowest_ms:.1f}){peak}, "
        f"first step {result.first_step_s:.1f} s (build {result.build_s:.1f}), "
        f"second {result.second_step_s:.1f} s, kernels {_kernel_ms(result) or 'not summed'}, "
        f"loss {result.loss:.3f}, norm {result.norm:.3f}{room}"
    )


def table(results: Results) -> str:
    header = ["workload", "trainer", "rows", "ms", "kernel ms", "tokens/s", "TFLOP/s", "peak GiB"]
    header += ["planned GiB", "first step, s", "first loss", "first norm"]
    body = [[c.model, c.trainer, str(c.rows), *_cells(c, r)] for c, r in results.items()]
    rule = ["---"] * 2 + ["---:"] * (len(header) - 2)
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *body])


def speedups(results: Results) -> list[str]:
    """Ours over the fastest peer, at the workload's own micro-batch and with each at its best."""
    lines = []
    for model, timings in _by_model(results).items():
        at_own = {c: t for c, t in timings.items() if c.rows == c.workload.rows}
        for label, field in ("own micro-batch", at_own), ("best against best", timings):
            ranked = sorted(field, key=lambda case: timings[case].ms)
            ours = next((c for c in ranked if c.trainer == OURS), None)
            peer = next((c for c in ranked if c.trainer != OURS), None)
            if ours and peer:
                lines.append(
                    f"- {model}, {label}: {OURS} ({ours.rows} rows) is "
                    f"{timings[peer].ms / timings[ours].ms:.3f} times as fast as "
                    f"{peer.trainer} ({peer.rows} rows)"
                )
    return lines


def problems(results: Results) -> list[str]:
    """The reasons, if any, not to trust the comparison."""
    found = [line(case, result) for case, result in results.items() if result == FAILED]
    for model, timings in _by_model(results).items():
        for figure, tolerance in ("loss", LOSS_TOLERANCE), ("norm", NORM_TOLERANCE):
            values = [getattr(timing, figure) for timing in timings.values()]
            sane = all(0 < value < math.inf for value in values)
            if not sane or max(values) > (1 + tolerance) * min(values):
                seen = ", ".join(
                    f"{case.trainer} {value:.4f} ({case.rows} rows)"
                    for case, value in zip(timings, values, strict=True)
                )
                found.append(
                    f"{model}: the work differs. The first {figure} should be positive and "
                    f"agree within {tolerance:.1%}: {seen}"
                )
    return found


def _cells(case: Case, result: Timing | str) -> list[str]:
    if isinstance(result, str):
        return [result, *[""] * 8]
    rate = 1e3 * case.workload.tokens / result.ms
    tflops = 1e3 * result.tflop / result.ms
    return [
        f"{result.ms:.1f}",
        _kernel_ms(result),
        f"{rate:,.0f}",
        f"{tflops:.3g}" if tflops else "",
        "" if result.peak_gib is None else f"{result.peak_gib:.1f}",
        "" if result.planned_gib is None else f"{result.planned_gib:.1f}",
        f"{result.first_step_s:.1f}",
        f"{result.loss:.3f}",
        f"{result.norm:.3f}",
    ]


def _kernel_ms(result: Timing) -> str:
    return f"{result.kernel_ms:.1f}" if result.kernel_ms else ""


def _by_model(results: Results) -> dict[str, dict[Case, Timing]]:
    models: dict[str, dict[Case, Timing]] = {}
    for case, result in results.items():
        if isinstance(result, Timing):
            models.setdefault(case.model, {})[case] = result
    return models
