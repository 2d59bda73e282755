"""Rows of a table, whose gradient goes straight into the table's float32 sum."""

from typing import Any

import torch
from torch import Tensor

from fn_parallel.core import fast
from fn_parallel.core.collectives import gather_tokens, scatter_tokens
from fn_parallel.core.layout import Sharded
from fn_parallel.core.mesh import Axes
from fn_parallel.core.sums import GradientSum, sink_of, token


def embedding(
    tokens: Tensor, table_VD: Sharded, padding: int | None = None, token_axes: Axes | None = None
) -> Tensor:
    """Look up tokens in a table whose rows may be split. Row `padding` gets no gradient.

    `tokens` [...] and a table [V, D] give [..., D]. `token_axes` are the axes that split the
    tokens.

    >>> fp.ops.embedding(torch.tensor([3, 1, 4]), params["embed"]).shape
    torch.Size([3, 8])
    """
    w, axes = table_VD.local, table_VD.layout.split[0]
    token_axes = token_axes or axes.mesh.axes()
    tokens, span = gather_tokens(tokens, axes, token_axes), axes.span(table_VD.layout.shape[0])
    rows = tokens - span.start
    if not span:
        found = w.sum(0).expand(*tokens.shape, -1)  # zeros that autograd still has to visit
    elif (sink := sink_of(table_VD)) is None:
        found = w[rows.clamp(0, len(w) - 1)]  # torch's embedding has no second derivative if empty
    else:
        found = _Lookup.apply(rows.clamp(0, len(w) - 1), w, sink)
    if padding is not None:
        found = torch.where((tokens == padding)[..., None], found.detach(), found)
    if axes.size > 1:
        found = torch.where(((rows >= 0) & (rows < len(w)))[..., None], found, 0)
    return scatter_tokens(found, axes, token_axes)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, w: Tensor, sink: Tensor) -> Tensor:
        ctx.save_for_backward(rows, sink)
        return torch.nn.functional.embedding(rows, w)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        fast.refuse_second_order()
        rows, sink = ctx.saved_tensors
        total = GradientSum.of(sink).so_far()
        total.index_add_(0, rows.flatten(), dy.flatten(0, -2).to(total.dtype))
        return None, None, token()
