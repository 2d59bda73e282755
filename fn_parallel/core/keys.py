"""Random numbers as a pure function of a key and an element's global position."""

import hashlib
from typing import Any

import torch
from torch import Tensor

from fn_parallel.core import recording
from fn_parallel.core.numbers import plain


def key(seed: int) -> Tensor:
    """A random key from a `seed`: an int64 scalar on the host.

    >>> fp.key(0).dtype
    torch.int64
    """
    # Mixed once more than `fold_in` mixes its data, or seed 1 at step 2 would be seed 2 at step 1.
    return _mix(_mix(torch.as_tensor(plain(_signed(seed)))))


def fold_in(key: Tensor, data: int | str | Tensor) -> Tensor:
    """An independent key for each value of `data`: a step, a name, or a tensor of positions.

    A tensor `key` and tensor `data` broadcast.

    >>> fp.fold_in(fp.fold_in(fp.key(0), "noise"), torch.arange(4)).shape
    torch.Size([4])
    """
    if isinstance(data, str):
        data = int.from_bytes(hashlib.sha256(data.encode()).digest()[:8], signed=True)
    if isinstance(data, int):
        return _mix(torch.as_tensor(key) ^ _mix(data))
    data = torch.as_tensor(plain(data), dtype=torch.int64)
    if isinstance(key, Tensor) and key.is_cuda and data.is_cpu:
        data = recording.to_device(data, key.device)
    # Inductor would take sums with an `arange` for index arithmetic, and do them in 32 bits.
    return _mix(_mix(data ^ 0 if torch.compiler.is_compiling() else data) ^ key)


def folded_in(key: Tensor, result: Tensor) -> Tensor:
    """The `data` for which `fold_in` gives a result."""
    return _unmix(_unmix(result) ^ key)


def uniform(key: Tensor, positions: Tensor) -> Tensor:
    """A float64 draw from (0, 1) for each position.

    `key` and the integer `positions` broadcast. A draw depends on those two alone.

    >>> whole = fp.uniform(fp.key(0), torch.arange(8))
    >>> fp.uniform(fp.key(0), torch.arange(4, 8)).equal(whole[4:])
    True
    """
    return (_shift(fold_in(key, positions), 12).double() + 0.5) * 2.0**-52


def normal(key: Tensor, positions: Tensor) -> Tensor:
    """A float64 draw from the standard normal distribution for each position.

    `key` and the integer `positions` broadcast.

    >>> fp.normal(fp.key(0), torch.arange(6).view(2, 3)).shape
    torch.Size([2, 3])
    """
    return torch.erfinv(2 * uniform(key, positions) - 1) * 2**0.5


def dropout(x: Tensor, rate: float, key: Tensor, positions: Tensor) -> Tensor:
    """Zero a share of the elements, and scale up the rest. Keys and positions broadcast to `x`."""
    return torch.where(fold_in(key, positions) >= threshold(rate), x / (1 - rate), 0)


def threshold(rate: float) -> int:
    """The key below which a share `rate` of all keys lie."""
    return int(rate * 2**64) - 2**63


def _mix(x: Any) -> Any:
    """SplitMix64's bijection, of a tensor or an int. int64 arithmetic wraps as uint64's would."""
    x = _signed(x + _signed(0x9E3779B97F4A7C15))
    x = _signed((x ^ _shift(x, 30)) * _signed(0xBF58476D1CE4E5B9))
    x = _signed((x ^ _shift(x, 27)) * _signed(0x94D049BB133111EB))
    return x ^ _shift(x, 31)


def _unmix(x: Tensor) -> Tensor:
    x = (x ^ _shift(x, 31) ^ _shift(x, 62)) * _signed(pow(0x94D049BB133111EB, -1, 2**64))
    x = (x ^ _shift(x, 27) ^ _shift(x, 54)) * _signed(pow(0xBF58476D1CE4E5B9, -1, 2**64))
    return (x ^ _shift(x, 30) ^ _shift(x, 60)) - _signed(0x9E3779B97F4A7C15)


def _shift(x: Any, bits: int) -> Any:
    return (x >> bits) & ((1 << 64 - bits) - 1)


def _signed(x: Any) -> Any:
    return (x + 2**63) % 2**64 - 2**63 if isinstance(x, int) else x
