"""A module of transformers as a `Model`, however it was come by."""

import copy
import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import fn_parallel as fp
from fn_parallel import Axes, Batch, InputError
from fn_parallel.core import fast
from fn_parallel.core.trees import Tree
from fn_parallel.engine.written_out import written_out
from fn_parallel.models import probe
from fn_parallel.models.balancing import Balancing, Routers, Scope, moved_biases
from fn_parallel.models.generation import Generator
from fn_parallel.models.model import MODIFIED, Model
from fn_parallel.models.modules.copies import Copies
from fn_parallel.models.modules.wrapper import Module, ModuleLoss, described
from fn_parallel.models.objective import Objective
from fn_parallel.models.places import Place
from fn_parallel.models.via_transformers import (
    attention,
    balancing,
    compiling,
    experts,
    logits,
    names,
    positions,
    roles,
    trial,
)
from fn_parallel.models.via_transformers.merging import PREFIX, Merging


def adopted(
    module: Any, loss: ModuleLoss | None, config: dict[str, Any], **more: Any
) -> "CausalLM":
    """`module` is a model of transformers, or something around one that has its config."""
    inner = next(
        (n for n, x in module.named_modules() if isinstance(x, transformers.PreTrainedModel)), None
    )
    stacks, fields = experts.find(module), described(module, loss)
    params = dict(fields["params"])
    for path in experts.leaves(module, stacks):
        count, *rest = params[path].shape
        params[path] = replace(params[path], shape=(fp.Dim("experts", count), *rest))
    for path in (x.selection_bias for x in stacks if x.selection_bias):
        params[path] = replace(params[path], buffer=params[path].frozen)
    for path in roles.idle(module) & params.keys() if loss is None and inner is not None else ():
        params[path] = replace(params[path], decay=False)
    fields["_limits"] = positions.limits(fields["_copies"].pattern)
    experts.install(fields["_copies"].pattern, stacks)
    fields |= {"params": params, "_hf_config": config, "_stacks": stacks, "_inner": inner}
    fields["vocab"] = config.get("vocab_size") or config.get("text_config", {}).get("vocab_size")
    return CausalLM(**fields | more)


def from_module(module: Any, loss: ModuleLoss | None) -> "CausalLM":
    config = json.loads(module.config.to_json_string())
    base = module.get_base_model() if hasattr(module, "get_base_model") else module
    if is_theirs := isinstance(base, transformers.PreTrainedModel):
        config["architectures"] = [type(base).__name__]
    naming: Any = None
    if is_theirs and getattr(module, "peft_config", None):
        naming = Merging.of(module, config, any(x.startswith(PREFIX) for x in module.state_dict()))
    elif is_theirs:
        naming = names.usual(module)
    # transformers' from_pretrained leaves this mark.
    read = any(hasattr(part, "_weight_conversions") for part in module.modules())
    model = adopted(module, loss, config, _read=read, _naming=naming and partial(copy.copy, naming))
    files = {"config.json": json.dumps(config, indent=2).encode()}
    if hasattr(given := getattr(module, "generation_config", None), "to_json_string"):
        files["generation_config.json"] = given.to_json_string().encode()  # type: ignore[union-attr]
    return replace(model, _files=model._files | files)._as_asked()


def _asks(config: Mapping[str, Any]) -> bool:
    return bool(config.get("output_router_logits"))


@dataclass(frozen=True, eq=False, kw_only=True)
class CausalLM(Module):
    _inner: str | None  # the path of the model of transformers within the module
    _stacks: list[experts.Stack]
    _limits: positions.Limits
    _balancing: Balancing = field(default_factory=Balancing)
    _fresh: Tree = field(default=None, repr=False)  # its `params` unread, if a config made it
    _found: list[trial.Findings] = field(default_factory=list)  # once known; its copies share it

    def loss(self, params: Tree, batch: Batch, key: Tensor | None = None) -> Any:
        self._findings()
        if self._objective:
            self._objective.check(self._checked(batch))
        result = super().loss(params, batch, key)
        if not self._balances():
            return result
        by_row = self._by_row(params, batch, key)
        return balancing.balanced(
            result, self._balancing, by_row, self._checked(batch), self._objective
        )

    def logits(self, params: Tree, batch: Batch) -> Tensor:
        return self._own_rows(params, batch, None, lambda x, _: logits.whole(x))

    def log_probs(self, params: Tree, batch: Batch, key: Tensor | None = None) -> Tensor:
        def of_targets(x: Tensor, rows: Batch) -> Tensor:
            return logits.log_probs(x, rows["targets"], summed=False).view_as(rows["targets"])

        return self._own_rows(params, batch, key, of_targets)

    def hidden(self, params: Tree, batch: Batch, key: Tensor | None = None) -> Tensor:
        def read_by_the_head(x: Tensor, _: Batch) -> Tensor:
            if not isinstance(x, logits.Deferred):
                raise InputError("this model's logits do not come straight from a linear head.")
            return x.logits.x_BSD

        return self._own_rows(params, batch, key, read_by_the_head)

    def _generator(self, prompts: list[list[int]], limit: int) -> Generator:
        def last(x: Tensor, rows: Batch) -> Tensor:
            where = (
                torch.arange(len(rows["real"]), device=rows["real"].device),
                rows["real"].sum(1) - 1,
            )
            found = logits.held_back(x)
            return found.whole(found.x_BSD[where]) if found else logits.whole(x)[where]

        def next_logits(params: Tree, rows: Batch) -> Tensor:
            with torch.compiler.set_stance("force_eager"):  # each call has longer rows
                return self._own_rows(params, rows, None, last)

        return Generator(next_logits, [])

    def _with(self, objective: Objective | None) -> Model:
        return (
            super()._with(objective) if self._module_loss else replace(self, _objective=objective)
        )

    def balanced(
        self,
        balance: float | None = None,
        balance_over: Scope = "micro_batch",
        z_loss: float = 0.0,
        bias_rate: float = 0.0,
    ) -> Model:
        balance = self._balancing.balance if balance is None else balance
        if not (balance or z_loss or bias_rate):
            return replace(self, _balancing=Balancing(0.0, balance_over))
        if not (routers := self._routers()):
            return super().balanced(balance, balance_over, z_loss, bias_rate)
        if bias_rate and not routers.biased:
            raise InputError(
                "bias_rate needs a selection bias in every layer. Use balance instead."
            )
        return replace(self, _balancing=Balancing(balance, balance_over, z_loss, bias_rate))

    def update_biases(self, params: Tree, aux: Mapping[str, Tensor]) -> Tree:
        if not (rate := self._balancing.bias_rate):
            return params
        paths = [x.selection_bias or "" for x in self._stacks]
        return moved_biases(params, paths, aux["expert_load"], rate)

    def _as_asked(self) -> Any:
        """With any auxiliary loss that its config turns on."""
        routers = _asks(self._hf_config) and self._routers()
        return self.balanced(routers.asked) if routers else self

    def _balances(self) -> bool:
        b = self._balancing
        return bool(b.balance or b.z_loss or b.bias_rate)

    def _run(self, copies: Copies, params: Tree, training: bool, axes: Axes, batch: Batch) -> Any:
        if self._module_loss:  # which finds the masks and the logits as they always are
            around = partial(experts.routed, self._stacks, axes, None, {}, [])
            call = self._caller(copies, params, training, axes, around)
            with written_out():
                return self._module_loss(call, batch)
        findings, found = self._findings(), list[Any]()
        pooled = self._balances() and findings.top_k
        counted = found if self._balances() and not pooled else None
        with written_out():
            output = self._output(
                copies, params, training, axes, batch, findings, counted, bool(pooled)
            )
            total = logits.log_probs(output.logits, batch["targets"], summed=not self._objective)
        aux = balancing.by_layer([routing for routing, _ in found], batch) if found else None
        aux = balancing.pooled(output.router_logits, pooled, batch) if pooled else aux
        if not self._objective:
            return -total, (batch["targets"] >= 0).sum(), aux
        objective = self._objective.with_fixed_count() if self._balances() else self._objective
        total, count, own = objective(total.view_as(batch["targets"]), batch)
        return total, count, {**aux, "own": own} if aux else own

    def _output(
        self,
        copies: Copies,
        params: Tree,
        training: bool,
        axes: Axes,
        batch: Batch,
        findings: trial.Findings,
        counted: list[Any] | None = None,
        router_logits: bool = False,
    ) -> Any:
        """`counted` gets the routing of each layer of experts."""

        @contextmanager
        def around(module: nn.Module) -> Iterator[None]:
            real_BS = None if counted is None else batch["real"]
            routing = real_BS, findings.sigmoid, [] if counted is None else counted
            inner: Any = None if self._inner is None else module.get_submodule(self._inner)
            with ExitStack() as stack:
                stack.enter_context(experts.routed(self._stacks, axes, *routing, module))
                if inner and fast.on_gpu(given["input_ids"]) and not copies.stale:
                    stack.enter_context(compiling.compiled_parts(inner, axes.mesh))
                if inner and findings.our_attention:
                    stack.enter_context(attention.ours(inner, batch.host("positions")))
                if inner and type(head := inner.get_output_embeddings()) is nn.Linear:
                    name = next(name for name, x in module.named_modules() if x is head)
                    weight = params[self._paths[f"{name}.weight"]]
                    stack.enter_context(logits.deferring(head, weight))
                yield

        # With no cache, transformers keeps apart the documents that the positions show.
        given: dict[str, Any] = {"input_ids": batch["tokens"], "use_cache": False}
        given |= {"position_ids": batch["positions"]} if findings.takes_positions else {}
        if router_logits or _asks(self._hf_config):
            given["output_router_logits"] = router_logits
        return self._caller(copies, params, training, axes, around)(**given)

    def _own_rows(
        self,
        params: Tree,
        batch: Batch,
        key: Tensor | None,
        take: Callable[[Tensor, Batch], Tensor],
    ) -> Tensor:
        if self._module_loss:
            raise InputError("this model has a loss of your own, and gives nothing else.")
        if key is not None and self._draws():
            raise InputError("this model draws random numbers only for its loss. Pass no key.")
        batch, findings = self._checked(batch), self._findings()
        self._check_rows(batch)
        count = len(batch.own())
        rows = batch if count else replace(batch.rows(0, batch.group), axes=batch.axes.mesh.axes())
        output = self._output(self._copies, params, False, batch.axes, rows, findings)
        return take(output.logits, rows)[:count]

    def _findings(self) -> trial.Findings:
        if not self._found:
            self._found.append(trial.Findings() if self._module_loss else trial.run(self))
        return self._found[0]

    def _probe(self, length: int) -> probe.Reach:
        found = self._findings().reach
        return super()._probe(length) if found.later_tokens is None else found

    def _random_weights(self) -> Tree:
        """Without reading any files."""
        return (
            Model(params=self._fresh)._random_weights()
            if self._fresh
            else super()._random_weights()
        )

    def _spare(self) -> Module:
        return replace(super()._spare(), _balancing=Balancing(), _objective=None)  # type: ignore[call-arg]

    def _routers(self) -> Routers | None:
        return self._findings().routers if self._has_experts() else None

    def _has_experts(self) -> bool:
        return (
            bool(self._stacks or self._hf_config.get("num_experts_per_tok"))
            and not self._module_loss
        )

    def _route(self) -> str | None:
        if self._module_loss or self._inner is None:
            return None
        ours = ["attention"] * self._findings().attends + ["experts"] * bool(self._stacks)
        code = type(self._copies.pattern.get_submodule(self._inner)).__name__
        return (
            f"{code} runs through transformers"
            + f", on our {' and '.join(ours)}" * bool(ours)
            + "."
        )

    def _about(self) -> dict[str, Any]:
        about = super()._about() | {"wraps": self._wraps()}
        return {**about, "own": False} if self._fresh else about

    def _exported_config(self) -> dict[str, Any]:
        config = {k: x for k, x in self._hf_config.items() if k != "quantization_config"}
        if self._fresh and not self._read:
            config["architectures"] = [type(self._copies.pattern).__name__]
        return config | {"model_type": MODIFIED + config["model_type"]} if self._wraps() else config

    def _config_keys(self) -> set[str]:
        config: Any = self._copies.pattern.config
        return {*config.get_text_config().to_dict(), "rope_scaling", "rope_theta"}

    def _wraps(self) -> bool:
        """Whether its config is of a model within it, which would find none of its tensors."""
        return bool(self._inner) and not self._naming

    def _check_rows(self, batch: Batch) -> None:
        super()._check_rows(batch)
        if isinstance(batch, Batch) and "positions" in batch.arrays:
            self._limits.check(batch.arrays["positions"])

    def _not_matrices(self) -> set[str]:
        """A user's module keeps the usual targets, for which its checkpoints have adapters."""
        kind = self._hf_config.get("model_type")
        return roles.not_for_lora(self._copies.pattern, kind) if self._fresh else set()

    def _adapter_places(self, targets: Sequence[str]) -> dict[str, Place]:
        if not self._naming or self._inner:
            return super()._adapter_places(targets)
        module, stacked, found = (
            self._copies.pattern,
            experts.leaves(self._copies.pattern, self._stacks),
            {},
        )
        uses, kind = Counter(self._paths.values()), self._hf_config.get("model_type")
        for path in targets:
            part = module.get_submodule(name := path.rpartition(".")[0])
            is_stack = path in stacked and self.params[path].dims[2:] and not part.is_transposed
            is_router = path.endswith(".weight") and name in (x.router for x in self._stacks)
            is_linear = type(part) is nn.Linear or type(part).__name__ == "FalconLinear"
            is_linear = is_linear and not roles.lost_in_peft(path, kind)
            # peft would adapt just one of the modules that share a weight.
            if uses[path] > 1 or not (is_stack or is_router or is_linear):
                raise InputError(f"peft cannot adapt {path} as it was trained. Export it merged.")
            found[path] = Place(path if is_stack else name)
        return found

    def _module_names(self) -> dict[str, str]:
        return dict(self._paths)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._has_experts():
            balancing.enable_recording(self._copies.pattern)
