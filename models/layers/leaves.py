"""The usual kinds of leaf, and a matmul with its bias."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from fn_parallel import Dim, Param, Sharded, normal, ops

Weights = Mapping[str, Sharded]


@dataclass(frozen=True)
class Normal:
    std: float

    def __call__(self, key: Tensor, positions: Tensor) -> Tensor:
        return self.std * normal(key, positions)


def matrix(std: float, *shape: Dim | int, tied: bool = False) -> Param:
    return Param(shape, Normal(std), tied=tied)


def ones(size: int) -> Param:
    return Param((size,), 1.0, decay=False)


def zeros(size: Dim | int) -> Param:
    return Param((size,), 0.0, decay=False)


def biases(wanted: bool, **sizes: Dim | int) -> dict[str, Param]:
    return {f"{name}_bias": zeros(size) for name, size in sizes.items() if wanted}


def affine(p: Weights, name: str, x: Tensor) -> Tensor:
    return add_bias(p, name, ops.linear(x, p[name]))


def add_bias(p: Weights, name: str, x: Tensor) -> Tensor:
    """`x` plus the bias of the matrix with this name, if it has one."""
    return x + p[name + "_bias"].local if name + "_bias" in p else x
