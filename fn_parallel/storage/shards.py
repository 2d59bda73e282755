"""A checkpoint's files of tensors, in torch.distributed.checkpoint's safetensors form.

DCP's own writer would stall training, since it copies each file twice while it holds the GIL. Its
reader has every rank parse every header, and takes any file that it finds in the folder.
"""

import json
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from fn_parallel.core.errors import InputError
from fn_parallel.core.layout import Layout
from fn_parallel.core.mesh import Mesh
from fn_parallel.core.settings import blame
from fn_parallel.storage.durable import sync

WHERE = "DCP_SHARDING_INFO"


def is_one(name: str) -> bool:
    return bool(re.fullmatch(r"shard-[\w-]*\.safetensors", name))


def write(layouts: Mapping[str, Layout], parts: Sequence[Tensor], file: Path) -> None:
    where = {p: {"saved_offsets": [cut.start for cut in x.box]} for p, x in layouts.items()}
    about = {WHERE: json.dumps(where), "DCP_VERSION": "1.0", "format": "pt"}
    save_file(dict(zip(layouts, parts, strict=True)), file, about)
    file.chmod(file.parent.stat().st_mode & 0o666)  # it is made private
    sync(file)


class Index:
    """Which part of each tensor is in which file. All ranks must make it together.

    Each reads a share of the headers. Layers are alike, so a file has few distinct boxes to tell
    the others of, and a rank opens only the files that hold some of its own parts.
    """

    def __init__(self, files: Sequence[Path], shapes: Mapping[str, list[int]], mesh: Mesh) -> None:
        self.files, self.numbers = files, {path: i for i, path in enumerate(shapes)}
        self.handles: dict[int, Any] = {}
        dims = max(map(len, shapes.values()), default=0)
        with mesh.agree():
            mine = [self._header(i, dims) for i in range(mesh.rank, len(files), mesh.size)]
        boxes = [np.zeros((1, 2, dims), np.int64)]  # their starts and ends; 0 stands for none
        self.held = np.zeros((len(shapes), len(files)), np.int32)  # each file's box of each tensor
        count = 0
        for i, own, held in (header for some in mesh.exchange(mine) for header in some):
            self.held[:, i] = np.where(held, np.add(held, count), 0)
            boxes.append(np.array(own, np.int64).reshape(len(own), 2, dims))
            count += len(own)
        self.boxes = np.concatenate(boxes)

    def dtype(self, path: str) -> torch.dtype:
        holders = np.flatnonzero(self.held[self.numbers[path]])
        return self._part(int(holders[0]), path).dtype if len(holders) else torch.float32

    def read(self, path: str, start: Sequence[int], out: Tensor) -> None:
        """Fill `out` with the elements from `start` on."""
        held, filled = self.held[self.numbers[path]], {}
        starts, ends = self.boxes[held, :, : out.ndim].swapaxes(0, 1)
        first = np.array(start, np.int64)
        lows, highs = np.maximum(starts, first), np.minimum(ends, first + np.array(out.shape, int))
        for i in np.flatnonzero((held > 0) & (lows < highs).all(1)).tolist():
            source = tuple(map(slice, lows[i] - starts[i], highs[i] - starts[i]))
            target = tuple(map(slice, lows[i] - first, highs[i] - first))
            out.detach()[target].copy_(self._part(i, path)[source])
            filled[tuple(lows[i])] = math.prod(highs[i] - lows[i])
        if sum(filled.values()) != out.numel():
            raise InputError(f'damaged: its files do not hold all of "{path}".')

    def _header(self, i: int, dims: int) -> tuple[int, list[Any], list[int]]:
        """A file's number, its boxes, and for each tensor which of them it has, from 1."""
        boxes: dict[tuple[int, ...], int] = {}
        held = [0] * len(self.numbers)
        with blame(self.files[i]), safe_open(self.files[i], "pt") as file:
            for path, where in json.loads(file.metadata()[WHERE]).items():
                starts, sizes = where["saved_offsets"], file.get_slice(path).get_shape()
                rest = [0] * (dims - len(sizes))
                box = *starts, *rest, *map(int.__add__, starts, sizes), *rest
                held[self.numbers[path]] = boxes.setdefault(box, len(boxes) + 1)
        return i, list(boxes), held

    def _part(self, i: int, path: str) -> Tensor:
        """It is mapped, so only what is copied from it is read."""
        if i not in self.handles:
            self.handles[i] = safe_open(self.files[i], "pt")
        return self.handles[i].get_tensor(path)
