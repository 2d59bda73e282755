"""Any `nn.Module` as a model, through `functional_call`."""

import hashlib
import json
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any
from weakref import WeakKeyDictionary

import safetensors.torch
import torch
from torch import Tensor, nn

import fn_parallel as fp
from fn_parallel import Batch, InputError, Mesh, Sharded, _torch
from fn_parallel.core import fast, nodes, recording
from fn_parallel.core.trees import Tree
from fn_parallel.engine.blocks import without_backward
from fn_parallel.engine.written_out import written_out
from fn_parallel.models import probe
from fn_parallel.models.balancing import Balancing, Routers, Scope
from fn_parallel.models.model import Model, stored_in
from fn_parallel.models.modules import balancing, calling, random_draws
from fn_parallel.models.modules.checks import Hooks, check_module
from fn_parallel.models.modules.copies import Copies
from fn_parallel.models.modules.random_draws import Site
from fn_parallel.storage import hub

ModuleLoss = Callable[[Callable[..., Any], Batch], tuple[Tensor, Any, Tree]]
NUMBERS = Tensor, int, float


def from_module(module: nn.Module, loss: ModuleLoss | None = None) -> Model:
    """A model with a module's weights as leaves, named as in its state dict. Tied ones are one.

    `loss(call, batch) -> (sum, count, aux)` gets a function that calls the module. By default the
    module maps token ids to logits, or is a causal language model of transformers.

    >>> _ = torch.manual_seed(0)
    >>> module = torch.nn.Sequential(torch.nn.Embedding(16, 8), torch.nn.Linear(8, 16))
    >>> list(models.from_module(module).params)
    ['0.weight', '1.weight', '1.bias']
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
    if about and hasattr(type(module), "config_class"):  # as transformers does when it saves
        about["architectures"] = [type(module).__name__]
    files = {"config.json": json.dumps(about, indent=2).encode()} if about else {}
    if about and hasattr(
        generation := getattr(module, "generation_config", None), "to_json_string"
    ):
        files["generation_config.json"] = generation.to_json_string().encode()  # type: ignore[union-attr]
    whole = {n: x for n, x in state.items() if n not in paths and not x.is_complex()}
    if constants := {n: x.cpu().to_dense().contiguous().clone() for n, x in whole.items()}:
        files[hub.CONSTANTS] = safetensors.torch.save(constants)
    model = Module(
        params=stored_in(params, partial(_copy, tensors)),
        vocab=about.get("vocab_size"),
        _hf_config=about,
        _files=files,
        _module_loss=loss,
        _copies=Copies(module, tensors),
        _hooks=Hooks(module),
        _paths=paths,
        _tensors=tensors,
        _pipelines=False,
        _top_k=getattr(config, "num_experts_per_tok", None) if about else None,
        # transformers' from_pretrained leaves this mark.
        _read=any(hasattr(part, "_weight_conversions") for part in module.modules()),
    )
    routers = model._find_routers() if "output_router_logits" in about and not loss else None
    asked = Balancing(routers.asked if routers else 0.0)
    return replace(model, _router_config=routers, _balancing=asked)


def _tables(module: nn.Module) -> set[int]:
    """The ids of embeddings, and of a last matrix with as many rows as one: the head."""
    found = [child.weight for child in module.modules() if isinstance(child, nn.Embedding)]
    last = [x for x in module.parameters() if x.ndim == 2][-1:]
    return {id(x) for x in found + last if len(x) in map(len, found)}


def _copy(tensors: dict[str, Tensor], leaves: dict[str, Sharded], mesh: Mesh) -> None:
    samples = {p: _digest(x) for p, x in tensors.items()} if mesh.size > 1 else {}
    for rank, theirs in enumerate(found := mesh.exchange(samples)):
        for path in (path for path in samples if theirs.get(path) != found[0][path]):
            raise InputError(
                f"{path} differs between ranks 0 and {rank}. "
                "Call torch.manual_seed before you build the module."
            )
    for path, leaf in leaves.items():
        leaf.local.copy_(tensors[path].detach()[leaf.layout.box])


def _digest(x: Tensor) -> str:
    return hashlib.sha256(x.detach().cpu().flatten().view(torch.uint8).numpy().data).hexdigest()


def _with_the_batchs_labels(loss: ModuleLoss, call: Callable[..., Any], batch: Batch) -> Any:
    """For the probe. Given its inputs as `labels`, a model of transformers predicts the next."""

    def relabelled(*args: Any, **kwargs: Any) -> Any:
        ids, labels = batch["tokens"], kwargs.get("labels")
        if isinstance(labels, Tensor) and labels.shape == ids.shape:
            copies = (labels == ids).float().mean() > 0.5 and ids.equal(
                kwargs.get("input_ids", ids)
            )
            kwargs["labels"] = batch["targets"].roll(1, 1) if copies else labels
        return call(*args, **kwargs)

    return loss(relabelled, batch)


def _next_token(by_name: bool, top_k: int | None, call: Callable[..., Any], batch: Batch) -> Any:
    """With the `top_k` of a transformers MoE, its aux is the routers' statistics."""
    tokens, targets, aux = batch["tokens"], batch["targets"].flatten(), None
    if by_name:  # with no cache, transformers keeps apart the documents that the positions show
        asked = {"output_router_logits": True} if top_k else {}
        output = call(input_ids=tokens, position_ids=batch["positions"], use_cache=False, **asked)
        aux = balancing.statistics(output.router_logits, top_k, batch) if top_k else None
    logits = (output.logits if by_name else call(tokens)).flatten(0, 1)
    total = nn.functional.cross_entropy(
        logits.to(fast.accumulation_dtype(logits.dtype)), targets, reduction="sum"
    )
    return total, (targets >= 0).sum(), aux


class _Tried(WeakKeyDictionary[Mesh, dict[bool, list[Site] | None]]):
    """What `shared_draws` found in each mode. By mesh, since all its ranks must try together."""

    def __reduce__(self) -> Any:
        return _Tried, ()


@dataclass(frozen=True, eq=False, kw_only=True)
class Module(Model):
    _module_loss: ModuleLoss | None
    _copies: Copies
    _hooks: Hooks
    _paths: dict[str, str]  # the leaf behind each name in the state dict
    _tensors: dict[str, Tensor] = field(repr=False)  # the module's own, by leaf
    _tried: _Tried = field(default_factory=_Tried, repr=False)
    _top_k: int | None  # the experts that a token chooses, in a model of transformers
    _router_config: Routers | None = None
    _balancing: Balancing = field(default_factory=Balancing)

    def loss(self, params: Tree, batch: Batch, key: Tensor | None = None) -> Any:
        self._hooks.check()
        batch = self._checked(batch)
        rows, mesh = batch.axes.span(len(batch)), batch.axes.mesh
        self._check_rows(batch)
        run = partial(self._run, self._copies, params, key is not None)
        shared = self._shared_draws(params, batch, key is not None)
        if shared is not None and key is None and torch.is_grad_enabled():
            raise InputError("the module draws random numbers even in eval mode. Pass a key.")
        turns = len(batch.axes.span(len(batch), 0))

        def alone(row: int) -> Batch:
            return replace(batch.rows(row, row + 1), axes=mesh.axes())

        def turn(i: int) -> Any:
            # Few modules take an empty batch, and this rank must still join the gathers.
            row = rows[i] if i < len(rows) else 0
            mine = batch if shared is None and rows else alone(row)
            with random_draws.for_row(key, batch.first_row + row, shared, mesh.device):
                several = shared is None and turns > 1 and not recording.current()
                with random_draws.drawing_nothing(batch) if several else nullcontext():
                    result = run(mine)
            return result if i < len(rows) else nodes.map_only(NUMBERS, _zero, result)

        once = shared is None or turns <= 1
        result = turn(0) if once else nodes.map_trees(_sum, *map(turn, range(turns)))
        if self._balances():
            return balancing.balanced(result, self._balancing, shared is not None, batch)
        return result

    def balanced(
        self,
        balance: float | None = None,
        balance_over: Scope = "micro_batch",
        z_loss: float = 0.0,
        bias_rate: float = 0.0,
    ) -> Model:
        if bias_rate or not self._router_config:
            return super().balanced(balance, balance_over, z_loss, bias_rate)
        balance = self._balancing.balance if balance is None else balance
        return replace(self, _balancing=Balancing(balance, balance_over, z_loss))

    def _balances(self) -> bool:
        return bool(self._balancing.balance or self._balancing.z_loss)

    def _run(self, copies: Copies, params: Tree, training: bool, batch: Batch) -> Any:
        leaves = {name: params[path] for name, path in self._paths.items()}
        top_k = self._top_k if self._balances() else None
        loss = self._module_loss or partial(_next_token, bool(self._hf_config), top_k)
        device = batch.axes.mesh.device
        with written_out():
            return loss(partial(calling.call, copies, training, leaves, device), batch)

    def _by_row(self, params: Tree, batch: Batch, key: Tensor | None = None) -> bool:
        """For `value_and_grad`: whether the loss takes a rank's rows one at a time."""
        return self._shared_draws(params, self._checked(batch), key is not None) is not None

    def _shared_draws(self, params: Tree, batch: Batch, training: bool) -> list[Site] | None:
        if batch.axes.mesh.device.type == "meta":  # a plan would count the trial's work
            return [] if training and self._draws() else None
        tried = self._tried.setdefault(batch.axes.mesh, {})
        if training not in tried and len(batch):
            run = partial(self._run, self._copies.unused(), params)
            dtype = min((x.layout.dtype for x in params.values()), key=lambda d: d.itemsize)
            with recording.outside(), without_backward(params):
                tried[training] = random_draws.shared_draws(run, training, batch, dtype)
        return tried.get(training)

    def _draws(self) -> bool:
        """Whether a training call on token ids draws random numbers."""
        return self._draws_on_the_host

    @cached_property
    def _draws_on_the_host(self) -> bool:
        def draws(params: Tree, batch: Callable[..., Batch]) -> bool:
            with (trial := random_draws.Trial()).running(probe.MESH.device):
                spare._run(spare._copies, params, True, batch(probe.ROW, probe.LABELS[0]))
            return bool(trial.shapes or trial.refusal)

        spare = self._spare()
        with _torch.without_dispatch_modes(), _torch.without_transforms():
            found = probe.attempt(draws, spare._random_weights, spare.vocab)
        parts = [x for x in self._copies.pattern.modules() if x.training]
        rates = [x.p for x in parts if isinstance(x, _torch.Dropout)]
        return any(rates) if found is None else found

    def _routers(self) -> Routers | None:
        return self._router_config

    def _has_experts(self) -> bool:
        return bool(self._top_k) and not self._module_loss

    def _reach(self, length: int = 0) -> probe.Reach:
        if (found := super()._reach(length)).later_tokens and not self._module_loss:
            raise InputError(probe.SEES_TARGETS)
        return found

    def _probe(self, length: int) -> probe.Reach:
        loss = self._module_loss and partial(_with_the_batchs_labels, self._module_loss)
        return Model._probe(replace(self._spare(), _module_loss=loss), length)

    def _spare(self) -> "Module":
        """A copy to try, so that no table which it keeps from a call reaches the real ones."""
        return replace(self, _copies=self._copies.unused(), _tried=_Tried(), _balancing=Balancing())

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._router_config:
            balancing.enable_recording(self._copies.pattern)

    def _find_routers(self) -> Routers | None:
        params = self._random_weights()
        leaves = {name: params[path] for name, path in self._paths.items()}
        call = partial(calling.call, self._copies.unused(), False, leaves, probe.MESH.device)
        ids = torch.tensor([probe.ROW]) % (self.vocab or 1)
        with torch.no_grad():
            batch = fp.data.batch(ids, probe.SPEC, probe.MESH)
            return balancing.routers(self._hf_config, self._top_k or 1, call, batch)


def _sum(*terms: Any) -> Any:
    if not isinstance(terms[0], Tensor):
        return sum(terms) if isinstance(terms[0], NUMBERS) else terms[0]
    stacked = torch.stack(terms)
    return stacked.sum(
        0, dtype=fast.accumulation_dtype(stacked.dtype) if stacked.is_floating_point() else None
    )


def _zero(x: Any) -> Any:
    return x * 0
