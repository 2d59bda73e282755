"""What must hold of a state exactly, whatever the rounding. Each check gives faults by name."""

import hashlib
import shutil
import uuid
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

import fn_parallel as fp
from fn_parallel import InputError
from fn_parallel.core.layout import as_sharded
from fn_parallel.data import cache
from fn_parallel.storage import checkpoint
from fn_parallel.train.job import Outcome

Faults = dict[str, str]


def recipe(state: fp.State, outcome: Outcome, mesh: fp.Mesh) -> dict[str, list[str]]:
    """Each tensor's type and device, as all the ranks that hold it have them."""
    trees = {"masters": state.params, "gradients": outcome.grads, "moments": state.opt_state}
    own = {}
    for kind, tree in trees.items():
        for path, leaf in fp.leaves(tree).items():
            x = leaf.local if isinstance(leaf, fp.Sharded) else leaf
            if isinstance(x, Tensor) and x.ndim and x.numel():
                own[f"{kind} {path}"] = _kind(x.dtype, x.device)
                if kind == "masters":
                    own[f"weights {path}"] = _kind(leaf.layout.dtype, mesh.device)
    ranks = mesh.exchange(own)
    names = dict.fromkeys(name for kinds in ranks for name in kinds)
    return {name: sorted({kinds[name] for kinds in ranks if name in kinds}) for name in names}


def _kind(dtype: torch.dtype, device: torch.device) -> str:
    return f"{str(dtype).removeprefix('torch.')}@{device.type}"


def ties(params: Any) -> Faults:
    """A tied weight is one leaf, so no two may share memory."""
    named = {path: leaf.local for path, leaf in fp.leaves(params).items()}
    spans = sorted((x.data_ptr(), x.nbytes, path) for path, x in named.items() if x.numel())
    return {
        f"ties {first}": f"{first} and {second} share memory. A tied weight must be one leaf"
        for (start, size, first), (other, _, second) in pairwise(spans)
        if other < start + size
    }


def replicas(state: fp.State, outcome: Outcome, mesh: fp.Mesh) -> Faults:
    """Ranks that hold the same part have the same bits. All have the loss and the norm."""
    own = bits({"loss": outcome.loss, "norm": outcome.norm} | state._asdict(), mesh)
    first: dict[tuple[str, str], tuple[int, str]] = {}
    faults: Faults = {}
    for rank, theirs in enumerate(mesh.exchange(own)):
        for path, (box, digest) in theirs.items():
            holder, expected = first.setdefault((path, box), (rank, digest))
            if digest != expected:
                message = f"{path} differs between ranks {holder} and {rank}, its replicas"
                faults.setdefault(f"replicas {path}", message)
    return faults


def resume(held: list[fp.State], blank: Callable[[], fp.State], mesh: fp.Mesh) -> Faults:
    """Save the one state in a list and let go of it, then load it into the list again."""
    folder = cache.root() / mesh.exchange(f"resume-{uuid.uuid4().hex}")[0]
    before = bits(held[0], mesh)
    try:
        fp.save(held[0], folder)
        held.clear()
        held.append(checkpoint.opened(folder, mesh).restore(blank()))
    except InputError as error:
        shared = " Set FN_PARALLEL_CACHE to a folder that all ranks share." * (mesh.size > 1)
        raise InputError(f"the state cannot be saved and loaded: {error}{shared}") from None
    finally:
        if mesh.rank == 0:
            shutil.rmtree(folder, ignore_errors=True)
    after = bits(held[0], mesh)
    changed = [path for path in before | after if before.get(path) != after.get(path)]
    return {f"resume {path}": f"{path} changes in a save and a load" for path in changed}


def bits(tree: Any, mesh: fp.Mesh) -> dict[str, tuple[str, str]]:
    """Which part of each leaf is here, and a digest of it."""
    found = {}
    for path, value in fp.leaves(tree).items():
        if isinstance(value, fp.Sharded | Tensor):
            leaf = as_sharded(value, mesh)
            raw = leaf.local.detach().cpu().flatten().contiguous().view(torch.uint8).numpy()
            found[path] = str(leaf.layout.box), hashlib.sha256(raw.data).hexdigest()
        else:
            found[path] = "", repr(value)
    return found
