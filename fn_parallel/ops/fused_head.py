"""The head's three matmuls on Hopper, which pass over the rows that have no target.

Prompts and padding are often half of a fine-tune's rows. The caller puts those last, and the
kernels read from the device where they begin, so one recording serves any documents.
"""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from fn_parallel.core import fast
from fn_parallel.core.batch import IGNORE
from fn_parallel.core.layout import Sharded
from fn_parallel.core.sums import GradientSum, token
from fn_parallel.ops.weights import Dense, weight_of

TILE = 128  # `kernels.head.TILE`, which cannot be imported where there is no Triton


def serves(x_TD: Tensor, head_VD: Sharded) -> bool:
    """The first matmul needs bf16's range. Ranks that split the vocabulary all answer alike."""
    axes = head_VD.axes("vocab")
    last = axes.span(head_VD.layout.shape[0], axes.size - 1)
    suits = isinstance(weight_of(head_VD), Dense) and len(last) > 0
    suits = suits and x_TD.dtype != torch.float16 and x_TD.shape[1] % 8 == 0
    return suits and fast.applies(x_TD) and fast.beats_cublas(x_TD.device)


class FusedHead(NamedTuple):
    """A kind of weight that serves only the first `used` rows."""

    matrix: Tensor
    used: Tensor
    sink: Any = None

    @classmethod
    def of(cls, head_VD: Tensor, targets_T: Tensor) -> Self:
        """The rows that have a target must come first."""
        count = (targets_T != IGNORE).sum(dtype=torch.int32)
        used = (count + TILE - 1) // TILE * TILE
        return cls(head_VD.contiguous(), used.clamp(max=len(targets_T)))

    def exponentials(self, x_TD: Tensor, columns_T: Tensor) -> list[Tensor]:
        """As `kernels.head.forward` gives them."""
        return _exponentials(x_TD.contiguous(), self.matrix, columns_T, self.used)

    def input_gradient(self, dy_TV: Tensor) -> Tensor:
        return _input_gradient(dy_TV, self.matrix, self.used)

    def own_gradient(self, dy_TV: Tensor, x_TD: Tensor) -> Tensor:
        return _own_gradient(self.sink, dy_TV, x_TD.contiguous(), self.used)


@torch.library.custom_op("fn_parallel::head", mutates_args=())
def _exponentials(x: Tensor, w: Tensor, columns: Tensor, used: Tensor) -> list[Tensor]:
    from fn_parallel.ops.kernels import head

    return head.forward(x, w, columns, used)


@torch.library.custom_op("fn_parallel::head_backward", mutates_args=())
def _input_gradient(dy: Tensor, w: Tensor, used: Tensor) -> Tensor:
    from fn_parallel.ops.kernels import head

    return head.input_gradient(dy, w, used)


@torch.library.custom_op("fn_parallel::add_head_gradient", mutates_args=())
def _own_gradient(sink: Tensor, dy: Tensor, x: Tensor, used: Tensor) -> Tensor:
    from fn_parallel.ops.kernels import head

    GradientSum.of(sink).write(head.own_gradient, dy, x, used)
    return token()


@_exponentials.register_fake
def _(x: Tensor, w: Tensor, *_: Tensor) -> list[Tensor]:
    terms = x.new_empty(len(x), -(-len(w) // 8) * 8)[:, : len(w)]
    return [terms, *(x.new_empty(len(x), dtype=torch.float32) for _ in range(3))]


_input_gradient.register_fake(lambda dy, w, _: dy.new_empty(len(dy), w.shape[1]))
_own_gradient.register_fake(lambda *_: token())
