"""A deep model's plan, drawn out from those of one and two of its blocks."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from msgspec import structs

import fn_parallel as fp
from fn_parallel import InputError
from fn_parallel.core.trees import block_of, is_table
from fn_parallel.tools.planning.costs import Cost, Plan, plan, state_bytes
from fn_parallel.train.job import Job

SHALLOW = 4  # blocks, up to which the plan itself is as quick


@dataclass(frozen=True)
class Estimator:
    shallow: tuple[Job, Job]
    batch: tuple[int, int]
    blocks: int
    head_flops: int
    kept: list[float] = field(default_factory=list)  # activations so far, by micro-batch under way

    @classmethod
    def of(cls, job: Job, batch: tuple[int, int]) -> "Estimator | None":
        """None for a model that is shallow, or cannot be made so."""
        named = fp.leaves(job.model.params)
        blocks = len({block_of(path) for path in named if block_of(path)})
        one, two = (job.model._shallower(n) if blocks > SHALLOW else None for n in (1, 2))
        if not (one and two):
            return None
        head = max(math.prod(x.sizes) for x in named.values() if is_table(x.dims))
        jobs = replace(job, model=one), replace(job, model=two)
        try:
            state_bytes(jobs[0], fp.Spec(mesh={"dp": 1}))
        except InputError:  # `trainable` names blocks by their numbers
            return None
        return cls(jobs, batch, blocks, 6 * head * math.prod(batch))

    def state_bytes(self, spec: fp.Spec) -> int:
        stage, stages = _one_stage(spec)
        one, two = (state_bytes(job, stage) for job in self.shallow)
        return self._drawn_out(one, two, stages)

    def least_activations(self, spec: fp.Spec) -> float:
        """With no recomputation. All meshes share out the same tokens, so the first few tell."""
        return min(self.kept, default=0) * _one_stage(spec)[1] * (len(self.kept) > 4) * 0.7

    def plans(self, spec: fp.Spec) -> Iterator[Plan]:
        """From one block, which tells the time; then from two, which tell the memory as well."""
        stage, stages = _one_stage(spec)
        one = (planned := plan(self.shallow[0], stage, self.batch)).ranks[0]
        doubled = [replace(x, calls=2 * x.calls, bytes=2 * x.bytes) for x in one.traffic]
        two = replace(one, flops=2 * one.flops, traffic=doubled)
        yield replace(planned, spec=spec, ranks=[self._cost(one, two, spec)])
        cost = self._cost(one, plan(self.shallow[1], stage, self.batch).ranks[0], spec)
        self.kept.extend([cost.memory["activations"] / stages] * (spec.remat == "none"))
        yield replace(planned, spec=spec, ranks=[cost])

    def _cost(self, one: Cost, two: Cost, spec: fp.Spec) -> Cost:
        """The slowest stage's time, and the first one's memory."""
        stage, stages = _one_stage(spec)
        whole = partial(self._drawn_out, stages=stages)
        before = {(x.axes, x.collective, x.lane): x for x in one.traffic}
        pairs = [(before.get((x.axes, x.collective, x.lane), x), x) for x in two.traffic]
        flows = [
            replace(b, calls=whole(a.calls, b.calls), bytes=whole(a.bytes, b.bytes))
            for a, b in pairs
        ]
        kept = one.memory["activations"], two.memory["activations"]
        others = min(stages, self.shallow[0].micro_batches) - 1  # that are under way meanwhile
        waiting = others * max(0, kept[1] - kept[0]) * self.blocks // stages
        last = two.flops + (two.flops - one.flops) * (self.blocks // stages - 2)
        last += self.head_flops // stage.min_ranks
        return replace(
            two,
            peak=whole(one.peak, two.peak) + waiting,
            memory={"activations": whole(*kept) + waiting},
            host=whole(one.host, two.host),
            flops=max(whole(one.flops, two.flops), last),
            traffic=flows,
        )

    def _drawn_out(self, one: int, two: int, stages: int) -> int:
        return one + (two - one) * (-(-self.blocks // stages) - 1)


def _one_stage(spec: fp.Spec) -> tuple[fp.Spec, int]:
    if not spec.pipeline:
        return spec, 1
    mesh = {name: size for name, size in spec.mesh.items() if name != spec.pipeline.axis}
    stage = structs.replace(spec, mesh=mesh or {"dp": 1}, pipeline=None)
    return stage, spec.min_ranks // stage.min_ranks
