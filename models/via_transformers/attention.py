"""Our attention, and masks that keep packed documents apart, in transformers' two registries.

A causal mask is handed over as a stand-in. If it reaches the attention function untouched, and
nothing else changes the scores, no mask is ever made.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from fn_parallel.core.scope import set_to
from fn_parallel.models.modules.calling import without_autocast
from fn_parallel.models.via_transformers.stand_in import StandIn
from fn_parallel.ops.attention.causal import Mask, attend

NAME = "fn_parallel"
CAUSAL = "causal_mask_function"
PLAIN = {CAUSAL, "sliding_window_overlay", "chunked_overlay", "packed_sequence_mask_function"}
UNREAD = "position_ids", "cache_position", "position_embeddings", "token_type_ids"
# Not an argument, since few models hand theirs on to where masks are made.
_POSITIONS: ContextVar[Tensor] = ContextVar("positions")


class _Unmade(StandIn):
    mask: Mask
    positions_BS: Tensor  # in documents, where the mask's may be in chunks


@contextmanager
def ours(model: Any, positions_BS: Tensor) -> Iterator[None]:
    """The model keeps our name afterwards, for its blocks' recomputation."""
    model.config._attn_implementation = NAME
    # Their own reads a value, which neither a recorded step nor a plan may.
    finding = mock.patch.object(masking_utils, "find_packed_sequence_indices", _documents)
    with set_to(_POSITIONS, positions_BS), finding:
        yield


def _documents(positions_BS: Tensor) -> Tensor:
    return (positions_BS == 0).cumsum(-1)


def _terms(rule: Callable[..., Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """The rules that a mask is the conjunction of: who made each, and from what."""
    maker, given = rule.__qualname__.partition(".")[0], inspect.getclosurevars(rule).nonlocals
    if maker != "and_masks":
        yield maker, dict(given)
    for term in given.get("mask_functions", ()) if maker == "and_masks" else ():
        yield from _terms(term)


def _mask(**given: Any) -> Tensor | None:
    positions_BS, terms = _POSITIONS.get(), dict(_terms(given["mask_function"]))
    rows, length = positions_BS.shape
    is_whole = (given["batch_size"], given["q_length"], given["kv_length"]) == (
        rows,
        length,
        length,
    )
    if not (is_whole and {CAUSAL} <= terms.keys() <= PLAIN and given["attention_mask"] is None):
        return masking_utils.eager_mask(**given)
    if chunks := terms.get("chunked_overlay"):
        positions_BS = positions_BS % chunks["chunk_size"]
    mask = Mask(positions_BS, terms.get("sliding_window_overlay", {}).get("sliding_window"))

    def make() -> Tensor:
        seen = mask.sight(positions_BS.device).on(given["device"])[0]
        zeros = torch.zeros_like(seen, dtype=given["dtype"])
        return zeros.masked_fill(~seen, torch.finfo(zeros.dtype).min)

    return _Unmade.of(make, mask=mask, positions_BS=_POSITIONS.get())


def _attention(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, Any]:
    """Its inputs are [B, H, S, K], and its result [B, S, H, K]."""
    files = (sys.modules[kind.__module__] for kind in type(module).__mro__)
    eager = next(filter(None, (getattr(x, "eager_attention_forward", None) for x in files)))
    given = {name for name, x in options.items() if x is not None}
    changes = given & inspect.signature(eager).parameters.keys() - {"s_aux"}
    for name in given - changes - {"s_aux", *UNREAD}:
        if isinstance(options[name], Tensor):
            raise NotImplementedError(f"{name} is for a kernel of the model's own.")
    sinks_H, mask = options.get("s_aux"), attention_mask
    if isinstance(mask, _Unmade) and getattr(module, "attn_temperature_tuning", False):
        q = _tempered_by_position(module, q, mask.positions_BS)
    if isinstance(mask, _Unmade) and not (dropout or changes) and q.shape[2] == k.shape[2]:
        q = q if scaling in (None, q.shape[3] ** -0.5) else q * (scaling * q.shape[3] ** 0.5)
        q, k, v = (x.to(v.dtype).transpose(1, 2) for x in (q, k, v))
        with without_autocast(q):
            return attend(q, k, v, mask.mask, sinks_H), None
    mask = mask.value() if isinstance(mask, StandIn) else mask
    is_plain = mask is not None and not changes and sinks_H is None
    function = sdpa_attention_forward if is_plain else eager
    return function(module, q, k, v, mask, dropout=dropout, scaling=scaling, **options)


def _tempered_by_position(module: Any, q: Tensor, positions_BS: Tensor) -> Tensor:
    """Llama 4 has scaled its queries by their places in the row, and not in their documents."""
    if module.use_rope or q.shape[2] < module.floor_scale:
        return q
    columns_S, positions_BS = torch.arange(q.shape[2], device=q.device), positions_BS.to(q.device)
    wrong, right = (
        1 + module.attn_scale * ((x + 1) // module.floor_scale).log1p()
        for x in (columns_S, positions_BS)
    )
    return (q * (right / wrong)[:, None, :, None]).to(q.dtype)


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _mask)
