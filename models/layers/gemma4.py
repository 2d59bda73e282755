"""The layers that only Gemma 4 has.

Its small models hand more than the residual from block to block: an input for each layer, and the
keys and values that later layers use again. Those are further features of the stream, so they pass
through recomputation and pipelines as the residual does.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fn_parallel import Param, ops
from fn_parallel.models.layers.attention import Attention, Qkv, by_head
from fn_parallel.models.layers.context import Context
from fn_parallel.models.layers.layer import Layer, call
from fn_parallel.models.layers.leaves import Weights, affine, biases, matrix, ones
from fn_parallel.models.layers.norms import wide_norm
from fn_parallel.models.layers.router import Choices, Router
from fn_parallel.ops.attention.sequence import key_heads, take_heads


@dataclass(frozen=True, kw_only=True)
class Gemma4Attention(Attention):
    """Values get a norm with no weight, and with `values_are_keys` come from `k`.

    If `shares`, its input and its result have keys and values after the `width` features. It reads
    those if it `borrows`, and else puts its own there, of which a spec splits none.
    """

    values_are_keys: bool = False
    shares: bool = False
    borrows: bool = False

    @property
    def params(self) -> dict[str, Param]:
        found, size = super().params, self.kv_heads * self.head_size
        if self.shares:
            found |= dict.fromkeys("kv", matrix(self.std, size, self.width))
            found |= biases(self.qkv_bias, k=size, v=size)
        absent = ("k", "v") if self.borrows else ("v",) * self.values_are_keys
        return {name: x for name, x in found.items() if not name.startswith(absent)}

    def __call__(self, p: Weights, x_TD: Tensor, at: Context) -> tuple[Tensor, None]:
        if self.shares and not self.borrows:
            x_TD = x_TD[:, : self.width]
            x_TD = torch.cat([x_TD, *(y.flatten(1) for y in self._keys_and_values(p, x_TD))], 1)
        y_TD, _ = super().__call__(p, x_TD, at)
        return torch.cat([y_TD, x_TD[:, self.width :]], 1) if self.shares else y_TD, None

    def project(self, p: Weights, x_BSD: Tensor, at: Context) -> Qkv:
        angles, size = self._angles(p, x_BSD, at), self.head_size
        assert angles is not None and self.qk_norm is not None
        if self.shares:
            x_BSD, *given = x_BSD.split([self.width, *[self.kv_heads * size] * 2], 2)
            k, v = (by_head(x, size) for x in given)
        else:
            k, v = self._keys_and_values(p, x_BSD)
        if self.shares or p["k"].axes("heads").size < p["q"].axes("heads").size:
            wanted = key_heads(list(p["q"].span("heads")), self.heads // self.kv_heads)
            k, v = take_heads(k, wanted), take_heads(v, wanted)
        q = ops.rotate(
            by_head(affine(p, "q", x_BSD), size), *angles, p["q_norm"].local, self.qk_norm
        )
        return q, ops.rotate(k, *angles), v

    def _keys_and_values(self, p: Weights, x: Tensor) -> tuple[Tensor, Tensor]:
        k, eps = by_head(affine(p, "k", x), self.head_size), self.qk_norm or 0.0
        v = k if self.values_are_keys else by_head(affine(p, "v", x), self.head_size)
        return wide_norm(k, p["k_norm"].local, eps).to(x.dtype), wide_norm(v, None, eps).to(x.dtype)


@dataclass(frozen=True)
class Gemma4Router(Router):
    """It has a norm of its own, and a learned gain for each expert."""

    eps: float = 1e-6

    @property
    def params(self) -> dict[str, Param]:
        return super().params | {"router_norm": ones(self.width), "gains": ones(self.experts)}

    def __call__(self, p: Weights, x_TD: Tensor, at: Context) -> tuple[Choices, None]:
        normed_TD = wide_norm(x_TD, p["router_norm"].local, self.eps) * self.width**-0.5
        chosen, _ = super().__call__(p, normed_TD.to(x_TD.dtype), at)
        gains_TK = p["gains"].local.to(chosen.weights_TK.dtype)[chosen.experts_TK]
        return chosen._replace(weights_TK=chosen.weights_TK * gains_TK), None


@dataclass(frozen=True, kw_only=True)
class Gemma4Block:
    """Attention, an MLP beside any experts, and a branch that the layer's own input gates.

    The stream is the residual, keys and values for sliding and for full attention, and the layers'
    inputs, with this one's first. `stream` has those four widths.
    """

    parts: dict[str, Layer]
    stream: tuple[int, int, int, int]
    shared: int | None  # which of those its attention reads or writes
    input_size: int
    std: float

    @property
    def params(self) -> dict[str, Any]:
        found = {name: part.params for name, part in self.parts.items()}
        if size := self.input_size:
            found["input_gate"] = matrix(self.std, size, self.stream[0])
            found["input_down"] = matrix(self.std, self.stream[0], size)
        return found | {"gain": Param((1,), 1.0, decay=False, buffer=True)}

    def __call__(self, p: Any, x_TD: Tensor, at: Context) -> tuple[Tensor, dict[str, Any]]:
        stats: dict[str, Any] = {}

        def run(x_TD: Tensor, *names: str) -> Tensor:
            for name in names:
                here = replace(at, branch=list(self.parts).index(name), ends_block=False)
                x_TD, stats[name] = call(name, self.parts[name], p[name], x_TD, here)
            return x_TD

        stream = list(x_TD.split(self.stream, 1))
        y_TD = run(x_TD := stream[0], "attn_norm")
        if self.shared is None:
            y_TD = run(y_TD, "attn")
        else:
            both = run(torch.cat([y_TD, stream[self.shared]], 1), "attn")
            y_TD, stream[self.shared] = both.tensor_split([self.stream[0]], 1)
        x_TD = x_TD + run(y_TD, "attn_out_norm")
        y_TD = run(x_TD, "mlp_norm", "mlp")
        if "moe" in self.parts:
            y_TD = run(y_TD, "dense_out_norm") + run(x_TD, "moe", "moe_out_norm")
        x_TD = x_TD + run(y_TD, "mlp_out_norm")
        if size := self.input_size:
            gate_TI = F.gelu(ops.linear(x_TD, p["input_gate"]), approximate="tanh")
            y_TD = ops.linear(gate_TI * stream[3][:, :size], p["input_down"])
            x_TD, stream[3] = x_TD + run(y_TD, "input_out_norm"), stream[3].roll(-size, 1)
        x_TD = (x_TD * p["gain"].local).to(x_TD.dtype)
        return torch.cat([x_TD, *stream[1:]], 1) if any(self.stream[1:]) else x_TD, stats
