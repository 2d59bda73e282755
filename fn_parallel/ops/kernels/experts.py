"""The routed experts, forward and backward, with reproducible sums and no wait for the host.

    y[t] = sum over k of weights[t, k] * down[e] @ (silu(gate[e] @ x[t]) * (up[e] @ x[t]))

where `e = experts[t, k]`. An `e` equal to E marks an expert on another rank: that pair adds
nothing. `x` and each expert's matrices are contiguous, 16-byte aligned, and bfloat16 or float16,
with D and F multiples of 8. The router's weights are float32. Another `kind` has another
activation, and the two projections may have a bias.

`adapters` are LoRA's factors, or none: `a_EAD` and `b_2EFA`, whose product is added to gate and up,
and then `a_EAF` and `b_EDA` for down. Each rank A is a multiple of 16. A matmul starts its float32
sum from the adapter's product, so that is never rounded to the size of the matrix.
"""

from collections.abc import Sequence
from functools import cache, partial
from threading import Thread

import torch
from torch import Tensor

from fn_parallel.core.sums import Write, overwriting
from fn_parallel.ops.kernels import grouped, rows, swiglu
from fn_parallel.ops.kernels.rows import sum_rows, take_rows

__all__ = ["backward", "compile_ahead", "forward", "saved_like", "sum_rows", "take_rows"]


def saved_like(
    x_TD: Tensor, experts_TK: Tensor, gate_EFD: Tensor, pairs: int, adapters: Sequence[Tensor] = ()
) -> list[Tensor]:
    """Like what `forward` keeps: both projections, the layout, and each adapter's first product."""
    E, F, _ = gate_EFD.shape
    layout = rows.empty_layout(experts_TK, E, pairs)
    R = layout.tokens_R.shape[0]
    return [
        x_TD.new_empty(2, R, F),
        *layout,
        *(x_TD.new_empty(R, a.shape[1]) for a in adapters[::2]),
    ]


def forward(
    x_TD: Tensor,
    experts_TK: Tensor,
    weights_TK: Tensor,
    gate_EFD: Tensor,
    up_EFD: Tensor,
    down_EDF: Tensor,
    pairs: int,
    wanted: bool = True,
    bias_2EF: Tensor | None = None,
    kind: str = "swiglu",
    adapters: Sequence[Tensor] = (),
) -> tuple[Tensor, list[Tensor]]:
    """`y_TD` if `wanted`, and what `backward` needs. At most `pairs` have their expert here."""
    saved = saved_like(x_TD, experts_TK, gate_EFD, pairs)
    gate_up_2RF, layout = saved[0], rows.Layout(*saved[1:])
    rows.lay_out(experts_TK, layout)
    matmul, adapter = partial(grouped.matmul, layout=layout, transpose=True), grouped.NEITHER
    if adapters:
        saved.append(matmul(x_TD, (adapters[0],), gather=True))
        adapter = saved[-1], adapters[1]
    hidden_RF = grouped.gate_and_up(
        x_TD,
        weights_TK.contiguous(),
        gate_EFD,
        up_EFD,
        layout,
        gate_up_2RF,
        bias_2EF,
        kind,
        adapter,
    )
    if adapters:
        saved.append(matmul(hidden_RF[None], (adapters[2],)))
        adapter = saved[-1], adapters[3]
    if not wanted:
        return torch.empty_like(x_TD), saved
    y_RD = matmul(hidden_RF[None], (down_EDF,), adapter=adapter)
    del hidden_RF
    return sum_rows(y_RD, layout.slots_TK), saved


def backward(
    dy_TD: Tensor,
    x_TD: Tensor,
    weights_TK: Tensor,
    gate_EFD: Tensor,
    up_EFD: Tensor,
    down_EDF: Tensor,
    saved: Sequence[Tensor],
    into: Sequence[Write | None],
    kind: str = "swiglu",
    biased: bool = False,
    adapters: Sequence[Tensor] = (),
) -> list[Tensor]:
    """`dx_TD` and `dweights_TK`, if `biased` then `dbias_2EF`, and the adapters' gradients.

    `into` takes the gradients of gate, up and down: each is None for a frozen matrix, or is like
    `GradientSum.write`, with a buffer of any float type.
    """
    gate_up_2RF, layout, firsts = saved[0], rows.Layout(*saved[1:6]), saved[6:]
    dy_TD, weights_TK = dy_TD.contiguous(), weights_TK.contiguous()
    matmul, adapter = partial(grouped.matmul, layout=layout), grouped.NEITHER
    by_token, dadapters = (layout.starts, layout.tokens_R), [x.new_empty(x.shape) for x in adapters]
    if adapters:
        by_row = layout.starts, torch.arange(len(firsts[0]), dtype=torch.int32, device=x_TD.device)
        dfirst_RA = matmul(dy_TD, (adapters[3],), gather=True)
        adapter = dfirst_RA, adapters[2].mT
    hidden_RF, dgate_up_2RF, dweights_TK = swiglu.backward(
        matmul(dy_TD, (down_EDF,), gather=True, adapter=adapter),
        gate_up_2RF,
        weights_TK,
        layout,
        kind,
    )
    if into[2] is not None:
        into[2](partial(grouped.weight_gradient, hidden_RF, False), dy_TD, *by_token)
    if adapters:
        grouped.weight_gradient(firsts[1], False, dadapters[3], dy_TD, *by_token, False)
        grouped.weight_gradient(dfirst_RA, True, dadapters[2], hidden_RF, *by_row, False)
        for i in range(2):
            grouped.weight_gradient(
                firsts[0], False, dadapters[1][i], dgate_up_2RF[i], *by_row, False
            )
        dfirst_RA = matmul(dgate_up_2RF, (adapters[1][0], adapters[1][1]))
        grouped.weight_gradient(dfirst_RA, True, dadapters[0], x_TD, *by_token, False)
        adapter = dfirst_RA, adapters[0].mT
    del hidden_RF
    for i, write in enumerate(into[:2]):
        if write is not None:
            write(partial(grouped.weight_gradient, dgate_up_2RF[i], True), x_TD, *by_token)
    dx_RD = matmul(dgate_up_2RF, (gate_EFD, up_EFD), adapter=adapter)
    dbias = [by_expert(dgate_up_2RF, layout)] if biased else []
    del dgate_up_2RF
    return [sum_rows(dx_RD, layout.slots_TK), dweights_TK, *dbias, *dadapters]


def by_expert(x_2RF: Tensor, layout: rows.Layout) -> Tensor:
    """[2, E, F]: the sum of each expert's rows. Tiles that are unused may hold anything."""
    tiles = x_2RF.unflatten(1, (-1, rows.TILE)).sum(2, dtype=torch.float32)
    experts_E1 = torch.arange(len(layout.starts) - 1, device=x_2RF.device)[:, None]
    used = torch.where(layout.owners[:, None] >= 0, tiles, 0)
    return ((layout.owners == experts_E1).float() @ used).to(x_2RF.dtype)


@cache
def compile_ahead(
    F: int, D: int, K: int, dtype: torch.dtype, device: torch.device, biased: bool, kind: str
) -> None:
    """Run the kernels on one token in the background, so that Triton compiles beside Inductor."""

    def run() -> None:
        with torch.cuda.device(device):
            x, weights = (
                torch.zeros(1, D, dtype=dtype, device=device),
                torch.zeros(1, K, device=device),
            )
            gate, up, down = x.new_zeros(1, F, D), x.new_zeros(1, F, D), x.new_zeros(1, D, F)
            bias = x.new_zeros(2, 1, F) if biased else None
            _, saved = forward(x, weights.long(), weights, gate, up, down, K, True, bias, kind)
            into = [overwriting(w.float()) for w in (gate, up, down)]
            backward(x, x, weights, gate, up, down, saved, into, kind)

    Thread(target=run).start()
