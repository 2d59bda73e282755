"""Any `nn.Module` as a model, through `functional_call`."""

import json
import warnings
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
from fn_parallel.models.module_checks import check_module, mixes_documents
from fn_parallel.models.module_copies import Copies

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
    tables = _tables(module)
    params = {
        path: fp.Param(
            (fp.Dim("tokens", len(x)), *x.shape[1:]) if id(x) in tables else tuple(x.shape),
            0.0,
            decay=x.ndim > 1,
            buffer=not isinstance(x, nn.Parameter),
            frozen=not x.requires_grad,
        )
        for path, x in tensors.items()
    }
    config: Any = getattr(module, "config", None)
    about = json.loads(config.to_json_string()) if hasattr(config, "to_json_string") else {}
    files = {"config.json": json.dumps(about, indent=2).encode()} if about else {}
    whole = {n: x for n, x in state.items() if n not in paths and not x.is_complex()}
    if constants := {n: x.cpu().to_dense().contiguous().clone() for n, x in whole.items()}:
        files[hub.CONSTANTS] = safetensors.torch.save(constants)
    return Module(
        params=params,
        vocab=about.get("vocab_size"),
        hf_config=about,
        _fill=partial(_copy, tensors),
        _files=files,
        _module_loss=loss,
        _copies=Copies(module, tensors),
        _paths=paths,
        _tensors=tensors,
        _pipelines=False,
    )


def _tables(module: nn.Module) -> set[int]:
    """The ids of embeddings, and of a last matrix with as many rows as one: the head."""
    found = [child.weight for child in module.modules() if isinstance(child, nn.Embedding)]
    last = [x for x in module.parameters() if x.ndim == 2][-1:]
    return {id(x) for x in found + last if len(x) in map(len, found)}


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
    _copies: Copies
    _paths: dict[str, str]  # the leaf behind each name in the state dict
    _tensors: dict[str, Tensor] = field(repr=False)  # the module's own, by leaf

    def loss(self, params: Tree, batch: Batch, key: Tensor | None = None) -> Any:
        if self.vocab:
            check_ids(batch.arrays, self.vocab)
        rows, mesh = batch.axes.span(len(batch)), batch.axes.mesh
        if self.vocab and not self._module_loss and mesh.device.type != "meta":
            self._check_packing(batch)
        leaves = {name: params[path] for name, path in self._paths.items()}
        loss = self._module_loss or partial(_next_token, bool(self.hf_config))
        # Few modules take an empty batch, and this rank must still join the gathers.
        mine = batch if rows else replace(batch.rows(0, 1), axes=mesh.axes())
        with _seeded(key, batch.first_row + rows.start, mesh.device):
            call = partial(module_call.call, self._copies, key is not None, leaves, mesh.device)
            result = loss(call, mine)
        return result if rows else pytree.tree_map_only((Tensor, int, float), _zero, result)

    @cached_property
    def _mixes_documents(self) -> bool:
        weights = {name: self._tensors[path] for name, path in self._paths.items()}
        return mixes_documents(self._copies.fresh(training=False), weights, self.vocab or 1)

    def _check_packing(self, batch: Batch) -> None:
        if not fast.peek(batch.arrays["positions"])[..., 1:].all() and self._mixes_documents:
            warnings.warn(
                f"this {self.hf_config.get('model_type')} model reads across the documents that "
                "are packed in a row. To keep them apart, start a run with data.pack=false.",
                stacklevel=1,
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
