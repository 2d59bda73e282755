"""`train` as a function."""

import os
import pickle
from collections.abc import Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch

from fn_parallel import InputError, Mesh, Spec
from fn_parallel.core.errors import Failure
from fn_parallel.launch.ranks import launch
from fn_parallel.train import own_model, run_file, stop
from fn_parallel.train.loop import OnStep
from fn_parallel.train.start import train

EVERYWHERE = Spec(mesh={"dp": "auto"}, batch=["dp"])
vars(EVERYWHERE)["source"] = "the default spec"


def run(
    run: str | Path | Mapping[str, Any],
    spec: Spec | str | Path | Mapping[str, Any] | None = None,
    on_step: OnStep | None = None,
) -> None:
    """What `fn-parallel train` does, for a run file or a mapping of its keys.

    `on_step(state, metrics)` is called on every rank, and may read the state but not keep it. Under
    torchrun, or with one rank, the run is in this process. Otherwise it starts the spec's ranks,
    each with a copy of `on_step`, and needs the script's `if __name__ == "__main__":`.
    """
    if isinstance(run, Mapping):
        keys = run_file.read(None, [], msgspec.to_builtins(dict(run), enc_hook=_plain))
    else:
        keys = run_file.read(Path(run), [])
    if isinstance(spec, str | Path):
        spec = Spec.load(spec)
    spec = Spec.from_dict(spec) if isinstance(spec, Mapping) else spec or EVERYWHERE
    require_for(keys)
    own_model.forget_helpers()
    work = partial(train, keys, spec, on_step=on_step)
    if "WORLD_SIZE" in os.environ or spec.ranks_in(torch.cuda.device_count()) == 1:
        with Mesh.open(spec.mesh) as mesh:
            return work(mesh)
    try:
        status = launch(work, spec, stop.seconds(keys.timeout, "timeout"))
    except (pickle.PicklingError, AttributeError) as error:  # of a lambda or a local function
        raise InputError(
            f"on_step cannot be copied to the ranks ({error}). Define it at the top level of a "
            "module, or use torchrun."
        ) from None
    if status:
        raise (InputError if status == 2 else Failure)("the run has ended with the error above.")


def _plain(value: Any) -> Any:
    """What a script may give for a number, a list or a path."""
    if isinstance(value, np.generic | np.ndarray | torch.Tensor):
        return value.tolist()
    if not isinstance(value, range | os.PathLike):
        raise InputError(f"a run's keys cannot hold a {type(value).__name__}.")
    return list(value) if isinstance(value, range) else os.fspath(value)


def require_for(run: run_file.Run) -> None:
    for package in ["tensorboard"] * run.tensorboard + [*run.trackers]:
        require(package, package)


def require(package: str, extra: str) -> None:
    if find_spec(package) is None:
        raise InputError(f"{package} is not installed: pip install 'fn-parallel[{extra}]'")
