"""Any `nn.Module` as a model, through `functional_call`."""

import hashlib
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
from fn_parallel import Axes, Batch, InputError, Mesh, Sharded, _torch
from fn_parallel.core import fast, nodes, recording
from fn_parallel.core.trees import Tree
from fn_parallel.engine.blocks import without_backward
from fn_parallel.engine.written_out import written_out
from fn_parallel.models import probe
from fn_parallel.models.initial import stored_in
from fn_parallel.models.model import Model
from fn_parallel.models.modules import calling, random_draws
from fn_parallel.models.modules.checks import Hooks, check_module
from fn_parallel.models.modules.copies import Copies
from fn_parallel.models.modules.random_draws import Site
from fn_parallel.storage import hub

ModuleLoss = Callable[[Callable[..., Any], Batch], tuple[Tensor, Any, Tree]]
NUMBERS = Tensor, int, float


def described(module: nn.Module, loss: ModuleLoss | None) -> dict[str, Any]:
    """The fields of its `Module`."""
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
    whole = {n: x for n, x in state.items() if n not in paths and not x.is_complex()}
    constants = {n: x.cpu().to_dense().contiguous().clone() for n, x in whole.items()}
    return {
        "params": stored_in(params, partial(_copy, tensors), partial(_dtypes, tensors)),
        "_files": {hub.CONSTANTS: safetensors.torch.save(constants)} if constants else {},
        "_module_loss": loss,
        "_copies": Copies(module, tensors),
        "_hooks": Hooks(module),
        "_paths": paths,
        "_tensors": tensors,
        "_pipelines": False,
    }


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


def _dtypes(tensors: dict[str, Tensor], mesh: Mesh) -> dict[str, torch.dtype]:
    return {path: x.dtype if x.itemsize > 1 else torch.float32 for path, x in tensors.items()}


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


def _next_token(call: Callable[..., Any], batch: Batch) -> Any:
    logits, targets = call(batch["tokens"]).flatten(0, 1), batch["targets"].flatten()
    total = nn.functional.cross_entropy(
        logits.to(fast.accumulation_dtype(logits.dtype)), targets, reduction="sum"
    )
    return total, (targets >= 0).sum(), None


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

    def loss(self, params: Tree, batch: Batch, key: Tensor | None = None) -> Any:
        self._hooks.check()
        batch = self._checked(batch)
        rows, mesh = batch.own()[:: batch.group], batch.axes.mesh
        self._check_rows(batch)
        run = partial(self._run, self._copies, params, key is not None, batch.axes)
        shared = self._shared_draws(params, batch, key is not None)
        if shared is not None and key is None and torch.is_grad_enabled():
            raise InputError("the module draws random numbers even in eval mode. Pass a key.")
        turns = len(batch.own(0)) // batch.group

        def alone(row: int) -> Batch:
            return replace(batch.rows(row, row + batch.group), axes=mesh.axes())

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
        return turn(0) if once else nodes.map_trees(_sum, *map(turn, range(turns)))

    def _run(self, copies: Copies, params: Tree, training: bool, axes: Axes, batch: Batch) -> Any:
        """`axes` split the step's rows, though `batch` may be one of those alone."""
        call = self._caller(copies, params, training, axes, nullcontext)
        with written_out():
            return (self._module_loss or _next_token)(call, batch)

    def _caller(
        self, copies: Copies, params: Tree, training: bool, axes: Axes, around: calling.Around
    ) -> Callable[..., Any]:
        leaves = {name: params[path] for name, path in self._paths.items()}
        return partial(calling.call, copies, training, leaves, axes.mesh.device, around)

    def _by_row(self, params: Tree, batch: Batch, key: Tensor | None = None) -> bool:
        """For `value_and_grad`: whether the loss takes a rank's rows one at a time."""
        return self._shared_draws(params, self._checked(batch), key is not None) is not None

    def _shared_draws(self, params: Tree, batch: Batch, training: bool) -> list[Site] | None:
        if batch.axes.mesh.device.type == "meta":  # a plan would count the trial's work
            return [] if training and self._draws() else None
        tried = self._tried.setdefault(batch.axes.mesh, {})
        if training not in tried and len(batch):
            copies = self._copies.unused()

            def run(training: bool, rows: Batch) -> Any:
                return self._run(copies, params, training, batch.axes, rows)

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
                spare._run(
                    spare._copies,
                    params,
                    True,
                    probe.MESH.axes(),
                    batch(probe.ROW, probe.LABELS[0]),
                )
            return bool(trial.shapes or trial.refusal)

        spare = self._spare()
        with _torch.without_dispatch_modes(), _torch.without_transforms():
            found = probe.attempt(draws, spare._random_weights, spare.vocab)
        parts = [x for x in self._copies.pattern.modules() if x.training]
        rates = [x.p for x in parts if isinstance(x, _torch.Dropout)]
        return any(rates) if found is None else found

    def _reach(self, length: int = 0) -> probe.Reach:
        if (found := super()._reach(length)).later_tokens and not self._module_loss:
            raise InputError(probe.SEES_TARGETS)
        return found

    def _probe(self, length: int) -> probe.Reach:
        loss = self._module_loss and partial(_with_the_batchs_labels, self._module_loss)
        return Model._probe(replace(self._spare(), _module_loss=loss), length)

    def _spare(self) -> "Module":
        """A copy to try, so that no table which it keeps from a call reaches the real ones."""
        return replace(self, _copies=self._copies.unused(), _tried=_Tried())


def _sum(*terms: Any) -> Any:
    if not isinstance(terms[0], Tensor):
        return sum(terms) if isinstance(terms[0], NUMBERS) else terms[0]
    stacked = torch.stack(terms)
    return stacked.sum(
        0, dtype=fast.accumulation_dtype(stacked.dtype) if stacked.is_floating_point() else None
    )


def _zero(x: Any) -> Any:
    return x * 0
