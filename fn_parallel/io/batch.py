"""Token ids as the batch of a language model."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from fn_parallel.core import fast
from fn_parallel.core.batch import IGNORE, Batch
from fn_parallel.core.errors import InputError
from fn_parallel.core.mesh import Mesh
from fn_parallel.core.spec import Spec


def batch(
    input_ids: Tensor,
    spec: Spec,
    mesh: Mesh,
    labels: Tensor | None = None,
    positions: Tensor | None = None,
    real: Tensor | None = None,
) -> Batch:
    """A step's rows for a language model. Every rank passes all of them, as [rows, positions].

    `labels` line up with the ids and are shifted here, as in transformers; -100 is no target.
    A position of 0 starts a document. `real` is False at padding, which must end its row.
    The batch has the arrays "tokens", "targets", "positions" and "real".
    """
    if (ids := torch.as_tensor(input_ids)).is_floating_point():
        raise InputError(f"input_ids must be integers, not {ids.dtype}.")
    ids = ids.cpu().long()
    if ids.ndim != 2 or any(
        x is not None and x.shape != ids.shape for x in (labels, positions, real)
    ):
        raise InputError("input_ids must be [rows, positions], and the other arrays of its shape.")
    labels = ids if labels is None else labels.cpu().long()
    real = torch.ones_like(ids, dtype=torch.bool) if real is None else real.cpu().bool()
    if fast.peek(real[:, 1:] & ~real[:, :-1]).any():
        raise InputError("padding must come at the end of its row: pad on the right.")
    if positions is None:
        positions = torch.arange(ids.shape[1]).expand_as(ids)
    positions = positions.cpu().long().contiguous()
    following = labels.masked_fill((positions == 0) | ~real, IGNORE)[:, 1:]
    targets = F.pad(following, (0, 1), value=IGNORE)
    arrays = {"tokens": ids, "targets": targets, "positions": positions, "real": real}
    return Batch(
        arrays,
        spec.row_axes(mesh),
        targets=_count(targets != IGNORE),
        real_tokens=_count(real),
        sequence=spec._sequence(mesh),
    )


def _count(mask: Tensor) -> int | None:
    """Under `vmap`, it is not known unless all examples have the same."""
    counts = fast.peek(mask.sum())
    return int(counts.max()) if counts.min() == counts.max() else None


def check_ids(arrays: Mapping[str, Tensor], vocab: int) -> None:
    """Of all ranks' rows, so that all refuse together."""
    for name in ("tokens", "targets"):
        ids = fast.peek(arrays.get(name, torch.zeros(0)))
        bad = (ids >= vocab) | (ids < 0) & ((ids != IGNORE) | (name == "tokens"))
        if bad.any():
            raise InputError(f"token id {ids[bad][0]} is outside the vocabulary of {vocab}.")
