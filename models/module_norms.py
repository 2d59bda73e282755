"""Norms written out. torch's own give wrong higher derivatives: they take a mean for a constant."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fn_parallel.core import fast


class WrittenOut(TorchFunctionMode):
    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return TWINS.get(func, func)(*args, **kwargs or {})


def _standard(x: Tensor, dims: range, weight: Any, bias: Any, eps: float) -> Tensor:
    y = x.to(fast.wide(x.dtype))
    y = y - y.mean(tuple(dims), keepdim=True)
    y = y * (y.square().mean(tuple(dims), keepdim=True) + eps).rsqrt()
    y = y if weight is None else y * weight
    return (y if bias is None else y + bias).to(x.dtype)


def _layer(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    return _standard(input, range(-len(normalized_shape), 0), weight, bias, eps)


def _instance(x: Tensor, **given: Any) -> Tensor:
    if given["running_mean"] is not None:  # fixed, or else the module is refused for changing it
        return F.instance_norm(x, **given)
    shape = -1, *[1] * (x.ndim - 2)
    weight, bias = (w if w is None else w.view(shape) for w in (given["weight"], given["bias"]))
    return _standard(x, range(2, x.ndim), weight, bias, given["eps"])


def _weight(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    return v * (g / torch.norm_except_dim(v, 2, dim))


TWINS: dict[Any, Any] = {
    F.layer_norm: _layer,
    torch.layer_norm: _layer,
    F.instance_norm: _instance,
    torch._weight_norm: _weight,
}
