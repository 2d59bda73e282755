"""A student's divergence from a teacher, over a vocabulary that may be split.

Only a chunk of either's logits is held at a time. The backward pass makes them again.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from fn_parallel.core import fast
from fn_parallel.core.batch import IGNORE
from fn_parallel.core.collectives import all_gather, psum
from fn_parallel.core.layout import Sharded
from fn_parallel.core.mesh import Axes
from fn_parallel.ops.head import CPU_ROWS, capped, over_ranks, statistics
from fn_parallel.ops.weights import linear

CHUNK = 2**27  # logits at a time, of which several copies are held in float32


class Readout(NamedTuple):
    x_TD: Tensor
    head_VD: Sharded
    cap: float | None


@torch.compiler.disable
def divergence(
    student: Readout,
    teacher: Readout,
    targets_T: Tensor,
    token_axes: Axes,
    temperature: float,
    weight: float,
) -> Tensor:
    """[T]: `weight * T^2 * KL(teacher || student) + (1 - weight) * cross-entropy`, or 0 at -100."""
    axes = student.head_VD.axes("vocab")
    pool, wide = axes & token_axes, fast.accumulation_dtype(student.x_TD.dtype)

    def of_chunk(own_TD: Tensor, theirs_TD: Tensor, targets_T: Tensor) -> Tensor:
        own_TV = capped(linear(own_TD, student.head_VD), student.cap).to(wide)
        theirs_TV = capped(linear(theirs_TD, teacher.head_VD), teacher.cap).to(wide)
        columns_T = targets_T - student.head_VD.span("vocab").start

        def softened(logits_TV: Tensor) -> Tensor:
            lse_T, _ = over_ranks(statistics(logits_TV := logits_TV / temperature, columns_T), axes)
            return logits_TV - lse_T[:, None]

        soft_TV = softened(theirs_TV)
        found_T = (
            weight
            * temperature**2
            * psum((soft_TV.exp() * (soft_TV - softened(own_TV))).sum(1), axes)
        )
        if weight < 1:
            lse_T, picked_T = over_ranks(statistics(own_TV, columns_T), axes)
            found_T = found_T + (1 - weight) * (lse_T - picked_T)
        return torch.where(targets_T == IGNORE, 0, found_T)

    widest = -(-student.head_VD.layout.shape[0] // axes.size)
    rows = max(1, CHUNK // widest) if fast.on_gpu(targets_T) else CPU_ROWS
    given = (all_gather(x, pool).split(rows) for x in (student.x_TD, teacher.x_TD, targets_T))
    keeps = fast.transformed() or not torch.is_grad_enabled()
    with set_checkpoint_early_stop(False):  # or ranks could stop at different collectives
        found = [
            of_chunk(*x)
            if keeps
            else checkpoint(of_chunk, *x, use_reentrant=False, preserve_rng_state=False)
            for x in zip(*given, strict=True)
        ]
    return torch.cat(found).tensor_split(pool.size)[pool.index]
