"""Clipping, with the numbers of `torch.nn.utils.clip_grad_norm_`."""

from typing import NamedTuple

from torch import Tensor

from fn_parallel.core import fast
from fn_parallel.core.layout import Sharded
from fn_parallel.core.trees import Tree, leaves, with_leaves
from fn_parallel.engine.fusion import scaled
from fn_parallel.engine.norm import global_norm
from fn_parallel.optim.transforms import Transformation, trainable


class ClipState(NamedTuple):
    norm: Tensor  # of the latest gradient, before clipping


def clip_by_global_norm(limit: float, order: float = 2.0) -> Transformation:
    """Scale the gradient down to a norm of `limit`. The state's `norm` is the one it had.

    `order` is that of the norm, and may be `math.inf`.

    >>> w = {"w": torch.ones(2)}
    >>> tx = optim.clip_by_global_norm(1.0)
    >>> tx.update({"w": torch.tensor([3.0, 4.0])}, tx.init(w), w)
    ({'w': tensor([0.6000, 0.8000])}, ClipState(norm=tensor(5.)))
    """

    def init(params: Tree) -> ClipState:
        leaf = next(iter((trainable(params) or leaves(params)).values()))
        x = leaf.local if isinstance(leaf, Sharded) else leaf
        return ClipState(x.new_zeros((), dtype=fast.accumulation_dtype(x.dtype)))

    def update(grads: Tree, state: ClipState, params: Tree) -> tuple[Tree, ClipState]:
        norm = global_norm(grads, order)
        factor = (limit / (norm + 1e-6)).clamp(max=1.0)
        clipped = {path: scaled(grad, factor) for path, grad in trainable(grads).items()}
        return with_leaves(grads, clipped), ClipState(norm)

    return Transformation(init, update)
