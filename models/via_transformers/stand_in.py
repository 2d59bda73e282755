"""A tensor that is made only if the module computes with it."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from fn_parallel.core import nodes


class StandIn(Tensor):
    make: Callable[[], Tensor]
    made: Tensor | None = None

    @classmethod
    def of(cls, make: Callable[[], Tensor], **facts: Any) -> Self:
        stand_in = torch.empty(0).as_subclass(cls)
        vars(stand_in).update(make=make, **facts)
        return stand_in

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = nodes.map_only(StandIn, StandIn.value, (args, kwargs))
        return func(*args, **kwargs or {})

    def value(self) -> Tensor:
        if self.made is None:
            self.made = self.make()
        return self.made
