"""The mixture-of-experts layer."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fn_parallel import Dim, InputError, Param, ops
from fn_parallel.core import fast
from fn_parallel.models.layers.context import Context
from fn_parallel.models.layers.layer import Layer, call
from fn_parallel.models.layers.leaves import matrix
from fn_parallel.models.layers.mlp import MLP
from fn_parallel.models.layers.router import Choices
from fn_parallel.ops.moe.experts import Activation
from fn_parallel.ops.moe.router import shares

BIASES = "gate_bias", "up_bias", "down_bias"


class Routing(NamedTuple):
    """Sums over the real tokens that this rank has of each row, or of all its rows as one."""

    load_BE: Tensor  # how many chose each expert
    shares_BE: Tensor | None = None  # their normalised scores
    z: Tensor | None = None  # their squared logsumexp


@dataclass(frozen=True)
class MoE:
    """`experts` gated MLPs of `inner` features, of which `router` gives each token its `Choices`.

    Every token also goes through any `shared` layer, times a sigmoid of `shared_router`'s score if
    `gated_shared`. A spec splits "experts", and `inner` as "expert_mlp". Its stats are what
    balancing needs, so a layer that wraps it must return them.

    `activation` is as in `ops.routed_experts`, and `bias` gives each matrix one. Any `norm` is on
    what the routed experts read, and not on what the router does.
    """

    width: int
    experts: int
    inner: int
    router: Layer
    shared: Layer | None = None
    std: float = 0.02
    gated_shared: bool = False
    activation: Activation = "swiglu"
    bias: bool = False
    norm: Layer | None = None

    @property
    def params(self) -> dict[str, Any]:
        d, e, f = self.width, Dim("experts", self.experts), Dim("expert_mlp", self.inner)
        first, routing = matrix(self.std, e, f, d), self.router.params
        if not isinstance(routing, dict) or routing.keys() & {"experts", "shared"}:
            raise InputError('a router\'s params must be a dict, with no "experts" or "shared".')
        experts = {"gate": first, "up": first, "down": matrix(self.std, e, d, f)}
        if self.bias:
            inner, outer = Param((e, f), 0.0, decay=False), Param((e, d), 0.0, decay=False)
            experts |= zip(BIASES, (inner, inner, outer), strict=True)
        found = routing | {"experts": experts} | ({"norm": self.norm.params} if self.norm else {})
        if self.shared is None:
            return found
        gate = {"shared_router": matrix(self.std, 1, d)} if self.gated_shared else {}
        return found | {"shared": self.shared.params} | gate

    def __call__(self, p: Any, x_TD: Tensor, at: Context) -> tuple[Tensor, dict[str, Any]]:
        stats: dict[str, Any] = {}
        w = p["experts"]
        found = self.router(p, x_TD, at.part(1))
        if not (isinstance(found, tuple) and isinstance(found[0], Choices)):
            raise InputError("a router must return (layers.Choices(...), stats).")
        chosen, stats["router"] = found
        if chosen.logits_TE.shape[1] != self.experts:
            scored = chosen.logits_TE.shape[1]
            raise InputError(f"an MoE has {self.experts} experts, but its router scores {scored}.")
        routed = chosen.experts_TK, chosen.weights_TK.to(fast.accumulation_dtype(x_TD.dtype))
        read_TD = x_TD
        if self.norm is not None:
            read_TD, stats["norm"] = call("norm", self.norm, p["norm"], x_TD, at.part(1).part(1))
        y_TD = ops.routed_experts(
            read_TD,
            *routed,
            w["gate"],
            w["up"],
            w["down"],
            at.axes,
            activation=self.activation,
            biases=[w[name] for name in BIASES] if self.bias else (),
            ends_block=at.ends_block,
        )
        if self.shared is not None:
            here = at.part(2, type(self.shared) is MLP and not self.gated_shared)
            shared_TD, stats["shared"] = call("shared", self.shared, p["shared"], x_TD, here)
            if self.gated_shared:
                gate_T1 = ops.linear(x_TD, p["shared_router"], wide=True).sigmoid()
                shared_TD = (shared_TD * gate_T1).to(x_TD.dtype)
            y_TD = y_TD + shared_TD
        real_BS = at.real.view(at.positions.shape)
        stats["routing"] = routing_of(chosen, real_BS, at.balancing)
        return y_TD, stats


def routing_of(chosen: Choices, real_BS: Tensor, balancing: bool = True) -> Routing:
    experts, real_T1 = chosen.logits_TE.shape[1], real_BS.flatten()[:, None]
    experts_E = torch.arange(experts, device=real_BS.device)
    chose_TE = (chosen.experts_TK[..., None] == experts_E).any(1) & real_T1
    if not balancing:
        return Routing(chose_TE.sum(0, keepdim=True))
    shape = *real_BS.shape, experts
    logits_TE = chosen.logits_TE.to(fast.accumulation_dtype(chosen.logits_TE.dtype))
    shares_BE = (shares(logits_TE, chosen.sigmoid) * real_T1).view(shape).sum(1)
    z = (logits_TE.logsumexp(1).square() * real_T1[:, 0]).sum()
    return Routing(chose_TE.view(shape).sum(1), shares_BE, z)
