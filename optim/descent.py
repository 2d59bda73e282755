"""SGD, with the numbers of `torch.optim.SGD`."""

from typing import Any

from torch import Tensor

from fn_parallel.optim.rules import Slots, leafwise
from fn_parallel.optim.schedules import Schedule
from fn_parallel.optim.transforms import Transformation


def sgd(lr: float | Schedule, momentum: float = 0.0, weight_decay: float = 0.0) -> Transformation:
    """Gradient descent. As in `torch.optim.SGD`, the decay is added to the gradient.

    `lr` is a rate or a `schedule`. The state has `step`, and with `momentum` a `velocity` by path.

    >>> w = {"w": torch.ones(2)}
    >>> tx = optim.sgd(0.1, momentum=0.9)
    >>> tx.update({"w": torch.tensor([3.0, -4.0])}, tx.init(w), w)[0]
    {'w': tensor([-0.3000,  0.4000])}
    """

    def scalars(step: Any, decay: bool) -> tuple[Any, ...]:
        return -(lr(step) if callable(lr) else lr), weight_decay * decay, momentum

    heavy = isinstance(momentum, Tensor) or momentum  # a tensor has a derivative even at 0
    return leafwise(_sgd, ["velocity"] if heavy else [], scalars=scalars)


def _sgd(grad: Tensor, weight: Tensor, slots: Slots, scalars: Any, _: bool) -> tuple[Tensor, Slots]:
    size, decay, momentum = scalars
    direction = grad + weight * decay
    if not slots:
        return direction * size, ()
    velocity = slots[0] * momentum + direction
    return velocity * size, (velocity,)
