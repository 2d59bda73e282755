"""A module's random numbers, as a function of the key, the row's number and the draw's place.

Nothing tells which elements of a draw belong to which row. So a module that draws is called on one
row at a time, with torch's generator seeded for that row. A draw whose shape does not grow with
the rows, such as LayerDrop's, is one for all of them: ranks must skip the same blocks.
"""

import random
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

import fn_parallel as fp
from fn_parallel import Batch, InputError, _torch
from fn_parallel.core import nodes, recording

Site = tuple[Any, str, int]  # an operator, and the file and line that called it
Run = Callable[[bool, Batch], tuple[Tensor, Any, Any]]  # a loss, in training mode or not
OFF = ("dropout_p", "dropout", "train", "training")  # arguments that turn an operator's draws off
OUTSIDE = "the module draws from Python's or NumPy's generator, which no key seeds. Use torch.rand."
MIXES = (
    "the module draws random numbers, so its loss is given one row at a time, and this loss needs "
    "several together. Make those a group of the batch, or one row, or the module in eval mode."
)


def shared_draws(run: Run, training: bool, batch: Batch, dtype: torch.dtype) -> list[Site] | None:
    """The sites whose draws all rows share, or None if nothing is drawn. All ranks try the same."""
    mesh = batch.axes.mesh

    def on(rows: Sequence[int], training: bool, trial: Trial) -> Any:
        rows = [first * batch.group + i for first in rows for i in range(batch.group)]
        arrays = {name: array[rows] for name, array in batch.arrays.items()}
        with trial.running(mesh.device):
            total, count, _ = run(training, replace(batch, arrays=arrays, axes=mesh.axes()))
        return torch.as_tensor(total).detach().double(), count

    groups = len(batch) // batch.group
    on(batch.axes.span(groups, 0), training, first := Trial())
    if first.refusal:
        raise InputError(first.refusal)
    if not first.shapes:
        return None
    pair = 0, min(1, groups - 1)
    both, count = on(pair, False, Trial(constant=True))
    try:
        (a, m), (b, n) = (on([row], False, Trial(constant=True)) for row in pair)
    except (ValueError, IndexError, RuntimeError, AssertionError) as error:
        raise InputError(MIXES) from error
    rounding = max(1e-3, torch.finfo(dtype).eps ** 0.5) * (a.abs() + b.abs()) * count
    if (both * (m + n) - (a + b) * count).abs() > rounding or (count and not m + n):
        raise InputError(MIXES)
    on([0], training, one := Trial(constant=True))
    on([0, 0], training, two := Trial(constant=True))
    return [site for site, shapes in one.shapes.items() if shapes == two.shapes[site]]


class Trial(_torch.DispatchMode):
    """Notes what is drawn where. With `constant` draws, equal rows take the same path."""

    def __init__(self, constant: bool = False) -> None:
        super().__init__()
        self.constant, self.refusal = constant, ""
        self.shapes: dict[Site, set[torch.Size]] = defaultdict(set)

    @contextmanager
    def running(self, device: torch.device) -> Iterator[None]:
        before = _other_generators()
        with _seeded(0, device), torch.compiler.set_stance("force_eager"), self:
            yield
        if _other_generators() != before:
            self.refusal = OUTSIDE

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        if site := _site(func, args, kwargs):
            drawn = nodes.flatten(result)[0][0]
            self.shapes[site].add(drawn.shape)
            if self.constant:
                drawn.fill_(0.5)
            if any(isinstance(x, torch.Generator) for x in (*args, *kwargs.values())):
                self.refusal = "the module draws from a generator that no key seeds. Pass none."
            if func is _torch.CUDNN_RNN.default:
                self.refusal = (
                    "cuDNN keeps its own random state for an RNN's dropout, which a recomputation "
                    "would not restore. Set torch.backends.cudnn.enabled = False."
                )
        return result


@contextmanager
def for_row(
    key: Tensor | None, row: int, shared: list[Site] | None, device: torch.device
) -> Iterator[None]:
    """Within this, draws are those of the row with this number in its step."""
    if recording.current() and shared is None:  # it could only begin to draw by reading a value
        yield
        return
    recording.unrecordable("calls a module that draws random numbers, which the host must seed.")
    key = fp.key(0) if key is None else key
    mode = _Sharing(int(fp.fold_in(key, "shared")), shared, device, Counter()) if shared else None
    with _seeded(int(fp.fold_in(key, row)), device), mode or nullcontext():
        yield


def from_here() -> AbstractContextManager[Any]:
    """For a recomputation to repeat the shared draws that come next. torch sees to the others."""
    for mode in _torch.dispatch_modes():
        if isinstance(mode, _Sharing):
            return _Sharing(mode.seed, mode.sites, mode.device, mode.counts.copy())
    return nullcontext()


@contextmanager
def drawing_nothing(batch: Batch) -> Iterator[None]:
    """For several rows of a module that drew nothing when it was tried, and might yet."""
    device = batch.axes.mesh.device

    def states() -> list[Tensor]:
        gpu = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
        return [torch.get_rng_state(), *gpu]

    with _torch.without_transforms():
        before = states()
    yield
    with _torch.without_transforms():
        if device.type != "meta" and not all(map(torch.equal, before, states())):
            raise InputError(
                "the module draws random numbers for some rows only, so its rows must come one at "
                f"a time. Set micro_batches to the rows of a step divided by {batch.axes.size}."
            )


class _Sharing(_torch.DispatchMode):
    def __init__(
        self, seed: int, sites: list[Site], device: torch.device, counts: Counter[Site]
    ) -> None:
        super().__init__()
        self.seed, self.sites, self.device, self.counts = seed, sites, device, counts

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (site := _site(func, args, kwargs := kwargs or {})) is None or site not in self.sites:
            return func(*args, **kwargs)
        self.counts[site] += 1
        with _seeded(hash((self.seed, self.sites.index(site), self.counts[site])), self.device):
            return func(*args, **kwargs)


def _site(func: Any, args: Any, kwargs: dict[str, Any]) -> Site | None:
    """Where this call of an operator comes from, if it draws."""
    if torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()):
        return None
    for i, each in enumerate(_torch.schema(func).arguments):
        given = args[i] if i < len(args) else kwargs.get(each.name, each.default_value)
        if each.name in OFF and given == 0:
            return None
    frame: Any = sys._getframe(1)
    while frame.f_code.co_name in ("__torch_dispatch__", "__torch_function__") or (
        frame.f_globals.get("__name__", "").startswith("torch.")
    ):
        frame = frame.f_back
    return func, frame.f_code.co_filename, frame.f_lineno


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus, device_type="cuda"):
        torch.default_generator.manual_seed(seed)
        if gpus:
            torch.cuda.manual_seed(seed)
        yield


def _other_generators() -> Any:
    _, words, *rest = np.random.get_state()
    return random.getstate(), list(words), rest
