"""Exchanging a decoder's layers, and trying the new ones to learn what they can be used with."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Tensor

import fn_parallel as fp
from fn_parallel import InputError
from fn_parallel.core.errors import suggest
from fn_parallel.models import probe
from fn_parallel.models.decoder import Decoder, seeds_of
from fn_parallel.models.layers import Layer, MoE
from fn_parallel.models.layers.context import NeedsWholeRows
from fn_parallel.models.layers.layer import is_layer, parts, walk, with_parts
from fn_parallel.models.model import drawn
from fn_parallel.models.outputs import Reports
from fn_parallel.ops.attention.cache import Cache

TOKENS = 8  # in the row that a layer is tried on
TWO_DOCUMENTS = [0, 1, 2, 3, 0, 1, 2, 3]


def replaced(
    decoder: Decoder, pattern: str, make: Callable[[Any], Layer]
) -> tuple[Decoder, list[str]]:
    """The new decoder, and the paths whose layers changed. Within a match nothing is matched."""
    paths, changed = [path for path, _ in walk(decoder)], []
    if not any(fnmatchcase(path, pattern) for path in paths):
        raise InputError(
            f'replace: "{pattern}" matches no layer. Layers have paths such as '
            f"{', '.join(paths[:5])}.{suggest(pattern, paths)}"
        )

    def visit(path: str, old: Any) -> Any:
        if not fnmatchcase(path, pattern):
            return with_parts(old, {n: visit(f"{path}.{n}", x) for n, x in parts(old).items()})
        if (new := make(old)) is not old:
            changed.append(path)
        found = fp.leaves(new.params).values() if is_layer(new) else [None]
        if not all(isinstance(leaf, fp.Param) for leaf in found):
            raise InputError(
                f"replace: the new {path} is no layer. It needs `params`, a tree with a `Param` at "
                "every leaf or {}, and a `__call__(p, x, at)`."
            )
        return new

    return with_parts(decoder, {n: visit(n, x) for n, x in parts(decoder).items()}), changed


@dataclass(frozen=True)
class Habits:
    """What some layers do that not every use allows. The built-in ones have none."""

    later_tokens: bool = False  # they read those
    other_documents: bool = False
    uncached: bool = False  # they mix positions in some way that generation's cache does not cover
    unsplit: bool = False  # they do so without `at.whole_rows`, and see only this rank's positions
    untried: str = ""  # the error that kept one from being tried

    def __or__(self, other: "Habits") -> "Habits":
        return Habits(**{name: x or getattr(other, name) for name, x in vars(self).items()})


@dataclass(frozen=True)
class Survey:
    reports: Mapping[str, Reports]  # of each block, and of the last norm
    habits: Habits = field(default_factory=Habits)


def survey(decoder: Decoder, changed: list[str]) -> Survey:
    """The layers that have `changed` paths within them are tried, on the CPU, alone and once."""
    reports, habits, tried = {}, Habits(), {}
    for name, layer in parts(decoder).items():
        inside = [layer, *(x for _, x in walk(layer))]
        reports[name] = Reports(tuple(x.experts for x in inside if isinstance(x, MoE)))
        if not any(f"{path}.".startswith(f"{name}.") for path in changed):
            continue
        if (key := repr(layer)) not in tried:
            tried[key] = _tried(replace(decoder, layers=(layer,)), name)
        found, more = tried[key]
        if found and len(found.experts) < len(reports[name].experts):
            raise InputError(f"{name} must return the stats of its MoE, which balancing needs.")
        reports[name], habits = found or reports[name], habits | more
    if len({count for x in reports.values() for count in x.experts}) > 1:
        raise InputError("all the MoE layers of a model must have the same number of experts.")
    return Survey(reports, habits)


def _tried(decoder: Decoder, name: str) -> tuple[Reports | None, Habits]:
    """`decoder` has just the layer."""
    try:
        with torch.random.fork_rng([]), torch.no_grad():
            return _trial(decoder, name)
    except InputError:
        raise
    except Exception as error:  # it may run only on a GPU
        return None, Habits(uncached=True, untried=f"{name}: {type(error).__name__}: {error}")


def _trial(decoder: Decoder, name: str) -> tuple[Reports, Habits]:
    (layer,), generator = decoder.layers, torch.Generator().manual_seed(0)
    described = {"layer": layer.params}
    p = probe.weights(described, partial(_drawn, fp.leaves(described)))["layer"]
    x_TD, other_TD = torch.randn(2, TOKENS, decoder.width, generator=generator, dtype=torch.float32)

    def run(x_TD: Tensor, positions: Any, key: Tensor | None = None, **more: Any) -> Any:
        positions_BS = torch.tensor([list(positions)])
        batch = fp.data.batch(positions_BS, probe.SPEC, probe.MESH, positions=positions_BS)
        at = decoder.context(batch, torch.float32)
        found = layer(p, x_TD, replace(at, seeds=seeds_of(batch, key, 1)[0], **more))
        if not (isinstance(found, tuple) and len(found) == 2):
            raise InputError(f"{name} must return (y, stats), where stats may be None.")
        if getattr(found[0], "shape", None) != x_TD.shape:
            raise InputError(f"{name} must return a tensor of the shape that it is given.")
        return found

    def differ(a: Tensor, b: Tensor) -> bool:
        return bool((a - b).norm() > 1e-4 * b.norm())

    before = torch.get_rng_state()
    _, stats = run(x_TD, TWO_DOCUMENTS, fp.key(0))
    y_TD, _ = run(x_TD, TWO_DOCUMENTS)
    if not torch.get_rng_state().equal(before):
        raise InputError(
            f"{name} draws from torch's generator, so its numbers would depend on the spec. Draw "
            "with fp.uniform or fp.normal from `at.key`."
        )
    other_end_TD, _ = run(torch.cat([x_TD[:6], other_TD[6:]]), TWO_DOCUMENTS)
    other_start_TD, _ = run(torch.cat([other_TD[:4], x_TD[4:]]), TWO_DOCUMENTS)
    reach = Habits(differ(other_end_TD[:6], y_TD[:6]), differ(other_start_TD[4:], y_TD[4:]))
    try:  # a layer that mixes positions by itself gives another result for a token that is alone
        run(x_TD[:-1], range(TOKENS - 1), cache=(cache := Cache(TOKENS)))
        alone_1D, _ = run(x_TD[-1:], [TOKENS - 1], cache=cache)
        unsplit = differ(alone_1D, run(x_TD, range(TOKENS))[0][-1:])
        mixing = Habits(uncached=unsplit or (name == "norm" and bool(cache.kept)), unsplit=unsplit)
    except NeedsWholeRows:
        mixing = Habits(uncached=True)
    return Reports.of(stats), reach | mixing


def _drawn(params: dict[str, fp.Param], layouts: dict[str, fp.Layout]) -> dict[str, fp.Sharded]:
    return drawn({path: params[path] for path in layouts}, layouts, seed=0)
