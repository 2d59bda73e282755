"""What a training step takes and returns."""

from typing import Any, NamedTuple

from torch import Tensor

from fn_parallel.core.trees import Tree


class State(NamedTuple):
    """All that changes between steps. Any other pytree would do as well."""

    params: Tree
    opt_state: Any
    step: int  # steps taken so far
    key: Tensor
