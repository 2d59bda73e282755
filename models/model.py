"""A model as users hold it: a description, the functions over its weights, and its files."""

import json
import math
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

import fn_parallel as fp
from fn_parallel import Batch, InputError, Mesh, Spec
from fn_parallel.core import fast
from fn_parallel.core.batch import IGNORE
from fn_parallel.core.params import empty
from fn_parallel.core.settings import blame
from fn_parallel.core.trees import map_leaves, with_leaves
from fn_parallel.io import checkpoint, hub
from fn_parallel.models import decoder, families, generation, weights
from fn_parallel.models.config import Config
from fn_parallel.models.family import Family
from fn_parallel.models.moe import Balancing
from fn_parallel.models.tree import Decoder, describe

PRECISIONS = {
    "fp64": torch.float64,
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}
MAX_NEW_TOKENS = 2**20  # the cache is made for all of them at once


@dataclass(frozen=True, eq=False)
class Model:
    """A decoder-only language model. Make one with `from_pretrained` or `from_config`."""

    hf_config: Mapping[str, Any]  # its config.json
    _family: Family
    _config: Config
    _folder: Path | None = None  # with its config and tokenizer
    _files: dict[str, bytes] = field(default_factory=dict, repr=False)  # as they were when read
    _weights: Callable[[], Path] | None = None  # finds, or downloads, its weights
    _balancing: Balancing = field(default_factory=Balancing)

    @cached_property
    def params(self) -> Decoder:
        """The tree of `Param`s. It takes no memory."""
        return describe(self._config)

    def load(self, spec: Spec, mesh: Mesh, precision: str | None = None, seed: int = 0) -> Decoder:
        """This rank's parts of the master weights: read if the model has any, else drawn.

        `precision` is "fp64", "fp32", "bf16" or "fp16"; by default bf16 on a GPU, else fp32.
        """
        if self._weights is None:
            layouts = self._layouts(spec, mesh, precision)
            return fp.initialize(self.params, layouts, fp.fold_in(fp.key(seed), "weights"))
        params = self._blank(spec, mesh, precision)
        with mesh.agree():
            folder = self._weights()
        if checkpoint.is_one(folder):
            checkpoint.fill(fp.leaves({"params": params}), folder, mesh)
        else:
            with mesh.agree():
                weights.read(folder, self._family, fp.leaves(params))
        return params

    def _blank(self, spec: Spec, mesh: Mesh, precision: str | None) -> Decoder:
        return map_leaves(empty, self._layouts(spec, mesh, precision))

    def _layouts(self, spec: Spec, mesh: Mesh, precision: str | None) -> Decoder:
        precision = precision or default_precision(mesh)
        if precision not in PRECISIONS:
            raise InputError(f'precision "{precision}" is not one of {", ".join(PRECISIONS)}.')
        return spec.resolve(self.params, mesh, PRECISIONS[precision])

    def loss(
        self, params: Decoder, batch: Batch, key: Tensor | None = None
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """The summed cross-entropy of this rank's tokens, their number of targets, and statistics.

        Dropout draws from `key`, and is off without one. An MoE reports "expert_load", the tokens
        that chose each expert: [MoE layers, experts]. With a balance loss or a z-loss the sum has
        those too, and "cross_entropy", "balance_loss" and "z_loss" report the means, unweighted.
        """
        self._check(batch.arrays)
        return decoder.loss(self._config, self._balancing, params, batch, key)

    def logits(self, params: Decoder, batch: Batch) -> Tensor:
        """[rows, positions, vocabulary] for this rank's rows."""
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
        """Each prompt's continuation, up to and including a `stop` token, on every rank.

        Temperature 0 is greedy. A draw depends on the seed and the prompt's place in the list.
        """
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
        balance: float = 0.0,
        balance_over: Literal["micro_batch", "sequence"] = "micro_batch",
        z_loss: float = 0.0,
        bias_rate: float = 0.0,
    ) -> "Model":
        """The model with these weights on its experts' balancing; a dense one has none to weigh.

        See docs/models.md. For `bias_rate`, call `update_biases` after each step.
        """
        if balance_over not in ("micro_batch", "sequence"):
            raise InputError(f'balance_over is "micro_batch" or "sequence", not "{balance_over}".')
        if bias_rate and (experts := self._config.experts) and not experts.selection_bias:
            raise InputError(
                f"bias_rate needs a selection bias, which the files of a "
                f"{self.hf_config['model_type']} model have no place for. Use balance instead."
            )
        return replace(self, _balancing=Balancing(balance, balance_over, z_loss, bias_rate))

    def update_biases(self, params: Decoder, aux: Mapping[str, Tensor]) -> Decoder:
        """Move each selection bias by `bias_rate` towards even loads, given a step's `aux`."""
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
        """Of all ranks' rows, so that all refuse together."""
        vocab, table = self._config.vocab, self._config.learned_positions
        for name in () if fast.transformed() else sorted({"tokens", "targets"} & set(arrays))[::-1]:
            ids = arrays[name].numpy()
            bad = (ids >= vocab) | (ids < 0) & ((ids != IGNORE) | (name == "tokens"))
            if bad.any():
                raise InputError(f"token id {ids[bad][0]} is outside the vocabulary of {vocab}.")
        if (
            table
            and not fast.transformed()
            and (last := arrays["positions"].numpy().max(initial=0)) >= table
        ):
            raise InputError(
                f"the model has {table} learned positions, too few for {last + 1} tokens. "
                "Use shorter rows."
            )

    def _notes(self) -> list[str]:
        """What the config asks for and does not get."""
        unused = filter(self.hf_config.get, ("router_aux_loss_coef", "aux_loss_alpha"))
        text = "the config's {} is not used; moe.balance sets the weight of the balance loss."
        return [*map(text.format, unused), *self._family.notes()]

    def export(self, params: Decoder, folder: str | Path, dtype: torch.dtype | None = None) -> None:
        """Write a Hugging Face folder, by default in the source's dtype. All ranks must call it."""
        wholes = ((path, leaf.whole()) for path, leaf in fp.leaves(params).items())
        self._export(wholes, Path(folder), dtype, params.embed.layout.mesh)

    def _export(
        self,
        wholes: Iterator[tuple[str, Tensor]],
        folder: Path,
        dtype: torch.dtype | None,
        mesh: Mesh,
    ) -> None:
        config = self._family.exported(dict(self.hf_config))
        source = config.pop("torch_dtype", None) or config.get("dtype")
        named = {str(known): known for known in PRECISIONS.values()}
        dtype = dtype or named.get(f"torch.{source}", torch.float32)
        config["dtype"] = config["torch_dtype"] = str(dtype).removeprefix("torch.")
        files = self._files | {"config.json": json.dumps(config, indent=2).encode()}
        with checkpoint.creating(folder, mesh) as partial, checkpoint.writing(folder, mesh):
            try:
                if mesh.rank == 0:
                    leaves, wide = fp.leaves(self.params), fast.wide(dtype)
                    cast = (
                        (p, x.to("cpu", wide if leaves[p].buffer else dtype)) for p, x in wholes
                    )
                    weights.write(partial, self._family, cast)
                    for name, content in files.items():
                        (partial / name).write_bytes(content)
            finally:
                for _ in wholes:  # every rank takes part in every gather
                    pass


def default_precision(mesh: Mesh) -> Any:
    return "bf16" if mesh.device.type == "cuda" else "fp32"


def from_config(config: Mapping[str, Any]) -> Model:
    """A model with fresh weights, from the contents of a Hugging Face config.json."""
    family = families.read(config)
    return Model(dict(config), family, family.decoder())


def from_pretrained(name: str | Path) -> Model:
    """A model from a hub id, a Hugging Face folder, a checkpoint, or a run's `out`.

    A folder with a config.json and no weights starts fresh. No weight is read until `load`.
    """
    name = os.path.expanduser(name)
    folder = hub.locate(name, hub.MODEL_FILES + hub.TOKENIZER_FILES)
    folder = [folder, *checkpoint.of_run(folder).values()][-1]
    files = folder / "model" if checkpoint.is_one(folder) else folder
    config = hub.read_json(files / "config.json")
    with blame(files / "config.json"):
        model = from_config(config)

    def find_weights() -> Path:
        found = folder if Path(name).is_dir() else hub.locate(name, (hub.SHARDS, hub.INDEX))
        if not (checkpoint.is_one(found) or hub.has_weights(found)):
            raise InputError(f"{name} has no safetensors weights, and pickles are never read.")
        return found

    fresh = Path(name).is_dir() and not checkpoint.is_one(folder) and not hub.has_weights(folder)
    contents = hub.read_files(files, hub.MODEL_FILES + hub.TOKENIZER_FILES)
    return replace(model, _folder=files, _files=contents, _weights=None if fresh else find_weights)
