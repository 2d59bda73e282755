"""Trying new layers on the CPU, to learn which uses they would get wrong."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor

import fn_parallel as fp
from fn_parallel import InputError
from fn_parallel.models.decoder import Decoder
from fn_parallel.models.layers import Context, MoE
from fn_parallel.models.layers.layer import parts, walk
from fn_parallel.models.lone_block import LoneBlock, changed_blocks
from fn_parallel.models.outputs import StatsShapes
from fn_parallel.ops.attention.cache import Cache, Recurrence

LENGTH = 128  # of the row in a first trial
MAX_LENGTH = 2**11  # in a later one, since a user's own attention takes time by its square


@dataclass(frozen=True)
class Limits:
    """What some layers do that not every use allows. The built-in ones do none of it."""

    reads_later_tokens: bool = False
    reads_other_documents: bool = False
    reads_other_rows: bool = False
    needs_whole_rows: bool = False  # in generation, so a cache of keys and values will not do
    mixes_by_itself: bool = False  # positions, so it would see only a rank's own
    error: str = ""  # that kept one from being tried

    def __or__(self, other: "Limits") -> "Limits":
        return Limits(**{name: x or getattr(other, name) for name, x in vars(self).items()})

    def check_splits(self, rows: fp.Axes, positions: fp.Axes, has_stages: bool = False) -> None:
        """Refuse axes over which the layers would not give one device's numbers."""
        if self.error and (positions.size > 1 or has_stages):
            raise InputError(
                "split positions and pipelines need to try a new layer in float32 on the CPU. "
                f"Give it a plain torch path for that. It failed at {self.error}"
            )
        if self.mixes_by_itself and positions.size > 1:
            raise InputError(
                "a new layer mixes positions by itself, and would see only this rank's. Have it "
                'use `at.whole_rows`, or remove "sequence" from the spec.'
            )
        if self.reads_other_rows and rows.size > 1:
            raise InputError(
                "a new layer's result for one row depends on the other rows, which this spec gives "
                'to other ranks. Have it treat each row alone, or remove "batch" from the spec.'
            )


@dataclass(frozen=True)
class Findings:
    stats: Mapping[str, StatsShapes]  # of each block, and of the last norm
    limits: Limits = field(default_factory=Limits)


def try_layers(decoder: Decoder, changed: list[str]) -> Findings:
    """Each block with a `changed` path in it runs alone, on a short row. Equal ones run once."""
    stats, limits, tried = {}, Limits(), {}
    for name, layer in parts(decoder).items():
        inside = [layer, *(x for _, x in walk(layer))]
        stats[name] = StatsShapes(tuple(x.experts for x in inside if isinstance(x, MoE)))
    for name, block in changed_blocks(decoder, changed).items():
        if block.kind not in tried:
            tried[block.kind] = _tried(block)
        found, more = tried[block.kind]
        if found and len(found.experts) < len(stats[name].experts):
            raise InputError(f"{name} must return the stats of its MoE, which balancing needs.")
        stats[name], limits = found or stats[name], limits | more
    if len({count for x in stats.values() for count in x.experts}) > 1:
        raise InputError("all the MoE layers of a model must have the same number of experts.")
    return Findings(stats, limits)


def try_longer(decoder: Decoder, changed: list[str], length: int) -> Limits:
    """What the blocks do in a longer row. One that fails there adds nothing to the first trial."""
    found = []
    for block in {x.kind: x for x in changed_blocks(decoder, changed).values()}.values():
        with suppress(Exception), torch.random.fork_rng([]), torch.no_grad():
            found.append(_reads(block, length - length % 2))
    return reduce(Limits.__or__, found, Limits())


@dataclass(eq=False)
class _NoAttention(Cache):
    """Stands in for attention, with a function of each token alone. It counts its uses."""

    attended: int = 0

    def attend(self, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
        self.attended += 1
        k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
        return v * (q * k).mean(3, keepdim=True)

    def recur(self, mix: Recurrence, x_BS: Tensor, positions_BS: Tensor, real_BS: Tensor) -> Tensor:
        self.attended += 1
        one = mix(x_BS[:1, :1], positions_BS[:1, :1], real_BS[:1, :1], ())[0]  # for its shape
        return x_BS.mean(3, keepdim=True).expand(-1, -1, -1, one.shape[3]).contiguous()


@dataclass(frozen=True, kw_only=True)
class _Unattended(Context):
    """With `_NoAttention`. If `apart`, the other way to mix positions that we know mixes none."""

    apart: bool
    asked: list[Tensor] = field(default_factory=list)  # the inputs of `whole_rows`

    def whole_rows(self, x_T: Tensor) -> Tensor:
        self.asked.append(x_T)
        return x_T[:, None] if self.apart else x_T.unflatten(0, self.positions.shape)


def _unattended(at: Context, apart: bool) -> _Unattended:
    return _Unattended(**vars(replace(at, cache=_NoAttention(0))), apart=apart)


def _tried(block: LoneBlock) -> tuple[StatsShapes | None, Limits]:
    try:
        with torch.random.fork_rng([]), torch.no_grad():
            return _stats(block), _reads(block, LENGTH)
    except InputError:
        raise
    except Exception as error:  # it may run only on a GPU
        why = f"{block.name}: {type(error).__name__}: {error}"
        return None, Limits(needs_whole_rows=True, error=why)


def _stats(block: LoneBlock) -> StatsShapes:
    x_TD, before = block.inputs(LENGTH)[0], torch.get_rng_state()
    training, evaluating = (
        StatsShapes.of(block(x_TD, block.context([range(LENGTH)], key))[1])
        for key in (fp.key(0), None)
    )
    if not torch.get_rng_state().equal(before):
        raise InputError(
            f"{block.name} draws from torch's generator, so its numbers would depend on the spec. "
            "Draw with fp.uniform or fp.normal from `at.key`."
        )
    _, of_one = block(x_TD[5:6], _unattended(block.context([[5]], fp.key(0)), apart=True))
    for path, shape in StatsShapes.of(of_one).others.items():
        if training.others.get(path, shape) != shape:
            raise InputError(
                f"{block.name}: the shapes of its stats depend on T. Sum over the tokens."
            )
    return training._replace(others={**training.others, **evaluating.others})


def _reads(block: LoneBlock, length: int) -> Limits:
    """Our attention is left out of a long row, where it would take most of the time."""

    def run(x_TD: Tensor, *positions: Any) -> Tensor:
        at = block.context(positions)
        return block(x_TD, _unattended(at, apart=False) if length > LENGTH else at)[0]

    def differ(a: Tensor, b: Tensor) -> bool:
        return bool(((a - b).norm(dim=1) > 1e-4 * b.norm(dim=1)).any())

    def reach(*positions: Any, changed: slice, watched: slice) -> bool:
        """Both runs have one shape, so rounding sends no token to another expert."""
        mixed_TD = x_TD.slice_scatter(other_TD[changed], 0, changed.start, changed.stop)
        return differ(run(mixed_TD, *positions)[watched], run(x_TD, *positions)[watched])

    (x_TD, other_TD), whole, half = block.inputs(length), range(length), range(length // 2)
    first, second = slice(0, len(half)), slice(len(half), length)
    later = reach(whole, changed=slice(length - 2, length), watched=slice(0, length - 2))
    earlier = reach([*half, *half], changed=first, watched=second)
    rows = reach(half, half, changed=first, watched=second)
    rows = rows or reach(half, half, changed=second, watched=first)
    # A layer that mixes positions by itself gives another result for a token that is alone.
    among_TD, _ = block(x_TD, at := _unattended(block.context([whole]), apart=True))
    mixes = any(
        differ(block(x_TD[[i]], _unattended(block.context([[i]]), apart=True))[0], among_TD[[i]])
        for i in (5, length - 2, length - 1)
    )
    # Generation keeps one cache for each block, and none for the last norm.
    assert isinstance(at.cache, _NoAttention)
    uncached = mixes or bool(at.asked) or at.cache.attended > (block.name != "norm")
    return Limits(later, earlier, rows, uncached, mixes)
