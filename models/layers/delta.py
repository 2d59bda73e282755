"""Gated DeltaNet: linear attention by the gated delta rule."""

from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from fn_parallel import Dim, InputError, Param, ops, uniform
from fn_parallel.core import fast, recording
from fn_parallel.models.layers.attention import by_head, output_of, rows_for
from fn_parallel.models.layers.context import Context
from fn_parallel.models.layers.leaves import Weights, matrix, ones
from fn_parallel.models.layers.norms import wide_norm
from fn_parallel.ops.attention.cache import Kept
from fn_parallel.ops.attention.sequence import from_whole_rows, to_whole_rows
from fn_parallel.ops.convolution import convolve
from fn_parallel.ops.delta import gated_delta
from fn_parallel.ops.weights import linears

LENGTH_EPS = 1e-6  # in scaling queries and keys to length 1


@dataclass(frozen=True, kw_only=True)
class DeltaNet:
    """`value_heads` states of `key_size` by `value_size`, which share `heads` queries and keys.

    `q`, `k` and `v` each pass a convolution over `taps` positions. `a` sets how fast a state fades,
    `b` how much a token writes, and `z` gates the normed result before `o`. The state and the
    convolution restart at each document.

    A spec splits "heads". Ranks that split positions, in any way, exchange them for heads.
    """

    width: int
    heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int = 4
    eps: float = 1e-6
    std: float = 0.02

    def __post_init__(self) -> None:
        if self.value_heads % self.heads:
            raise InputError(
                f"linear_num_key_heads ({self.heads}) must divide linear_num_value_heads."
            )

    @property
    def params(self) -> dict[str, Param]:
        d, served = self.width, self.value_heads // self.heads
        keys, values, gates = (
            Dim("heads", self.heads, unit)
            for unit in (self.key_size, served * self.value_size, served)
        )
        convolved = {"q": keys, "k": keys, "v": values}
        projected = convolved | {"z": values, "b": gates, "a": gates}
        return {
            **{name: matrix(self.std, dim, d) for name, dim in projected.items()},
            **{
                f"{name}_conv": matrix(self.std, dim, 1, self.taps)
                for name, dim in convolved.items()
            },
            "a_bias": Param((gates,), 1.0, decay=False),
            "log_rate": Param((gates,), _log_rate, decay=False),
            "norm": ones(self.value_size),
            "o": matrix(self.std, d, values),
        }

    def __call__(self, p: Weights, x_TD: Tensor, at: Context) -> tuple[Tensor, None]:
        x_BSD, heads = rows_for(p, x_TD, at), len(p["o"].span("heads"))
        x_TD, joined = x_BSD.flatten(0, 1), p["o"].axes("heads") & at.axes
        found = *linears(x_TD, p["q"], p["k"], p["v"]), *(ops.linear(x_TD, p[n]) for n in "ba")
        parts = [by_head(y, size) for y, size in zip(found, self._sizes(), strict=True)]
        x_BSHF = torch.cat(parts, 2).unflatten(0, x_BSD.shape[:2])
        mine = (at.sequence.axes - joined).span(heads)
        mix = partial(self._mix, p, slice(mine.start, mine.stop))
        if at.cache is not None:
            y_BSHF = at.cache.recur(mix, x_BSHF, at.positions, at.real.view_as(at.positions))
        elif at.sequence.axes.size == 1:
            y_BSHF, _ = mix(x_BSHF, at.positions)
        else:
            positions_BS = recording.to_device(at.row_positions_BS, x_TD.device)
            y_BSHF, _ = mix(to_whole_rows(x_BSHF, at.sequence, joined), positions_BS)
            y_BSHF = from_whole_rows(y_BSHF, heads, at.sequence, joined)
        y_BSHV = wide_norm(by_head(y_BSHF.flatten(2), self.value_size), p["norm"].local, self.eps)
        z_BSHV = by_head(ops.linear(x_BSD, p["z"]), self.value_size).to(y_BSHV.dtype)
        return output_of(p, (y_BSHV * F.silu(z_BSHV)).to(x_TD.dtype), at), None

    def _sizes(self) -> list[int]:
        """A key head's features of `q`, `k`, `v`, `b` and `a`."""
        served = self.value_heads // self.heads
        return [self.key_size, self.key_size, served * self.value_size, served, served]

    def _mix(
        self,
        p: Weights,
        mine: slice,
        x_BSHF: Tensor,
        positions_BS: Tensor,
        real_BS: Tensor | None = None,
        kept: Kept = (),
    ) -> tuple[Tensor, Kept]:
        """Over whole rows, for some heads. Given `real`, it keeps what generation needs."""
        sizes, dtype = self._sizes(), x_BSHF.dtype
        served, (length, heads), wide = sizes[-1], x_BSHF.shape[1:3], fast.accumulation_dtype(dtype)

        def own(name: str, size: int) -> Tensor:
            return p[name].local.unflatten(0, (len(p[name].local) // size, size))[mine]

        x_BSHF, b, a = x_BSHF.split([sum(sizes[:3]), served, served], 3)
        x_BSF, marks_BS, state = x_BSHF.flatten(2), positions_BS, None
        if kept:
            x_BSF, state = torch.cat([kept[0], x_BSF], 1), kept[1]
            marks_BS = F.pad(positions_BS, (self.taps - 1, 0), value=1)
        filters = torch.cat([own(f"{n}_conv", s) for n, s in zip("qkv", sizes, strict=False)], 1)
        y_BSF = F.silu(convolve(x_BSF, filters.flatten(0, 2), marks_BS)[:, -length:])
        q, k, v = y_BSF.unflatten(2, x_BSHF.shape[2:]).split(sizes[:3], 3)
        q, k = (x * (x.square().sum(3, keepdim=True) + LENGTH_EPS).rsqrt() for x in (q, k))
        q, k = (x.to(dtype).repeat_interleave(served, 2) for x in (q * self.key_size**-0.5, k))
        rate = own("log_rate", served).to(wide).exp()
        g_BSH = (-rate * F.softplus(a.to(wide) + own("a_bias", served))).flatten(2)
        beta_BSH, v = b.to(wide).sigmoid().flatten(2), by_head(v.flatten(2), self.value_size)
        if real_BS is not None:  # padding leaves the state alone
            g_BSH, beta_BSH = g_BSH * real_BS[..., None], beta_BSH * real_BS[..., None]
        y_BSHV, state = gated_delta(q, k, v.to(dtype), g_BSH, beta_BSH, positions_BS, state)
        if real_BS is not None:
            x_BSF = x_BSF if kept else F.pad(x_BSF, (0, 0, self.taps - 1, 0))
            last_BW = real_BS.sum(1, keepdim=True) + torch.arange(self.taps - 1, device=v.device)
            kept = x_BSF.take_along_dim(last_BW[..., None], 1), state
        return y_BSHV.flatten(2).unflatten(2, (heads, sizes[2])), kept


def _log_rate(key: Tensor, positions: Tensor) -> Tensor:
    return (uniform(key, positions) * 15.99 + 0.01).log()
