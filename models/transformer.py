"""The built-in families as a `Model`."""

import copy
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

import fn_parallel as fp
from fn_parallel import Batch, InputError, Spec
from fn_parallel.core import recording
from fn_parallel.core.trees import with_leaves
from fn_parallel.data.rows import check_ids
from fn_parallel.models import decoder, families, flops, generation, hub_names
from fn_parallel.models.config import Config, Routers
from fn_parallel.models.families.family import Family
from fn_parallel.models.model import Model, Scope, Wholes
from fn_parallel.models.moe import Balancing
from fn_parallel.models.probe import Reach
from fn_parallel.models.tree import Decoder, describe

MAX_NEW_TOKENS = 2**20  # the cache is made for all of them at once
WIDTHS = (
    *("hidden_size", "intermediate_size", "moe_intermediate_size"),
    *("q_lora_rank", "kv_lora_rank", "n_embd", "n_inner"),
)


@dataclass(frozen=True, eq=False, kw_only=True)
class Transformer(Model):
    _family: Family
    _config: Config
    _balancing: Balancing = field(default_factory=Balancing)

    def loss(
        self, params: Decoder, batch: Batch, key: Tensor | None = None
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        self._check(batch.arrays)
        return decoder.loss(self._config, self._balancing, params, batch, key)

    def logits(self, params: Decoder, batch: Batch) -> Tensor:
        self._check(batch.arrays)
        return generation.logits(self._config, params, batch)

    def generate(
        self,
        params: Decoder,
        prompts: Sequence[Sequence[int]],
        spec: Spec,
        *,
        max_new_tokens: int = 64,
        temperature: float = 0.0,
        seed: int = 0,
        stop: Collection[int] = (),
    ) -> list[list[int]]:
        prompts = [[int(token) for token in prompt] for prompt in prompts]
        if not prompts or not all(prompts):
            raise InputError("there must be a prompt, and each needs at least one token.")
        if not (0 <= max_new_tokens <= MAX_NEW_TOKENS and 0 <= temperature < math.inf):
            raise InputError(
                f"temperature must be finite and 0 or more, and max_new_tokens from 0 to "
                f"{MAX_NEW_TOKENS}."
            )
        last = max(map(len, prompts)) + max(1, max_new_tokens) - 2
        tokens = torch.tensor([token for prompt in prompts for token in prompt])
        self._check({"tokens": tokens, "positions": torch.tensor([last])})
        axes, key = spec.row_axes(params.embed.layout.mesh), fp.key(seed)
        return generation.generate(
            self._config, params, prompts, axes, max_new_tokens, temperature, key, stop
        )

    def balanced(
        self,
        balance: float | None = None,
        balance_over: Scope = "micro_batch",
        z_loss: float = 0.0,
        bias_rate: float = 0.0,
    ) -> Model:
        if bias_rate and (experts := self._config.experts) and not experts.selection_bias:
            raise InputError(
                f"bias_rate needs a selection bias, which the files of a "
                f"{self.hf_config['model_type']} model have no place for. Use balance instead."
            )
        balance = self._balancing.balance if balance is None else balance
        return replace(self, _balancing=Balancing(balance, balance_over, z_loss, bias_rate))

    def update_biases(self, params: Any, aux: Mapping[str, Tensor]) -> Any:
        if not (self._balancing.bias_rate and self._config.experts):
            return params
        load_LE, moved = aux["expert_load"], {}
        signs_LE = (load_LE.sum(1, keepdim=True) - load_LE * load_LE.shape[1]).sign()
        biases = {p: x for p, x in fp.leaves(params).items() if p.endswith(".selection_bias")}
        for (path, bias), signs_E in zip(biases.items(), signs_LE, strict=True):
            if bias.layout.held:
                step_E = signs_E.to(bias.local.dtype) * self._balancing.bias_rate
                moved[path] = fp.Sharded(bias.local + step_E, bias.layout)
        return with_leaves(params, moved)

    def _check(self, arrays: Mapping[str, Tensor]) -> None:
        check_ids(arrays, self._config.vocab)
        table = self._config.learned_positions

        def judge(last: np.ndarray) -> None:
            if last.max() >= table:
                raise InputError(
                    f"the model has {table} learned positions, too few for {last.max() + 1} "
                    "tokens. Use shorter rows."
                )

        if table and arrays["positions"].numel():
            recording.check(judge, arrays["positions"].amax())

    def _reach(self, length: int = 0) -> Reach:
        return Reach(later_tokens=False, other_documents=False)

    def _routers(self) -> Routers | None:
        return self._family.routers(experts) if (experts := self._config.experts) else None

    def _flops(self, params: Any) -> flops.Flops:
        return flops.counter(self._config, params)

    def _narrower(self) -> Model | None:
        widths = {key: getattr(self._family, key, None) or 0 for key in WIDTHS}
        halved = {key: width // 2 for key, width in widths.items() if width >= 32}
        config = {k: v for k, v in self.hf_config.items() if k not in self._family.aliases}
        try:
            narrower = from_config(config | halved).balanced(**vars(self._balancing))
        except InputError:  # the heads no longer fit
            return None
        return narrower if halved else None

    def _notes(self) -> list[str]:
        return self._family.notes()

    def _about(self) -> dict[str, Any]:
        return {}

    def _exported_config(self) -> dict[str, Any]:
        return self._family.exported(dict(self._hf_config))

    def _named(self, wholes: Wholes) -> Wholes:
        return hub_names.named(self._family, wholes)


def from_config(config: Mapping[str, Any]) -> Model:
    """A model with fresh weights, from the contents of a Hugging Face config.json."""
    family = families.read(config)
    c = family.decoder()
    return Transformer(
        params=describe(c),
        vocab=c.vocab,
        _hf_config=copy.deepcopy(dict(config)),
        _family=family,
        _config=c,
        _balancing=Balancing(family.routers(c.experts).asked if c.experts else 0.0),
    )
