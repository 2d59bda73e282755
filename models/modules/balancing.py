"""The auxiliary loss of a transformers MoE, computed so that it is the same under every spec.

The module's own would be over one rank's rows. Like it, this pools the layers' statistics.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fn_parallel import Batch, InputError
from fn_parallel.core import fast
from fn_parallel.data.rows import counts
from fn_parallel.models.balancing import Balancing, Routers, penalties
from fn_parallel.models.layers.moe import Routing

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


def routers(
    config: Mapping[str, Any], top_k: int, call: Callable[..., Any], batch: Batch
) -> Routers | None:
    """Try the module on a row, to see that its own auxiliary loss is the one computed here."""
    try:
        output = call(input_ids=batch["tokens"], use_cache=False, output_router_logits=True)
        if (theirs := getattr(output, "aux_loss", None)) is None:
            return None
        share = top_k / len(output.router_logits)
        ours = statistics(output.router_logits, top_k, batch)["by_row"]
        if (ours[0] * share / batch["real"].sum()).allclose(theirs.float(), rtol=1e-4):
            weight = config["router_aux_loss_coef"] * bool(config["output_router_logits"])
            return Routers(asked=weight * share)
    except Exception as error:
        if config["output_router_logits"]:
            raise InputError(UNKNOWN) from error
    if config["output_router_logits"]:
        raise InputError(UNKNOWN)
    return None


def statistics(logits: Sequence[Tensor], top_k: int, batch: Batch) -> dict[str, Tensor]:
    """Sums over the real tokens of this rank's rows, from each layer's router logits."""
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
    return {"expert_load": load_LBE.sum(1), "shares": shares_BE.sum(0), "by_row": by_row}


def balanced(result: Any, b: Balancing, by_row: bool, batch: Batch) -> Any:
    """A cross-entropy and its `statistics`, as a built-in model's loss. All ranks must call it."""
    total, count, found = result
    targets, real_tokens = counts(batch, total)
    terms = found["by_row"]
    if b.balance_over == "micro_batch" and not by_row:
        routing = Routing(found["expert_load"].sum(0)[None], found["shares"][None], terms[1])
        terms = penalties([routing], "micro_batch", replace(batch, sequence=None))
    balance, z = terms / real_tokens
    aux = {"cross_entropy": total / targets, "balance_loss": balance, "z_loss": z}
    aux["expert_load"] = found["expert_load"]
    return total + (b.balance * balance + b.z_loss * z) * targets, count, aux
