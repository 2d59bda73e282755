"""LoRA: a model whose matrices are frozen, each with a trainable product of two thin ones."""

import math
import re
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import fn_parallel as fp
from fn_parallel import Batch, InputError, Mesh, Param, Sharded, Spec
from fn_parallel.core import fast
from fn_parallel.core.trees import Tree, block_of, hidden_matrices, is_table, select, with_leaves
from fn_parallel.models import companions, peft
from fn_parallel.models.balancing import Routers, Scope
from fn_parallel.models.flops import Flops
from fn_parallel.models.generation import Generator
from fn_parallel.models.layers import Layer
from fn_parallel.models.model import Model, Wholes
from fn_parallel.models.objective import Objective
from fn_parallel.models.places import Place
from fn_parallel.models.precisions import narrowed
from fn_parallel.models.probe import Reach
from fn_parallel.ops.weights import Adapted
from fn_parallel.storage import hub

A, B = ENDS = "_lora_a", "_lora_b"
Size = tuple[int, float]  # an adapter's rank and alpha
MAX_RANK = 2**12
NO_MTP = "Note: peft has no layers of multi-token prediction. Only a merged export has theirs."
NO_ORIGIN = (
    "Note: the adapter names no base, since that is no Hugging Face folder. Export the base too, "
    "and give both to peft's PeftModel.from_pretrained."
)


def lora(
    model: Model,
    rank: int = 16,
    alpha: float | None = None,
    targets: str | Sequence[str] | None = None,
    also_train: str | Sequence[str] = (),
) -> Model:
    """The model, frozen, with `alpha / rank * B @ A` added to some matrices and to each expert's.

    `alpha` is `rank` by default. `targets` are patterns over leaf paths, by default the blocks'
    matrices other than routers. The weights are a dict by path, with PATH_lora_a and PATH_lora_b.
    The leaves that `also_train` matches are trained in full. A tied "head" is the embedding.

    >>> models.lora(model, rank=2, targets="*.attn.q").params["layers.0.attn.q_lora_a"].sizes
    (2, 8)
    """
    if isinstance(model, Lora):
        raise InputError("the model has LoRA already. Export it merged, and adapt that.")
    alpha = rank if alpha is None else alpha
    if not (1 <= rank <= MAX_RANK and 0 < alpha < math.inf):
        raise InputError(f"LoRA needs a rank from 1 to {MAX_RANK}, and an alpha above 0.")
    base = fp.leaves(model.params)
    # Not tables, which the spec splits each on its own.
    matrices = {
        path: param.dims
        for path, param in base.items()
        if len(param.shape) in (2, 3) and not (param.buffer or param.tied or is_table(param.dims))
    }
    # A new layer's own leaves have no trained values to adapt, and are trained in full.
    new = {path for path, param in base.items() if model._read and not param.stored}
    patterns = [also_train] if isinstance(also_train, str) else also_train
    is_tied = "head" not in base and "embed" in base
    patterns = ["embed" if x == "head" and is_tied else x for x in patterns]
    full = {path for path in select(patterns, base, "also_train") if not base[path].buffer}
    chosen = (
        hidden_matrices(matrices) - new - full - model._not_matrices()
        if targets is None
        else select(targets, matrices, "targets, of the matrices but embeddings and heads")
    )
    if not chosen:
        raise InputError("LoRA has no matrix to adapt. Name some as its targets.")
    for path in sorted(chosen & full):
        raise InputError(f"{path} is among both the targets and also_train. Keep it in one.")
    return adapted(model, dict.fromkeys(chosen, (rank, alpha)), full)


def as_stored(
    model: Model,
    rank: int,
    alpha: float,
    targets: list[str],
    also_train: Sequence[str] = (),
    others: Any = None,
) -> Model:
    """From what `_about` says."""
    return adapted(
        model, {path: (others or {}).get(path, (rank, alpha)) for path in targets}, also_train
    )


def adapted(model: Model, sizes: Mapping[str, Size], full: Collection[str]) -> "Lora":
    """`lora`, given each target's rank and alpha, and the paths to train in full."""
    base, params = fp.leaves(model.params), dict[str, Param]()
    for path, param in base.items():
        is_new = model._read and not param.stored and path not in sizes
        params[path] = param if is_new or path in full else replace(param, frozen=True)
        if path in sizes:
            (*experts, outputs, inputs), rank = param.dims, sizes[path][0]
            bound = (inputs.size * inputs.unit) ** -0.5
            params[path + A] = Param((*experts, rank, inputs), _uniform(bound))
            params[path + B] = Param((*experts, outputs, rank), 0.0)
    return Lora(
        params=params,
        vocab=model.vocab,
        _hf_config=model._hf_config,
        _folder=model._folder,
        _files=model._files,
        _pipelines=model._pipelines,
        _read=model._read,
        _carried=model._carried,
        _printed=model._printed,
        _objective=model._objective,
        _base=model,
        _targets={path: (sizes[path][0], sizes[path][1]) for path in base if path in sizes},
        _full=[path for path in base if path in full],
    )


def _uniform(bound: float) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda key, at: bound * (2 * fp.uniform(key, at) - 1)


@dataclass(frozen=True, eq=False, kw_only=True)
class Lora(Model):
    _base: Model
    _targets: dict[str, Size]
    _full: list[str]  # the leaves of `also_train`

    def _tree(self, p: dict[str, Sharded]) -> Tree:
        """The base model's weights."""
        sizes = self._targets.items()
        own = {x: Adapted(p[x], p[x + A], p[x + B], alpha / rank) for x, (rank, alpha) in sizes}
        return with_leaves(self._base.params, {**p, **own})

    def loss(self, params: Tree, batch: Batch, key: Tensor | None = None) -> Any:
        return self._base.loss(self._tree(params), batch, key)

    def _by_row(self, params: Tree, batch: Batch, key: Tensor | None = None) -> bool:
        by_row = getattr(self._base, "_by_row", None)
        return bool(by_row and by_row(self._tree(params), batch, key))

    def logits(self, params: Tree, batch: Batch) -> Tensor:
        return self._base.logits(self._tree(params), batch)

    def log_probs(self, params: Tree, batch: Batch, key: Tensor | None = None) -> Tensor:
        return self._base.log_probs(self._tree(params), batch, key)

    def hidden(self, params: Tree, batch: Batch, key: Tensor | None = None) -> Tensor:
        return self._base.hidden(self._tree(params), batch, key)

    def replace(self, pattern: str, make: Callable[[Any], Layer]) -> Model:
        base = self._base.replace(pattern, make)
        new = adapted(base, self._targets, self._full)
        thin = {p: x for p, x in self.params.items() if p.endswith(ENDS) or p in self._full}
        kept = {
            path: x
            for path, x in thin.items()
            if x.sizes == getattr(new.params.get(path), "sizes", None)
        }
        return replace(new, params=new.params | kept)

    def with_mtp(self, weight: float) -> Model:
        base = self._base.with_mtp(weight)
        if fp.leaves(base.params).keys() != fp.leaves(self._base.params).keys():
            raise InputError(
                "this LoRA was made without the layers of multi-token prediction. Export it "
                "merged, and adapt that with mtp set."
            )
        ahead = {p: x for p, x in self.params.items() if p.startswith("mtp.") and p.endswith(ENDS)}
        ahead = {path: replace(x, frozen=not weight) for path, x in ahead.items()}
        return replace(self, params=self.params | ahead, _base=base)

    def _generator(self, prompts: list[list[int]], limit: int) -> Generator:
        next_logits, caches = self._base._generator(prompts, limit)
        return Generator(lambda params, batch: next_logits(self._tree(params), batch), caches)

    def _with(self, objective: Objective | None) -> Model:
        return replace(self, _base=self._base._with(objective), _objective=objective)

    def _is_built_in(self) -> bool:
        return self._base._is_built_in()

    def _streamed(self, wholes: Wholes) -> Wholes:
        return self._base._streamed(wholes)

    def balanced(
        self,
        balance: float | None = None,
        balance_over: Scope = "micro_batch",
        z_loss: float = 0.0,
        bias_rate: float = 0.0,
    ) -> Model:
        if bias_rate:
            raise InputError(
                "bias_rate would change a model that LoRA freezes. Use balance instead."
            )
        return replace(self, _base=self._base.balanced(balance, balance_over, z_loss))

    def _layouts(self, spec: Spec, mesh: Mesh, precision: str | None) -> Tree:
        self._base._layouts(spec, mesh, precision)  # which may refuse the spec
        return super()._layouts(spec, mesh, precision)

    def _try_on(self, spec: Spec, mesh: Mesh) -> None:
        self._base._try_on(spec, mesh)

    def _reach(self, length: int = 0) -> Reach:
        return self._base._reach(length)

    def _draws(self) -> bool:
        return self._base._draws()

    def _needs_all_rows(self) -> bool:
        return self._base._needs_all_rows()

    def _routers(self) -> Routers | None:
        routers = self._base._routers()
        return routers and replace(routers, biased=False)

    def _has_experts(self) -> bool:
        return self._base._has_experts()

    def _has_fresh_experts(self) -> bool:
        return self._base._has_fresh_experts()

    def _export_dtype(self, precision: torch.dtype) -> torch.dtype:
        """In 16 bits, most of what the adapters add would be rounded away."""
        return fast.accumulation_dtype(super()._export_dtype(precision))

    def _flops(self, params: Tree) -> Flops | None:
        return self._base._flops(params)

    def _narrower(self) -> Model | None:
        base = self._base._narrower()
        return base and adapted(base, self._targets, self._full)

    def _shallower(self, blocks: int) -> Model | None:
        last = [x for x in self._targets if block_of(x) == block_of([*self._targets][-1])]
        targets = [re.sub(r"\.\d+\.", ".*.", path, count=1) for path in last]
        base = self._base._shallower(blocks)
        if not base or {x.replace("*", "0") for x in targets} - set(fp.leaves(base.params)):
            return None
        return lora(replace(base, _read=False), *self._targets[last[0]], targets)

    def _drawn_note(self) -> str | None:
        return self._base._drawn_note()

    def _route(self) -> str | None:
        return self._base._route()

    def _notes(self) -> list[str]:
        try:
            self._for_peft()
        except InputError as error:
            return self._base._notes() + [f"--adapter will be refused: {error}"] * bool(
                self._hf_config
            )
        return self._base._notes()

    def _for_peft(self) -> tuple[dict[str, Place], dict[str, str]]:
        """Where its adapters go, and its whole tensors. transformers runs no layer under "mtp"."""
        if changed := self._base._changed:
            raise InputError(
                f"an adapter cannot carry the change to its base's {changed}. Export it merged."
            )
        targets = [path for path in self._targets if not path.startswith("mtp.")]
        places = self._base._adapter_places(targets)
        return places, peft.to_save(self._base._module_names(), self._full, self._targets)

    def _about(self) -> dict[str, Any]:
        rank, alpha = usual = next(iter(self._targets.values()))
        own = {
            "rank": rank,
            "alpha": alpha,
            "targets": list(self._targets),
            "also_train": self._full,
        }
        own["others"] = {path: x for path, x in self._targets.items() if x != usual}
        changed = {"changed": self._base._changed} if self._base._changed else {}
        return self._base._about() | {"lora": own, "origin": self._base._origin} | changed

    def _writer(self, dtype: torch.dtype, adapter: bool) -> Callable[[Wholes, Path], None]:
        base = self._base
        if not adapter:
            write = base._writer(dtype, adapter)
            return lambda wholes, folder: write(self._merged(wholes), folder)
        places, saved = self._for_peft()

        def write_adapter(wholes: Wholes, folder: Path) -> None:
            thin = {
                p: narrowed(p, x, dtype)
                for p, x in wholes
                if p.endswith(ENDS) or p in saved.values()
            }
            pairs = {path: (thin[path + A], thin[path + B]) for path in places}
            if len(places) < len(self._targets):
                print(NO_MTP, file=sys.stderr)
            if not base._origin:
                print(NO_ORIGIN, file=sys.stderr)
            full = {name: thin[path].clone() for name, path in saved.items()}
            peft.write(
                folder, places, pairs, self._targets, full, base._has_experts(), base._origin
            )
            if full:  # their rows may be those of new tokens
                files = {x: data for x, data in self._files.items() if not hub.is_of_the_model(x)}
                companions.write(folder, files)

        return write_adapter

    def _merged(self, wholes: Wholes) -> Wholes:
        for path, x in wholes:
            if path in self._targets:
                (_, a), (_, b) = next(wholes), next(wholes)
                rank, alpha = self._targets[path]
                x = x + alpha / rank * b @ a
            yield path, x
