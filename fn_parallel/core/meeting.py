"""How ranks find each other in a store that may hold the keys of earlier launches.

Under `torchrun --max-restarts` the store outlives the ranks, and each machine counts its restarts
by itself. So the first rank invents a name for the meeting, and the others follow the latest name
until the first answers them personally.
"""

import json
import os
import secrets
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from fn_parallel import _torch
from fn_parallel.core.errors import Failure

# Without torchrun, rank 0 serves the store. Were it to close with a mesh, a rank that opens the
# next one could reach it just before it went. So each stays until the process ends.
_STORES: dict[tuple[str | None, ...], tuple[dist.Store, int, int]] = {}


def join(timeout: timedelta) -> tuple[dist.Store, int, int]:
    """The launcher's store, this rank, and the number of ranks."""
    if dist.is_initialized():
        return _torch.default_store(), dist.get_rank(), dist.get_world_size()
    if "WORLD_SIZE" in os.environ:
        launch = tuple(map(os.environ.get, ("MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE")))
        if launch not in _STORES:
            _STORES[launch] = next(dist.rendezvous("env://", timeout=timeout))
        _STORES[launch][0].set_timeout(timeout)
        return _STORES[launch]
    return dist.HashStore(), 0, 1


def meet(
    store: dist.Store, me: int, ranks: Sequence[int], text: str, patience: timedelta
) -> tuple[dist.Store, dict[str, int]]:
    """A store for these ranks alone, and each text that any gave, with the first that gave it."""
    latest, mine = f"fn_parallel/{hash(tuple(ranks))}", secrets.token_hex(8)
    if me == ranks[0]:
        store.set(latest, name := f"fn_parallel/{mine}")
        keys = {rank: f"{name}/here/{rank}" for rank in ranks[1:]}
        if keys and not any(store.check(list(keys.values())) for _ in _tries(patience)):
            missing = [str(rank) for rank, key in keys.items() if not store.check([key])]
            raise _absent(", ".join(missing), patience)
        others: list[Any] = [*map(json.loads, store.multi_get([*keys.values()]) if keys else ())]
        texts = {text: me}
        for rank, (_, theirs) in zip(keys, others, strict=True):
            texts.setdefault(theirs, rank)
        for token, _ in others:
            store.set(f"{name}/answer/{token}", json.dumps(texts))
        return dist.PrefixStore(name, store), texts
    name = ""
    for _ in _tries(2 * patience):  # so that the first, which knows who is missing, speaks first
        # Read before the answer is looked for, or the next meeting's name could come between.
        now = store.get(latest).decode() if store.check([latest]) else name
        if name and store.check([answer := f"{name}/answer/{mine}"]):
            return dist.PrefixStore(name, store), json.loads(store.get(answer))
        if now != name:
            store.set(f"{(name := now)}/here/{me}", json.dumps([mine, text]))
    raise _absent(str(ranks[0]), 2 * patience)


def _tries(patience: timedelta) -> Iterator[None]:
    start = time.monotonic()
    while (waited := time.monotonic() - start) < patience.total_seconds():
        yield
        time.sleep(min(1.0, 0.001 + waited / 20))


def _absent(ranks: str, patience: timedelta) -> Failure:
    return Failure(f"rank {ranks} did not join the others in {patience.total_seconds():g} s.")
