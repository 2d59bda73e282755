"""The built-in families as a `Model`."""

import copy
import dataclasses
import json
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

import fn_parallel as fp
from fn_parallel import Batch, InputError, Mesh, Param, Spec
from fn_parallel.core import recording
from fn_parallel.core.settings import blame
from fn_parallel.core.trees import Tree, with_leaves
from fn_parallel.data.rows import check_ids, sequence_of
from fn_parallel.engine.written_out import written_out
from fn_parallel.models import (
    families,
    flops,
    generation,
    hub_names,
    layer_trial,
    outputs,
    replacing,
)
from fn_parallel.models.balancing import Balancing, Routers, Scope
from fn_parallel.models.decoder import Decoder, Params
from fn_parallel.models.families.family import Family
from fn_parallel.models.layers import Layer
from fn_parallel.models.layers.layer import identity, is_built_in, walk
from fn_parallel.models.model import ABOUT, Model, Wholes
from fn_parallel.models.probe import Reach

MAX_NEW_TOKENS = 2**20  # the cache is made for all of them at once
WIDTHS = (
    *("hidden_size", "intermediate_size", "moe_intermediate_size"),
    *("q_lora_rank", "kv_lora_rank", "n_embd", "n_inner"),
)
# Before the model_type of an export with replaced layers, so that no engine runs it as the usual.
MODIFIED = "modified_"
ABOUT_FORMAT = 1


@dataclass(frozen=True, eq=False, kw_only=True)
class Transformer(Model):
    _family: Family
    _decoder: Decoder
    _findings: layer_trial.Findings
    _balancing: Balancing = field(default_factory=Balancing)
    _source: dict[str, Param] = field(default_factory=dict, repr=False)  # the stored leaves
    _replacements: list[tuple[str, Callable[[Any], Layer]]] = field(default_factory=list)
    _replaced: list[str] = field(default_factory=list)  # the paths of the layers that those changed
    # Of a source that had replaced layers: those layers and its leaves, until each is back.
    _still_to_replace: list[str] = field(default_factory=list)
    _still_to_place: list[str] = field(default_factory=list)
    _own_layers: tuple[Layer, ...] = ()  # one of each, for `jit` to see what their code reads

    def replace(self, pattern: str, make: Callable[[Any], Layer]) -> Model:
        decoder, changed = replacing.replaced(self._decoder, pattern, make)
        changed = list(dict.fromkeys([*self._replaced, *changed]))
        kept = {
            path: dataclasses.replace(param, stored=old.stored)
            for path, param in fp.leaves(decoder.params).items()
            if (old := self._source.get(path)) and old.sizes == param.sizes
        }
        to_replace = [path for path in self._still_to_replace if path not in changed]
        to_place = [path for path in self._still_to_place if path not in kept]
        own = {identity(x): x for _, x in walk(decoder) if not is_built_in(x)}
        model = dataclasses.replace(
            self,
            params=self.params if to_replace or to_place else with_leaves(decoder.params, kept),
            _decoder=decoder,
            _findings=layer_trial.try_layers(decoder, changed),
            _replacements=[*self._replacements, (pattern, make)],
            _replaced=changed,
            _still_to_replace=to_replace,
            _still_to_place=to_place,
            _own_layers=tuple(own.values()),
        )
        return model.balanced(**vars(self._balancing))  # which may no longer suit it

    def loss(
        self, params: Params, batch: Batch, key: Tensor | None = None
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        self._check_batch(batch)
        self._reach().check(batch)
        shapes = self._findings.stats
        with written_out():
            return outputs.loss(self._decoder, shapes, self._balancing, params, batch, key)

    def log_probs(self, params: Params, batch: Batch, key: Tensor | None = None) -> Tensor:
        self._check_batch(batch)
        self._reach().check(batch)
        return outputs.log_probs(self._decoder, params, batch, key)

    def hidden(self, params: Params, batch: Batch, key: Tensor | None = None) -> Tensor:
        self._check_batch(batch)
        return outputs.hidden(self._decoder, params, batch, key)

    def logits(self, params: Params, batch: Batch) -> Tensor:
        self._check_batch(batch)
        return outputs.logits(self._decoder, params, batch)

    def generate(
        self,
        params: Params,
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
        axes, key = spec.row_axes(params["embed"].layout.mesh), fp.key(seed)
        cached = not self._findings.limits.needs_whole_rows
        return generation.generate(
            self._decoder, params, prompts, axes, max_new_tokens, temperature, key, stop, cached
        )

    def balanced(
        self,
        balance: float | None = None,
        balance_over: Scope = "micro_batch",
        z_loss: float = 0.0,
        bias_rate: float = 0.0,
    ) -> Model:
        if bias_rate and (routers := self._routers()) and not routers.biased:
            raise InputError(
                f"bias_rate needs a selection bias, which the files of a "
                f"{self.hf_config['model_type']} model have no place for. Use balance instead."
            )
        balance = self._balancing.balance if balance is None else balance
        balancing = Balancing(balance, balance_over, z_loss, bias_rate)
        return dataclasses.replace(self, _balancing=balancing)

    def update_biases(self, params: Any, aux: Mapping[str, Tensor]) -> Any:
        if not (self._balancing.bias_rate and self._routers()):
            return params
        load_LE, moved = aux["expert_load"], {}
        signs_LE = (load_LE.sum(1, keepdim=True) - load_LE * load_LE.shape[1]).sign()
        biases = {p: x for p, x in fp.leaves(params).items() if p.endswith(".selection_bias")}
        for (path, bias), signs_E in zip(biases.items(), signs_LE, strict=True):
            if bias.layout.held:
                step_E = signs_E.to(bias.local.dtype) * self._balancing.bias_rate
                moved[path] = fp.Sharded(bias.local + step_E, bias.layout)
        return with_leaves(params, moved)

    def _check_batch(self, batch: Batch) -> None:
        self._check(batch.arrays)
        self._check_splits(sequence_of(batch).axes.size > 1)

    def _check(self, arrays: Mapping[str, Tensor]) -> None:
        for path in self._still_to_replace + self._still_to_place:
            raise InputError(
                f"these weights were trained with another {path}, and files hold no "
                "code. Call `replace` on the model as you did then, or give that Python file."
            )
        check_ids(arrays, self._decoder.vocab)
        table = self._decoder.learned_positions or self._decoder.most_positions
        kind = "learned positions" if self._decoder.learned_positions else "positions of short RoPE"

        def judge(last: np.ndarray) -> None:
            if last.max() >= table:
                raise InputError(
                    f"the model has {table} {kind}, too few for {last.max() + 1} "
                    "tokens. Use shorter rows."
                )

        if table and arrays["positions"].numel():
            recording.check(judge, arrays["positions"].amax())

    def _check_splits(self, splits_positions: bool, has_stages: bool = False) -> None:
        limits = self._findings.limits
        if limits.error and (splits_positions or has_stages):
            raise InputError(
                "split positions and pipelines need to try a new layer in float32 on the CPU. "
                f"Give it a plain torch path for that. It failed at {limits.error}"
            )
        if limits.mixes_by_itself and splits_positions:
            raise InputError(
                "a new layer mixes positions by itself, and would see only this rank's. Have it "
                'use `at.whole_rows`, or remove "sequence" from the spec.'
            )

    def _layouts(self, spec: Spec, mesh: Mesh, precision: str | None) -> Tree:
        with blame(spec.source):
            self._check_splits(spec._sequence(mesh).axes.size > 1, bool(spec.pipeline))
        return super()._layouts(spec, mesh, precision)

    def _with_stored(self, params: Tree) -> Model:
        return dataclasses.replace(self, params=params, _read=True, _source=fp.leaves(params))

    def _reach(self, length: int = 0) -> Reach:
        limits = self._findings.limits
        return (
            Reach()
            if limits.error
            else Reach(limits.reads_later_tokens, limits.reads_other_documents)
        )

    def _needs_all_rows(self) -> bool:
        return False

    def _routers(self) -> Routers | None:
        if not (count := sum(len(x.experts) for x in self._findings.stats.values())):
            return None
        biases = sum(path.endswith(".selection_bias") for path in self._paths)
        return dataclasses.replace(self._family.routers(count), biased=biases == count)

    @cached_property
    def _paths(self) -> list[str]:
        return list(fp.leaves(self.params))

    def _has_fresh_experts(self) -> bool:
        named = fp.leaves(self.params).items()
        return any(not x.stored for path, x in named if ".experts." in path or "router" in path)

    def _flops(self, params: Any) -> flops.Flops | None:
        return flops.counter(self._decoder, params)

    def _narrower(self) -> Model | None:
        widths = {key: getattr(self._family, key, None) or 0 for key in WIDTHS}
        halved = {key: width // 2 for key, width in widths.items() if width >= 32}
        config = {k: v for k, v in self.hf_config.items() if k not in self._family.aliases}
        try:
            narrower: Any = from_config(config | halved)
            for pattern, make in self._replacements:
                narrower = narrower.replace(pattern, make)
            narrower = narrower.balanced(**vars(self._balancing))
        except InputError:  # the heads no longer fit
            return None
        return narrower if halved and not narrower._findings.limits.error else None

    def _shallower(self, blocks: int) -> Model | None:
        layers = self._decoder.layers[-1:] * blocks
        decoder = dataclasses.replace(self._decoder, layers=layers, vocab=64, padding_token=None)
        findings = layer_trial.try_layers(decoder, [])
        return (
            None
            if self._about()
            else dataclasses.replace(
                self, params=decoder.params, _decoder=decoder, _findings=findings
            )
        )

    def _notes(self) -> list[str]:
        error = self._findings.limits.error
        return self._family.notes() + [f"a new layer failed on the CPU, at {error}"] * bool(error)

    def _about(self) -> dict[str, Any]:
        if not (replaced := self._still_to_replace + self._replaced):
            return {}
        named = fp.leaves(self.params)
        return {
            "format": ABOUT_FORMAT,
            "replaced": replaced,
            "shapes": {path: param.sizes for path, param in named.items()},
            "buffers": [path for path, param in named.items() if param.buffer],
        }

    def _exported_files(self) -> dict[str, bytes]:
        about = self._about()
        return self._files | ({ABOUT: json.dumps(about).encode()} if about else {})

    def _exported_config(self) -> dict[str, Any]:
        config = self._family.exported(dict(self._hf_config))
        if self._about():
            config.pop("architectures", None)
            config["model_type"] = MODIFIED + config["model_type"]
        return config

    def _named(self, wholes: Wholes) -> Wholes:
        return hub_names.named(self._family, wholes)


def from_config(config: Mapping[str, Any]) -> Model:
    """A model with fresh weights, from the contents of a Hugging Face config.json.

    >>> sizes = {"vocab_size": 16, "n_embd": 8, "n_layer": 1, "n_head": 2}
    >>> list(models.from_config({"model_type": "gpt2"} | sizes).params)
    ['embed', 'positions', 'layers', 'norm']
    """
    family = families.read(config)
    decoder = family.decoder()
    model = Transformer(
        params=decoder.params,
        vocab=decoder.vocab,
        _hf_config=copy.deepcopy(dict(config)),
        _family=family,
        _decoder=decoder,
        _findings=layer_trial.try_layers(decoder, []),
    )
    return model.balanced(routers.asked) if (routers := model._routers()) else model
