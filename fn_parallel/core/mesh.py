"""Named axes over a list of ranks, and the process groups along them."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import combinations
from typing import Any, Self
from weakref import WeakMethod

import numpy as np
import torch
import torch.distributed as dist

from fn_parallel import _torch
from fn_parallel.core import fast, meeting
from fn_parallel.core.errors import Failure, InputError, suggest

Shape = Mapping[str, int | str]


@dataclass(frozen=True)
class Axes:
    """Some axes of a mesh: this rank, and the ranks that differ from it along them alone.

    Axes of size 1 are left out of `names`. Combine them as sets, with `|`, `&` and `-`.
    """

    mesh: Mesh
    names: tuple[str, ...]
    size: int
    index: int

    def __or__(self, other: Axes) -> Axes:
        return self.mesh.axes(*self.names, *other.names)

    def __and__(self, other: Axes) -> Axes:
        return self.mesh.axes(*[name for name in self.names if name in other.names])

    def __sub__(self, other: Axes) -> Axes:
        return self.mesh.axes(*[name for name in self.names if name not in other.names])

    def __repr__(self) -> str:
        return f"[{', '.join(self.names)}]"

    def span(self, size: int, index: int | None = None) -> range:
        """This rank's share of `size` items, or another's. They are equal until items run out."""
        share, index = -(-size // self.size), self.index if index is None else index
        return range(min(size, index * share), min(size, (index + 1) * share))

    def members(self) -> list[int]:
        """The mesh ranks in this rank's group, in order of `index`."""
        sizes = list(self.mesh.shape.values())
        here = zip(self.mesh.shape, np.unravel_index(self.mesh.rank, sizes), strict=True)
        cut = tuple(slice(None) if name in self.names else at for name, at in here)
        return np.arange(self.mesh.size).reshape(sizes)[cut].ravel().tolist()


@dataclass(eq=False, repr=False)
class Mesh:
    """Named axes over ranks, the first outermost. It owns its groups and never uses the default.

    `Mesh.open` makes one that can communicate. `Mesh()` is a single CPU process.
    """

    shape: Mapping[str, int] = field(default_factory=dict)
    rank: int = 0
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))

    def __post_init__(self) -> None:
        self.size = math.prod(self.shape.values())
        self._ranks = list(range(self.size))  # among those of the launcher
        self._groups: dict[tuple[str, tuple[str, ...]], Any] = {}
        self._axes: dict[tuple[str, ...], Axes] = {}
        self._closers: list[WeakMethod[Callable[[Mesh], None]]] = []
        real = {name: size for name, size in self.shape.items() if size > 1}
        here = dict(zip(real, np.unravel_index(self.rank, list(real.values())), strict=True))
        for count in range(len(real) + 1):
            for names in combinations(real, count):
                size, index = 1, 0
                for name in names:
                    size, index = size * real[name], index * real[name] + int(here[name])
                self._axes[names] = Axes(self, names, size, index)
        self.all = self._axes[tuple(real)]

    @classmethod
    def open(
        cls,
        shape: Shape,
        *,
        ranks: Sequence[int] | None = None,
        device: torch.device | str | None = None,
        timeout: timedelta = timedelta(minutes=30),
        patience: timedelta | None = None,
    ) -> Self:
        """Connect the ranks that torchrun started, or a lone process. Use it in a `with`.

        One size may be "auto". `ranks` picks and orders some of the ranks, and only those call. The
        device defaults to this rank's GPU (NCCL) if there is one, else the CPU (Gloo). A collective
        fails after `timeout`, and so does the wait for all ranks to call, unless given `patience`.

        >>> with fp.Mesh.open({"dp": 1, "tp": "auto"}, ranks=[0, 1]) as other:
        ...     other.shape
        {'dp': 1, 'tp': 2}
        """
        store, me, world = meeting.join(timeout)
        ranks = list(range(world) if ranks is None else ranks)
        if me not in ranks or len(set(ranks)) < len(ranks) or not set(ranks) <= set(range(world)):
            raise InputError(f"ranks {ranks} must be distinct, below {world}, and include {me}.")
        store, shapes = meeting.meet(store, me, ranks, json.dumps(dict(shape)), patience or timeout)
        # Ranks with different shapes would wait for each other in groups that never fill.
        sizes = [list(fit(json.loads(text), len(ranks)).items()) for text in shapes]
        for (text, rank), found in zip(shapes.items(), sizes, strict=True):
            if found != sizes[0]:
                raise InputError(
                    f"the mesh is {text} on rank {rank}, but {next(iter(shapes))} on rank "
                    f"{ranks[0]}. Give every machine the same spec."
                )
        mesh = cls(dict(sizes[0]), ranks.index(me), _device(device))
        mesh._connect(store, ranks, timeout)
        return mesh

    def _connect(self, store: dist.Store, ranks: list[int], timeout: timedelta) -> None:
        self._ranks = ranks
        # NCCL would register a graph's buffers, which fails on torch's expandable segments.
        os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
        # Weights and gradients have their own lane, so that activations never queue behind them.
        lanes = [("host", self.all)]
        lanes += [(lane, axes) for axes in self._axes.values() for lane in ("model", "state")]
        for lane, axes in lanes:
            if axes.size == 1:
                continue
            name = f"{lane}/{'.'.join(axes.names)}/{axes.members()[0]}"
            place = (dist.PrefixStore(name, store), axes.index, axes.size)
            if self.device.type == "cuda" and lane != "host":
                options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
                _torch.set_timeout(options, timeout)
                options.global_ranks_in_group = [ranks[member] for member in axes.members()]
                self._groups[lane, axes.names] = dist.ProcessGroupNCCL(*place, options)
            else:
                self._groups[lane, axes.names] = dist.ProcessGroupGloo(*place, timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            self.exchange(None)  # nobody hangs up on a rank that is still receiving
        while self._closers:
            if closer := self._closers.pop()():
                closer(self)
        groups = list(self._groups.values())
        on_gpu = error_type and groups and self.device.type == "cuda"
        # One by one, an abort could wait for a kernel that only another group's abort would end.
        with _torch.nccl_calls_together(groups[-1]) if on_gpu else nullcontext():
            for group in groups:
                (group.abort if error_type else group.shutdown)()
        self._groups.clear()

    def before_closing(self, method: Callable[[Mesh], None]) -> None:
        """Call an object's method before the groups close, if the object is still alive."""
        self._closers.append(WeakMethod(method))

    def __repr__(self) -> str:
        return f"Mesh({dict(self.shape)}, rank={self.rank}, device={self.device})"

    def axes(self, *names: str) -> Axes:
        """The named axes together, ordered as in the mesh."""
        for name in names:
            if name not in self.shape:
                raise InputError(
                    f'the mesh has {", ".join(self.shape)} but no axis "{name}".'
                    + suggest(name, self.shape)
                )
        return self._axes[tuple(name for name in self.all.names if name in names)]

    def group(self, axes: Axes, lane: str) -> Any:
        """The NCCL or Gloo group along some axes."""
        if not self._groups:
            raise RuntimeError(f"{self} is not open: use it inside `with Mesh.open(...)`.")
        return self._groups[lane, axes.names]

    # A plan's mesh has stand-ins for `group`, `exchange` and these three: see `tools/planning`.

    def _compiled(self, fn: Callable[..., Any], dynamic: bool | None) -> Callable[..., Any]:
        return fast.compiled(fn, dynamic)

    def _resize(self, x: torch.Tensor, size: int) -> None:
        """Free a tensor's memory, or give it some again."""
        x.untyped_storage().resize_(size)

    def _memory_for(self, purpose: str) -> AbstractContextManager[None]:
        """Say what the tensors that are made within are for."""
        return nullcontext()

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's JSON value, on every rank. It waits for all ranks, but not for a GPU."""
        if self.size == 1:
            return [value]
        group, text = self.group(self.all, "host"), json.dumps(value).encode()
        with _torch.without_transforms():  # a transform's tensors have no memory to send
            width = torch.tensor([len(text)])
            group.allreduce(width, dist.ReduceOp.MAX).wait()
            mine = torch.frombuffer(bytearray(text.ljust(int(width))), dtype=torch.uint8)
            texts = mine.new_empty(self.size * len(mine))
            _torch.all_gather_into(group, texts, mine).wait()
            return [json.loads(row.tobytes()) for row in texts.view(self.size, -1).numpy()]

    def same(self, values: Mapping[str, Any], advice: str) -> None:
        """Refuse on every rank, unless all have the same JSON values by name."""
        first, *others = self.exchange(values)
        for rank, theirs in enumerate(others, 1):
            for name in first | theirs:
                if (there := theirs.get(name)) != (here := first.get(name)):
                    raise InputError(
                        f"{name} is {there} on rank {rank}, but {here} on rank 0. {advice}"
                    )

    @contextmanager
    def agree(self) -> Iterator[None]:
        """Raise on every rank the InputError or Failure of any one.

        Whatever collectives the body has must be reached even by a rank that raises.
        """
        mine = None
        try:
            yield
        except (InputError, Failure) as error:
            mine = isinstance(error, InputError), str(error)
        for refused, message in filter(None, self.exchange(mine)):
            raise (InputError if refused else Failure)(message) from None


def fit(shape: Shape, ranks: int) -> dict[str, int]:
    """The shape with "auto" worked out, if it has exactly this many ranks."""
    fixed = math.prod(size for size in shape.values() if isinstance(size, int))
    sizes = {
        name: size if isinstance(size, int) else ranks // fixed for name, size in shape.items()
    }
    if math.prod(sizes.values()) != ranks:
        text = ", ".join(f"{name}: {size}" for name, size in shape.items())
        multiple = "a multiple of " if "auto" in shape.values() else ""
        raise InputError(
            f"mesh {{{text}}} needs {multiple}{fixed} ranks, but the job has {ranks}. "
            'Change the number of ranks or a size, or make one size "auto".'
        )
    return sizes


def _device(wanted: torch.device | str | None) -> torch.device:
    device = torch.device(wanted or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda":
        if device.index is None:
            local_rank = int(os.environ.get("LOCAL_RANK", 0))
            device = torch.device("cuda", local_rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
    return device
