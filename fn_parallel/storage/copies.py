"""Whether the ranks, which may each see a disk of their own, read the same files."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from fn_parallel.core.errors import InputError
from fn_parallel.core.mesh import Mesh
from fn_parallel.core.settings import blame

ADVICE = "Give every machine the same model."


def check_same(files: Sequence[Path], mesh: Mesh) -> None:
    """Files that all ranks share are not read. Those that share a copy share its reading."""
    mesh.same({"the list of weight files": [file.name for file in files]}, ADVICE)
    stats = [file.stat() for file in files]
    copies = mesh.exchange([[x.st_ino, x.st_size, x.st_mtime_ns] for x in stats])
    if all(copy == copies[0] for copy in copies):
        return
    peers = [rank for rank, copy in enumerate(copies) if copy == copies[mesh.rank]]
    digests = {}
    with mesh.agree():
        for file in files[peers.index(mesh.rank) :: len(peers)]:
            with blame(file):
                digests[file.name] = digest_of(file)
    first: dict[str, tuple[int, str]] = {}
    for rank, theirs in enumerate(mesh.exchange(digests)):
        for name, digest in theirs.items():
            other, expected = first.setdefault(name, (rank, digest))
            if digest != expected:
                raise InputError(f"{name} differs between ranks {other} and {rank}. {ADVICE}")


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
