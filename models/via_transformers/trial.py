"""Trying a model on short rows, to learn what of ours it can run on, and what it reads.

It runs on this process's CPU with random matrices, as the probe of any model does.
"""

import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import fn_parallel as fp
from fn_parallel import InputError, _torch
from fn_parallel.core import recording
from fn_parallel.models import probe
from fn_parallel.models.balancing import Routers
from fn_parallel.models.via_transformers import attention, balancing, experts, logits

# A row, the same with another end, and one whose second document is the first row's start.
ROWS = [probe.ROW, probe.OTHER_END, probe.OTHER_START[:4] + probe.ROW[:4]]
POOLED = re.compile("compress|minimax_m3_sparse")  # among a config's `layer_types`
POSITIONS = [range(8), range(8), [0, 1, 2, 3] * 2]


@dataclass(frozen=True)
class Findings:
    takes_positions: bool = True
    our_attention: bool = False  # whether it gets our masks, and our attention where that fits
    attends: bool = False  # whether that does fit anywhere
    reach: probe.Reach = field(default_factory=probe.Reach)
    routers: Routers | None = None
    top_k: int = 0  # if its auxiliary loss is Mixtral's kind, which pools the layers
    sigmoid: Mapping[str, bool] = field(default_factory=dict)  # by the path of the experts


def run(model: Any) -> Findings:
    """`model` is a `CausalLM`."""
    with (
        _torch.without_dispatch_modes(),
        _torch.without_transforms(),
        recording.outside(),
        torch.random.fork_rng([]),
        torch.no_grad(),
        warnings.catch_warnings(action="ignore"),
    ):
        return _Trial(model).findings()


class _Trial:
    def __init__(self, model: Any) -> None:
        self.model, self.params = model, model._random_weights()
        ids, positions = (
            torch.tensor(ROWS) % (model.vocab or 8),
            torch.tensor([*map(list, POSITIONS)]),
        )
        self.batch = fp.data.batch(ids, probe.SPEC, probe.MESH, positions=positions)

    def output(self, findings: Findings, rows: int = 3, **more: Any) -> Any:
        batch, copies = self.batch.rows(0, rows), self.model._copies.unused()
        return self.model._output(copies, self.params, False, batch.axes, batch, findings, **more)

    def findings(self) -> Findings:
        tried: dict[bool, Tensor] = {}
        for told in False, True:
            with suppress(Exception):  # it may take no positions, or run only on a GPU
                tried[told] = logits.whole(self.output(Findings(told)).logits)
        if any(x.shape[1] != len(ROWS[0]) for x in tried.values()):
            raise InputError(
                "the module gives logits for more than its tokens. Give it a loss of your own."
            )
        if not tried:
            return self.with_routers(Findings()) if self.model._has_experts() else Findings()
        # Some count their positions from another number, and must be left to.
        told = True in tried and (False not in tried or _same(tried[True][:2], tried[False][:2]))
        found, theirs = Findings(told), tried[told]
        # Keys that are pooled in blocks would pass our masks, and only in longer rows than these.
        config = self.model._copies.pattern.config.get_text_config()
        compresses = bool(POOLED.search(str(getattr(config, "layer_types", None))))
        counting = mock.patch.object(attention, "attend", wraps=attention.attend)
        with suppress(Exception), counting as attend:
            ours = logits.whole(self.output(replace(found, our_attention=True)).logits)
            if _same(ours[:2], theirs[:2]) and not compresses:
                found, theirs = replace(found, our_attention=True, attends=attend.called), ours
        if theirs.isfinite().all() and not _same(theirs[1, 6:], theirs[0, 6:]):
            apart = _same(theirs[2, 4:], theirs[0, :4]) and not compresses
            found = replace(
                found, reach=probe.Reach(not _same(theirs[1, :6], theirs[0, :6]), not apart)
            )
        return self.with_routers(found) if self.model._has_experts() else found

    def with_routers(self, found: Findings) -> Findings:
        config, stacks = self.model._hf_config, self.model._stacks
        biased = bool(stacks) and all(x.selection_bias for x in stacks)
        is_asked = config.get("output_router_logits")
        if "output_router_logits" in config and (is_asked or not biased):
            top_k = getattr(self.model._copies.pattern.config, "num_experts_per_tok", None) or 1
            with suppress(Exception):
                output = self.output(found, 1, router_logits=True)
                if share := balancing.share_of_theirs(output, top_k, self.batch.rows(0, 1)):
                    asked = config["router_aux_loss_coef"] * share * bool(is_asked)
                    return replace(found, routers=Routers(asked), top_k=top_k)
        if is_asked:
            raise InputError(balancing.UNKNOWN)
        counted: list[Any] = []
        with suppress(Exception):
            self.output(found, 1, counted=counted)
        if not stacks or len(counted) != len(stacks):
            return found
        sigmoid = {
            x.path: experts.uses_sigmoid(y) for x, (_, y) in zip(stacks, counted, strict=True)
        }
        return replace(found, routers=Routers(0.0, biased=biased), sigmoid=sigmoid)


def _same(a_SV: Tensor, b_SV: Tensor) -> bool:
    """In float32. What all positions have in common, such as a bias, is no measure of them."""
    spread = (b_SV - b_SV.mean(-2, keepdim=True)).norm()
    return bool((a_SV - b_SV).norm() <= 1e-4 * spread + 1e-6 * b_SV.norm())
