"""From a candidate's errors to its faults, and the axes to blame for them."""

import math
from typing import Any

import msgspec
import torch

import fn_parallel as fp
from fn_parallel.core.spec_keys import Rule
from fn_parallel.tools.verifying import checks
from fn_parallel.tools.verifying.trial import Trial

LIMIT = 4.0  # on a ratio of errors


def pooled(trial: Trial, reference: Trial) -> dict[str, list[float]]:
    """Each quantity's sums over the steps. A step in which one device is noisy counts for less.

    A row of one token repeated can be so for a trained model, and would hide what the others show.
    """
    gradients = [steps for name, steps in reference.errors.items() if name.startswith("gradient")]
    noises = [sum(max(x[:2]) for x in leaves) or 1 for leaves in zip(*gradients, strict=True)]
    return {
        name: [sum(x[i] / n for x, n in zip(steps, noises, strict=True)) for i in range(4)]
        for name, steps in trial.errors.items()
    }


def judged(candidate: Trial, reference: Trial) -> tuple[dict[str, float], checks.Faults]:
    """A recipe that is not the reference's makes the numbers meaningless, and comes alone."""
    if mismatches := {
        f"recipe {name}": f"{name} is {' and '.join(kinds)}, but {expected[0]} on one device"
        for name, kinds in candidate.recipe.items()
        if kinds != (expected := reference.recipe.get(name, ["absent"]))
    }:
        return {}, mismatches
    ratios, faults = {}, {}
    own, usual = pooled(candidate, reference), pooled(reference, reference)
    for name, (error, floor, *_) in own.items():
        least = max(usual[name][0], floor, 1e-300)
        ratios[name] = (max(error, floor, 1e-300) / least) ** 0.5 if error == error else math.inf
    for name in sorted(ratios, key=lambda name: (name.startswith("update"), -ratios[name])):
        if not ratios[name] <= LIMIT:
            *_, square, product = own[name]
            factor = f"{_factor(product / square)} times the truth" if square else "not zero"
            faults[name] = (
                f"{name.replace(' ', ' of ', 1)} is {factor}, with {ratios[name]:,.0f} times "
                "the error of one device"
            )
    return ratios, faults | candidate.faults


def _factor(x: float) -> str:
    """With the digits that tell it from 1."""
    digits = next((n for n in range(3, 13) if round(x, n) != 1), 3)
    return f"{x:.{digits}f}"


def noise(reference: Trial, dtype: torch.dtype) -> tuple[float, list[str]]:
    """The relative error of one device's gradient, and any signs that it is not rounding.

    The ratios could not show a fault that the reference shares.
    """
    sums = {
        name: x for name, x in pooled(reference, reference).items() if name.startswith("gradient")
    }
    error, size = (sum(x[i] for x in sums.values()) for i in (0, 2))
    share, bound = (error / (size or 1)) ** 0.5, 3 * torch.finfo(dtype).eps ** 0.5
    # Rounding scatters a gradient. An error that lies along it is a wrong scale.
    failures = [
        f"on one device, {name.replace(' ', ' of ', 1)} is {product / square:.3f} times the truth."
        for name, (error, floor, square, product) in sums.items()
        if (product - square) ** 2 > square * max(0.9 * error, floor, bound**2 * square) > 0
    ]
    if not share <= bound:
        failures.append(f"on one device, the gradient is off by {share:.2g} of its norm.")
    return share, failures


def likely_axes(
    attempt: Any, reference: Trial, spec: fp.Spec, mesh: fp.Mesh
) -> dict[str, list[str]]:
    """The faults that show with each axis alone, and under "" those that need no axis."""
    rules = {pattern: Rule(split=rule.split) for pattern, rule in spec.leaves.items()}
    undeclared = msgspec.structs.replace(spec, leaves=rules)
    found = {}
    for name in ("", *mesh.all.names):
        axes, faults = mesh.axes(*filter(None, [name])), {}
        shape = {axis: size if axis == name else 1 for axis, size in mesh.shape.items()}
        if (mesh.all - axes).index == 0:
            ranks = [mesh._ranks[member] for member in axes.members()]
            with fp.Mesh.open(shape, ranks=ranks, device=mesh.device) as part:
                faults = judged(attempt(undeclared, part), reference)[1]
        found[name] = mesh.exchange(list(faults))[0]
    return found


def where(fault: str, blamed: dict[str, list[str]]) -> str:
    axes = [axis for axis, faults in blamed.items() if fault in faults]
    if "" in axes:
        return "No axis is to blame: it shows on one device."
    return f"Likely axis: {' or '.join(axes)}." if axes else "It needs several axes together."
