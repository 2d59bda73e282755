"""Routing as the truth did, wherever rounding alone could have decided a choice.

One token sent to another expert changes that expert's gradient far more than rounding does, and
would hide a bug or pass for one. Tokens are known by their scores, so that this needs to know
nothing of layouts or layers, and serves any router that takes a top-k.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fn_parallel import _torch

NEAR = 32  # epsilons of the type computed in, as a share of the spread of a token's scores
ROWS = 256  # tokens matched at a time


class _Watch(_torch.DispatchMode):
    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # blocks stay compiled

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **kwargs or {})
        if func is torch.ops.fn_parallel.top_k.default:
            return self.choose(args[0], out)
        if func is torch.ops.aten.topk.default and (scores := args[0]).ndim > 1:
            dim, largest = args[2] if args[2:] else -1, args[3] if args[3:] else True
            if largest and dim in (-1, scores.ndim - 1):
                rows = self.choose(scores.flatten(0, -2), out[1].flatten(0, -2))
                return scores.gather(-1, rows.view_as(out[1])), rows.view_as(out[1])
        return out

    def choose(self, scores_TE: Tensor, chosen_TK: Tensor) -> Tensor:
        raise NotImplementedError


class Recording(_Watch):
    def __init__(self) -> None:
        super().__init__()
        self.rows: dict[str, list[Tensor]] = {}

    def choose(self, scores_TE: Tensor, chosen_TK: Tensor) -> Tensor:
        row = torch.cat([_finite(scores_TE), chosen_TK], 1)
        self.rows.setdefault(_kind(scores_TE, chosen_TK), []).append(row.cpu())
        return chosen_TK

    def routes(self) -> dict[str, Tensor]:
        """For each kind of choice, every token's scores and then its choices."""
        return {kind: torch.cat(rows) for kind, rows in self.rows.items()}


class Following(_Watch):
    def __init__(self, routes: Mapping[str, Tensor], dtype: torch.dtype) -> None:
        super().__init__()
        self.routes, self.near = routes, NEAR * torch.finfo(dtype).eps
        self.moved: set[str] = set()  # the truth's tokens that would have gone elsewhere

    def choose(self, scores_TE: Tensor, chosen_TK: Tensor) -> Tensor:
        kind, (_, experts), k = _kind(scores_TE, chosen_TK), scores_TE.shape, chosen_TK.shape[1]
        if kind not in self.routes or k == experts or not len(scores_TE):
            return chosen_TK
        known_NE, theirs_NK = self.routes[kind].split([experts, k], 1)
        own_TE, best_TK = _finite(scores_TE), scores_TE.topk(k + 1).values
        reach_T = self.near * own_TE.std(1)
        tied = (best_TK[:, -2] - best_TK[:, -1] <= reach_T).nonzero()[:, 0]
        chosen_TK = chosen_TK.clone()
        for rows in tied.split(ROWS) if len(tied) else ():
            distance, match = torch.cdist(own_TE[rows], known_NE).min(1)
            theirs = theirs_NK[match].long()
            differs = (theirs.sort(1).values != chosen_TK[rows].sort(1).values).any(1)
            differs &= distance <= reach_T[rows] * experts**0.5
            chosen_TK[rows[differs]] = theirs[differs]
            self.moved |= {f"{kind} {token}" for token in match[differs].tolist()}
        return chosen_TK


def _kind(scores_TE: Tensor, chosen_TK: Tensor) -> str:
    return f"{chosen_TK.shape[1]} of {scores_TE.shape[1]}"


def _finite(scores_TE: Tensor) -> Tensor:
    """Experts that are ruled out have the lowest number of their type."""
    return torch.where(scores_TE < -1e30, 0, scores_TE).double()
