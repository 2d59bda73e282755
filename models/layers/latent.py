"""DeepSeek's multi-head latent attention."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fn_parallel import Dim, Param, ops
from fn_parallel.models.layers.attention import Heads, Qkv, by_head
from fn_parallel.models.layers.context import Context
from fn_parallel.models.layers.leaves import Weights, affine, biases, matrix, ones
from fn_parallel.models.layers.norms import rms_norm
from fn_parallel.models.layers.rotary import Rotary

EPS = 1e-6  # of the latents' norms, whatever the config says for the others


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Heads):
    """Attention whose keys and values are expanded from `kv_rank` features, and queries likewise.

    A query or key has `plain_size` features, and then those that `rotary` turns, which for keys
    are the same in all heads. `interleaved` RoPE turns the pairs (2i, 2i + 1). Its other fields
    and its steps are those of `Attention`.
    """

    rotary: Rotary
    q_rank: int | None
    kv_rank: int
    plain_size: int
    value_size: int
    interleaved: bool = True

    @property
    def rotary_size(self) -> int:
        return 2 * len(self.rotary.frequencies)

    @property
    def params(self) -> dict[str, Param]:
        def heads(size: int) -> Dim:
            return Dim("heads", self.heads, size)

        d, std, latent = self.width, self.std, self.kv_rank + self.rotary_size
        found = {
            "q": matrix(std, heads(self.plain_size + self.rotary_size), self.q_rank or d),
            "kv": matrix(std, heads(self.plain_size + self.value_size), self.kv_rank),
            "o": matrix(std * self.output_gain, d, heads(self.value_size)),
            "kv_latent": matrix(std, latent, d),  # the latent, and then the keys' rotary end
            "kv_latent_norm": ones(self.kv_rank),
        }
        if self.q_rank:
            found |= {"q_latent": matrix(std, self.q_rank, d), "q_latent_norm": ones(self.q_rank)}
            found |= biases(self.qkv_bias, q_latent=self.q_rank)
        return found | biases(self.qkv_bias, kv_latent=latent) | biases(self.o_bias, o=d)

    def project(self, p: Weights, x_BSD: Tensor, at: Context) -> Qkv:
        plain, rotary, angles = self.plain_size, self.rotary_size, self._angles(p, x_BSD, at)
        assert angles is not None

        def rotate(x: Tensor) -> Tensor:
            # Queries and keys are reordered alike, which leaves their products as they were.
            x = torch.cat([x[..., 0::2], x[..., 1::2]], -1) if self.interleaved else x
            return ops.rotate(x, *angles)

        q = (
            rms_norm(affine(p, "q_latent", x_BSD), p["q_latent_norm"], EPS)
            if self.q_rank
            else x_BSD
        )
        q, q_end = by_head(ops.linear(q, p["q"]), plain + rotary).split([plain, rotary], -1)
        kv, k_end = affine(p, "kv_latent", x_BSD).split([self.kv_rank, rotary], -1)
        kv = ops.linear(rms_norm(kv, p["kv_latent_norm"], EPS), p["kv"])
        k, v = by_head(kv, plain + self.value_size).split([plain, self.value_size], -1)
        k_end = rotate(k_end[:, :, None]).expand_as(q_end)
        return torch.cat([q, rotate(q_end)], -1), torch.cat([k, k_end], -1), v
