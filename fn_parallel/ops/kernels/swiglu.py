"""The backward pass of `weight * silu(gate) * up` and its kin, over rows sorted by expert."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fn_parallel.ops.kernels import rows
from fn_parallel.ops.kernels.tiles import launch

ROWS, COLUMNS = tl.constexpr(4), tl.constexpr(256)


@triton.jit
def activated(gate: tl.tensor, up: tl.tensor, KIND: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The two factors of an activation, each followed by its derivative."""
    dup = tl.full(up.shape, 1.0, tl.float32)
    if KIND == "swiglu":
        sigmoid = tl.sigmoid(gate)
        dgate = sigmoid + gate * sigmoid * (1 - sigmoid)
    elif KIND == "geglu":  # (1 + tanh(z)) / 2 is sigmoid(2z)
        sigmoid = tl.sigmoid(1.5957691216 * gate * (1 + 0.044715 * gate * gate))
        slope = 1.5957691216 * (1 + 0.134145 * gate * gate)
        dgate = sigmoid + gate * sigmoid * (1 - sigmoid) * slope
    else:
        below, dup = gate <= 7, tl.where(tl.abs(up) <= 7, dup, 0.0)
        gate, up = (
            tl.clamp(gate, -float("inf"), 7, tl.PropagateNan.ALL),
            tl.clamp(up, -7, 7, tl.PropagateNan.ALL) + 1,
        )
        sigmoid = tl.sigmoid(1.702 * gate)
        dgate = tl.where(below, sigmoid + 1.702 * gate * sigmoid * (1 - sigmoid), 0.0)
    return gate * sigmoid, dgate, up, dup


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
    KIND: tl.constexpr,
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
        gate, dgate, up, dup = activated(gate, up, KIND)
        dweight += dhidden * gate * up
        tl.store(hidden + at, weight * gate * up, f < F)
        tl.store(dgates + at, dhidden * weight * up * dgate, f < F)
        tl.store(dups + at, dhidden * weight * gate * dup, f < F)
    tl.store(dweights + pair, tl.sum(dweight, 1), pair >= 0)


def backward(
    dhidden_RF: Tensor,
    gate_up_2RF: Tensor,
    weights_TK: Tensor,
    layout: rows.Layout,
    kind: str = "swiglu",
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
        kind,
    )
    return dhidden_RF, dgate_up_2RF, dweights_TK
