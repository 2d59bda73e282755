"""`experts`, with the factors of each matmul rounded to fp8. D and F are multiples of 16."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from fn_parallel.core.sums import Write, once_a_step
from fn_parallel.ops.kernels import casts, grouped, rows, swiglu_fp8
from fn_parallel.ops.kernels.experts import by_expert, saved_like
from fn_parallel.ops.kernels.tiles import Tiling, blocks, halves, launch, place, write

TILE, BAND = tl.constexpr(rows.TILE), tl.constexpr(8)
TILING = Tiling(width=128, depth=128, stages=3, warps=4)  # so that two programs share a processor


def forward(
    x_TD: Tensor,
    experts_TK: Tensor,
    weights_TK: Tensor,
    gate_EFD: Tensor,
    up_EFD: Tensor,
    down_EDF: Tensor,
    pairs: int,
    wanted: bool,
    bias_2EF: Tensor | None,
    kind: str,
    sinks: Sequence[Tensor | None],
) -> tuple[Tensor, list[Tensor]]:
    saved = saved_like(x_TD, experts_TK, gate_EFD, pairs)
    gate_up_2RF, layout = saved[0], rows.Layout(*saved[1:])
    rows.lay_out(experts_TK, layout)
    x, x_scales = _by_row(x_TD)
    (gate, gate_scales), (up, up_scales) = once_a_step(
        sinks, "first", lambda: (_by_row(gate_EFD), _by_row(up_EFD))
    )
    scales = x_scales, torch.stack([gate_scales, up_scales])
    hidden_RF = grouped.gate_and_up(
        x, weights_TK.contiguous(), gate, up, layout, gate_up_2RF, bias_2EF, kind, scales=scales
    )
    del gate, up
    if not wanted:
        return torch.empty_like(x_TD), saved
    hidden_RF, hidden_scales = _by_row(hidden_RF)
    down, down_scales = once_a_step(sinks, "last", lambda: _by_row(down_EDF))
    scales = hidden_scales, down_scales
    y_RD = grouped.matmul(
        hidden_RF[None], (down,), layout, transpose=True, scales=scales, dtype=x_TD.dtype
    )
    return rows.sum_rows(y_RD, layout.slots_TK), saved


def backward(
    dy_TD: Tensor,
    x_TD: Tensor,
    weights_TK: Tensor,
    gate_EFD: Tensor,
    up_EFD: Tensor,
    down_EDF: Tensor,
    saved: Sequence[Tensor],
    into: Sequence[Write | None],
    kind: str,
    biased: bool,
    sinks: Sequence[Tensor | None],
) -> list[Tensor]:
    gate_up_2RF, layout = saved[0], rows.Layout(*saved[1:])
    used = layout.starts[-1:]

    def times(a: Tensor, a_scales: Tensor, name: str, *matrices: Tensor) -> Tensor:
        ws, w_scales = once_a_step(
            sinks, name, lambda: casts.by_column([w.contiguous() for w in matrices])
        )
        options = {"scales": (a_scales, w_scales), "dtype": x_TD.dtype, "gather": a.ndim == 2}
        return grouped.matmul(a, (ws,), layout, transpose=True, **options)  # type: ignore[arg-type]

    def by_column(x: Tensor, scales: Tensor, **more: Tensor) -> list[Tensor]:
        return [each[0] for each in casts.by_column([x[None]], scales, used, **more)]

    dy, uncast_2RF = _by_row(dy_TD), torch.empty_like(gate_up_2RF) if biased else None
    weights_R = torch.where(layout.pairs_R >= 0, weights_TK.flatten()[layout.pairs_R], 0)
    (both, scales_R, largest_F), hidden, dweights_R = swiglu_fp8.weighted_gradients(
        times(*dy, "last back", down_EDF), gate_up_2RF, weights_R, used, kind, uncast_2RF
    )
    dweights_TK = torch.nn.functional.pad(dweights_R, (0, 1))[layout.slots_TK]
    dbias = [] if uncast_2RF is None else [by_expert(uncast_2RF, layout)]
    del uncast_2RF
    if into[2] is not None:
        factors = *by_column(*dy, picks=layout.tokens_R), *by_column(*hidden)
        into[2](weight_gradient, *factors, layout.starts)
        del factors
    del hidden
    if any(into[:2]):
        x = by_column(*_by_row(x_TD), picks=layout.tokens_R)
        found = by_column(both, scales_R, largest_EN=largest_F.repeat(2))
        for half, *gradient in zip(into[:2], *(each.chunk(2) for each in found), strict=True):
            if half is not None:
                half(weight_gradient, *gradient, *x, layout.starts)
        del x, found, gradient
    dx_RD = times(both[None], scales_R, "first back", gate_EFD, up_EFD)
    return [rows.sum_rows(dx_RD, layout.slots_TK), dweights_TK, *dbias]


def _by_row(x: Tensor) -> tuple[Tensor, Tensor]:
    found, scales = casts.by_row([x.contiguous().view(-1, x.shape[-1])])
    return found.view(x.shape), scales


@triton.jit(do_not_specialize=["add"])
def _weight_gradient(
    a: tl.tensor_descriptor,
    b: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    a_scales: tl.tensor,
    b_scales: tl.tensor,
    starts: tl.tensor,
    add: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = b.block_shape[0]
    DEPTH: tl.constexpr = b.block_shape[1]
    across: tl.constexpr = (N + WIDTH - 1) // WIDTH
    m, n = place(tl.program_id(0), tl.num_programs(0) // across, across, BAND)
    expert, total = tl.program_id(1), tl.zeros([TILE, WIDTH], tl.float32)
    for row in range(tl.load(starts + expert), tl.load(starts + expert + 1), DEPTH):
        lhs, rhs = a.load([m * TILE, row]), b.load([n * WIDTH, row]).T
        # Hopper's own sums keep only some 14 bits, which is too few for an expert's many tokens.
        total = tl.dot(lhs, rhs, total, max_num_imprecise_acc=DEPTH)
    i, j = m * TILE + tl.arange(0, TILE), n * WIDTH + tl.arange(0, WIDTH)
    total *= tl.load(a_scales + i, i < M)[:, None] * tl.load(b_scales + j, j < N)[None, :]
    parts = halves(total)
    for side in tl.static_range(2):
        write(out, [expert, m * TILE, n * WIDTH + side * (WIDTH // 2)], parts[side][None], add)


def weight_gradient(
    out_EMN: Tensor,
    a_MR: Tensor,
    a_scales_M: Tensor,
    b_NR: Tensor,
    b_scales_N: Tensor,
    starts: Tensor,
    add: bool,
) -> None:
    """Write or add `a @ b.mT` over each expert's rows."""
    (E, M, N), (width, depth, stages, warps) = out_EMN.shape, TILING
    launch(_weight_gradient, triton.cdiv(M, rows.TILE) * triton.cdiv(N, width), E)(
        *(blocks(a_MR, rows.TILE, depth), blocks(b_NR, width, depth)),
        *(blocks(out_EMN, rows.TILE, width // 2), a_scales_M, b_scales_N, starts, int(add), M, N),
        num_stages=stages,
        num_warps=warps,
    )
