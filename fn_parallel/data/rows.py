"""Token ids as the batch of a language model."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fn_parallel.core import fast, numbers, recording
from fn_parallel.core.batch import IGNORE, Batch
from fn_parallel.core.errors import InputError
from fn_parallel.core.mesh import Mesh
from fn_parallel.core.sequence import Sequence
from fn_parallel.core.spec import Spec


def batch(
    input_ids: Tensor,
    spec: Spec,
    mesh: Mesh,
    labels: Tensor | None = None,
    positions: Tensor | None = None,
    real: Tensor | None = None,
    *,
    arrays: Mapping[str, Tensor] | None = None,
    group: int = 1,
) -> Batch:
    """A step's rows for a language model. Every rank passes all of them, as [rows, positions].

    `labels` line up with the ids and are shifted here, as in transformers; -100 is no target. A
    position of 0 starts a document. `real` is False at padding, which must end its row. The batch
    has the arrays "tokens", "targets", "positions" and "real", and any `arrays` of your own, with
    rows first. Each `group` of rows in turn stays on one rank, and in one micro-batch.

    >>> fp.data.batch(torch.tensor([[5, 6, 7]] * 2), spec, mesh)["targets"]
    tensor([[   6,    7, -100]])
    """
    if (ids := torch.as_tensor(input_ids)).is_floating_point():
        raise InputError(f"input_ids must be integers, not {ids.dtype}.")
    device = ids.device if recording.current() else torch.device("cpu")
    ids = ids.to(device, torch.int64)
    if ids.ndim != 2 or any(
        x is not None and x.shape != ids.shape for x in (labels, positions, real)
    ):
        raise InputError("input_ids must be [rows, positions], and the other arrays of its shape.")
    labels = ids if labels is None else labels.to(ids)
    real = torch.ones_like(ids, dtype=torch.bool) if real is None else real.to(device, torch.bool)
    gaps = (real[:, 1:] & ~real[:, :-1]).any()
    recording.refuse(gaps, "padding must come at the end of its row: pad on the right.")
    if positions is None:
        positions = torch.arange(ids.shape[1], device=device).expand_as(ids)
    positions = positions.to(ids).contiguous()
    following = labels.masked_fill((positions == 0) | ~real, IGNORE)[:, 1:]
    targets = F.pad(following, (0, 1), value=IGNORE)
    usual = {"tokens": ids, "targets": targets, "positions": positions, "real": real}
    for name in usual.keys() & (arrays or {}).keys():
        raise InputError(f'a batch has its own "{name}". Give your array another name.')
    return Batch(
        usual | {name: torch.as_tensor(x).to(device) for name, x in (arrays or {}).items()},
        spec.row_axes(mesh),
        targets=_count(targets != IGNORE),
        real_tokens=_count(real),
        sequence=spec._sequence(mesh),
        group=group,
    )


def sequence_of(batch: Batch) -> Sequence:
    return batch.sequence or Sequence.whole(batch.axes.mesh)


def local_tokens(batch: Batch, name: str, fill: int) -> Tensor:
    """[T]: an array at this rank's tokens, with `fill` where a row was padded to split it."""
    x_BS = sequence_of(batch).local_positions(batch.host(name), fill)
    return recording.to_device(x_BS, batch.axes.mesh.device).flatten()


def _count(mask: Tensor) -> int | Tensor:
    """Under a transform it stays a tensor, since `vmap`'s examples may differ."""
    return mask.sum() if fast.transformed() else numbers.read(mask.sum())


def check_ids(arrays: Mapping[str, Tensor], vocab: int) -> None:
    """Of all ranks' rows, so that all refuse together. Under `jit` the step runs first."""

    def judge(*extremes: np.ndarray) -> None:
        for bad in (x for each in extremes for x in each.flat if not 0 <= x < vocab):
            raise InputError(f"token id {bad} is outside the vocabulary of {vocab}.")

    for name in ("tokens", "targets"):
        if (ids := arrays.get(name)) is not None and ids.numel():
            ids = ids.long()
            ids = ids.masked_fill(ids == IGNORE, 0) if name == "targets" else ids
            recording.check(judge, ids.amax(), ids.amin())


def check_positions(positions_BS: Tensor, most: int, kind: str) -> None:
    def judge(last: np.ndarray) -> None:
        if last.max() >= most:
            raise InputError(
                f"the model has {most} {kind}, too few for {last.max() + 1} tokens. "
                "Use shorter rows."
            )

    if positions_BS.numel():
        recording.check(judge, positions_BS.amax())


def safe_ids(arrays: Mapping[str, Tensor], vocab: int) -> dict[str, Tensor]:
    """The tokens and targets, with 0 for each id that `check_ids` refuses."""
    found = {}
    for name in (name for name in ("tokens", "targets") if name in arrays):
        ids = arrays[name].long()  # a narrow type may not hold `vocab`
        good = ((ids >= 0) & (ids < vocab)) | ((ids == IGNORE) & (name == "targets"))
        found[name] = ids.where(good, 0).to(arrays[name].dtype)
    return found


def counts(batch: Batch, like: Tensor) -> tuple[Tensor, Tensor]:
    """The step's targets and its real tokens, as scalars `like` another, for a balance loss."""
    needed = "balancing and mtp need a step with targets, from `fp.data.batch`."
    if batch.targets is None or batch.real_tokens is None:
        raise InputError(needed)
    recording.refuse(batch.targets == 0, needed)
    scalar = partial(numbers.scalar, dtype=like.dtype, device=like.device)
    return scalar(batch.targets), scalar(batch.real_tokens)
