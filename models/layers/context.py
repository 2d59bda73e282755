"""What a layer knows beside its weights and its input."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fn_parallel import Axes, InputError, all_gather, fold_in
from fn_parallel.core import keys, recording
from fn_parallel.core.sequence import Sequence
from fn_parallel.models.layers.rotary import Angles
from fn_parallel.ops.attention.cache import Cache

OWN_DRAWS = 2**16  # keeps the keys of `Context.key` apart from those of dropout


@dataclass(frozen=True, kw_only=True)
class Context:
    """A layer's `at`: where this rank's T tokens are.

    `positions` [B, S] has each one's position in its document, and `real` [T] is False at padding.
    `axes` are those that split the tokens, by rows or by positions.
    """

    positions: Tensor
    real: Tensor
    axes: Axes

    sequence: Sequence
    columns_S: Tensor  # the tokens' places in their rows
    row_positions_BS: Tensor  # of whole rows, on the host or on the device
    angles: Mapping[str, Angles]  # for whole rows, by the name of their `Rotary`
    # The step's key, each row's number in the step, and the block's in the model. They are mixed
    # only if a layer draws.
    seeds: tuple[Tensor, Tensor, Tensor] | None = None
    branch: int = 0  # of the block
    draws: int = 0  # tells the layers of one branch apart
    ends_block: bool = False  # whether the layer's result is only added to its block's output
    balancing: bool = False  # whether routers' statistics are wanted for a loss
    cache: Cache | None = None
    following_TD: Tensor | None = None  # for a `Lookahead`: the embeddings of the tokens after

    @property
    def key(self) -> Tensor | None:
        """[T]: a random key for each token, the same under every spec. None in evaluation."""
        return (
            None
            if self.seeds is None
            else self._token_keys(OWN_DRAWS * (1 + self.draws) + self.branch)
        )

    def whole_rows(self, x_T: Tensor) -> Tensor:
        """[T, ...] as [B, S, ...] with all of each row, for a layer that mixes positions.

        A row may end in padding. Pass the result to `own_tokens`, to get this rank's part.
        """
        if self.cache is not None:
            raise InputError("in generation, a layer must use `at.whole_rows` always or never.")
        x_BS = x_T.unflatten(0, self.positions.shape)
        return x_BS if self.sequence.axes.size == 1 else _in_order(x_BS, self.sequence)

    def own_tokens(self, y_BS: Tensor) -> Tensor:
        """This rank's [T, ...] of whole rows [B, S, ...]."""
        return (y_BS if self.sequence.axes.size == 1 else y_BS[:, self.columns_S]).flatten(0, 1)

    def row_keys(self) -> Tensor:
        assert self.seeds is not None
        key, rows_B, block = self.seeds
        return fold_in(fold_in(key, rows_B), block)

    def dropout(self, x_TD: Tensor, rate: float) -> Tensor:
        """An element's fate depends on its row, column and feature, and so not on the mesh."""
        if not rate or self.seeds is None:
            return x_TD
        features_D = torch.arange(x_TD.shape[1], device=x_TD.device)
        return keys.dropout(x_TD, rate, self._token_keys(self.branch)[:, None], features_D)

    def part(self, number: int, is_built_in: bool = False) -> "Context":
        """The context for a layer's part 1 or 2, which gets keys of its own.

        A recomputation skips the result of a layer that `ends_block`. A user's layer might read
        that result, so only a part that `is_built_in` keeps the flag.
        """
        ends_block = self.ends_block and is_built_in
        return replace(self, draws=3 * self.draws + number, ends_block=ends_block)

    def _token_keys(self, use: int) -> Tensor:
        return fold_in(fold_in(self.row_keys(), -1 - use)[:, None], self.columns_S).flatten()


@torch.compiler.disable
def _in_order(x_BS: Tensor, sequence: Sequence) -> Tensor:
    order_S = sequence.columns(x_BS.shape[1] * sequence.axes.size, sequence.axes).argsort()
    return all_gather(x_BS, sequence.axes, 1)[:, recording.to_device(order_S, x_BS.device)]
