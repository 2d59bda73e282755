"""Dense matmuls that a compiled graph must leave as they are. Autograd does not see them."""

import torch
from torch import Tensor

from fn_parallel.core.fast import accumulation_dtype
from fn_parallel.core.sums import GradientSum, token


def write_product(out: Tensor, a: Tensor, b: Tensor, add: bool) -> None:
    """Write `a @ b` to `out`, or add it, with no rounding to the type of `a` and `b`."""
    if not a.is_cpu and a.dtype != out.dtype and a.numel() and b.numel():
        torch.addmm(out, a, b, out.dtype, beta=int(add), out=out)
    else:
        out.addmm_(a.to(out.dtype), b.to(out.dtype), beta=int(add))


@torch.library.custom_op("fn_parallel::add_weight_gradient", mutates_args=())
def add_weight_gradient(sink: Tensor, dy_TO: Tensor, x_TI: Tensor) -> Tensor:
    GradientSum.of(sink).write(write_product, dy_TO.mT, x_TI)
    return token()


@torch.library.custom_op("fn_parallel::wide_product", mutates_args=())
def wide_product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, never rounded below float32."""
    out = a.new_empty(len(a), b.shape[1], dtype=accumulation_dtype(a.dtype))
    write_product(out, a, b, add=False)
    return out


@torch.library.custom_op("fn_parallel::sum_of_products", mutates_args=())
def sum_of_products(dys: list[Tensor], ws: list[Tensor]) -> Tensor:
    """The sum of each `dy @ w`. Put the thinnest first, since all the others read the sum too."""
    dx_TI = dys[0] @ ws[0]
    for dy_TO, w_OI in zip(dys[1:], ws[1:], strict=True):
        dx_TI.addmm_(dy_TO, w_OI)
    return dx_TI


add_weight_gradient.register_fake(lambda *_: token())
wide_product.register_fake(
    lambda a, b: a.new_empty(len(a), b.shape[1], dtype=accumulation_dtype(a.dtype))
)
sum_of_products.register_fake(lambda dys, ws: dys[0] @ ws[0])
