"""Any tree, saved in torch.distributed.checkpoint's safetensors form and loaded on any mesh.

Format 1 is a folder of shards and a manifest; see docs/checkpoints.md. Nothing in it is pickled.
"""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from fn_parallel.core import host
from fn_parallel.core.errors import InputError
from fn_parallel.core.layout import Layout, Sharded, as_sharded, mesh_of
from fn_parallel.core.mesh import Mesh
from fn_parallel.core.settings import UPGRADE, blame, convert
from fn_parallel.core.trees import Tree, leaves, map_leaves, with_leaves
from fn_parallel.storage import hub, shards
from fn_parallel.storage.copies import digest_of
from fn_parallel.storage.durable import creating as creating
from fn_parallel.storage.durable import drafting, hidden, publish, refresh, writing
from fn_parallel.storage.frozen import Frozen, is_frozen
from fn_parallel.storage.hub import read_json

FORMAT = 1
MANIFEST = "checkpoint.json"
FILE_BYTES = 2**30

Content = bytes | dict[str, Tensor]  # of a file; tensors go as safetensors
Parts = dict[str, Sharded]
Shard = tuple[dict[str, Layout], Callable[[], list[Tensor]]]  # the latter gives the parts, once


class Manifest(msgspec.Struct):
    format: int
    values: dict[str, Any]
    shapes: dict[str, list[int]]
    sha256: dict[str, str]
    checksum: str  # of the fields above

    def digest(self) -> str:
        text = json.dumps([self.format, self.values, self.shapes, self.sha256], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()


class Saving:
    """A save under way. All ranks must call its methods together, and `wait` in the end.

    Its thread only writes files. Ranks talk within these methods, so never in the midst of a step.
    """

    def __init__(self, stages: Iterator[Future[Any]], mesh: Mesh) -> None:
        self._stages, self._mesh, self._work = stages, mesh, next(stages, None)

    def done(self) -> bool:
        """Move the save along, without waiting for the disk. True once the folder is there."""
        while self._work and all(self._mesh.exchange(self._work.done())):
            self._work = next(self._stages, None)
        return self._work is None

    def wait(self) -> None:
        while self._work:
            self._work = next(self._stages, None)


def save(
    tree: Tree,
    folder: str | Path,
    files: Mapping[str, Content] | None = None,
    *,
    background: bool = False,
) -> Saving:
    """Write a tree of `Sharded` leaves, tensors and JSON values. All ranks must call it.

    The folder appears whole or not at all, and never replaces one. Each part is written once.
    `files` are further contents, by relative name. With `background`, it returns as soon as the
    tree may be overwritten, and the result's `done` or `wait` finishes the save.

    >>> saving = fp.save({"params": params, "step": 7}, folder / "step-7", background=True)
    >>> saving.wait()
    """
    return save_again(tree, Path(folder), files or {}, background, None)


def save_again(
    tree: Tree,
    folder: Path,
    files: Mapping[str, Content],
    background: bool,
    frozen: "Frozen | None",
) -> Saving:
    """`save`, where the tree's frozen leaves may be known to be as they were the last time."""
    named = leaves(tree)
    mesh, tensors = _tensors(named)
    values = {path: value for path, value in named.items() if path not in tensors}
    with mesh.agree():
        for path, value in values.items():
            if not isinstance(value, bool | int | float | str | None):
                raise InputError(f'"{path}" is a {type(value)}: save a tensor, number or string.')
    shapes = {path: list(leaf.layout.shape) for path, leaf in tensors.items()}
    for device in {mesh.device, *(leaf.local.device for leaf in tensors.values())}:
        host.settle(device)  # it may still be writing a leaf that lives on the host
    own = [
        _shard(parts, background) for parts in _in_files(_changing(tensors) if frozen else tensors)
    ]
    still = {path: x for path, x in tensors.items() if is_frozen(x)} if frozen else {}
    manifest = Manifest(FORMAT, values, shapes, {}, "")
    stages = _stages(
        own,
        manifest,
        dict(files),
        folder,
        mesh,
        partial((frozen or Frozen()).place, _in_files(still)),
    )
    saving = Saving(stages, mesh)
    if not background:
        saving.wait()
    return saving


def reserve(tree: Tree) -> None:
    """Pin a snapshot's memory now, so that no save has to."""
    parts = (
        x.local for file in _in_files(_changing(_tensors(leaves(tree))[1])) for x in file.values()
    )
    [host.room_for(x) for x in parts if x.is_cuda]


def _changing(tensors: Parts) -> Parts:
    return {path: x for path, x in tensors.items() if not is_frozen(x)}


def _in_files(tensors: Parts) -> list[Parts]:
    """The parts that this rank writes, by file."""
    files: dict[int, Parts] = {}
    size = 0
    for path, leaf in tensors.items():
        if leaf.layout.first and leaf.local.numel():
            files.setdefault(size // FILE_BYTES, {})[path] = leaf
            size += leaf.local.nbytes
    return list(files.values())


def _shard(parts: Parts, background: bool) -> Shard:
    """Unless training goes on meanwhile, the host needs room for only one file at a time."""
    layouts, tensors = {p: x.layout for p, x in parts.items()}, [x.local for x in parts.values()]
    if background:
        return layouts, host.snapshot(tensors)
    return layouts, lambda: [x.detach().to("cpu", copy=True).contiguous() for x in tensors]


def _stages(
    own: list[Shard],
    manifest: Manifest,
    files: dict[str, Content],
    folder: Path,
    mesh: Mesh,
    frozen: Callable[[Path, Path, int], Callable[[], dict[str, str]]],
) -> Iterator[Future[Any]]:
    """A save, which pauses whenever its thread has work."""

    def write_shards() -> dict[str, str]:
        digests = linked()
        for number, (layouts, copies) in enumerate(own, 1):
            file = draft / f"shard-{mesh.rank + 1:05}-{number:05}.safetensors"
            shards.write(layouts, copies(), file)
            digests[file.name] = digest_of(file)
        return digests

    def commit() -> None:
        if mesh.rank == 0:
            refresh(draft)
            for name, content in files.items():
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                if isinstance(content, dict):
                    hub.write_tensors(content, draft / name)
                else:
                    (draft / name).write_bytes(content)
                manifest.sha256[name] = digest_of(draft / name)
            manifest.checksum = manifest.digest()
            (draft / MANIFEST).write_text(json.dumps(msgspec.structs.asdict(manifest), indent=1))
            publish(draft, folder)

    with drafting(folder, mesh) as draft, ThreadPoolExecutor(1) as thread:
        with writing(folder, mesh):
            linked = frozen(draft, folder, mesh.rank)
        yield (written := thread.submit(write_shards))
        with writing(folder, mesh):
            digests = written.result()
        for some in mesh.exchange(digests):
            manifest.sha256 |= some
        yield (committed := thread.submit(commit))
        with writing(folder, mesh):
            committed.result()
    refresh(folder)


def load(like: Tree, folder: str | Path) -> Tree:
    """The saved leaves at the paths of `like`, with its layouts, dtypes and devices.

    All ranks must call it. The mesh need not be the one that saved `folder`.

    >>> _ = fp.save({"params": params, "step": 7}, folder / "saved")
    >>> fp.load({"params": params, "step": 0}, folder / "saved")["step"]
    7
    """

    def blank(x: Any) -> Any:
        return Sharded(x.local.new_empty(x.local.shape), x.layout) if isinstance(x, Sharded) else x

    return opened(Path(folder), mesh_of(leaves(like))).restore(map_leaves(blank, like))


def opened(folder: Path, mesh: Mesh) -> "Reader":
    refresh(folder)
    with mesh.agree():
        reader = Reader(folder, mesh)
    mesh.same({"the checkpoint's checksum": reader.manifest.checksum}, "Give all the same files.")
    return reader


def first_sound(folders: list[Path], mesh: Mesh) -> tuple["Reader", list[str]]:
    """The first of some checkpoints that is not damaged, and what is wrong with those before it."""
    damage: list[str] = []
    for folder in folders[:-1]:
        try:
            return opened(folder, mesh), damage
        except InputError as error:
            if str(error).endswith(UPGRADE):
                raise
            damage.append(str(error))
    return opened(folders[-1], mesh), damage


def is_one(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def of_run(out: Path) -> dict[int, Path]:
    """A run's checkpoints by step, oldest first."""
    refresh(out / "checkpoints")
    found = {folder.name[5:]: folder for folder in (out / "checkpoints").glob("step-*")}
    ours = {step: x for step, x in found.items() if is_one(x) or any(x.glob("shard-*.safetensors"))}
    return dict(sorted((int(step), folder) for step, folder in ours.items() if step.isdecimal()))


def newest(folders: list[Path], mesh: Mesh, way_on: Callable[[Path], str]) -> "Reader":
    """Open the first of some checkpoints. If it is damaged, say how to ask for a sound one."""
    reader, damage = first_sound(folders, mesh)
    if damage:
        raise InputError(f"{damage[0]} The newest that is sound is {way_on(reader.folder)}")
    return reader


def remove(folder: Path) -> None:
    """Delete a checkpoint's own files. Any that someone else put there stay where they are."""
    with suppress(InputError, OSError):  # what cannot be told apart is left
        own = [folder / name for name in read_json(folder / MANIFEST).get("sha256", ())]
        found = {path for path in folder.rglob("*") if not path.is_dir() or path.is_symlink()}
        own += [path for path in found if path.name.startswith(("._", ".DS_Store"))]  # macOS's
        if folder.is_symlink():
            return
        if found <= {*own, folder / MANIFEST}:  # it loses its name first, so is never seen torn
            shutil.rmtree(folder.rename(hidden(folder)))
            return
        for file in [*found.intersection(own), folder / MANIFEST]:
            file.unlink()
        (folder / "model").rmdir()


class Reader:
    """An open checkpoint. The ranks of the mesh share the work of checking its files."""

    def __init__(self, folder: Path, mesh: Mesh) -> None:
        self.folder, self.mesh, manifest = folder, mesh, read_json(folder / MANIFEST)
        if manifest.get("format", FORMAT) != FORMAT:
            raise InputError(
                f"{folder} has checkpoint format {manifest['format']}, and this release "
                f"reads format {FORMAT}. {UPGRADE}"
            )
        damaged = InputError("damaged: its checksum is not the one that was saved.")
        with blame(folder / MANIFEST):
            self.manifest = convert(manifest, Manifest)
            if self.manifest.checksum != self.manifest.digest():
                raise damaged
        for i, (name, digest) in enumerate(self.manifest.sha256.items()):
            if i % mesh.size == mesh.rank or not (
                shards.is_one(name) or name.endswith(hub.CARRIED)
            ):
                with blame(folder / name):
                    if digest_of(folder / name) != digest:
                        raise damaged

    @cached_property
    def index(self) -> shards.Index:
        """Where each tensor's parts are. Made late, when the files are known to be sound."""
        files = [self.folder / name for name in self.manifest.sha256 if shards.is_one(name)]
        return shards.Index(files, self.manifest.shapes, self.mesh)

    def dtype(self, path: str) -> torch.dtype:
        return self.index.dtype(path)

    def dtypes(self, prefix: str) -> dict[str, torch.dtype]:
        """Of the tensors under a path, by the rest of theirs. All ranks must call it."""
        paths, index = (
            [path for path in self.manifest.shapes if path.startswith(prefix)],
            self.index,
        )
        mine = {path: index.dtype(path) for path in paths[self.mesh.rank :: self.mesh.size]}
        found = self.mesh.exchange(
            {path: str(x).removeprefix("torch.") for path, x in mine.items()}
        )
        return {
            p.removeprefix(prefix): getattr(torch, x) for some in found for p, x in some.items()
        }

    def misfit(self, tree: Tree) -> str | None:
        """The first way in which the tree and the checkpoint do not have just the same leaves."""
        tensors = _tensors(named := leaves(tree))[1]
        wanted = dict.fromkeys(named, "a value") | {
            path: f"of shape {list(leaf.layout.shape)}" for path, leaf in tensors.items()
        }
        saved = dict.fromkeys(self.manifest.values, "a value") | {
            path: f"of shape {shape}" for path, shape in self.manifest.shapes.items()
        }
        for path in saved | wanted:
            if (now := wanted.get(path, "absent")) != (was := saved.get(path, "absent")):
                return f'"{path}" is {now} but was {was}'
        return None

    def restore(self, tree: Tree) -> Tree:
        """The tree as it was saved, over its `Sharded` leaves' memory. All ranks must call it."""
        new, _ = {}, self.index  # which the ranks make together
        with self.mesh.agree():
            for path, leaf in leaves(tree).items():
                if isinstance(leaf, Sharded):
                    self.fill(path, leaf)
                elif isinstance(leaf, Tensor):
                    new[path] = leaf.new_empty(leaf.shape)
                    self.fill(path, as_sharded(new[path], self.mesh))
                elif path in self.manifest.values:
                    new[path] = self.manifest.values[path]
                else:
                    raise InputError(f'{self.folder} has no value "{path}".')
        return with_leaves(tree, new)

    def fill(self, path: str, leaf: Sharded) -> None:
        saved = self.manifest.shapes.get(path)
        if saved != list(leaf.layout.shape):
            found = "no such tensor" if saved is None else f"shape {saved}"
            raise InputError(f'{self.folder}: "{path}" needs {leaf.layout.shape}, found {found}.')
        with blame(self.folder):
            self.index.read(path, [cut.start for cut in leaf.layout.box], leaf.local)


def _tensors(named: Mapping[str, Any]) -> tuple[Mesh, Parts]:
    mesh = mesh_of(named)
    return mesh, {
        p: as_sharded(x, mesh) for p, x in named.items() if isinstance(x, Sharded | Tensor)
    }
