"""Any `nn.Module` as a model, through `functional_call`."""

import copy
import json
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import _pytree as pytree

import fn_parallel as fp
from fn_parallel import Batch, InputError, Mesh, Sharded
from fn_parallel.core import fast
from fn_parallel.core.trees import Tree, block_of
from fn_parallel.engine.blocks import run_block
from fn_parallel.io.batch import check_ids
from fn_parallel.models.model import Model

ModuleLoss = Callable[[Callable[..., Any], Batch], tuple[Tensor, Any, Tree]]


def from_module(module: nn.Module, loss: ModuleLoss | None = None) -> Model:
    """A model with a module's weights as leaves, named as in its state dict. Tied ones are one.

    `loss(call, batch) -> (sum, count, aux)` gets a function that calls the module. By default the
    module maps token ids to logits, or is a causal language model of transformers.
    """
    for name, child in module.named_modules():
        if isinstance(child, nn.modules.batchnorm._BatchNorm) and child.training:
            raise InputError(
                f"{name} mixes a batch's rows, which ranks split. Put it in eval mode."
            )
    state = module.state_dict(keep_vars=True)
    first: dict[int, str] = {}
    paths = {n: first.setdefault(id(x), n) for n, x in state.items() if x.is_floating_point()}
    tensors = {path: state[path] for path in first.values()}
    if not tensors or any(x.is_meta for x in tensors.values()):
        raise InputError("the module has no weights to start from. Build it on the CPU.")
    starts = Counter(x.data_ptr() for x in tensors.values() if x.numel())
    if shared := [path for path, x in tensors.items() if starts[x.data_ptr()] > 1]:
        raise InputError(
            f"{shared[0]} and {shared[1]} share memory. To tie them, make them one Parameter."
        )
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
    empty = {
        id(x): nn.Parameter(x.to("meta")) if isinstance(x, nn.Parameter) else x.to("meta")
        for x in tensors.values()
    }
    return Module(
        params=params,
        vocab=about.get("vocab_size"),
        hf_config=about,
        _fill=partial(_copy, tensors),
        _files={"config.json": json.dumps(about, indent=2).encode()} if about else {},
        _module_loss=loss or partial(_next_token, bool(about)),
        _training=copy.deepcopy(module, dict(empty)),
        _evaluating=copy.deepcopy(module, dict(empty)).eval(),
        _paths=paths,
        _pipelines=False,
    )


def _tables(module: nn.Module) -> set[int]:
    """The ids of its embeddings, and of a last matrix with as many rows as one: the head."""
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
    _module_loss: ModuleLoss
    _training: nn.Module  # a copy with no weights
    _evaluating: nn.Module
    _paths: dict[str, str]  # the leaf behind each name in the state dict

    def loss(self, params: Tree, batch: Batch, key: Tensor | None = None) -> Any:
        if self.vocab:
            check_ids(batch.arrays, self.vocab)
        rows, mesh = batch.axes.span(len(batch)), batch.axes.mesh
        module = self._evaluating if key is None else self._training
        # Few modules take an empty batch, and this rank must still join the gathers.
        mine = batch if rows else replace(batch.rows(0, 1), axes=mesh.axes())
        with _seeded(key, batch.first_row + rows.start, mesh.device):
            result = self._module_loss(partial(self._call, module, params, mesh.device), mine)
        return result if rows else pytree.tree_map_only((Tensor, int, float), _zero, result)

    def _call(
        self, module: nn.Module, params: Tree, device: torch.device, /, *args: Any, **kwargs: Any
    ) -> Any:
        leaves = {name: params[path] for name, path in self._paths.items()}
        dtype = min((leaf.layout.dtype for leaf in leaves.values()), key=lambda d: d.itemsize)
        others = {
            name: x.to(device, dtype if dtype.itemsize == 8 and x.is_floating_point() else x.dtype)
            for name, x in module.named_buffers()
            if name not in leaves
        }
        if dtype == torch.float64 and hasattr(module, "set_experts_implementation"):
            cast(Any, module).set_experts_implementation("eager")  # the others lack float64
        names = {module.get_submodule(b[:-1]): b for b in filter(None, map(block_of, leaves))}
        blocks = [_inside(name, leaves) for name in names.values()]
        with ExitStack() as stack:
            for block, weights, after in zip(names, blocks, [*blocks[1:], None], strict=False):
                stack.enter_context(_diverted(block, weights, _inside(names[block], others), after))
            if dtype.itemsize == 2 and device.type != "meta":  # buffers stay in float32
                stack.enter_context(torch.autocast(device.type, dtype, cache_enabled=False))
            if fast.transformed():  # the only backend with every derivative
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            tensors = {n: _Unread.of(x) if block_of(n) else x for n, x in leaves.items()}
            return _apply(module, tensors, others, args, kwargs)


def _inside(prefix: str, named: dict[str, Any]) -> dict[str, Any]:
    return {name[len(prefix) :]: x for name, x in named.items() if name.startswith(prefix)}


@contextmanager
def _diverted(block: nn.Module, weights: Tree, others: Tree, after: Tree) -> Iterator[None]:
    """Calls of a block go through the engine, which gathers, frees and recomputes it."""
    inner = object.__new__(type(block))  # `copy` refuses a module that is parametrized
    vars(inner).update(vars(block))

    def call(*args: Any, **kwargs: Any) -> Any:
        return run_block(lambda w: _apply(inner, w, others, args, kwargs), weights, after)

    vars(block)["_call_impl"] = call
    try:
        yield
    finally:
        del vars(block)["_call_impl"]


def _apply(module: nn.Module, leaves: Tree, others: Tree, args: Any, kwargs: Any) -> Any:
    tensors = {n: x if isinstance(x, Tensor) else _weight(x) for n, x in leaves.items()} | others
    own = [n for n, x in leaves.items() if isinstance(x, Sharded) and x.layout.buffer]
    before = {name: (tensors[name], tensors[name]._version) for name in (*own, *others)}
    result = functional_call(module, tensors, args, kwargs, tie_weights=False)
    for name, (x, version) in before.items():
        if tensors[name] is not x or x._version != version:
            raise InputError(
                f"the module changes its buffer {name} as it runs, so its ranks would drift apart. "
                "Return such statistics in the loss's aux."
            )
    return result


def _weight(leaf: Sharded) -> Tensor:
    x = fp.gather(leaf).local
    if leaf.layout.buffer:
        return x.clone()  # the state's own must not change
    # Autocast on a CPU leaves norms alone, and they refuse a float32 input to a narrower weight.
    return x.to(fast.wide(x.dtype)) if x.is_cpu and x.ndim == 1 else x


class _Unread(Tensor):
    """A block's weight as seen from outside the block. It is gathered only if it is used."""

    leaf: Sharded

    @classmethod
    def of(cls, leaf: Sharded) -> Tensor:
        stand_in = torch.empty(0).as_subclass(cls)
        stand_in.leaf = leaf
        return stand_in

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = pytree.tree_map_only(cls, lambda x: _weight(x.leaf), (args, kwargs))
        return func(*args, **kwargs or {})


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
