"""An elementwise pass over tensors that live on the host, done by the GPU a piece at a time."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fn_parallel.core import host

PIECE = 2**23  # elements
LANES = 3  # so that one piece comes up while another goes down


def in_pieces(
    run: Callable[[list[Tensor]], list[Tensor]],
    inputs: Sequence[Tensor],
    given: Sequence[Tensor | None],
    device: torch.device,
) -> list[Tensor]:
    """`run(inputs)`, each result written over a `given` tensor, or else to new pinned memory."""
    flat = [x.flatten() for x in inputs]
    results = {i: x for i, x in enumerate(given) if x is not None}
    for turn, start in enumerate(range(0, max(1, len(flat[0])), PIECE)):
        cut = slice(start, start + PIECE)
        with host.beside(device, turn % LANES):
            for i, x in enumerate(run([x[cut].to(device, non_blocking=True) for x in flat])):
                if i not in results:
                    results[i] = host.pinned(inputs[0].shape, x.dtype, device)
                results[i].view(-1)[cut].copy_(x, non_blocking=True)
    host.settle(device)
    return [results[i] for i in range(len(given))]
