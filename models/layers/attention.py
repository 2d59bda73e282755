"""The attention layer."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fn_parallel import (
    Axes,
    Dim,
    InputError,
    Param,
    Sharded,
    all_gather,
    fold_in,
    ops,
    psum,
    reduce_scatter,
)
from fn_parallel.core import fast, recording
from fn_parallel.models.layers.context import Context
from fn_parallel.models.layers.leaves import Weights, add_bias, affine, biases, matrix, ones, zeros
from fn_parallel.models.layers.norms import plus_one, wide_norm
from fn_parallel.models.layers.rotary import Angles, Rotary
from fn_parallel.ops.attention.causal import Mask, attend
from fn_parallel.ops.attention.sequence import key_heads, split_attention, take_heads
from fn_parallel.ops.weights import linears

Qkv = tuple[Tensor, Tensor, Tensor]


@dataclass(frozen=True, kw_only=True)
class Heads:
    """What all attention has in common: four steps, of which only `project` differs.

    A spec splits "heads", so H counts this rank's. S counts the positions that `rows` gave.
    """

    width: int
    heads: int
    rotary: Rotary | None = None
    window: int | None = None  # how many keys a query sees, if not all
    score_gain: float = 1.0  # on the scores, beside 1 / sqrt(a head's size)
    dropout: float = 0.0
    qkv_bias: bool = False
    o_bias: bool = False
    std: float = 0.02  # of the initial matrices
    output_gain: float = 1.0  # on the initial `o`

    def __post_init__(self) -> None:
        if (self.window is not None and self.window < 1) or not 0 <= self.dropout < 1:
            raise InputError("attention needs a window of 1 or more, and a dropout below 1.")

    def __call__(self, p: Weights, x_TD: Tensor, at: Context) -> tuple[Tensor, None]:
        x_BSD = self.rows(p, x_TD, at)
        y_BSHK = self.attend(p, *self.project(p, x_BSD, at), at)
        return self.output(p, y_BSHK, at), None

    def rows(self, p: Weights, x_TD: Tensor, at: Context) -> Tensor:
        """[B, S, D]. Ranks that split both the heads and the positions gather those positions."""
        return rows_for(p, x_TD, at)

    def project(self, p: Weights, x_BSD: Tensor, at: Context) -> Qkv:
        """Rotated queries [B, S, H, K], and keys and values [B, S, G, K]."""
        raise NotImplementedError

    def attend(self, p: Weights, q: Tensor, k: Tensor, v: Tensor, at: Context) -> Tensor:
        """[B, S, H, K]: causal attention within documents, wherever the other positions are."""
        q, seeds_BH = q if self.score_gain == 1 else q * self.score_gain, None
        if self.dropout and at.seeds is not None:
            heads_H = torch.arange(q.shape[2], device=q.device) + p["o"].span("heads").start
            seeds_BH = fold_in(at.row_keys()[:, None], heads_H)
        mask = Mask(at.row_positions_BS, self.window, self.dropout, seeds_BH)
        sinks_H, joined = self._sinks(p), p["o"].axes("heads") & at.axes
        if at.cache is not None:
            return at.cache.attend(q, k, v, at.row_positions_BS, self.window, sinks_H)
        if at.sequence.axes.size > 1:
            return split_attention((q, k, v), mask, at.sequence, joined, sinks_H)
        return attend(q, k, v, mask, sinks_H)

    def output(self, p: Weights, y_BSHK: Tensor, at: Context) -> Tensor:
        """[T, D]: the heads through `o`, summed over ranks, for this rank's own tokens."""
        return output_of(p, y_BSHK, at)

    def _sinks(self, p: Weights) -> Tensor | None:
        return None

    def _angles(self, p: Weights, x_BSD: Tensor, at: Context) -> Angles | None:
        if self.rotary is None:
            return None
        angles = at.angles.get(self.rotary.name)
        if angles is None:  # the decoder makes the tables only for layers that `walk` finds
            angles = self.rotary.angles(at.row_positions_BS.to(x_BSD.device), x_BSD.dtype)
        if at.sequence.axes.size == 1:
            return angles
        return _at_columns(angles, at, p["o"].axes("heads") & at.axes)


@dataclass(frozen=True, kw_only=True)
class Attention(Heads):
    """`heads` of `head_size` features, which share `kv_heads` keys and values.

    Its matrices are `q`, `k`, `v` and `o`. With `qk_norm`, an epsilon, each head's query and key
    get an RMS norm, or with `norm_all_heads` all of a token's together. A `rotary` that is narrower
    than a head turns its first features. It runs as `rows`, `project`, `attend` and `output`, which
    you may call too.

    With `offset_norms`, those norms are as `OffsetNorm` is. `sinks` gives each head a score that
    takes a share of the softmax. If `gated`, a step `gate` comes before `output`. With a
    `sharpening` of (b, n), the query at position i is multiplied by `1 + b * log(1 + i // n)`.
    """

    kv_heads: int
    head_size: int
    qk_norm: float | None = None
    norm_all_heads: bool = False
    offset_norms: bool = False
    sinks: bool = False
    gated: bool = False
    sharpening: tuple[float, int] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.heads % self.kv_heads:
            raise InputError(
                f"num_key_value_heads ({self.kv_heads}) must divide the {self.heads} heads."
            )
        if self.offset_norms and self.qk_norm is None:
            raise InputError("offset_norms needs a qk_norm.")
        if self.rotary and 2 * len(self.rotary.frequencies) > self.head_size:
            raise InputError(f"the rotary frequencies are too many for a head of {self.head_size}.")

    @property
    def params(self) -> dict[str, Param]:
        d, heads = self.width, Dim("heads", self.heads, self.head_size)
        shared = Dim("heads", self.kv_heads, self.head_size, even=True)
        counts = {"q_norm": self.heads, "k_norm": self.kv_heads}
        norm = zeros if self.offset_norms else ones
        norms = {
            k: norm(self.head_size * (n if self.norm_all_heads else 1)) for k, n in counts.items()
        }
        gate = {"o_gate": matrix(self.std, heads, d)} | biases(self.qkv_bias, o_gate=heads)
        return {
            "q": matrix(self.std, heads, d),
            "k": matrix(self.std, shared, d),
            "v": matrix(self.std, shared, d),
            "o": matrix(self.std * self.output_gain, d, heads),
            **({} if self.qk_norm is None else norms),
            **biases(self.qkv_bias, q=heads, k=shared, v=shared),
            **biases(self.o_bias, o=d),
            **({"sinks": zeros(Dim("heads", self.heads))} if self.sinks else {}),
            **(gate if self.gated else {}),
        }

    def __call__(self, p: Weights, x_TD: Tensor, at: Context) -> tuple[Tensor, None]:
        x_BSD = self.rows(p, x_TD, at)
        y_BSHK = self.attend(p, *self.project(p, x_BSD, at), at)
        return self.output(p, self.gate(p, y_BSHK, x_BSD), at), None

    def gate(self, p: Weights, y_BSHK: Tensor, x_BSD: Tensor) -> Tensor:
        """The heads, and if `gated` times a sigmoid of the input through `o_gate`."""
        if not self.gated:
            return y_BSHK
        return y_BSHK * by_head(affine(p, "o_gate", x_BSD), self.head_size).sigmoid()

    def _sinks(self, p: Weights) -> Tensor | None:
        return p["sinks"].local if self.sinks else None

    def project(self, p: Weights, x_BSD: Tensor, at: Context) -> Qkv:
        angles = self._angles(p, x_BSD, at)

        def heads(name: str, y_TO: Tensor) -> Tensor:
            return by_head(add_bias(p, name, y_TO.unflatten(0, x_BSD.shape[:2])), self.head_size)

        def rotated(name: str, y_TO: Tensor) -> Tensor:
            y, eps = heads(name, y_TO), self.qk_norm or 0.0
            norm_K = None if self.qk_norm is None else p[name + "_norm"].local
            norm_K = plus_one(p[name + "_norm"]) if self.offset_norms else norm_K
            if norm_K is not None and self.norm_all_heads:
                y, norm_K = _normed_together(y, norm_K, p[name], eps), None
            if angles is not None and 2 * angles[0].shape[-1] == self.head_size:
                return ops.rotate(y, *angles, norm_K, eps)
            y = y if norm_K is None else wide_norm(y, norm_K, eps).to(y.dtype)
            if angles is None:
                return y
            turned = 2 * angles[0].shape[-1]
            return torch.cat([ops.rotate(y[..., :turned], *angles), y[..., turned:]], -1)

        q, k, v = linears(x_BSD.flatten(0, 1), p["q"], p["k"], p["v"])
        q_BSHK, k_BSGK, v_BSGK = rotated("q", q), rotated("k", k), heads("v", v)
        if self.sharpening:
            positions_BS = all_gather(at.positions, p["o"].axes("heads") & at.axes, 1)
            steps_BS = (positions_BS // self.sharpening[1]).to(fast.accumulation_dtype(q.dtype))
            q_BSHK = (q_BSHK * (1 + self.sharpening[0] * steps_BS.log1p())[..., None, None]).to(
                q.dtype
            )
        # Key heads that the ranks do not divide are whole on each.
        if p["k"].axes("heads").size < p["q"].axes("heads").size:
            wanted = key_heads(list(p["q"].span("heads")), self.heads // self.kv_heads)
            k_BSGK, v_BSGK = take_heads(k_BSGK, wanted), take_heads(v_BSGK, wanted)
        return q_BSHK, k_BSGK, v_BSGK


def rows_for(p: Weights, x_TD: Tensor, at: Context) -> Tensor:
    x_BSD = x_TD.unflatten(0, at.positions.shape)
    return all_gather(x_BSD, p["o"].axes("heads") & at.axes, 1).contiguous()


def output_of(p: Weights, y_BSHK: Tensor, at: Context) -> Tensor:
    heads, y_BSD = p["o"].axes("heads"), ops.linear(y_BSHK.flatten(2), p["o"])
    y_BSD = psum(reduce_scatter(y_BSD, heads & at.axes, 1), heads - at.axes)
    return add_bias(p, "o", y_BSD.flatten(0, 1))


def _normed_together(y_BSHK: Tensor, weight: Tensor, matrix: Sharded, eps: float) -> Tensor:
    """`weight` is for all heads, and `y` has those that this rank has of the matrix."""
    own, wide_BSHK = matrix.span("heads"), y_BSHK.to(fast.accumulation_dtype(y_BSHK.dtype))
    squares_BS11 = psum(wide_BSHK.square().sum((2, 3), keepdim=True), matrix.axes("heads"))
    weight_HK = weight.view(-1, y_BSHK.shape[3])[own.start : own.stop]
    return (wide_BSHK * (squares_BS11 / len(weight) + eps).rsqrt() * weight_HK).to(y_BSHK.dtype)


def by_head(x: Tensor, size: int) -> Tensor:
    return x.unflatten(-1, (x.shape[-1] // size, size))


@torch.compiler.disable
def _at_columns(angles: Angles, at: Context, gathered: Axes) -> Angles:
    columns_S = at.sequence.columns(at.row_positions_BS.shape[1], gathered)
    columns_S = recording.to_device(columns_S, angles[0].device)
    return angles[0][:, columns_S], angles[1][:, columns_S]
