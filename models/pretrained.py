"""Finding a model's files: on the hub, in a folder, or in a checkpoint."""

import os
from dataclasses import replace
from pathlib import Path

import fn_parallel as fp
from fn_parallel import InputError, Mesh, Sharded
from fn_parallel.core.settings import blame
from fn_parallel.models import hub_names
from fn_parallel.models.low_rank import ENDS, lora
from fn_parallel.models.model import ABOUT, Model
from fn_parallel.models.transformer import Transformer, from_config
from fn_parallel.storage import checkpoint, copies, hub

FILES = hub.MODEL_FILES + hub.TOKENIZER_FILES


def from_pretrained(name: str | Path) -> Model:
    """A model from a hub id, a Hugging Face folder, a checkpoint, or a run's `out`.

    A folder with a config.json and no weights starts fresh. No weight is read until `load`.
    """
    name = os.path.expanduser(name)
    folder = hub.locate(name, FILES)
    if (saved := checkpoint.of_run(folder)) or checkpoint.is_one(folder):
        return _from_checkpoint([folder, *saved.values()][-1])
    model = _from_files(folder)

    def fill(leaves: dict[str, Sharded], mesh: Mesh) -> None:
        with mesh.agree():
            found = folder if Path(name).is_dir() else hub.locate(name, (hub.SHARDS, hub.INDEX))
            if not hub.has_weights(found):
                raise InputError(f"{name} has no safetensors weights, and pickles are never read.")
            hub_names.read(found, model._family, leaves)
        copies.check_same([found / file for file in hub.weight_files(found)], mesh)

    fresh = Path(name).is_dir() and not hub.has_weights(folder)
    return model if fresh else replace(model, _fill=fill)


def _from_files(folder: Path) -> Transformer:
    config = hub.read_json(folder / "config.json")
    with blame(folder / "config.json"):
        model = from_config(config)
    assert isinstance(model, Transformer)
    return replace(model, _folder=folder, _files=hub.read_files(folder, FILES))


def _from_checkpoint(folder: Path) -> Model:
    files = folder / "model"
    about = hub.read_json(files / ABOUT) if (files / ABOUT).exists() else {}
    model = _weights_alone(folder, about) if about.get("own") else _from_files(files)
    model = lora(model, **about["lora"]) if "lora" in about else model

    def fill(leaves: dict[str, Sharded], mesh: Mesh) -> None:
        checkpoint.fill(fp.leaves({"params": leaves}), folder, mesh)

    return replace(model, _fill=fill)


def _weights_alone(folder: Path, about: dict) -> Model:
    """A user's own model has no code in its checkpoint, and can only be loaded and exported."""
    shapes, files = hub.read_json(folder / checkpoint.MANIFEST).get("shapes", {}), folder / "model"
    params = {
        path: fp.Param(tuple(shape), 0.0, buffer=path in about["buffers"])
        for name, shape in shapes.items()
        if (path := name.removeprefix("params.")) != name
        and not ("lora" in about and path.endswith(ENDS))
    }
    config = hub.read_json(files / "config.json") if (files / "config.json").exists() else {}
    return Model(
        params=params, _hf_config=config, _folder=files, _files=hub.read_files(files, FILES)
    )
