"""Choosing each token's experts."""

import torch
from torch import Tensor

from fn_parallel.core import fast


def route(
    logits_TE: Tensor,
    k: int,
    normalize: bool,
    *,
    sigmoid: bool = False,
    bias_E: Tensor | None = None,
    groups: tuple[int, int] | None = None,
) -> tuple[Tensor, Tensor]:
    """Each token's top `k` experts, and their scores, which `normalize` makes sum to 1.

    `logits` is [T, E], and both results are [T, k].

    Scores are the softmax or the `sigmoid` of the logits. `bias_E` is added only for choosing. With
    `groups` of (n, kept), the experts are n groups, of which a token uses its best `kept`. As in
    DeepSeek, a group counts as its best softmax score, or as its two best sigmoid scores.

    >>> fp.ops.route(torch.tensor([[0.0, 2.0, 1.0]]), k=1, normalize=True)
    (tensor([[1]]), tensor([[1.]]))
    """
    merit_TE = logits_TE.detach()
    if sigmoid or bias_E is not None:
        merit_TE = scores(merit_TE, sigmoid) + (0 if bias_E is None else bias_E)
    if groups is not None:
        grouped = merit_TE.unflatten(1, (groups[0], merit_TE.shape[1] // groups[0]))
        best = grouped.topk(2 if sigmoid else 1).values.sum(2).topk(groups[1]).indices
        kept = (best[..., None] == torch.arange(groups[0], device=best.device)).any(1)
        merit_TE = torch.where(kept[..., None], grouped, torch.finfo(grouped.dtype).min).flatten(1)
    if fast.has_kernels(merit_TE) and merit_TE.dtype == torch.float32:
        chosen_TK = _top_k(merit_TE, k)
    else:
        chosen_TK = merit_TE.topk(k).indices
    if normalize:
        return chosen_TK, shares(logits_TE.gather(1, chosen_TK), sigmoid)
    return chosen_TK, scores(logits_TE, sigmoid).gather(1, chosen_TK)


def scores(logits_TE: Tensor, sigmoid: bool) -> Tensor:
    return logits_TE.sigmoid() if sigmoid else logits_TE.softmax(1)


def shares(logits_TE: Tensor, sigmoid: bool) -> Tensor:
    """The scores, scaled to sum to 1."""
    return (torch.nn.functional.logsigmoid(logits_TE) if sigmoid else logits_TE).softmax(1)


@torch.library.custom_op("fn_parallel::top_k", mutates_args=())
def _top_k(scores_TE: Tensor, k: int) -> Tensor:
    from fn_parallel.ops.kernels.top_k import top_k

    return top_k(scores_TE.contiguous(), k)


_top_k.register_fake(lambda x, k: x.new_empty(len(x), k, dtype=torch.int64))
