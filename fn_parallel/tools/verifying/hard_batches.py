"""The rows that `verify` runs on, and the hard ones that it makes from them."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

import fn_parallel as fp
from fn_parallel import InputError
from fn_parallel.core.batch import IGNORE

Arrays = Mapping[str, Tensor]


def batch_of(arrays: Arrays, spec: fp.Spec, mesh: fp.Mesh) -> fp.Batch:
    """With "input_ids", the arguments of `fp.data.batch`; else any arrays with rows first."""
    if "input_ids" in arrays:
        return fp.data.batch(spec=spec, mesh=mesh, **dict[str, Any](arrays))
    return fp.Batch(dict(arrays), spec.row_axes(mesh))


def with_hard_ones(batches: Sequence[Tensor | Arrays], micro_batches: int) -> list[Arrays]:
    """Then come cold experts, uneven targets, and a micro-batch or half the rows with none."""
    steps = [{"input_ids": x} if isinstance(x, Tensor) else x for x in batches]
    if not steps:
        raise InputError("verify needs at least one batch.")
    if "input_ids" not in steps[0]:
        return steps
    ids = steps[0]["input_ids"].long()
    rows, length = ids.shape
    row, column = torch.arange(rows)[:, None], torch.arange(length)
    # Rows that repeat one token all choose the same few experts. The first warms others, once.
    cold = torch.where((row == 0) & (column < 3), ids, ids[-1, 0])
    uneven = ids.masked_fill(column > 1 + row * length // rows, IGNORE)
    none = ids.masked_fill(row < min(rows - 1, -(-rows // max(2, micro_batches))), IGNORE)
    hard = [{"input_ids": ids, "labels": labels} for labels in (uneven, none)]
    return [*steps, {"input_ids": cold}, *hard]
