"""Causal attention within documents."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fn_parallel.core import fast, tape
from fn_parallel.ops import masked

aten = torch.ops.aten


def causal_attention(
    q_BSHK: Tensor, k_BSGK: Tensor, v_BSGK: Tensor, positions_BS: Tensor, window: int | None = None
) -> Tensor:
    """Each of G key heads serves H / G query heads. A position of 0 starts a document.

    A query sees at most `window` keys, its own included. The positions stay on the host, where
    they pick the kernel with no wait and no recompilation.
    """
    return local_attention(q_BSHK, k_BSGK, v_BSGK, positions_BS, window, None)


def local_attention(
    q_BSHK: Tensor,
    k_BSGK: Tensor,
    v_BSGK: Tensor,
    positions_BS: Tensor,
    window: int | None,
    dropout: masked.Dropout | None,
) -> Tensor:
    size, narrower = q_BSHK.shape[3], q_BSHK.shape[3] - v_BSGK.shape[3]
    if narrower > 0:  # fused kernels want values as wide as keys
        v_BSGK = F.pad(v_BSGK, (0, narrower))
        return local_attention(q_BSHK, k_BSGK, v_BSGK, positions_BS, window, dropout)[
            ..., :-narrower
        ]
    window = window if window is not None and window < q_BSHK.shape[1] else None
    suits = size % 8 == 0 and size <= 256 and not narrower and window is None and dropout is None
    if fast.applies(q_BSHK) and suits:
        return _Fused.apply(q_BSHK, k_BSGK, v_BSGK, positions_BS)
    return plain(q_BSHK, k_BSGK, v_BSGK, positions_BS, window, dropout)


@torch.compiler.disable
def plain(
    q_BSHK: Tensor,
    k_BSGK: Tensor,
    v_BSGK: Tensor,
    positions_BS: Tensor,
    window: int | None = None,
    dropout: masked.Dropout | None = None,
) -> Tensor:
    causal = not (window or dropout or fast.transformed()) and _whole_rows(positions_BS)
    sight = None if causal else masked.Sight.of(positions_BS, window, dropout)
    return masked.attend(q_BSHK, k_BSGK, v_BSGK, sight)


def _whole_rows(positions_BS: Tensor) -> bool:
    return bool(positions_BS.numpy()[:, 1:].all())


def _cudnn_serves(q_BSHK: Tensor, positions_BS: Tensor) -> bool:
    """cuDNN is the faster from Hopper on, but here it takes only rows that are one document."""
    suits = q_BSHK.shape[1] >= 128 and q_BSHK.shape[3] <= 128
    return suits and not fast.before_hopper(q_BSHK.device) and _whole_rows(positions_BS)


def _documents(positions_BS: Tensor, device: torch.device) -> tuple[Tensor, Tensor, int, int]:
    """Flash attention's arguments for queries and keys: the bounds, and the longest length."""
    starts_BS = positions_BS == 0
    starts_BS[:, 0] = True
    bounds = F.pad(starts_BS.flatten().nonzero()[:, 0], (0, 1), value=starts_BS.numel()).int()
    on_device, longest = fast.to_device(bounds, device), int(bounds.diff().max())
    return on_device, on_device, longest, longest


@torch.library.custom_op("fn_parallel::attention", mutates_args=())
def _forward(q: Tensor, k: Tensor, v: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    return tape.keep(lambda: _kernel(q, k, v, positions))


def _kernel(q: Tensor, k: Tensor, v: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    if _cudnn_serves(q, positions):
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        out, lse, *_ = aten._scaled_dot_product_cudnn_attention(*heads_first, None, True, 0.0, True)
        return out.transpose(1, 2).contiguous(), lse.flatten()
    packed = (x.flatten(0, 1) for x in (q, k, v))
    documents = _documents(positions, q.device)
    out, lse, *_ = aten._flash_attention_forward(*packed, *documents, 0.0, True, False)
    return out.view(q.shape), lse.flatten()


@torch.library.custom_op("fn_parallel::attention_backward", mutates_args=(), device_types="cuda")
def _backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, positions: Tensor
) -> list[Tensor]:
    tensors = [x.contiguous() for x in (dout, q, k, v, out)]
    rows, length, heads, _ = q.shape
    seed = q.new_empty((), dtype=torch.int64)  # read only with dropout
    if _cudnn_serves(q, positions):
        grads = aten._scaled_dot_product_cudnn_attention_backward(
            *(x.transpose(1, 2) for x in tensors),
            *(lse.view(rows, heads, length, 1), seed, seed),
            *(None, None, None, length, length, 0.0, True),
        )
        return [x.transpose(1, 2).contiguous() for x in grads]
    grads = aten._flash_attention_backward(
        *(x.flatten(0, 1) for x in tensors),
        lse.view(heads, rows * length),
        *_documents(positions, q.device),
        *(0.0, True, q.new_empty(2, dtype=torch.uint64), seed),
    )
    return [x.unflatten(0, (rows, length)).contiguous() for x in grads]


@_forward.register_fake
def _(q: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.numel() // q.shape[-1], dtype=torch.float32)


_backward.register_fake(lambda _, q, k, v, *__: [x.new_empty(x.shape) for x in (q, k, v)])


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, positions: Tensor) -> Tensor:
        out, lse = _forward(q, k, v, positions)
        ctx.save_for_backward(q, k, v, out, lse, positions)
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> Any:
        fast.refuse_second_order()
        dq, dk, dv = _backward(dout, *ctx.saved_tensors)
        return dq, dk, dv, None
