"""The `export` command."""

import sys
from collections.abc import Iterator
from functools import reduce
from pathlib import Path

import torch
from torch import Tensor

import fn_parallel as fp
from fn_parallel import InputError, models
from fn_parallel.core.errors import printable
from fn_parallel.core.params import empty
from fn_parallel.models.precisions import PRECISIONS
from fn_parallel.storage import checkpoint
from fn_parallel.train import own_model, run_file
from fn_parallel.train.out import best, loss_before

DTYPES = "fp64", "fp32", "bf16", "fp16", "master"


def export(
    out: Path,
    target: Path,
    step: int | str | None,
    dtype: str | None,
    adapter: bool = False,
    name: str | None = None,
) -> None:
    """Write a checkpoint as a Hugging Face folder, holding one leaf and one file at a time.

    `name` is the model of a folder that `fp.save` wrote, from its weights or a whole state.
    """
    if dtype is not None and dtype not in DTYPES:
        raise InputError(f'--dtype "{dtype}" is not one of {", ".join(DTYPES)}.')
    mesh = fp.Mesh({"dp": 1})
    reader = checkpoint.newest(_find(out, step), mesh, lambda x: f"--step {x.name[5:]}")
    if name and (reader.folder / "model").is_dir():
        raise InputError(f"{reader.folder} holds its model: leave out --model.")
    model = own_model.named(name, 0) if name else models.from_pretrained(reader.folder)
    prefix = _prefix(reader, model) if name else "params."
    master = reduce(torch.promote_types, reader.dtypes(prefix).values(), torch.float32)
    layouts = fp.Spec(mesh={"dp": 1}).resolve(model.params, mesh, master)

    def wholes() -> Iterator[tuple[str, Tensor]]:
        for path, layout in fp.leaves(layouts).items():
            reader.fill(prefix + path, leaf := empty(layout))
            yield path, leaf.local

    precision = master
    if "run.yaml" in reader.manifest.sha256:
        precision = PRECISIONS[run_file.read(reader.folder / "run.yaml", []).precision or "fp32"]
    wanted = (PRECISIONS | {"master": master}).get(dtype or "")
    model._export(wholes(), target, wanted or model._export_dtype(precision), adapter, mesh)
    print(printable(f"Exported {reader.folder} to {target}."))


def _prefix(reader: checkpoint.Reader, model: models.Model) -> str:
    """Where the model's weights are in the saved tree. None of them may be left out."""
    saved, wanted = reader.manifest.shapes, fp.leaves(model.params)
    prefix = "params." if any(path.startswith("params.") for path in saved) else ""
    own = {path.removeprefix(prefix) for path in saved if path.startswith(prefix)}
    for path in sorted(own ^ set(wanted)):
        has, lacks = (reader.folder, "the model") if path in own else ("the model", reader.folder)
        raise InputError(
            f'{has} has "{path}", and {lacks} does not. Give the model that was saved.'
        )
    return prefix


def _find(out: Path, step: int | str | None) -> list[Path]:
    """The checkpoints that would do, best first."""
    if checkpoint.is_one(out):
        if step is not None and out.name != f"step-{step}":
            raise InputError(f"{out} is a single checkpoint: leave out --step.")
        return [out]
    saved = checkpoint.of_run(out)
    if not saved:
        raise InputError(f'{out} holds no checkpoint. Give the "out" folder of a run.')
    if step == "best":
        if not (found := best(out)):
            raise InputError(
                f'{out} has no checkpoint with a held-out loss. Give the run an "eval".'
            )
        loss, step = found
        if (before := loss_before(out)) is not None and before < loss:
            print(
                f"Note: the best step, {step}, has an eval loss of {loss:.4f}. The weights that "
                f"the run began with are better, at {before:.4f}.",
                file=sys.stderr,
            )
    step = int(step) if isinstance(step, str) and step.isdecimal() else step
    if isinstance(step, str) or (step is not None and step not in saved):
        raise InputError(f"{out} has no step {step}, only {', '.join(map(str, saved))}.")
    return list(saved.values())[::-1] if step is None else [saved[step]]
