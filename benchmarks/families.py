"""Which route each causal language model of the installed transformers takes, and if it is right.

    python -m benchmarks.families [MODEL_TYPE ...]

Each is shrunk, given random weights and saved by transformers. It then takes a step on 2 ranks that
split its rows, its experts and its state. Loss and gradients are held to transformers' own in
float64, and transformers must open the export, find the source's names, and give the same logits.
"""

import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from safetensors import safe_open
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import fn_parallel as fp
from benchmarks import tiny_configs
from fn_parallel import models, optim
from fn_parallel.core.errors import Failure
from fn_parallel.launch.ranks import launch

SPEC = fp.Spec.from_dict(
    {"mesh": {"dp": 2}, "batch": "dp", "split": {"experts": "dp"}, "zero": {"stage": 3}}
)
# transformers keeps norms, softmaxes and routers in float32, whatever the type of the weights.
TOLERANCE = 1e-4
RATE = 0.1


class Row(NamedTuple):
    model_type: str
    kind: str
    route: str = ""
    packs: str = ""
    result: str = "right"


def kind_of(name: str) -> str:
    """Whether it is a decoder by itself, or one that is made of another kind of model."""
    usual = transformers.CONFIG_MAPPING[name]
    if getattr(usual, "is_encoder_decoder", False) or name.startswith("musicgen"):
        return "decoder of a pair"
    masked = transformers.models.auto.modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    is_encoder = name in masked or name in ("bert-generation", "xlnet")
    return "encoder" if is_encoder else "decoder-only"


def save_random(name: str, folder: Path) -> None:
    torch.manual_seed(0)
    module = transformers.AutoModelForCausalLM.from_config(config := tiny_configs.tiny(name))
    with torch.no_grad():
        for x in module.parameters():  # ones, zeros and small matrices would hide mistakes
            x.add_(torch.randn_like(x) * (0.1 if x.ndim < 2 else 0.5 / max(x.shape[-2:]) ** 0.5))
    module.save_pretrained(folder)
    if module.config.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:  # a part of this one
        config.save_pretrained(folder)
    their_model(folder)(torch.tensor([[3, 4, 5] * 4]), use_cache=False).logits.sum().backward()


def their_model(folder: Path) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder).get_text_config()
    is_capped = getattr(config, "attn_logit_softcapping", None)
    auto: Any = transformers.AutoModelForCausalLM
    module, found = auto.from_pretrained(
        folder,
        dtype=torch.float64,
        attn_implementation="eager" if is_capped else None,  # their sdpa leaves the cap out
        experts_implementation="eager",
        output_loading_info=True,
    )
    if found["missing_keys"]:
        raise AssertionError(f"transformers misses {min(found['missing_keys'])}")
    return module


def their_step(source: Path, documents: list[torch.Tensor]) -> tuple[float, Any]:
    """The loss, a document at a time, and the model after the step."""
    module = their_model(source)
    logits = torch.cat([module(x[None], use_cache=False).logits[0, :-1] for x in documents])
    (loss := F.cross_entropy(logits.double(), torch.cat([x[1:] for x in documents]))).backward()
    torch.optim.SGD(module.parameters(), RATE).step()
    return loss.item(), module


def on_one_rank(work: Callable[[], Any], mesh: fp.Mesh) -> None:
    with mesh.agree():
        try:
            if mesh.rank == 0:
                work()
        except Exception as error:
            raise Failure(str(error) or type(error).__name__) from error


def compare(name: str, source: Path, spec: fp.Spec, mesh: fp.Mesh) -> Row:
    """All ranks must call it."""
    model, ids = (
        models.from_pretrained(source),
        torch.randint(3, 90, (3, 11), generator=torch.Generator().manual_seed(0)),
    )
    params, packs = model.load(spec, mesh, "fp64"), model._reach(11).other_documents is False
    positions = torch.tensor([*range(6), *range(5)] if packs else [*range(11)]).expand(3, -1)
    batch = fp.data.batch(ids, spec, mesh, positions=positions)
    (loss, _), grads = fp.value_and_grad(model.loss)(params, batch)
    model.export(
        optim.apply_updates(params, fp.tree_map(lambda x: -RATE * x, grads)), source / "ours"
    )
    route = (model._route() or "natively").rpartition("runs ")[2].rstrip(".")
    documents = [x for row in ids for x in row.split(6 if packs else 11)]
    on_one_rank(partial(_judge, source, documents, float(loss)), mesh)
    return Row(name, kind_of(name), route, "yes" if packs else "no")


def _judge(source: Path, documents: list[torch.Tensor], loss: float) -> None:
    expected, theirs = their_step(source, documents)
    if not abs(loss - expected) <= TOLERANCE:
        raise AssertionError(f"the loss is {loss:.6f}, and transformers' {expected:.6f}")
    before, ours, after = (
        their_model(source).state_dict(),
        their_model(source / "ours"),
        theirs.state_dict(),
    )
    moves = {name: float((x.double() - before[name].double()).norm()) for name, x in after.items()}
    for name, x in ours.state_dict().items():
        if not (x.double() - after[name].double()).norm() <= TOLERANCE * (
            moves[name] + 1e-2 * max(moves.values())
        ):
            raise AssertionError(f"the gradient of {name} differs")
    with torch.no_grad():
        logits = [x(documents[0][None], use_cache=False).logits for x in (ours, theirs)]
    torch.testing.assert_close(logits[0], logits[1], atol=TOLERANCE, rtol=TOLERANCE)
    for name in _names(source) ^ _names(source / "ours"):
        raise AssertionError(f"only one of the source and the export has {name}")


def _names(folder: Path) -> set[str]:
    with safe_open(folder / "model.safetensors", "pt") as file:
        return set(file.keys())


def row_of(name: str, scratch: Path, mesh: fp.Mesh) -> Row:
    stage = "not tried, since transformers fails on the small config"
    try:
        on_one_rank(partial(save_random, name, scratch / name), mesh)
        stage = "fails"
        return compare(name, scratch / name, SPEC, mesh)
    except Exception as error:
        said = " ".join(str(error).replace(f"{scratch}/", "").split()).partition(". ")[0][:120]
        stage = "refused" if isinstance(error, fp.InputError) and stage == "fails" else stage
        return Row(name, kind_of(name), result=f"{stage}: {said}")


def table(names: list[str], scratch: Path, mesh: fp.Mesh) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    rows = [
        Row("`model_type`", "kind", "runs", "packs", "a step and its export"),
        Row(*["---"] * 5),
    ]
    for row in (*rows, *names):
        if isinstance(row, str):
            rows.append(row := row_of(row, scratch, mesh))
        if mesh.rank == 0:
            print(f"| {' | '.join(row)} |", flush=True)
    decoders = [row.result == "right" for row in rows if row.kind == "decoder-only"]
    if mesh.rank == 0:
        print(f"\n{sum(decoders)} of the {len(decoders)} decoder-only models are right.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        chosen = sys.argv[1:] or list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
        sys.exit(launch(partial(table, chosen, Path(folder)), SPEC))
