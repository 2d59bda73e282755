"""One run of a job beside the truth, and how far it strays.

Every step starts from the truth's weights, so that errors do not pile up. An update is compared
with what the optimizer makes of the same run's gradient in float64: Adam turns the sign of a
gradient near zero into a whole step, which would be all that a direct comparison saw.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

import fn_parallel as fp
from fn_parallel.core import fast
from fn_parallel.core.errors import Failure
from fn_parallel.core.trees import Tree, with_leaves
from fn_parallel.models.precisions import PRECISIONS
from fn_parallel.tools.verifying import checks
from fn_parallel.tools.verifying.hard_batches import Arrays, batch_of
from fn_parallel.tools.verifying.near_ties import Following
from fn_parallel.tools.verifying.truth import ALONE, Truth, widening
from fn_parallel.train.job import Job, Outcome, skipped

Step = Callable[[Job, fp.State, fp.Batch], tuple[fp.State, Outcome]]
EXACT = 1e-12  # errors below this share are float64's own
HALVINGS = 32  # of fp16's loss scale, before a step is given up


@dataclass
class Trial:
    """The errors are known on the first rank alone."""

    # For each step: the squares of the error, of its floor and of the truth, and the
    # product with the truth. A scalar's error can be near zero by luck, hence the floor.
    errors: dict[str, list[list[float]]] = field(default_factory=dict)
    recipe: dict[str, list[str]] = field(default_factory=dict)
    faults: checks.Faults = field(default_factory=dict)
    rerouted: int = 0


def run(
    job: Job, step: Step, spec: fp.Spec, mesh: fp.Mesh, steps: Sequence[Arrays], truth: Truth
) -> Trial:
    trial, judge = Trial(), _Judge(job, truth) if mesh.rank == 0 else None
    held = [job.start(spec, mesh)]
    if job.precision != truth.precision:  # the truth began from that job's masters
        _round_to_float32(held[0].params)
    faults: checks.Faults = {}
    for number, arrays in enumerate(steps, 1):
        faults |= checks.ties(held[0].params)
        weights = fp.leaves(held[0].params)
        for path, x in truth.shared(number - 1, "weight", mesh) if number > 1 else ():
            if weights[path].layout.held:
                weights[path].local.copy_(x[weights[path].layout.box])
        del weights
        routes = dict(truth.shared(number, "routes", mesh))
        following = Following(routes, PRECISIONS[job.precision or ""])
        batch = batch_of(arrays, spec, mesh)
        wide = widening(truth.precision) if job.precision == "fp64" else nullcontext()
        with following if routes else nullcontext(), wide:
            state, outcome = _taken(job, step, held.pop(), batch)
        trial.rerouted += len(set().union(*mesh.exchange(list(following.moved))))
        trial.recipe = trial.recipe or checks.recipe(state, outcome, mesh)
        if state.step != number:
            faults["step"] = "the step does not add 1 to state.step, so keys would repeat"
        faults |= checks.replicas(state, outcome, mesh)
        grads = {p: x for p, x in fp.leaves(outcome.grads).items() if x.layout.trainable}
        grads, after = (_on_first(tree, mesh) for tree in (grads, fp.leaves(state.params)))
        if judge:
            judge.step(number, outcome, grads, after)
        held.append(state)
        del state, outcome, grads, after
        if number == 1:  # the later steps then show whether the optimizer carries on as it should
            faults |= checks.resume(held, lambda: job._blank(spec, mesh), mesh)
    if judge:
        trial.errors, faults = judge.errors, faults | judge.untrained()
    trial.faults = {name: text for some in mesh.exchange(faults) for name, text in some.items()}
    return trial


def _round_to_float32(params: Tree) -> None:
    for leaf in fp.leaves(params).values():
        leaf.local.copy_(leaf.local.float())


def _taken(job: Job, step: Step, state: fp.State, batch: fp.Batch) -> tuple[fp.State, Outcome]:
    """As `train` takes it, but again with a lower loss scale if it overflows."""
    for _ in range(HALVINGS):
        after, outcome = fp.donate(step, 1)(job, state, batch)
        if not skipped(after.opt_state):
            return after, outcome
        state = after._replace(step=state.step)
    raise Failure("the gradient is not finite at any loss scale.")


def _on_first(named: dict[str, fp.Sharded], mesh: fp.Mesh) -> dict[str, Tensor]:
    wholes = ((path, leaf.whole()) for path, leaf in named.items())
    return {p: x.to("cpu", torch.float64, copy=True) for p, x in wholes if mesh.rank == 0}


class _Judge:
    """It keeps the optimizer's float64 state, on the host."""

    def __init__(self, job: Job, truth: Truth) -> None:
        self.job, self.truth = replace(job, precision="fp64"), truth
        wide = {f"params.{path}": torch.float64 for path in fp.leaves(job.model.params)}
        self.state = replace(self.job, reference=None)._blank(ALONE, fp.Mesh({"one": 1}), wide)
        dtype = PRECISIONS[job.precision or ""]
        self.narrow, self.wide = (
            torch.finfo(dtype).eps,
            max(EXACT, 2 * torch.finfo(fast.accumulation_dtype(dtype)).eps),
        )
        self.errors: dict[str, list[list[float]]] = {}
        self.learning: set[str] = set()  # the leaves that got a gradient
        self.moving: set[str] = set()

    def step(
        self, number: int, outcome: Outcome, grads: dict[str, Tensor], after: dict[str, Tensor]
    ) -> None:
        truth, share = self.truth, max(self.narrow / 4, self.wide)
        for name, x, floor in ("loss", outcome.loss, share / 4), ("norm", outcome.norm, share):
            true = truth.read(number, name)
            self._add(name, x.cpu(), true, max(floor, self.wide) * true.abs(), true.abs())
        size = truth.read(number, "norm")
        for path, x in grads.items():
            true = truth.read(number, f"gradient {path}")
            self._add(f"gradient {path}", x, true, share * true.norm() + EXACT * size, size)
            self.learning |= {path} if x.any() else set()

        params, weights = self.state.params, fp.leaves(self.state.params)
        for path, leaf in weights.items():
            leaf.local.copy_(truth.weight(number - 1, path))
        own = {path: fp.Sharded(x, weights[path].layout) for path, x in grads.items()}
        updates, kept = self.job.optimizer.update(
            with_leaves(params, own), self.state.opt_state, params
        )
        self.state = self.state._replace(opt_state=fp.tree_map(lambda x: x, kept))
        for path, update in fp.leaves(updates).items():
            before = weights[path].local
            true = update.local if path in grads else truth.weight(number, path) - before
            floor = self.wide * (before.norm() + true.norm())
            self._add(f"update {path}", after[path] - before, true, floor, torch.ones(()))
            # An update may be too small for the master to show.
            if not after[path].equal(before) or 0 < true.norm() <= floor:
                self.moving.add(path)

    def _add(self, name: str, x: Tensor, true: Tensor, floor: Tensor, unit: Tensor) -> None:
        terms = (x - true).square().sum(), floor.square(), true.square().sum(), (x * true).sum()
        self.errors.setdefault(name, []).append([float(x) / (float(unit) ** 2 or 1) for x in terms])

    def untrained(self) -> checks.Faults:
        stuck = sorted(self.learning - self.moving)
        return {f"coverage {p}": f"{p} has a gradient, but is never updated" for p in stuck}
