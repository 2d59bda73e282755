"""AdamW, with the numbers of `torch.optim.AdamW`."""

import math
from typing import Any

import torch
from torch import Tensor

from fn_parallel import _torch
from fn_parallel.core import fast
from fn_parallel.engine.fusion import CPU_PIECE
from fn_parallel.optim.rules import Slots, leafwise
from fn_parallel.optim.schedules import Schedule
from fn_parallel.optim.transforms import Transformation


def adamw(
    lr: float | Schedule,
    betas: tuple[float, float] = (0.9, 0.95),
    eps: float = 1e-8,
    weight_decay: float = 0.1,
) -> Transformation:
    """Adam with decoupled weight decay, on the leaves whose `Param` decays.

    `lr` is a rate or a `schedule`. The state has `step`, and `mu` and `nu` by path.

    >>> w = {"w": torch.ones(2)}
    >>> tx = optim.adamw(0.1)
    >>> tx.update({"w": torch.tensor([3.0, -4.0])}, tx.init(w), w)[0]
    {'w': tensor([-0.1000,  0.1000])}
    """

    def scalars(step: Any, decay: bool) -> tuple[Any, ...]:
        # In float64: in float32, 1 - beta would lose most of its digits.
        rate, debias = lr(step) if callable(lr) else lr, (1 - betas[1] ** step) ** 0.5
        size = -rate * debias / (1 - betas[0] ** step)
        return 1 - betas[0], 1 - betas[1], eps * debias, size, -rate * weight_decay * decay

    return leafwise(_adamw, ["mu", "nu"], scalars=scalars)


def _adamw(
    grad: Tensor, weight: Tensor, slots: Slots, scalars: Any, _: bool
) -> tuple[Tensor, Slots]:
    mu_rate, nu_rate, eps, size, decay = scalars
    mu, nu = slots[0].lerp(grad, mu_rate), slots[1].lerp(grad * grad, nu_rate)
    # A root has no derivative at 0, where the moment of a weight that was never used stays.
    root = torch.where(nu > 0, nu, 1).sqrt() * (nu > 0) if fast.transformed() else nu.sqrt()
    return torch.addcdiv(weight * decay, mu * size, root + eps), (mu, nu)


@torch.library.custom_op("fn_parallel::adamw_", mutates_args=("mu", "nu", "weight"))
def _adamw_in_place(
    grad: Tensor, factors: Tensor, mu: Tensor, nu: Tensor, weight: Tensor, numbers: Tensor
) -> None:
    """`_adamw` of the gradient times its factors, with torch's fused kernel for the host."""
    factor, (mu_rate, nu_rate, eps, size, decay) = math.prod(factors.tolist()), numbers.tolist()
    # `size` and `eps` already include Adam's bias correction. A huge step count turns torch's off.
    late = [torch.tensor(1e30, device=weight.device)]
    pieces = [x.flatten().split(CPU_PIECE) for x in (grad, mu, nu, weight)]
    for g, m, n, w in zip(*pieces, strict=True):
        _torch.fused_adamw(
            *([w], [g.to(w.dtype) * factor], [m], [n], [], late),
            lr=-size,
            beta1=1 - mu_rate,
            beta2=1 - nu_rate,
            weight_decay=size and decay / size,
            eps=eps,
            amsgrad=False,
            maximize=False,
        )


vars(_adamw)["in_place"] = _adamw_in_place
