"""The truth from transformers, in float64 throughout."""

import tempfile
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
from fn_parallel.models.transformer import Transformer
from fn_parallel.tools.verifying.truth import ALONE
from fn_parallel.train.job import Job, Outcome

AGREEMENT = 1e-8  # of a leaf's gradient in float64, as a share of the whole gradient's norm


def comparable(model: models.Model) -> models.Model:
    """Without dropout and balancing, which transformers draws and defines in its own way."""
    is_theirs = model.hf_config.get("model_type") != "deepseek" and not model._about()
    if not (isinstance(model, Transformer) and is_theirs):
        raise InputError("transformers has no model like this one to compare with.")
    return replace(model, _decoder=_without_dropout(model._decoder)).balanced(0.0)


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
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(
            Path(scratch, "weights"), attn_implementation="sdpa", experts_implementation="eager"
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
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)  # RoPE's frequencies come from dividing integers
    try:
        with _Float64():
            if rotary := getattr(model.base_model, "rotary_emb", None):
                model.base_model.rotary_emb = type(rotary)(model.config).to(model.device)
            output = model(batch["tokens"], position_ids=batch["positions"], use_cache=False)
    finally:
        torch.set_default_dtype(default)
    loss = torch.nn.functional.cross_entropy(
        output.logits.flatten(0, 1), batch["targets"].flatten()
    )
    loss.backward()
    return loss.detach()


class _Float64(TorchFunctionMode):
    """transformers narrows norms, softmaxes and angles to float32 whatever the model's type."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widen(x: Any) -> Any:
            return torch.float64 if x is torch.float32 else x

        func = torch.Tensor.double if func is torch.Tensor.float else func
        return func(*map(widen, args), **{name: widen(x) for name, x in (kwargs or {}).items()})
