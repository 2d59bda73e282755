"""A model as users hold it: a description, the functions over its weights, and its files."""

import json
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from torch import Tensor

import fn_parallel as fp
from fn_parallel import Batch, InputError, Mesh, Spec
from fn_parallel.core import fast, recording
from fn_parallel.core.errors import printable
from fn_parallel.core.layout import mesh_of
from fn_parallel.core.params import empty
from fn_parallel.core.spec_keys import listed
from fn_parallel.core.trees import Tree, select, with_leaves
from fn_parallel.data.rows import check_ids, safe_ids
from fn_parallel.engine.written_out import written_out
from fn_parallel.models import (
    companions,
    derived,
    generation,
    hub_names,
    initial,
    precisions,
    probe,
)
from fn_parallel.models.balancing import Routers, Scope
from fn_parallel.models.carried import Carried
from fn_parallel.models.flops import Flops
from fn_parallel.models.layers import Layer
from fn_parallel.models.objective import Function, Objective
from fn_parallel.models.pieces import Naming
from fn_parallel.models.places import Place
from fn_parallel.models.precisions import (
    PRECISIONS,
    config_dtype,
    default_precision,
    narrowed,
    with_dtype,
)
from fn_parallel.models.read_only import read_only
from fn_parallel.storage import checkpoint
from fn_parallel.storage.hub import CONSTANTS

ABOUT = "fn_parallel.json"  # among a checkpoint's model files: what config.json does not tell
# Before the model_type of an export that is not the usual model, so that no engine runs it as that.
MODIFIED = "modified_"
ONLY_BUILT_IN = "only the built-in families have `{}`; a model of your own has a loss."

Loss = Callable[..., tuple[Tensor, Any, Tree]]
Wholes = Iterator[tuple[str, Tensor]]


@dataclass(frozen=True, eq=False, kw_only=True)
class Model:
    """A tree of `Param` objects, which takes no memory, and pure functions of such weights.

    Make one with `from_pretrained`, `from_config`, `from_function`, `from_module` or `lora`.
    """

    params: Tree = field(repr=False)
    vocab: int | None = None  # how many token ids it takes, if known
    _hf_config: dict[str, Any] = field(default_factory=dict)
    _loss: Loss | None = None
    _pipelines: bool = True  # whether its loss can run on a stage
    _read: bool = False  # whether its weights come from files, as far as is known
    _maybe_read: bool = False  # whether its file read some tensors, which may be its weights
    _folder: Path | None = None  # with its config and tokenizer
    _origin: dict[str, str | None] = field(default_factory=dict)  # its weights, as peft names them
    _changed: str | None = None  # what in it is no longer as at that origin
    _files: dict[str, bytes] = field(default_factory=dict, repr=False)  # as they were when read
    _probed: list[probe.Reach] = field(default_factory=list)  # once known; its copies share it
    _printed: set[str] = field(default_factory=set)  # notes, so that each comes once
    _carried: Carried | None = field(default=None, repr=False)
    _objective: Objective | None = None
    _naming: Callable[[], Any] | None = field(default=None, repr=False)  # gives a `Naming`

    @property
    def hf_config(self) -> Mapping[str, Any]:
        """Its config.json, if it has one. It is read-only."""
        return read_only(self._hf_config)

    def load(self, spec: Spec, mesh: Mesh, precision: str | None = None, seed: int = 0) -> Tree:
        """This rank's parts of the master weights: read if the model has any, else drawn.

        `precision` is "fp64", "fp32", "bf16", "fp16" or "fp8"; by default bf16 on a GPU, else fp32.
        A frozen leaf is kept in the type that it is read in, or if it is drawn in the config's.

        >>> model.load(spec, mesh, "bf16")["embed"].local.dtype  # masters are float32 or wider
        torch.float32
        """
        layouts = fp.leaves(self._layouts(spec, mesh, precision))
        if mesh.device.type != "meta":
            self._reach()
            self._try_on(spec, mesh)
            self._say([self._route(), self._drawn_note()], mesh)
        dtypes = precisions.stored_dtypes(self.params, self._hf_config, mesh)
        layouts = precisions.with_frozen_dtypes(layouts, dtypes, self._hf_config)
        values = initial.values(self.params, layouts, mesh, seed)
        if self._carried and mesh.device.type != "meta":
            with mesh.agree():  # now, so that an export needs the source no longer
                self._carried_tensors(mesh)
        return with_leaves(self.params, values)

    def with_mtp(self, weight: float) -> "Model":
        """The model with `weight` times the loss of its layers of multi-token prediction added.

        Those layers are then leaves, under "mtp", so call it before `lora` and `load`. Its loss
        reports the two means as "cross_entropy" and "mtp_loss". See docs/models.md.

        >>> changes = {"model_type": "qwen3_5_text", "head_dim": 8, "linear_key_head_dim": 4}
        >>> list(models.from_config(model.hf_config | changes).with_mtp(0.1).params["mtp"][0])
        ['embed_norm', 'hidden_norm', 'join', 'block', 'norm']
        """
        if weight:
            raise InputError("only built-in families can train layers of multi-token prediction.")
        return self

    def replace(self, pattern: str, make: Callable[[Any], Layer]) -> "Model":
        """The model with `make(old)` for each layer whose path matches, such as "layers.*.mlp".

        A leaf that keeps its path and shape is read from the source. `load` draws any other, and
        names it in a note. See docs/layers.md.

        >>> wider = model.replace("layers.*.mlp", lambda old: layers.MLP(old.width, 2 * old.inner))
        >>> wider.params["layers"][0]["mlp"]["up"].sizes
        (24, 8)
        """
        raise InputError("only the built-in families are made of layers that can be replaced.")

    def loss(
        self, params: Tree, batch: Batch, key: Tensor | None = None
    ) -> tuple[Tensor, Any, Tree]:
        """The summed cross-entropy of this rank's tokens, their number of targets, and statistics.

        Dropout draws from `key`, and is off without one. An MoE reports "expert_load", the tokens
        that chose each expert: [MoE layers, experts]. With a balance loss or a z-loss the sum has
        those too, and "cross_entropy", "balance_loss" and "z_loss" report the means, unweighted.

        >>> total, count, aux = model.loss(params, batch)
        >>> count
        tensor(10)
        """
        if self._loss is None:
            raise InputError(
                "this model was defined by a Python file, and a checkpoint holds no code. Give "
                "that file as the model, and its own out to continue the run."
            )
        batch = self._checked(batch)
        self._check_rows(batch)
        with written_out():
            return self._loss(params, batch, key)

    def logits(self, params: Tree, batch: Batch) -> Tensor:
        """[rows, positions, vocabulary] for this rank's rows.

        >>> model.logits(params, batch).shape
        torch.Size([2, 6, 16])
        """
        raise InputError(ONLY_BUILT_IN.format("logits"))

    def log_probs(self, params: Tree, batch: Batch, key: Tensor | None = None) -> Tensor:
        """[rows, positions] for this rank's rows: the log-probability of each target.

        It is 0 where there is no target. It is differentiable, and never holds all the logits.

        >>> model.log_probs(params, batch).shape
        torch.Size([2, 6])
        """
        raise InputError(ONLY_BUILT_IN.format("log_probs"))

    def hidden(self, params: Tree, batch: Batch, key: Tensor | None = None) -> Tensor:
        """[rows, positions, hidden size] for this rank's rows: what the head reads.

        >>> model.hidden(params, batch).shape
        torch.Size([2, 6, 8])
        """
        raise InputError(ONLY_BUILT_IN.format("hidden"))

    def generate(
        self,
        params: Tree,
        prompts: Sequence[Sequence[int]],
        spec: Spec,
        *,
        max_new_tokens: int = 64,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int = 0,
        stop: Collection[int] = (),
    ) -> list[list[int]]:
        """Each prompt's continuation, up to and including a `stop` token, on every rank.

        Temperature 0 is greedy. A draw depends on the seed and the prompt's place in the list.

        >>> [len(new) for new in model.generate(params, [[1, 2], [3]], spec, max_new_tokens=4)]
        [4, 4]
        """
        options: Any = {"temperature": temperature, "top_p": top_p, "seed": seed, "stop": stop}
        found = self.sample(params, prompts, spec, max_new_tokens=max_new_tokens, **options)
        return [each.tokens for each in found]

    def sample(
        self,
        params: Tree,
        prompts: Sequence[Sequence[int]],
        spec: Spec,
        *,
        samples: int = 1,
        max_new_tokens: int = 64,
        temperature: float = 1.0,
        top_p: float = 1.0,
        seed: int = 0,
        stop: Collection[int] = (),
    ) -> list[generation.Sample]:
        """As `generate`, with `samples` of each prompt in turn, each its `tokens` and `log_probs`.

        Those are the model's own, as `log_probs` gives them, whatever the temperature. `top_p`
        keeps the fewest likeliest tokens that have that much probability together.

        >>> [len(x.log_probs) for x in model.sample(params, [[1, 2]], spec, samples=2)]
        [64, 64]
        """
        stops = set(generation.token_ids(stop, "stop"))
        how = generation.Sampling(max_new_tokens, temperature, top_p, seed, stops)
        ids = generation.as_ids(prompts, samples)
        return generation.sample(self._generator(ids, max_new_tokens), params, ids, spec, how)

    def with_objective(self, objective: Function) -> "Model":
        """The model whose loss is `objective(log_probs_BS, batch) -> (sum, count, aux)`.

        It gets this rank's whole rows under every spec. `aux` is a dict of sums, or None. Any
        balancing is added as before. See docs/objectives.md.

        >>> def weighted(log_probs_BS, batch):
        ...     return -(log_probs_BS * batch["weight"]).sum(), len(log_probs_BS), None
        >>> arrays = {"weight": torch.zeros(2, 1)}
        >>> rows = fp.data.batch(torch.ones(2, 3).long(), spec, mesh, arrays=arrays)
        >>> fp.evaluate(model.with_objective(weighted).loss)(params, rows)[0].abs()
        tensor(0.)
        """
        return self._with(Objective(objective))

    def starting_from(self, source: "Model", path_there: Callable[[str], str | None]) -> "Model":
        """The model with each leaf read from the source's at `path_there(path)`, or drawn if None.

        A leaf that has one more dimension, of experts, gets a copy for each. Each rank reads only
        its own slices. The model gets the source's tokenizer too.

        >>> model.export(params, folder / "source")
        >>> source = models.from_pretrained(folder / "source")
        >>> again = model.starting_from(source, lambda path: path).load(spec, mesh)
        >>> again["embed"].local.equal(params["embed"].local)
        True
        """
        files = source._files | {"config.json": json.dumps(self._hf_config, indent=2).encode()}
        model = self._with_stored(derived.taken(self.params, source.params, path_there))
        return replace(model, _folder=source._folder, _files=files)

    def tensors(self, params: Tree, dtype: torch.dtype | None = None) -> Wholes:
        """The weights as an export names them, whole and one at a time, with any LoRA merged.

        Every rank must take them all, and gets them on its device. `dtype` is as in `export`.

        >>> next(model.tensors(params))[0]
        'model.embed_tokens.weight'
        """
        named, leaves = fp.leaves(params), fp.leaves(self.params)
        precision = min((x.layout.dtype for x in named.values()), key=lambda d: d.itemsize)
        dtype = dtype or self._export_dtype(precision)
        wide = fast.accumulation_dtype(dtype)
        merged = self._merged((path, leaf.whole()) for path, leaf in named.items())
        cast = ((p, narrowed(p, x, wide if leaves[p].buffer else dtype)) for p, x in merged)
        return ((name, x.contiguous()) for name, x in self._streamed(cast))

    def balanced(
        self,
        balance: float | None = None,
        balance_over: Scope = "micro_batch",
        z_loss: float = 0.0,
        bias_rate: float = 0.0,
    ) -> "Model":
        """The model with these weights on its experts' balancing; a dense one has none to weigh.

        `balance` stays as it is by default: at first, the auxiliary loss that the config turns on.
        See docs/models.md. For `bias_rate`, call `update_biases` after each step.

        >>> moe = models.from_config(model.hf_config | {"model_type": "mixtral"}).balanced(0.01)
        >>> sorted(fp.evaluate(moe.loss)(moe.load(spec, mesh), batch)[1])
        ['balance_loss', 'cross_entropy', 'expert_load', 'z_loss']
        """
        if balance or z_loss or bias_rate:
            raise InputError("a model of your own adds any balancing terms to its loss itself.")
        return self

    def update_biases(self, params: Tree, aux: Mapping[str, Tensor]) -> Tree:
        """Move each selection bias by `bias_rate` towards even loads, given a step's `aux`.

        >>> (_, aux), grads = fp.value_and_grad(model.loss)(params, batch)
        >>> model.update_biases(params, aux) is params  # this model has none
        True
        """
        return params

    def export(
        self,
        params: Tree,
        folder: str | Path,
        dtype: torch.dtype | None = None,
        *,
        adapter: bool = False,
    ) -> None:
        """Write a Hugging Face folder, which computes what `params` do. All ranks must call it.

        `dtype` is by default the one that holds both the source's and the precision of `params`.
        LoRA is merged in, in float32 at least, or with `adapter` written alone, for peft. The
        tensors have the source's names, and in a model of your own their leaves' paths.

        >>> model.export(params, folder / "exported", torch.bfloat16)
        >>> sorted(file.name for file in (folder / "exported").iterdir())
        ['config.json', 'model.safetensors']
        """
        named = fp.leaves(params)
        wholes = ((path, leaf.whole()) for path, leaf in named.items())
        precision = min((x.layout.dtype for x in named.values()), key=lambda d: d.itemsize)
        dtype = dtype or self._export_dtype(precision)
        self._export(wholes, Path(folder), dtype, adapter, mesh_of(named))

    def _layouts(self, spec: Spec, mesh: Mesh, precision: str | None) -> Tree:
        precision = precision or default_precision(mesh)
        if precision not in PRECISIONS:
            raise InputError(f'precision "{precision}" is not one of {", ".join(PRECISIONS)}.')
        if spec.pipeline and not self._pipelines:
            raise InputError(
                f"{spec.source}: this model is not written for a pipeline. See docs/own-model.md."
            )
        layouts = spec.resolve(self.params, mesh, PRECISIONS[precision])
        return precisions.in_fp8(layouts, mesh) if precision == "fp8" else layouts

    def _try_on(self, spec: Spec, mesh: Mesh) -> None:
        """Refuse a spec under which it is seen to go wrong. All ranks must call it."""

    def _blank(
        self,
        spec: Spec,
        mesh: Mesh,
        precision: str | None,
        dtypes: Mapping[str, torch.dtype] | None = None,
    ) -> Tree:
        """Frozen leaves have these `dtypes`, or else those that `load` would give them."""
        layouts = fp.leaves(self._layouts(spec, mesh, precision))
        if mesh.device.type != "meta":
            self._try_on(spec, mesh)
        if dtypes is None:
            dtypes = precisions.stored_dtypes(self.params, self._hf_config, mesh)
        layouts = precisions.with_frozen_dtypes(layouts, dtypes, self._hf_config)
        return with_leaves(self.params, {path: empty(x) for path, x in layouts.items()})

    def _training_only(self, patterns: str | Sequence[str]) -> "Model":
        """The model with all other leaves frozen, before they take any memory."""
        named = fp.leaves(self.params)
        others = named.keys() - select(patterns, named, "trainable")
        frozen = {path: replace(named[path], frozen=True) for path in others}
        return replace(self, params=with_leaves(self.params, frozen)) if frozen else self

    def _with(self, objective: Objective | None) -> "Model":
        if objective:
            raise InputError(ONLY_BUILT_IN.format("with_objective"))
        return self

    def _with_vocab(self, size: int) -> "Model":
        raise InputError(
            "only a built-in family without LoRA can be given more rows. Add them first, with "
            "transformers' resize_token_embeddings."
        )

    def _with_config(self, config: dict[str, Any]) -> Self:
        """For a config that says what the model already is."""
        files = self._files | {"config.json": json.dumps(config, indent=2).encode()}
        return replace(self, _hf_config=config, _files=files)

    def _generator(self, prompts: list[list[int]], limit: int) -> generation.Generator:
        raise InputError("only the built-in families can generate; a model of your own has a loss.")

    def _merged(self, wholes: Wholes) -> Wholes:
        return wholes

    def _streamed(self, wholes: Wholes) -> Wholes:
        """`_named`, on any rank."""
        return self._named(wholes)

    def _exported_carried(self, dtype: torch.dtype) -> Wholes:
        return self._carried.exported(dtype) if self._carried else iter(())

    def _config_keys(self) -> set[str]:
        """The fields that it would read, whether or not its config has them."""
        return set()

    def _is_built_in(self) -> bool:
        return False

    def _say(self, notes: Sequence[str | None], mesh: Mesh) -> None:
        for note in notes if mesh.rank == 0 else ():
            if note and note not in self._printed:
                print(f"Note: {printable(note)}", file=sys.stderr)
                self._printed.add(note)

    def _carried_tensors(self, mesh: Mesh) -> dict[str, Tensor]:
        return self._carried.tensors() if self._carried and mesh.rank == 0 else {}

    def _route(self) -> str | None:
        """Whose code it runs, if that is neither ours nor the user's."""
        return None

    def _repeats(self, spec: Spec, mesh: Mesh) -> list[str]:
        """A sentence for each split of the spec that this model gains nothing from."""
        layouts = fp.leaves(self._layouts(spec, mesh, "fp32")).values()
        used = {name for x in layouts for axes in x.split for name in axes.names}
        used |= {*spec.row_axes(mesh).names, spec.pipeline.axis if spec.pipeline else ""}
        used |= set(spec.sequence) if self._is_built_in() else set()
        dims = {dim.name for x in layouts for dim in x.dims}
        idle = [name for name, size in mesh.shape.items() if size > 1 and name not in used]
        found = [
            f'the ranks along "{name}" repeat one another\'s work. Add it to batch.'
            for name in idle
        ]
        split = [name for name, axes in spec.split.items() if mesh.axes(*listed(axes)).size > 1]
        whole = [name for name in split if name not in dims and not self._is_built_in()]
        return found + [
            f"split.{name} has no effect: the model has no such dimension." for name in whole
        ]

    def _with_stored(self, params: Tree) -> "Model":
        """The model with these `params`, which are stored."""
        return replace(self, params=params, _read=True)

    def _drawn_note(self) -> str | None:
        return initial.drawn_note(self.params)

    def _reach(self, length: int = 0) -> probe.Reach:
        """Which tokens a prediction reads. If short rows tell nothing, `length` is tried."""
        if not self._probed or (length and self._probed[0].later_tokens is None):
            self._probed[:] = [self._probe(length)]
        return self._probed[0]

    def _probe(self, length: int) -> probe.Reach:
        return probe.reach(self.loss, self._random_weights, self.vocab, length)

    def _random_weights(self) -> Tree:
        values = partial(initial.values, self.params, mesh=probe.MESH, seed=0)
        return probe.weights(self.params, values)

    def _checked(self, batch: Batch) -> Batch:
        """Under `jit` a bad id is refused after the step, so no kernel may index with it."""
        if not (self.vocab and isinstance(batch, Batch)):
            return batch
        ids = {name: x for name, x in batch.arrays.items() if not x.is_floating_point()}
        check_ids(ids, self.vocab)
        safe = safe_ids(ids, self.vocab) if recording.current() else {}
        return replace(batch, arrays={**batch.arrays, **safe})

    def _check_rows(self, batch: Batch) -> None:
        for reach in self._probed:
            reach.check(batch)

    def _draws(self) -> bool:
        """Whether it draws from torch's generator as it trains."""
        return False

    def _needs_all_rows(self) -> bool:
        """Whether its loss may look at other ranks' rows of a batch."""
        return True

    def _routers(self) -> Routers | None:
        """None unless it has experts that `balanced` can balance."""
        return None

    def _has_experts(self) -> bool:
        """As far as is known, and unless its own loss sees to their balance."""
        return self._routers() is not None

    def _has_fresh_experts(self) -> bool:
        return self._has_experts() and not self._read

    def _flops(self, params: Tree) -> Flops | None:
        """None for a model whose arithmetic is not known."""
        return None

    def _narrower(self) -> "Model | None":
        """A fresh model with the same leaves and smaller widths, if there is one."""
        return None

    def _shallower(self, blocks: int) -> "Model | None":
        """A fresh model of its last block so many times, with hardly any vocabulary, if it can."""
        return None

    def _notes(self) -> list[str]:
        """What the config asks for and does not get."""
        return []

    def _about(self) -> dict[str, Any]:
        """What a checkpoint must keep, beside the files, for `from_pretrained` to read it."""
        buffers = [path for path, x in fp.leaves(self.params).items() if x.buffer]
        return {"own": True, "buffers": buffers} | (self._naming().about() if self._naming else {})

    def _export_dtype(self, precision: torch.dtype) -> torch.dtype:
        if self._naming and not isinstance(self._naming(), Naming):  # peft will merge adapters in
            precision = fast.accumulation_dtype(precision)
        return torch.promote_types(config_dtype(self._hf_config) or torch.float32, precision)

    def _export(
        self, wholes: Wholes, folder: Path, dtype: torch.dtype, adapter: bool, mesh: Mesh
    ) -> None:
        write = self._writer(dtype, adapter)
        with checkpoint.creating(folder, mesh) as draft, checkpoint.writing(folder, mesh):
            try:
                if mesh.rank == 0:
                    write(((path, x.cpu()) for path, x in wholes), draft)
            finally:
                for _ in wholes:  # every rank takes part in every gather
                    pass

    def _writer(self, dtype: torch.dtype, adapter: bool) -> Callable[[Wholes, Path], None]:
        if adapter and not self._naming:
            raise InputError("only a model with LoRA can be exported as an adapter.")

        def write(wholes: Wholes, folder: Path) -> None:
            leaves, wide = fp.leaves(self.params), fast.accumulation_dtype(dtype)
            cast = ((p, narrowed(p, x, wide if leaves[p].buffer else dtype)) for p, x in wholes)
            config, files = self._exported_config(), self._exported_files()
            constants = safetensors.torch.load(files.pop(CONSTANTS)) if CONSTANTS in files else {}
            if adapter and self._naming:
                return self._naming().write_adapter(chain(cast, constants.items()), folder)
            if config:
                files["config.json"] = json.dumps(with_dtype(config, dtype), indent=2).encode()
            carried = self._exported_carried(dtype)
            hub_names.write(folder, chain(self._named(chain(cast, constants.items())), carried))
            companions.write(folder, files)

        return write

    def _adapter_places(self, targets: Sequence[str]) -> dict[str, Place]:
        """Where peft would put an adapter for each of some leaves."""
        raise InputError("peft has no base model like this one. Export it merged.")

    def _not_matrices(self) -> set[str]:
        """Leaves that look like LoRA's usual targets, and are none."""
        return set()

    def _module_names(self) -> dict[str, str]:
        """The tensors of transformers' module that are one leaf as it is, and that leaf's path."""
        return {}

    def _exported_files(self) -> dict[str, bytes]:
        return dict(self._files)

    def _exported_config(self) -> dict[str, Any]:
        return dict(self._hf_config)

    def _named(self, wholes: Wholes) -> Wholes:
        """The leaves as the tensors of an export."""
        return self._naming().named(wholes) if self._naming else wholes


def from_function(
    params: Tree, loss: Loss, vocab: int | None = None, *, pipelines: bool = False
) -> Model:
    """A model from a tree of `Param` objects and `loss(params, batch, key) -> (sum, count, aux)`.

    `key` is None in evaluation. With `vocab`, a batch with any other token id is refused. Say
    `pipelines` if the loss is written to run on a stage: see `scan`. A `Param` of a model that was
    read, as by `from_pretrained`, is still read from there, wherever it is in the tree.

    >>> def loss(p, batch, key):
    ...     return (fp.gather(p["w"]).local - batch["tokens"]).square().sum(), 1, None
    >>> models.from_function({"w": fp.Param((), 0.0)}, loss).load(spec, mesh)["w"].local
    tensor(0.)
    """
    if not all(isinstance(leaf, fp.Param) for leaf in fp.leaves(params).values() or [None]):
        raise InputError("a model's params must be a tree with a `Param` at every leaf.")
    read = any(leaf.stored for leaf in fp.leaves(params).values())
    return Model(params=params, vocab=vocab, _loss=loss, _pipelines=pipelines, _read=read)
