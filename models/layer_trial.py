"""Trying new layers on a short row, to learn which uses they would get wrong."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import fn_parallel as fp
from fn_parallel import InputError
from fn_parallel.models import probe
from fn_parallel.models.decoder import Decoder, seeds_of
from fn_parallel.models.initial import drawn
from fn_parallel.models.layers import Context, MoE
from fn_parallel.models.layers.layer import call, identity, parts, walk
from fn_parallel.models.outputs import StatsShapes
from fn_parallel.ops.attention.cache import Cache, Recurrence

LENGTH = 128  # of the row, and so how far a layer is seen to reach
POSITIONS = [*range(LENGTH // 2)] * 2  # two documents


@dataclass(frozen=True)
class Limits:
    """What some layers do that not every use allows. The built-in ones do none of it."""

    reads_later_tokens: bool = False
    reads_other_documents: bool = False
    needs_whole_rows: bool = False  # in generation, so a cache of keys and values will not do
    mixes_by_itself: bool = False  # positions, so it would see only a rank's own
    error: str = ""  # that kept one from being tried

    def __or__(self, other: "Limits") -> "Limits":
        return Limits(**{name: x or getattr(other, name) for name, x in vars(self).items()})


@dataclass(frozen=True)
class Findings:
    stats: Mapping[str, StatsShapes]  # of each block, and of the last norm
    limits: Limits = field(default_factory=Limits)


def try_layers(decoder: Decoder, changed: list[str]) -> Findings:
    """Each block with a `changed` path in it runs on the CPU, alone. Equal ones run once."""
    stats, limits, tried = {}, Limits(), {}
    for name, layer in parts(decoder).items():
        inside = [layer, *(x for _, x in walk(layer))]
        stats[name] = StatsShapes(tuple(x.experts for x in inside if isinstance(x, MoE)))
        if not any(f"{path}.".startswith(f"{name}.") for path in changed):
            continue
        if (key := (identity(layer), name.partition(".")[0])) not in tried:
            tried[key] = _tried(replace(decoder, layers=(layer,)), name)
        found, more = tried[key]
        if found and len(found.experts) < len(stats[name].experts):
            raise InputError(f"{name} must return the stats of its MoE, which balancing needs.")
        stats[name], limits = found or stats[name], limits | more
    if len({count for x in stats.values() for count in x.experts}) > 1:
        raise InputError("all the MoE layers of a model must have the same number of experts.")
    return Findings(stats, limits)


@dataclass(eq=False)
class _NoMixing(Cache):
    """Stands in for attention, with a function of each token alone. It counts its uses."""

    attended: int = 0
    gave_whole_rows: bool = False

    def attend(self, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
        self.attended += 1
        k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
        return v * (q * k).mean(3, keepdim=True)

    def recur(self, mix: Recurrence, x_BS: Tensor, positions_BS: Tensor, real_BS: Tensor) -> Tensor:
        self.attended += 1
        alone = (x.flatten(0, 1)[:, None] for x in (x_BS, positions_BS, real_BS))
        return mix(next(alone), next(alone), next(alone), ())[0].reshape(*x_BS.shape[:3], -1)


class _OneTokenRows(Context):
    """With `_NoMixing`, the two ways to mix positions that we know of mix none."""

    def whole_rows(self, x_T: Tensor) -> Tensor:
        assert isinstance(self.cache, _NoMixing)
        self.cache.gave_whole_rows = True
        return x_T[:, None]


def _tried(decoder: Decoder, name: str) -> tuple[StatsShapes | None, Limits]:
    """`decoder` has just the layer."""
    try:
        with torch.random.fork_rng([]), torch.no_grad():
            return _trial(decoder, name)
    except InputError:
        raise
    except Exception as error:  # it may run only on a GPU
        return None, Limits(needs_whole_rows=True, error=f"{name}: {type(error).__name__}: {error}")


def _trial(decoder: Decoder, name: str) -> tuple[StatsShapes, Limits]:
    (layer,), generator = decoder.layers, torch.Generator().manual_seed(0)
    described = {"layer": layer.params}
    p = probe.weights(described, partial(_vectors, fp.leaves(described)))["layer"]
    width = decoder.stream if name.startswith("layers.") else decoder.width
    x_TD, other_TD = torch.randn(2, LENGTH, width, generator=generator, dtype=torch.float32)

    def run(x_TD: Tensor, positions: list[int], key: Any = None, cache: Any = None) -> Any:
        positions_BS = torch.tensor([positions])
        batch = fp.data.batch(positions_BS, probe.SPEC, probe.MESH, positions=positions_BS)
        given = vars(decoder.context(batch, torch.float32))
        given |= {"seeds": seeds_of(batch, key, 1)[0], "cache": cache}
        return call(name, layer, p, x_TD, (_OneTokenRows if cache else Context)(**given))

    def differ(a: Tensor, b: Tensor) -> bool:
        return bool(((a - b).norm(dim=1) > 1e-4 * b.norm(dim=1)).any())

    before = torch.get_rng_state()
    (_, training), (y_TD, evaluating) = run(x_TD, POSITIONS, fp.key(0)), run(x_TD, POSITIONS)
    if not torch.get_rng_state().equal(before):
        raise InputError(
            f"{name} draws from torch's generator, so its numbers would depend on the spec. Draw "
            "with fp.uniform or fp.normal from `at.key`."
        )
    half = LENGTH // 2
    later = differ(run(torch.cat([x_TD[:-2], other_TD[-2:]]), POSITIONS)[0][:-2], y_TD[:-2])
    other_start_TD = torch.cat([other_TD[:half], x_TD[half:]])
    earlier = differ(run(other_start_TD, POSITIONS)[0][half:], y_TD[half:])
    # A layer that mixes positions by itself gives another result for a token that is alone.
    among_TD, _ = run(x_TD, list(range(LENGTH)), cache=(stand_in := _NoMixing(0)))
    _, of_one = run(x_TD[5:6], [5], fp.key(0), _NoMixing(0))
    mixes = any(
        differ(run(x_TD[i, None], [i], cache=_NoMixing(0))[0], among_TD[i, None])
        for i in (5, LENGTH - 2, LENGTH - 1)
    )
    # Generation keeps one cache for each block, and none for the last norm.
    whole = mixes or stand_in.gave_whole_rows or stand_in.attended > (name != "norm")
    shapes, others = StatsShapes.of(training), StatsShapes.of(evaluating).others
    for path, shape in StatsShapes.of(of_one).others.items():
        if shapes.others.get(path, shape) != shape:
            raise InputError(f"{name}: the shapes of its stats depend on T. Sum over the tokens.")
    return shapes._replace(others={**shapes.others, **others}), Limits(later, earlier, whole, mixes)


def _vectors(params: dict[str, fp.Param], layouts: dict[str, fp.Layout]) -> dict[str, fp.Sharded]:
    """A trainable one is about 1, since a gate that starts nearly closed would hide its path."""

    def about_one(key: Tensor, positions: Tensor) -> Tensor:
        return 0.5 + fp.uniform(key, positions)

    own = {path: params[path] for path in layouts}
    trained = {p: replace(x, init=about_one) for p, x in own.items() if not (x.buffer or x.frozen)}
    return drawn(own | trained, layouts, seed=0)
