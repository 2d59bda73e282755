import fcntl
import os

import pytest
import torch

from tests import interpreter  # noqa: F401  (before anything imports triton)
from tests.oracle import Reference
from tests.pool import Pool


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Each worker's share begins with a test for which the others would wait at the end.

    The tests that need half the card come before it in the last share. Later there may be no room,
    since every worker's ranks keep their meshes and their cached memory.
    """
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
    longest = [item for item in items if item.get_closest_marker("longest")][:workers]
    largest = [item for item in items if "half_the_card" in item.fixturenames]
    places = [i * len(items) // workers for i in range(workers)]
    items[:] = [item for item in items if item not in longest + largest]
    for place, item in zip(places, longest, strict=False):
        items.insert(place, item)
    items[places[-1] : places[-1]] = largest


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FN_PARALLEL_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def half_the_card(tmp_path_factory):
    """For a test that needs tens of GiB: the workers take turns, and give the memory back."""
    with open(tmp_path_factory.getbasetemp().parent / "card.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        torch.cuda.empty_cache()


@pytest.fixture(scope="session")
def ranks():
    """`ranks(spec, job, *args)` runs `job(spec, mesh, *args)` on real ranks, giving a list."""
    pool = Pool()
    yield pool.run
    pool.close()


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    """`reference(family, **config)` is a tiny random transformers model, saved to a folder."""
    made = {}

    def make(family, **config):
        key = repr((family, config))
        if key not in made:
            made[key] = Reference.random(family, tmp_path_factory.mktemp(family), **config)
        return made[key]

    return make
