"""Causal attention within documents."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fn_parallel.core import fast, recording, tape
from fn_parallel.ops.attention import cudnn, masked

WIDEST = 256  # head that a fused kernel takes


class Mask(NamedTuple):
    """What decides the keys that a query sees. Columns are on the host, and positions may be."""

    positions_BS: Tensor  # of whole rows
    window: int | None = None
    rate: float = 0.0  # of dropout
    seeds_BH: Tensor | None = None  # its key for each row and query head
    queries_S: Tensor | None = None  # their columns, in order, if they are not whole rows
    keys_S: Tensor | None = None

    def causal(self) -> bool:
        """Whether each row is known to be one whole document, all of which its last query sees."""
        simple = self.window is None and self.seeds_BH is None and self.queries_S is None
        readable = self.positions_BS.is_cpu and not (recording.current() or fast.transformed())
        return simple and readable and bool(self.positions_BS[:, 1:].all())

    def sight(self, device: torch.device) -> masked.Sight:
        dropout = None if self.seeds_BH is None else (self.rate, self.seeds_BH)

        def find() -> masked.Sight:
            return masked.Sight.of(
                recording.to_device(self.positions_BS, device), self.window, None
            )

        whole = replace(recording.derived(self.window, self.positions_BS, find), dropout=dropout)
        if self.queries_S is None or self.keys_S is None:
            return whole
        return whole.part(*(recording.to_device(x, device) for x in (self.queries_S, self.keys_S)))


def causal_attention(
    q_BSHK: Tensor,
    k_BSGK: Tensor,
    v_BSGK: Tensor,
    positions_BS: Tensor | None = None,
    window: int | None = None,
) -> Tensor:
    """Queries [B, S, H, K], and keys and values [B, S, G, K], to [B, S, H, K]. Rows must be whole.

    Each of the G key heads serves H / G query heads, and values may have another size. `positions`
    is [B, S], where a 0 starts a document; by default each row is one. A query sees at most
    `window` keys, its own included. Outside `fp.jit`, positions on the host pick the kernel with no
    wait.

    >>> q, kv = torch.ones(1, 4, 2, 1), torch.tensor([2.0, 4.0, 6.0, 8.0]).view(1, 4, 1, 1)
    >>> two_documents = torch.tensor([[0, 1, 0, 1]])
    >>> fp.ops.causal_attention(q, 0 * kv, kv, two_documents)[0, :, 0, 0]
    tensor([2., 3., 6., 7.])
    """
    if positions_BS is None:
        positions_BS = torch.arange(q_BSHK.shape[1], device=q_BSHK.device)[None]
    return attend(q_BSHK, k_BSGK, v_BSGK, Mask(positions_BS, window))


def attend(
    q_BSHK: Tensor, k_BSGK: Tensor, v_BSGK: Tensor, mask: Mask, sinks_H: Tensor | None = None
) -> Tensor:
    """A head's sink is the score of one more key, which every query sees and whose value is 0."""
    positions_BS, window, *rest = mask
    window = window if window is not None and window < positions_BS.shape[1] else None
    whole = q_BSHK.shape[1] == k_BSGK.shape[1] == positions_BS.shape[1]
    if fuses(q_BSHK, v_BSGK) and (whole or mask.queries_S is not None):
        if len(positions_BS) != len(q_BSHK):  # one row may stand for all
            positions_BS = positions_BS.expand(len(q_BSHK), -1)
        return _Fused.apply(q_BSHK, k_BSGK, v_BSGK, sinks_H, positions_BS, window, *rest)
    return plain(q_BSHK, k_BSGK, v_BSGK, mask._replace(window=window), sinks_H)


def fuses(q_BSHK: Tensor, v_BSGK: Tensor) -> bool:
    return fast.applies(q_BSHK) and max(q_BSHK.shape[3], v_BSGK.shape[3]) <= WIDEST


@torch.compiler.disable
def plain(
    q_BSHK: Tensor, k_BSGK: Tensor, v_BSGK: Tensor, mask: Mask, sinks_H: Tensor | None = None
) -> Tensor:
    sight = None if mask.causal() and sinks_H is None else mask.sight(mask.positions_BS.device)
    return masked.attend(q_BSHK, k_BSGK, v_BSGK, sight, sinks_H)


def _tries_cudnn(q_BSHK: Tensor, v_BSGK: Tensor, mask: Mask) -> bool:
    """It has neither our dropout's draws, nor a mask for a part of a row."""
    return mask.seeds_BH is None and mask.queries_S is None and cudnn.serves(q_BSHK, v_BSGK)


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
    if _tries_cudnn(q, v, mask) and (found := cudnn.forward(q, k, v, *mask[:2])):
        return found
    from fn_parallel.ops.kernels import attention

    return attention.forward(q, k, v, mask.sight(q.device), dtype)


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
    if _tries_cudnn(q, v, mask) and (found := cudnn.backward(dout, q, k, v, out, lse, *mask[:2])):
        return found
    from fn_parallel.ops.kernels import attention

    return attention.backward(dout, q, k, v, out, lse, mask.sight(q.device))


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
        sinks: Tensor | None,
        positions: Tensor,
        window: int | None,
        rate: float,
        seeds: Tensor | None,
        queries: Tensor | None,
        keys: Tensor | None,
    ) -> Tensor:
        out, lse = forward(q, k, v, q.dtype, positions, window, rate, seeds, queries, keys)
        if sinks is not None:  # given these two, the backward kernel needs to know of no sink
            out, lse_BSH1 = masked.with_sinks(out, lse.mT[..., None], sinks)
            lse = lse_BSH1[..., 0].mT
        ctx.save_for_backward(q, k, v, out, lse, positions, seeds, queries, keys, sinks)
        ctx.window, ctx.rate = window, rate
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> Any:
        fast.refuse_second_order()
        *tensors, seeds, queries, keys, sinks = ctx.saved_tensors
        dq, dk, dv = backward(dout, *tensors, ctx.window, ctx.rate, seeds, queries, keys)
        if sinks is not None:
            sinks = masked.sinks_gradient(dout, tensors[3], tensors[4].mT[..., None], sinks)
        return dq, dk, dv, sinks, *[None] * 6
