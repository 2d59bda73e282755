"""The built-in families as a `Model`."""

import copy
import dataclasses
import json
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial, reduce
from typing import Any

import msgspec
import torch
from torch import Tensor

import fn_parallel as fp
from fn_parallel import Batch, InputError, Mesh, Param, Spec, _torch
from fn_parallel.core import recording
from fn_parallel.core.settings import blame
from fn_parallel.core.trees import Tree, with_leaves
from fn_parallel.data.rows import check_ids, check_positions, sequence_of
from fn_parallel.engine.written_out import written_out
from fn_parallel.models import (
    derived,
    families,
    flops,
    hub_names,
    layer_trial,
    mesh_trial,
    outputs,
    peft,
    replacing,
    via_transformers,
)
from fn_parallel.models.balancing import Balancing, Routers, Scope, moved_biases
from fn_parallel.models.decoder import Decoder, Params
from fn_parallel.models.families import towers
from fn_parallel.models.families.family import Family
from fn_parallel.models.generation import Generator
from fn_parallel.models.initial import stored_in
from fn_parallel.models.layer_trial import Limits
from fn_parallel.models.layers import Layer
from fn_parallel.models.layers.layer import identity, is_built_in, walk
from fn_parallel.models.model import ABOUT, MODIFIED, Model, Wholes
from fn_parallel.models.objective import Objective
from fn_parallel.models.places import Place
from fn_parallel.models.probe import Reach
from fn_parallel.ops.attention.cache import Cache

WIDTHS = (
    *("hidden_size", "intermediate_size", "moe_intermediate_size"),
    *("q_lora_rank", "kv_lora_rank", "n_embd", "n_inner"),
)
ABOUT_FORMAT = 1


@dataclass(frozen=True, eq=False, kw_only=True)
class Transformer(Model):
    _family: Family
    _decoder: Decoder
    _findings: layer_trial.Findings
    _balancing: Balancing = field(default_factory=Balancing)
    _mtp_weight: float = 0.0
    _apart: Callable[[], bool] = bool  # whether its source has one by one what is usually stacked
    _source: dict[str, Param] = field(default_factory=dict, repr=False)  # the stored leaves
    _replacements: list[tuple[str, Callable[[Any], Layer]]] = field(default_factory=list)
    _replaced: list[str] = field(default_factory=list)  # the paths of the layers that those changed
    # Of a source that had replaced layers: those layers and its leaves, until each is back.
    _still_to_replace: list[str] = field(default_factory=list)
    _still_to_place: list[str] = field(default_factory=list)
    _own_layers: tuple[Layer, ...] = ()  # one of each, for `jit` to see what their code reads
    _longer: dict[int, Limits] = field(default_factory=dict)  # by length; its copies share it

    def replace(self, pattern: str, make: Callable[[Any], Layer]) -> Model:
        decoder, changed = replacing.replaced(self._decoder, pattern, make)
        replacing.check_kept(self._source, self._decoder, decoder)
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
            _longer={},
        )
        return model.with_mtp(self._mtp_weight).balanced(
            **vars(self._balancing)
        )  # which may no longer suit it

    def with_mtp(self, weight: float) -> Model:
        if not 0 <= weight < math.inf:
            raise InputError(
                f"the weight of multi-token prediction must be 0 or more, not {weight}."
            )
        model = self._with_lookaheads() if weight and not self._decoder.mtp else self
        ahead = {p: x for p, x in fp.leaves(model.params).items() if p.startswith("mtp.")}
        ahead = {path: dataclasses.replace(x, frozen=not weight) for path, x in ahead.items()}
        return dataclasses.replace(
            model, params=with_leaves(model.params, ahead), _mtp_weight=weight
        )

    def _with_lookaheads(self) -> "Transformer":
        """Their weights are among what was carried, unless the model is fresh."""
        if not (layers := self._family.lookaheads()):
            raise InputError("this model has no layers of multi-token prediction.")
        decoder, family, carried = (
            dataclasses.replace(self._decoder, mtp=layers),
            self._family,
            self._carried,
        )
        described = fp.leaves(decoder.params)
        shapes = {path: x.sizes for path, x in described.items() if path.startswith("mtp.")}

        def read(leaves: dict[str, fp.Sharded], mesh: Mesh) -> Any:
            with mesh.agree():
                tensors = carried.open() if carried else None
                if not (tensors and any(map(family.looks_ahead, tensors.files))):
                    raise InputError("the weights have no layers of multi-token prediction.")
                return hub_names.read(tensors, family, shapes, leaves)

        own = {
            p: dataclasses.replace(x, tied=described[p].tied)
            for p, x in fp.leaves(self.params).items()
        }
        own |= (
            stored_in({path: described[path] for path in shapes}, read, partial(read, {}))
            if self._read
            else {}
        )
        return dataclasses.replace(
            self,
            params=with_leaves(decoder.params, own),
            _decoder=decoder,
            _findings=layer_trial.try_layers(decoder, self._replaced),
            _source=self._source | {path: x for path, x in own.items() if x.stored},
            _carried=carried and carried.without(family.looks_ahead),
        )

    def loss(
        self, params: Params, batch: Batch, key: Tensor | None = None
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        self._check_batch(batch)
        self._reach().check(batch)
        if self._objective:
            self._objective.check(batch)
        shapes = self._running_stats()
        with written_out():
            return outputs.loss(
                self._decoder,
                shapes,
                self._balancing,
                self._mtp_weight,
                self._objective,
                params,
                batch,
                key,
            )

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

    def _generator(self, prompts: list[list[int]], limit: int) -> Generator:
        last = max(map(len, prompts)) + max(1, limit) - 2
        tokens = torch.tensor([token for prompt in prompts for token in prompt])
        self._check({"tokens": tokens, "positions": torch.tensor([last])})
        cached = not self._limits(last + 1).needs_whole_rows
        caches = [Cache(last + 1) for _ in self._decoder.layers] if cached else []
        return Generator(partial(outputs.next_logits, self._decoder, caches), caches)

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
        paths = [x for x in fp.leaves(params) if x.endswith(".selection_bias") and self._runs(x)]
        return moved_biases(params, paths, aux["expert_load"], self._balancing.bias_rate)

    def _check_batch(self, batch: Batch) -> None:
        self._check(batch.arrays)
        limits = self._limits(batch.arrays["positions"].shape[-1])
        limits.check_splits(batch.axes, sequence_of(batch).axes)

    def _check(self, arrays: Mapping[str, Tensor]) -> None:
        for path in self._still_to_replace + self._still_to_place:
            raise InputError(
                f"these weights were trained with another {path}, and files hold no "
                "code. Call `replace` on the model as you did then, or give that Python file."
            )
        check_ids(arrays, self._decoder.vocab)
        table = self._decoder.learned_positions or self._decoder.most_positions
        kind = "learned positions" if self._decoder.learned_positions else "positions of short RoPE"
        if table:
            check_positions(arrays["positions"], table, kind)

    def _limits(self, length: int = 0) -> Limits:
        """In rows of this length, or of any tried before. One length is tried for each doubling."""
        length = min(length, layer_trial.MAX_LENGTH)
        is_new = all(length.bit_length() > tried.bit_length() for tried in self._longer)
        if self._own_layers and length > layer_trial.LENGTH and is_new:
            self._longer[length] = self._try_longer(length)
        return reduce(Limits.__or__, self._longer.values(), self._findings.limits)

    @torch.compiler.disable
    def _try_longer(self, length: int) -> Limits:
        """As narrow as its layers allow, which saves time and changes nothing that they read."""
        with recording.outside(), _torch.without_dispatch_modes(), _torch.without_transforms():
            model: Any = self
            with suppress(Exception):  # a user's layer may insist on its width
                while narrower := model._narrower():
                    model = narrower
            return layer_trial.try_longer(model._decoder, self._replaced, length)

    def _layouts(self, spec: Spec, mesh: Mesh, precision: str | None) -> Tree:
        with blame(spec.source):
            rows, positions = spec.row_axes(mesh), spec._sequence(mesh).axes
            self._limits().check_splits(rows, positions, bool(spec.pipeline))
        return super()._layouts(spec, mesh, precision)

    def _try_on(self, spec: Spec, mesh: Mesh) -> None:
        is_whole = not (self._still_to_replace or self._still_to_place)
        if self._own_layers and is_whole and not self._findings.limits.error:
            layouts = self._layouts(spec, mesh, "fp32")
            mesh_trial.check(self._decoder, self._replaced, layouts, spec, mesh)

    def _with_stored(self, params: Tree) -> Model:
        return dataclasses.replace(self, params=params, _read=True, _source=fp.leaves(params))

    def _reach(self, length: int = 0) -> Reach:
        limits = self._limits(length)
        return (
            Reach()
            if limits.error
            else Reach(limits.reads_later_tokens, limits.reads_other_documents)
        )

    def _needs_all_rows(self) -> bool:
        return self._objective is not None

    def _config_keys(self) -> set[str]:
        return set(self._family.__struct_fields__) - {"beside"}

    def _is_built_in(self) -> bool:
        return True

    def _with(self, objective: Objective | None) -> Model:
        return dataclasses.replace(self, _objective=objective)

    def _routers(self) -> Routers | None:
        if not (count := sum(len(x.experts) for x in self._running_stats().values())):
            return None
        return dataclasses.replace(self._family.routers(count), biased=len(self._biases) == count)

    def _runs(self, path: str) -> bool:
        return bool(self._mtp_weight) or not path.startswith("mtp.")

    def _running_stats(self) -> dict[str, outputs.StatsShapes]:
        return {name: x for name, x in self._findings.stats.items() if self._runs(name)}

    def _not_matrices(self) -> set[str]:
        return {path for path in self._paths if not self._runs(path)}

    @cached_property
    def _biases(self) -> list[str]:
        return [x for x in self._paths if x.endswith(".selection_bias") and self._runs(x)]

    @cached_property
    def _paths(self) -> list[str]:
        return list(fp.leaves(self.params))

    def _has_fresh_experts(self) -> bool:
        named = fp.leaves(self.params).items()
        return any(not x.stored for path, x in named if ".experts." in path or "router" in path)

    def _flops(self, params: Any) -> flops.Flops | None:
        return flops.counter(
            dataclasses.replace(self._decoder, mtp=self._decoder.mtp * bool(self._mtp_weight)),
            params,
        )

    def _narrower(self) -> Model | None:
        widths = {key: getattr(self._family, key, None) or 0 for key in WIDTHS}
        halved = {key: width // 2 for key, width in widths.items() if width >= 32}
        config = {
            k: v for k, v in towers.text_of(self.hf_config).items() if k not in self._family.aliases
        }
        try:
            narrower: Any = from_config(config | halved)
            narrower = narrower._with_lookaheads() if self._decoder.mtp else narrower
            narrower = narrower.with_mtp(self._mtp_weight)._with(self._objective)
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
            if self._is_modified() or self._decoder.mtp
            else dataclasses.replace(
                self, params=decoder.params, _decoder=decoder, _findings=findings
            )
        )

    def _notes(self) -> list[str]:
        error = self._findings.limits.error
        return self._family.notes() + [f"a new layer failed on the CPU, at {error}"] * bool(error)

    def _is_modified(self) -> bool:
        return bool(self._still_to_replace or self._replaced)

    def _about(self) -> dict[str, Any]:
        flags = {"mtp": bool(self._decoder.mtp), "experts_apart": self._apart()}
        about = {"format": ABOUT_FORMAT, **flags} if any(flags.values()) else {}
        if not self._is_modified():
            return about
        named = fp.leaves(self.params)
        return about | {
            "format": ABOUT_FORMAT,
            "replaced": self._still_to_replace + self._replaced,
            "shapes": {path: param.sizes for path, param in named.items()},
            "buffers": [path for path, param in named.items() if param.buffer],
        }

    def _exported_files(self) -> dict[str, bytes]:
        return self._files | (
            {ABOUT: json.dumps(self._about()).encode()} if self._is_modified() else {}
        )

    def _adapter_places(self, targets: Sequence[str]) -> dict[str, Place]:
        if self._is_modified():
            raise InputError("peft's base model would lack the replaced layers. Export it merged.")
        return peft.places(self._family, targets)

    def _module_names(self) -> dict[str, str]:
        paths = [path for path in self._paths if not path.startswith("mtp.")]
        return peft.whole_names(self._family, paths)

    def _with_vocab(self, size: int) -> Model:
        own = {"vocab_size": size}
        own |= {"vocab_size_per_layer_input": size} if "inputs" in self._decoder.params else {}
        decoder = dataclasses.replace(self._decoder, vocab=size)
        params = derived.grown(self.params, fp.leaves(decoder.params))
        return dataclasses.replace(
            self._with_config(derived.changed(self._hf_config, own)),
            params=params,
            vocab=size,
            _family=msgspec.structs.replace(self._family, **own),
            _decoder=decoder,
            _source={path: x for path, x in fp.leaves(params).items() if x.stored},
        )

    def _stale_copies(self) -> dict[str, str]:
        """Carried copies of a table that has since grown, which the export must write anew."""
        held = self._carried.tensors() if self._carried and not self._decoder.mtp else {}
        return {
            n: x
            for n, x in self._family.copies().items()
            if n in held and len(held[n]) != self.vocab
        }

    def _exported_carried(self, dtype: torch.dtype) -> Wholes:
        stale = self._stale_copies()
        return ((name, x) for name, x in super()._exported_carried(dtype) if name not in stale)

    def _streamed(self, wholes: Wholes) -> Wholes:
        return hub_names.named(
            self._family, wholes, {}, self._family.fuses_experts and not self._apart()
        )

    def _carries(self, kind: Callable[[str], bool]) -> bool:
        return bool(self._carried and any(map(kind, self._carried.tensors())))

    def _exported_family(self) -> Family:
        """With no tower to put beside it, the text model is exported alone."""
        has_tower = self._carries(self._family.in_a_tower)
        return self._family if has_tower else msgspec.structs.replace(self._family, beside=None)

    def _exported_config(self) -> dict[str, Any]:
        family = self._exported_family()
        config = family.exported(towers.text_of(self._hf_config))
        if not (self._decoder.mtp or self._carries(family.looks_ahead)):
            config = family.without_mtp(config)
        if family.beside:
            config = towers.around(config, self._hf_config, family.tie_word_embeddings)
        if self._is_modified():
            config.pop("architectures", None)
            config["model_type"] = MODIFIED + config["model_type"]
        return config

    def _named(self, wholes: Wholes) -> Wholes:
        copies = self._family.copies() if self._decoder.mtp else self._stale_copies()
        return hub_names.named(
            self._exported_family(),
            wholes,
            copies,
            self._family.fuses_experts and not self._apart(),
        )


def from_config(config: Mapping[str, Any]) -> Model:
    """A model with fresh weights, from the contents of a Hugging Face config.json.

    >>> sizes = {"vocab_size": 16, "n_embd": 8, "n_layer": 1, "n_head": 2}
    >>> list(models.from_config({"model_type": "gpt2"} | sizes).params)
    ['embed', 'positions', 'layers', 'norm']
    """
    if not families.has(config):
        via_transformers.require(f'model_type "{config.get("model_type")}" is not built in, and')
        from fn_parallel.models.via_transformers import loading

        return loading.from_config(copy.deepcopy(dict(config)))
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
