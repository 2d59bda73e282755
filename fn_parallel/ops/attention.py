"""Causal attention within documents."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fn_parallel.core import fast, tape
from fn_parallel.ops import masked

aten = torch.ops.aten
WIDEST = 256  # head that a fused kernel takes


class Mask(NamedTuple):
    """What decides the keys that a query sees. All but the `seeds` are on the host."""

    positions_BS: Tensor  # of whole rows
    window: int | None = None
    rate: float = 0.0  # of dropout
    seeds_BH: Tensor | None = None  # its key for each row and query head
    queries_S: Tensor | None = None  # their columns, in order, if they are not whole rows
    keys_S: Tensor | None = None

    def causal(self) -> bool:
        """Whether each row is one whole document, all of which its last query sees."""
        simple = self.window is None and self.seeds_BH is None and self.queries_S is None
        return simple and bool(self.positions_BS.numpy()[:, 1:].all())

    def sight(self, device: torch.device) -> masked.Sight:
        dropout = None if self.seeds_BH is None else (self.rate, self.seeds_BH)
        whole = masked.Sight.of(fast.to_device(self.positions_BS, device), self.window, dropout)
        if self.queries_S is None or self.keys_S is None:
            return whole
        return whole.part(*(fast.to_device(x, device) for x in (self.queries_S, self.keys_S)))


def causal_attention(
    q_BSHK: Tensor, k_BSGK: Tensor, v_BSGK: Tensor, positions_BS: Tensor, window: int | None = None
) -> Tensor:
    """Each of G key heads serves H / G query heads. A position of 0 starts a document.

    A query sees at most `window` keys, its own included. The positions stay on the host, where
    they pick the kernel with no wait and no recompilation.
    """
    return attend(q_BSHK, k_BSGK, v_BSGK, Mask(positions_BS, window))


def attend(q_BSHK: Tensor, k_BSGK: Tensor, v_BSGK: Tensor, mask: Mask) -> Tensor:
    positions_BS, window, *rest = mask
    window = window if window is not None and window < positions_BS.shape[1] else None
    whole = q_BSHK.shape[1] == k_BSGK.shape[1] == positions_BS.shape[1]
    if fuses(q_BSHK, v_BSGK) and (whole or mask.queries_S is not None):
        if len(positions_BS) != len(q_BSHK):  # one row may stand for all
            positions_BS = positions_BS.expand(len(q_BSHK), -1)
        return _Fused.apply(q_BSHK, k_BSGK, v_BSGK, positions_BS, window, *rest)
    return plain(q_BSHK, k_BSGK, v_BSGK, mask._replace(window=window))


def fuses(q_BSHK: Tensor, v_BSGK: Tensor) -> bool:
    return fast.applies(q_BSHK) and max(q_BSHK.shape[3], v_BSGK.shape[3]) <= WIDEST


@torch.compiler.disable
def plain(q_BSHK: Tensor, k_BSGK: Tensor, v_BSGK: Tensor, mask: Mask) -> Tensor:
    causal = not fast.transformed() and mask.causal()
    return masked.attend(q_BSHK, k_BSGK, v_BSGK, None if causal else mask.sight(masked.HOST))


def _cudnn_serves(q_BSHK: Tensor, v_BSGK: Tensor, mask: Mask) -> bool:
    """cuDNN is the faster from Hopper on, for the plainest mask. Its backward pass has atomics."""
    _, length, _, size = q_BSHK.shape
    suits = length >= 128 and size == v_BSGK.shape[3] and size % 8 == 0 and size <= 128
    card = not (q_BSHK.is_cpu or fast.before_hopper(q_BSHK.device))
    return suits and card and not torch.are_deterministic_algorithms_enabled() and mask.causal()


@torch.library.custom_op("fn_parallel::attention", mutates_args=())
def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dtype: torch.dtype,
    positions: Tensor,
    window: int | None,
    rate: float,
    seeds: Tensor | None,
    queries: Tensor | None,
    keys: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The fused output in `dtype`, and the scores' logsumexp as [B, H, S]."""
    mask = Mask(positions, window, rate, seeds, queries, keys)
    return tape.keep(lambda: _kernel(q.contiguous(), k.contiguous(), v.contiguous(), dtype, mask))


def _kernel(q: Tensor, k: Tensor, v: Tensor, dtype: torch.dtype, mask: Mask) -> Any:
    if not _cudnn_serves(q, v, mask):
        from fn_parallel.ops.kernels import attention

        return attention.forward(q, k, v, mask.sight(q.device), dtype)
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    out, lse, *_ = aten._scaled_dot_product_cudnn_attention(*heads_first, None, True, 0.0, True)
    return out.transpose(1, 2).contiguous(), lse.view(out.shape[:3])


@torch.library.custom_op("fn_parallel::attention_backward", mutates_args=())
def backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    positions: Tensor,
    window: int | None,
    rate: float,
    seeds: Tensor | None,
    queries: Tensor | None,
    keys: Tensor | None,
) -> list[Tensor]:
    """The gradients of `q`, `k` and `v`, in the dtype of `out`."""
    dout, q, k, v, out, lse = (x.contiguous() for x in (dout, q, k, v, out, lse))
    mask = Mask(positions, window, rate, seeds, queries, keys)
    if not _cudnn_serves(q, v, mask):
        from fn_parallel.ops.kernels import attention

        return attention.backward(dout, q, k, v, out, lse, mask.sight(q.device))
    seed = q.new_empty((), dtype=torch.int64)  # read only with dropout
    grads = aten._scaled_dot_product_cudnn_attention_backward(
        *(x.transpose(1, 2) for x in (dout, q, k, v, out)),
        *(lse[..., None], seed, seed),
        *(None, None, None, q.shape[1], q.shape[1], 0.0, True),
    )
    return [x.transpose(1, 2).contiguous() for x in grads]


@forward.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, dtype: torch.dtype, *_: Any) -> tuple[Tensor, Tensor]:
    rows, length, heads = q.shape[:3]
    lse = q.new_empty(rows, heads, length, dtype=torch.float32)
    return q.new_empty(rows, length, heads, v.shape[3], dtype=dtype), lse


backward.register_fake(lambda _, q, k, v, out, *__: [out.new_empty(x.shape) for x in (q, k, v)])


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        positions: Tensor,
        window: int | None,
        rate: float,
        seeds: Tensor | None,
        queries: Tensor | None,
        keys: Tensor | None,
    ) -> Tensor:
        out, lse = forward(q, k, v, q.dtype, positions, window, rate, seeds, queries, keys)
        ctx.save_for_backward(q, k, v, out, lse, positions, seeds, queries, keys)
        ctx.window, ctx.rate = window, rate
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> Any:
        fast.refuse_second_order()
        *tensors, seeds, queries, keys = ctx.saved_tensors
        dq, dk, dv = backward(dout, *tensors, ctx.window, ctx.rate, seeds, queries, keys)
        return dq, dk, dv, *[None] * 6
