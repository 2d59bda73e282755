"""The balancing terms of a transformers MoE, computed so that they are the same under every spec.

A module's own would be over one rank's rows. Where it has Mixtral's kind, ours pools the layers'
statistics as that does.
"""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fn_parallel import Batch
from fn_parallel.core import fast
from fn_parallel.data.rows import counts
from fn_parallel.models.balancing import Balancing, penalties
from fn_parallel.models.layers.moe import Routing
from fn_parallel.models.objective import Objective

UNKNOWN = (
    "the config's output_router_logits turns on an auxiliary loss that is not Mixtral's kind, and "
    "on several ranks it would be wrong. Turn it off, or give from_module a loss of your own."
)


def enable_recording(module: nn.Module) -> None:
    """transformers reports router logits only in a process that has built the module's class."""
    for part in module.modules():
        if getattr(part, "_can_record_outputs", None):
            with torch.device("meta"):
                type(part)(copy.deepcopy(part.config))


def share_of_theirs(output: Any, top_k: int, batch: Batch) -> float | None:
    """The factor from `pooled` to an output's auxiliary loss, if that is of its kind."""
    share = top_k / len(output.router_logits)
    ours = pooled(output.router_logits, top_k, batch)["by_row"][0] * share / batch["real"].sum()
    return share if ours.allclose(output.aux_loss.float(), rtol=1e-4) else None


def by_layer(layers: list[Routing], batch: Batch) -> dict[str, Tensor]:
    """Sums over the real tokens of this rank's rows."""
    return {
        "expert_load": torch.stack([x.load_BE.sum(0) for x in layers]),
        "shares": torch.stack([x.shares_BE.sum(0) for x in layers if x.shares_BE is not None]),
        "by_row": penalties(layers, "sequence", replace(batch, sequence=None)),
    }


def pooled(logits: Sequence[Tensor], top_k: int, batch: Batch) -> dict[str, Tensor]:
    """As `by_layer`, from each layer's router logits, and with one row of shares for all."""
    real_BS1 = batch["real"][..., None]
    logits_LBSE = torch.stack(list(logits)).view(len(logits), *real_BS1.shape[:2], -1)
    logits_LBSE = logits_LBSE.to(fast.accumulation_dtype(logits_LBSE.dtype))
    scores_LBSE = logits_LBSE.softmax(-1)
    chosen_LBSK1 = scores_LBSE.topk(top_k).indices[..., None]
    experts_E = torch.arange(logits_LBSE.shape[-1], device=logits_LBSE.device)
    load_LBE = ((chosen_LBSK1 == experts_E).any(-2) & real_BS1).sum(2)
    shares_BE = (scores_LBSE * real_BS1).sum((0, 2))
    z = (logits_LBSE.logsumexp(-1, keepdim=True).square() * real_BS1).sum()
    routing = Routing(load_LBE.sum(0), shares_BE, z)
    by_row = penalties([routing], "sequence", replace(batch, sequence=None))
    return {"expert_load": load_LBE.sum(1), "shares": shares_BE.sum(0)[None], "by_row": by_row}


def balanced(
    result: Any, b: Balancing, by_row: bool, batch: Batch, objective: Objective | None
) -> Any:
    """A cross-entropy and those sums, as a built-in model's loss. All ranks must call it."""
    total, count, found = result
    targets, real_tokens = counts(batch, total)
    terms = found["by_row"]
    if b.balance_over == "micro_batch" and not by_row:
        load_LE, shares_LE = found["expert_load"], found["shares"]
        load_LE = load_LE if len(load_LE) == len(shares_LE) else load_LE.sum(0, keepdim=True)
        z_L = terms[1].expand(len(load_LE)) / len(load_LE)
        layers = list(map(Routing, load_LE[:, None], shares_LE[:, None], z_L))
        terms = penalties(layers, "micro_batch", replace(batch, sequence=None))
    balance, z = terms / real_tokens
    targets = objective.step_count(batch, total) if objective else targets
    aux = found.get("own", {}) | {"objective" if objective else "cross_entropy": total / targets}
    aux |= {"balance_loss": balance, "z_loss": z}
    aux["expert_load"] = found["expert_load"]
    return total + (b.balance * balance + b.z_loss * z) * targets, count, aux
