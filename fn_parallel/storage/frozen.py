"""The shards of frozen leaves, which a run writes once and links into each later checkpoint."""

import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fn_parallel.core.layout import Sharded
from fn_parallel.storage import shards
from fn_parallel.storage.copies import digest_of
from fn_parallel.storage.durable import sync


def is_frozen(leaf: Sharded) -> bool:
    return not (leaf.layout.trainable or leaf.layout.buffer)


class _Written(NamedTuple):
    file: Path
    digest: str
    stamp: tuple[int, int]


class Frozen:
    """Where this rank's were last saved."""

    def __init__(self) -> None:
        self.written: dict[str, _Written] = {}

    def place(
        self, files: Sequence[dict[str, Sharded]], draft: Path, folder: Path, rank: int
    ) -> Callable[[], dict[str, str]]:
        """Write now any that is not as it was left. The result links the others, in any thread."""
        names = [f"shard-{rank + 1:05}-frozen-{i + 1:05}.safetensors" for i in range(len(files))]
        for name, parts in zip(names, files, strict=True):
            if not self._is_intact(name):
                tensors = [
                    x.local.detach().to("cpu", copy=True).contiguous() for x in parts.values()
                ]
                shards.write({path: x.layout for path, x in parts.items()}, tensors, draft / name)
                self.written.pop(name, None)

        def link() -> dict[str, str]:
            for name in names:
                if before := self.written.get(name):
                    _link(before.file, draft / name)
                digest = before.digest if before else digest_of(draft / name)
                self.written[name] = _Written(folder / name, digest, _stamp(draft / name))
            return {name: self.written[name].digest for name in names}

        return link

    def _is_intact(self, name: str) -> bool:
        with suppress(KeyError, OSError):
            return _stamp(self.written[name].file) == self.written[name].stamp
        return False


def _stamp(file: Path) -> tuple[int, int]:
    return (found := file.stat()).st_size, found.st_mtime_ns


def _link(old: Path, new: Path) -> None:
    try:
        os.link(old, new)
    except OSError:  # as on most mounts of an object store
        shutil.copyfile(old, new)
        sync(new)
