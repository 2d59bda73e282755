"""The backward pass of `weight * silu(gate) * up`, over rows sorted by expert."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fn_parallel.ops.kernels import rows
from fn_parallel.ops.kernels.tiles import launch

ROWS, COLUMNS = tl.constexpr(4), tl.constexpr(256)


@triton.jit
def _backward(
    hidden: tl.tensor,
    gates: tl.tensor,
    ups: tl.tensor,
    weights: tl.tensor,
    dgates: tl.tensor,
    dups: tl.tensor,
    dweights: tl.tensor,
    owners: tl.tensor,
    pairs: tl.tensor,
    F: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    pair = tl.load(pairs + row)
    if tl.load(owners + tl.program_id(0) // (TILE // ROWS)) < 0:
        return
    weight = tl.load(weights + pair, pair >= 0, 0.0)[:, None]
    dweight = tl.zeros([ROWS, COLUMNS], tl.float32)
    for left in range(0, F, COLUMNS):
        f = left + tl.arange(0, COLUMNS)[None, :]
        at = row[:, None] * F + f
        dhidden = tl.load(hidden + at, f < F, 0.0).to(tl.float32)
        gate = tl.load(gates + at, f < F, 0.0).to(tl.float32)
        up = tl.load(ups + at, f < F, 0.0).to(tl.float32)
        sigmoid = tl.sigmoid(gate)
        silu = gate * sigmoid
        dweight += dhidden * silu * up
        tl.store(hidden + at, weight * silu * up, f < F)
        tl.store(dgates + at, dhidden * weight * up * (sigmoid + silu * (1 - sigmoid)), f < F)
        tl.store(dups + at, dhidden * weight * silu, f < F)
    tl.store(dweights + pair, tl.sum(dweight, 1), pair >= 0)


def backward(
    dhidden_RF: Tensor, gate_up_2RF: Tensor, weights_TK: Tensor, layout: rows.Layout
) -> tuple[Tensor, Tensor, Tensor]:
    """The forward result again, written over `dhidden_RF`, and the two inputs' gradients."""
    R, F = dhidden_RF.shape
    dgate_up_2RF, dweights_TK = torch.empty_like(gate_up_2RF), torch.zeros_like(weights_TK)
    launch(_backward, R // ROWS.value)(
        dhidden_RF,
        *gate_up_2RF,
        weights_TK,
        *dgate_up_2RF,
        dweights_TK,
        layout.owners,
        layout.pairs_R,
        F,
        rows.TILE,
    )
    return dhidden_RF, dgate_up_2RF, dweights_TK
