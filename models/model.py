"""A model as users hold it: a description, the functions over its weights, and its files."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import fn_parallel as fp
from fn_parallel import Batch, InputError, Mesh, Spec, ops
from fn_parallel.core import fast
from fn_parallel.core.batch import IGNORE
from fn_parallel.core.errors import suggest
from fn_parallel.core.params import empty
from fn_parallel.core.settings import blame, convert
from fn_parallel.core.trees import map_leaves
from fn_parallel.io import checkpoint, hub
from fn_parallel.models import decoder, weights
from fn_parallel.models.config import Config
from fn_parallel.models.family import UNSUPPORTED, Family
from fn_parallel.models.llama import Llama
from fn_parallel.models.mixtral import Mixtral
from fn_parallel.models.qwen3 import Qwen3
from fn_parallel.models.qwen3_moe import Qwen3Moe
from fn_parallel.models.tree import Decoder, describe

FAMILIES: dict[str, type[Family]] = {
    "llama": Llama,
    "mixtral": Mixtral,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
}
PRECISIONS = {"fp64": torch.float64, "fp32": torch.float32, "bf16": torch.bfloat16}
STORED = (*PRECISIONS.values(), torch.float16)


@dataclass(frozen=True, eq=False)
class Model:
    """A decoder-only language model. Make one with `from_pretrained` or `from_config`."""

    hf_config: Mapping[str, Any]  # its config.json
    _family: Family
    _config: Config
    _folder: Path | None = None  # with its config and tokenizer
    _files: dict[str, bytes] = field(default_factory=dict, repr=False)  # as they were when read
    _weights: Callable[[], Path] | None = None  # finds, or downloads, its weights

    @cached_property
    def params(self) -> Decoder:
        """The tree of `Param`s. It takes no memory."""
        return describe(self._config)

    def load(self, spec: Spec, mesh: Mesh, precision: str | None = None, seed: int = 0) -> Decoder:
        """This rank's parts of the master weights: read if the model has any, else drawn.

        `precision` is "fp64", "fp32" or "bf16"; by default bf16 on a GPU and fp32 on a CPU.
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
        """The summed cross-entropy of this rank's rows, their number of targets, and statistics.

        An MoE reports "expert_load", the tokens that chose each expert: [MoE layers, experts].
        """
        x_TD, head, loads = self._forward(params, batch)
        targets_T = batch["targets"].flatten()
        aux = {"expert_load": torch.stack(loads)} if loads else {}
        return ops.cross_entropy(x_TD, head, targets_T), (targets_T != IGNORE).sum(), aux

    def logits(self, params: Decoder, batch: Batch) -> Tensor:
        """[rows, positions, vocabulary] for this rank's rows."""
        x_TD, head, _ = self._forward(params, batch)
        logits_TV = fp.all_gather(ops.linear(x_TD, head), head.axes("vocab"), 1, self._config.vocab)
        return logits_TV.unflatten(0, batch.host("tokens").shape)

    def _forward(self, params: Decoder, batch: Batch) -> tuple[Tensor, fp.Sharded, list[Tensor]]:
        vocab = self._config.vocab
        for name in () if fast.transformed() else ("tokens", "targets"):
            ids = batch.arrays[name].numpy()  # all ranks' rows, so that all refuse together
            bad = (ids >= vocab) | (ids < 0) & ((ids != IGNORE) | (name == "tokens"))
            if bad.any():
                raise InputError(f"token id {ids[bad][0]} is outside the vocabulary of {vocab}.")
        return decoder.hidden_states(self._config, params, batch)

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
        config = dict(self.hf_config)
        source = config.pop("torch_dtype", None) or config.get("dtype")
        dtype = dtype or next((d for d in STORED if str(d) == f"torch.{source}"), torch.float32)
        config["dtype"] = config["torch_dtype"] = str(dtype).removeprefix("torch.")
        files = self._files | {"config.json": json.dumps(config, indent=2).encode()}
        with checkpoint.creating(folder, mesh) as partial, checkpoint.writing(folder, mesh):
            try:
                if mesh.rank == 0:
                    cast = ((path, x.to("cpu", dtype)) for path, x in wholes)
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
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise InputError(
            f'model_type "{kind}" is not one of {", ".join(FAMILIES)}.'
            + suggest(str(kind), FAMILIES)
        )
    for name in filter(config.get, UNSUPPORTED):
        raise InputError(f'"{name}" is not supported yet. Remove it, or set it to 0.')
    family = convert(dict(config), FAMILIES[kind])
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
