"""Any `nn.Module` as a model, through `functional_call`."""

import copy
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

import fn_parallel as fp
from fn_parallel import Batch, InputError, Mesh, Sharded
from fn_parallel.core import fast
from fn_parallel.core.trees import Tree
from fn_parallel.io import hub
from fn_parallel.io.batch import check_ids
from fn_parallel.models import module_call
from fn_parallel.models.model import Model
from fn_parallel.models.module_checks import check_copy, check_module, mixes_documents

ModuleLoss = Callable[[Callable[..., Any], Batch], tuple[Tensor, Any, Tree]]


def from_module(module: nn.Module, loss: ModuleLoss | None = None) -> Model:
    """A model with a module's weights as leaves, named as in its state dict. Tied ones are one.

    `loss(call, batch) -> (sum, count, aux)` gets a function that calls the module. By default the
    module maps token ids to logits, or is a causal language model of transformers.
    """
    state = module.state_dict(keep_vars=True)
    first: dict[int, str] = {}
    paths = {n: first.setdefault(id(x), n) for n, x in state.items() if x.is_floating_point()}
    tensors = {path: state[path] for path in first.values()}
    check_module(module, tensors)
    shapes = _named_shapes(module)
    params = {
        path: fp.Param(
            shapes.get(id(x), tuple(x.shape)),
            0.0,
            decay=x.ndim > 1,
            buffer=not isinstance(x, nn.Parameter),
            frozen=not x.requires_grad,
        )
        for path, x in tensors.items()
    }
    config: Any = getattr(module, "config", None)
    about = json.loads(config.to_json_string()) if hasattr(config, "to_json_string") else {}
    empty = {
        id(x): nn.Parameter(x.to("meta")) if isinstance(x, nn.Parameter) else x.to("meta")
        for x in tensors.values()
    }
    check_copy(training := copy.deepcopy(module, dict(empty)), module, tensors)
    files = {"config.json": json.dumps(about, indent=2).encode()} if about else {}
    if constants := {n: x.cpu().contiguous().clone() for n, x in state.items() if n not in paths}:
        files[hub.CONSTANTS] = safetensors.torch.save(constants)
    return Module(
        params=params,
        vocab=about.get("vocab_size"),
        hf_config=about,
        _fill=partial(_copy, tensors),
        _files=files,
        _module_loss=loss,
        _training=training,
        _evaluating=copy.deepcopy(module, dict(empty)).eval(),
        _paths=paths,
        _tensors=tensors,
        _pipelines=False,
    )


def _named_shapes(module: nn.Module) -> dict[int, tuple[fp.Dim | int, ...]]:
    """By id, those of filters, embeddings, and a last matrix with as many rows as one: the head."""
    found = [child.weight for child in module.modules() if isinstance(child, nn.Embedding)]
    last = [x for x in module.parameters() if x.ndim == 2][-1:]
    tables = [x for x in found + last if len(x) in map(len, found)]
    convolutions = (m for m in module.modules() if isinstance(m, nn.Conv1d | nn.ConvTranspose1d))
    filters = [x for child in convolutions for x in child.parameters() if x.ndim == 3]
    shapes = {id(x): (*x.shape[:2], fp.Dim("taps", x.shape[2])) for x in filters}
    return shapes | {id(x): (fp.Dim("tokens", len(x)), *x.shape[1:]) for x in tables}


def _copy(tensors: dict[str, Tensor], leaves: dict[str, Sharded], mesh: Mesh) -> None:
    samples = {p: repr(x.detach().flatten()[:16].tolist()) for p, x in tensors.items()}
    for rank, theirs in enumerate(found := mesh.exchange(samples)):
        for path in (path for path in samples if theirs.get(path) != found[0][path]):
            raise InputError(
                f"{path} differs between ranks 0 and {rank}. "
                "Call torch.manual_seed before you build the module."
            )
    for path, leaf in leaves.items():
        leaf.local.copy_(tensors[path].detach()[leaf.layout.box])


def _next_token(by_name: bool, call: Callable[..., Any], batch: Batch) -> Any:
    tokens, targets = batch["tokens"], batch["targets"].flatten()
    if by_name:  # with no cache, transformers keeps apart the documents that the positions show
        logits = call(input_ids=tokens, position_ids=batch["positions"], use_cache=False).logits
    else:
        logits = call(tokens)
    logits = logits.flatten(0, 1).to(fast.wide(logits.dtype))
    return nn.functional.cross_entropy(logits, targets, reduction="sum"), (targets >= 0).sum(), None


@dataclass(frozen=True, eq=False, kw_only=True)
class Module(Model):
    _module_loss: ModuleLoss | None
    _training: nn.Module  # a copy with no weights
    _evaluating: nn.Module
    _paths: dict[str, str]  # the leaf behind each name in the state dict
    _tensors: dict[str, Tensor] = field(repr=False)  # the module's own, by leaf

    def loss(self, params: Tree, batch: Batch, key: Tensor | None = None) -> Any:
        if self.vocab:
            check_ids(batch.arrays, self.vocab)
        rows, mesh = batch.axes.span(len(batch)), batch.axes.mesh
        if self.hf_config and not self._module_loss and mesh.device.type != "meta":
            self._check_packing(batch)
        module = self._evaluating if key is None else self._training
        leaves = {name: params[path] for name, path in self._paths.items()}
        loss = self._module_loss or partial(_next_token, bool(self.hf_config))
        # Few modules take an empty batch, and this rank must still join the gathers.
        mine = batch if rows else replace(batch.rows(0, 1), axes=mesh.axes())
        with _seeded(key, batch.first_row + rows.start, mesh.device):
            result = loss(partial(module_call.call, module, leaves, mesh.device), mine)
        return result if rows else pytree.tree_map_only((Tensor, int, float), _zero, result)

    @cached_property
    def _mixes_documents(self) -> bool:
        weights = {name: self._tensors[path] for name, path in self._paths.items()}
        return mixes_documents(self._evaluating, weights)

    def _check_packing(self, batch: Batch) -> None:
        """Flash attention does heed the positions, and cannot be tried on the host."""
        kind = getattr(getattr(self._evaluating, "config", None), "_attn_implementation", None)
        packed = not fast.peek(batch.arrays["positions"])[..., 1:].all()
        if packed and "flash" not in str(kind) and self._mixes_documents:
            raise InputError(
                f"this {self.hf_config.get('model_type')} model would read across the documents "
                "that are packed in a row. Set data.pack=false."
            )


@contextmanager
def _seeded(key: Tensor | None, first_row: int, device: torch.device) -> Iterator[None]:
    """A module draws from torch's generator, which is made a function of the key and the rows."""
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus, enabled=key is not None, device_type="cuda"):
        if key is not None:
            seed = int(fp.fold_in(key, first_row))
            torch.default_generator.manual_seed(seed)
            if gpus:
                torch.cuda.manual_seed(seed)
        yield


def _zero(x: Any) -> Any:
    return x * 0
