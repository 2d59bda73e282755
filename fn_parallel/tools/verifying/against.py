"""The truth from transformers, in float64 throughout."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

import fn_parallel as fp
from fn_parallel import InputError, models
from fn_parallel.core.errors import Failure
from fn_parallel.core.trees import with_leaves
from fn_parallel.data import cache
from fn_parallel.models.layers.layer import parts, with_parts
from fn_parallel.models.low_rank import Lora
from fn_parallel.models.transformer import Transformer
from fn_parallel.tools.verifying.truth import ALONE
from fn_parallel.train.job import Job, Outcome

AGREEMENT = 1e-8  # of a leaf's gradient in float64, as a share of the whole gradient's norm


def comparable(model: models.Model) -> models.Model:
    """Without dropout and balancing, which transformers draws and defines in its own way."""
    if model._objective:
        raise InputError("transformers has only the cross-entropy to compare with.")
    if isinstance(model, Lora):
        raise InputError("transformers has no LoRA to compare with. Leave out lora, or --against.")
    if not isinstance(model, Transformer) and model._route():
        raise InputError("this model runs transformers' own code already. Leave out --against.")
    is_theirs = model.hf_config.get("model_type") != "deepseek"
    if (
        not (isinstance(model, Transformer) and is_theirs)
        or model._is_modified()
        or model._decoder.mtp
    ):
        raise InputError("transformers has no model like this one to compare with.")
    # With nothing to carry, its export is the text model alone.
    return replace(model, _decoder=_without_dropout(model._decoder), _carried=None).balanced(0.0)


def _without_dropout(layer: Any) -> Any:
    layer = with_parts(layer, {name: _without_dropout(x) for name, x in parts(layer).items()})
    return replace(layer, dropout=0.0) if hasattr(layer, "dropout") else layer


def transformers_outcome(job: Job, state: fp.State, batch: fp.Batch, ours: Outcome) -> Outcome:
    """Their loss and gradient at the same weights. Both go by way of exported files."""
    import transformers

    transformers.logging.disable_progress_bar()
    mesh = batch.axes.mesh
    with tempfile.TemporaryDirectory(dir=cache.root()) as scratch:
        job.model.export(state.params, Path(scratch, "weights"), torch.float64)
        with in_float64():
            model: Any = transformers.AutoModelForCausalLM.from_pretrained(
                Path(scratch, "weights"), experts_implementation="eager"
            )
            loss = _backward(model.to(mesh.device), batch)
        for weight in model.parameters():
            weight.data = torch.zeros_like(weight) if weight.grad is None else weight.grad
        model.save_pretrained(Path(scratch, "gradient"))
        del model
        read = models.from_pretrained(Path(scratch, "gradient")).load(ALONE, mesh, "fp64")
    own = {path: grad for path, grad in fp.leaves(ours.grads).items() if grad.layout.trainable}
    theirs = {p: fp.Sharded(x.local, own[p].layout) for p, x in fp.leaves(read).items() if p in own}
    errors = {path: float((own[path].local - theirs[path].local).norm()) for path in own}
    worst, size = max(errors, key=lambda path: errors[path]), float(fp.global_norm(theirs))
    if not errors[worst] <= AGREEMENT * size:
        raise Failure(
            f"on one device in float64, the gradient of {worst} is off from transformers' by "
            f"{errors[worst] / size:.1e} of the norm."
        )
    return job.apply(state, loss, with_leaves(ours.grads, theirs), ours.aux)[1]


def _backward(model: Any, batch: fp.Batch) -> torch.Tensor:
    """A document at a time, since not all of their models keep packed ones apart."""
    starts_BS = (batch["positions"] == 0).index_fill(1, batch["positions"].new_zeros(1), True)
    starts, arrays = (
        starts_BS.flatten().nonzero()[1:, 0].tolist(),
        ("tokens", "positions", "targets"),
    )
    count, terms = (batch["targets"] >= 0).sum(), []
    for tokens, positions, targets in zip(
        *(batch[x].flatten().tensor_split(starts) for x in arrays), strict=True
    ):
        if (targets >= 0).any():
            logits = model(tokens[None], position_ids=positions[None], use_cache=False).logits[0]
            (
                term := torch.nn.functional.cross_entropy(logits, targets, reduction="sum") / count
            ).backward()
            terms.append(term.detach())
    return torch.stack(terms).sum()


@contextmanager
def in_float64() -> Iterator[None]:
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)  # RoPE's frequencies come from dividing integers
    try:
        with _Float64():
            yield
    finally:
        torch.set_default_dtype(default)


class _Float64(TorchFunctionMode):
    """transformers narrows norms, softmaxes and angles to float32 whatever the model's type."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widen(x: Any) -> Any:
            return torch.float64 if x is torch.float32 else x

        func = torch.Tensor.double if func is torch.Tensor.float else func
        return func(*map(widen, args), **{name: widen(x) for name, x in (kwargs or {}).items()})
