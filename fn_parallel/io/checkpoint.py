"""Any tree, saved through torch.distributed.checkpoint and loaded on any mesh.

Format 1 is a folder of safetensors shards and a manifest; see docs/checkpoints.md. Nothing in it
is pickled. DCP's planners and coordinator would use the default process group and pickle, so the
plans are made here, from the layouts, and handed straight to its writer and reader.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import msgspec
import torch
from safetensors import SafetensorError
from torch import Tensor
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from fn_parallel.core.errors import Failure, InputError
from fn_parallel.core.layout import Layout, Sharded, as_sharded, mesh_of
from fn_parallel.core.mesh import Mesh
from fn_parallel.core.settings import blame, convert
from fn_parallel.core.trees import Tree, leaves, with_leaves
from fn_parallel.io.hub import read_json

FORMAT = 1
MANIFEST = "checkpoint.json"
FILE_BYTES = 2**30  # the writer holds a file's tensors in host memory


class Manifest(msgspec.Struct):
    format: int
    values: dict[str, Any]
    shapes: dict[str, list[int]]
    sha256: dict[str, str]


def save(tree: Tree, folder: str | Path, files: Mapping[str, bytes] | None = None) -> None:
    """Write a tree of `Sharded` leaves, tensors and JSON values. All ranks must call it.

    The folder appears whole or not at all, and never replaces one. Each part is written once.
    `files` are further contents, by relative name.
    """
    named = leaves(tree)
    mesh, tensors = _tensors(named)
    values = {path: value for path, value in named.items() if path not in tensors}
    with mesh.agree():
        for path, value in values.items():
            if not isinstance(value, bool | int | float | str | None):
                raise InputError(f'"{path}" is a {type(value)}: save a tensor, number or string.')
    mine = {p: x for p, x in tensors.items() if x.layout.first and x.local.numel()}
    with creating(Path(folder), mesh) as partial:
        with writing(folder, mesh):
            digests = _write(mine, partial, mesh.rank)
        digests = {name: digest for some in mesh.exchange(digests) for name, digest in some.items()}
        with writing(folder, mesh):
            if mesh.rank == 0:
                for name, content in (files or {}).items():
                    (partial / name).parent.mkdir(parents=True, exist_ok=True)
                    (partial / name).write_bytes(content)
                    digests[name] = _digest(partial / name)
                shapes = {path: list(leaf.layout.shape) for path, leaf in tensors.items()}
                manifest = msgspec.structs.asdict(Manifest(FORMAT, values, shapes, digests))
                (partial / MANIFEST).write_text(json.dumps(manifest, indent=1))


def load(like: Tree, folder: str | Path) -> Tree:
    """The saved leaves at the paths of `like`, with its layouts, dtypes and devices."""
    named = leaves(like)
    mesh, tensors = _tensors(named)
    tensors = {p: Sharded(x.local.new_empty(x.local.shape), x.layout) for p, x in tensors.items()}
    reader = fill(tensors, Path(folder), mesh)
    new = {path: reader.value(path) for path in named if path not in tensors}
    new |= {p: x if isinstance(named[p], Sharded) else x.local for p, x in tensors.items()}
    return with_leaves(like, new)


def fill(tensors: Mapping[str, Sharded], folder: Path, mesh: Mesh) -> "Reader":
    """Overwrite leaves with the saved ones, once every rank has found its files sound."""
    with mesh.agree():
        reader = Reader(folder, mesh)
    with mesh.agree():
        for path, leaf in tensors.items():
            reader.fill(path, leaf)
    return reader


def is_one(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def of_run(out: Path) -> dict[int, Path]:
    """A run's checkpoints by step, oldest first."""
    found = {folder.name[5:]: folder for folder in (out / "checkpoints").glob("step-*")}
    return dict(sorted((int(step), folder) for step, folder in found.items() if step.isdecimal()))


@contextmanager
def creating(folder: Path, mesh: Mesh) -> Iterator[Path]:
    """A place to write, which takes the folder's name once it is durable. Use `writing` in it."""
    folder = folder.resolve()
    partial = folder.with_name(f".{folder.name}.partial")
    with mesh.agree(), blame(folder):
        if folder.exists() and any(folder.iterdir()):
            raise InputError("already holds files, which are never overwritten. Use a new folder.")
        if mesh.rank == 0:
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
    try:
        yield partial
        with writing(folder, mesh):
            if mesh.rank == 0:
                for path in [*partial.rglob("*"), partial]:
                    _sync(path)
                partial.rename(folder)
                _sync(folder.parent)
    finally:
        if mesh.rank == 0:
            shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def writing(folder: str | Path, mesh: Mesh) -> Iterator[None]:
    """All ranks leave together, with one message if any could not write."""
    with mesh.agree():
        try:
            yield
        except (OSError, SafetensorError) as error:
            raise Failure(f"{folder} was not written: {error}") from None


class Reader:
    """An open checkpoint. The ranks of the mesh share the work of checking its files."""

    def __init__(self, folder: Path, mesh: Mesh) -> None:
        self.folder, manifest = folder, read_json(folder / MANIFEST)
        if manifest.get("format") != FORMAT:
            raise InputError(
                f"{folder} has checkpoint format {manifest.get('format')}, and this release "
                f"reads format {FORMAT}. Upgrade fn-parallel."
            )
        with blame(folder / MANIFEST):
            self.manifest = convert(manifest, Manifest)
        for i, (name, digest) in enumerate(self.manifest.sha256.items()):
            with blame(folder / name):
                (folder / name).stat()
                if i % mesh.size == mesh.rank and _digest(folder / name) != digest:
                    raise InputError("damaged: its checksum is not the one that was saved.")
        self.storage = dcp.HuggingFaceStorageReader(str(folder))

    @cached_property
    def chunks(self) -> Any:
        """Where each tensor's parts are. Read late, when the files are known to be sound."""
        metadata = self.storage.read_metadata()
        self.storage.set_up_storage_reader(metadata, is_coordinator=True)
        return metadata.state_dict_metadata

    def dtype(self, path: str) -> torch.dtype:
        return self.chunks[path].properties.dtype

    def value(self, path: str) -> Any:
        if path not in self.manifest.values:
            raise InputError(f'{self.folder} has no value "{path}".')
        return self.manifest.values[path]

    def fill(self, path: str, leaf: Sharded) -> None:
        saved = self.manifest.shapes.get(path)
        if saved != list(leaf.layout.shape):
            found = "no such tensor" if saved is None else f"shape {saved}"
            raise InputError(f'{self.folder}: "{path}" needs {leaf.layout.shape}, found {found}.')
        if not leaf.local.numel():
            return
        items = create_read_items_for_chunk_list(path, self.chunks[path], [_chunk(leaf.layout)])
        self.storage.read_data(dcp.LoadPlan(items), cast(Any, _Planner({path: leaf}))).wait()


class _Planner:
    """What DCP's storage asks of a planner once the plan is made."""

    def __init__(self, parts: Mapping[str, Sharded]) -> None:
        self.parts = parts

    def resolve_data(self, item: dcp.WriteItem) -> Tensor:
        return self.parts[item.index.fqn].local.detach().contiguous()

    def resolve_tensor(self, item: dcp.ReadItem) -> Tensor:
        spans = zip(item.dest_offsets, item.lengths, strict=True)
        return self.parts[item.dest_index.fqn].local[tuple(slice(a, a + n) for a, n in spans)]

    def commit_tensor(self, item: dcp.ReadItem, tensor: Tensor) -> None:
        """The reader has already filled the tensor in place."""


def _write(parts: Mapping[str, Sharded], folder: Path, rank: int) -> dict[str, str]:
    """Write this rank's files, and return their checksums."""
    items, files, size = [], {}, 0
    for path, leaf in parts.items():
        chunk, properties = _chunk(leaf.layout), TensorProperties(leaf.local.dtype)
        data = TensorWriteData(chunk, properties, torch.Size(leaf.layout.shape))
        index = MetadataIndex(path, chunk.offsets)
        items.append(dcp.WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        files[path], size = 1 + size // FILE_BYTES, size + leaf.local.nbytes
    plan = dcp.SavePlan(items, {"fqn_to_index_mapping": files, "shard_index": rank + 1})
    writer = dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True)
    results = writer.write_data(plan, cast(Any, _Planner(parts))).wait()
    names = sorted({result.storage_data.relative_path for result in results})
    return {name: _digest(folder / name) for name in names}


def _tensors(named: Mapping[str, Any]) -> tuple[Mesh, dict[str, Sharded]]:
    mesh = mesh_of(named)
    return mesh, {
        p: as_sharded(x, mesh) for p, x in named.items() if isinstance(x, Sharded | Tensor)
    }


def _chunk(layout: Layout) -> dcp.ChunkStorageMetadata:
    offsets = torch.Size(cut.start for cut in layout.box)
    return dcp.ChunkStorageMetadata(offsets, torch.Size(layout.local_shape))


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
