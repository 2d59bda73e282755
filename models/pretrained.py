"""Finding a model's files: on the hub, in a folder, or in a checkpoint."""

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

import fn_parallel as fp
from fn_parallel import InputError, Mesh, Sharded
from fn_parallel.core import settings
from fn_parallel.core.errors import suggest
from fn_parallel.core.settings import UPGRADE, blame
from fn_parallel.models import adapters, derived, families, hub_names, low_rank, via_transformers
from fn_parallel.models.carried import Carried, in_checkpoint
from fn_parallel.models.initial import stored_in
from fn_parallel.models.low_rank import ENDS
from fn_parallel.models.model import ABOUT, MODIFIED, Model
from fn_parallel.models.pieces import Naming
from fn_parallel.models.transformer import ABOUT_FORMAT, Transformer, from_config
from fn_parallel.storage import checkpoint, copies, hub

Changes = Mapping[str, Any] | None
FILES = hub.MODEL_FILES + hub.TOKENIZER_FILES


def from_pretrained(
    name: str | Path, revision: str | None = None, config: Mapping[str, Any] | None = None
) -> Model:
    """A model from a hub id, a folder of transformers or peft, a checkpoint, or a run's `out`.

    A folder with a config.json and no weights starts fresh. No weight is read until `load`.
    `revision` is a branch, a tag or a commit of a hub model. `config` has fields of its config to
    change, such as RoPE's scaling, which its exports then have too.

    >>> model.export(params, folder / "mine")
    >>> again = models.from_pretrained(folder / "mine").load(spec, mesh)
    >>> again["embed"].local.equal(params["embed"].local)
    True
    """
    name = os.path.expanduser(name)
    folder = hub.locate(name, (*FILES, ABOUT, adapters.CONFIG), revision)
    if (saved := checkpoint.of_run(folder)) or checkpoint.is_one(folder):
        return _from_checkpoint([folder, *saved.values()][-1], config)
    is_local = Path(name).is_dir()
    if (folder / adapters.CONFIG).exists():
        folder = folder if is_local else hub.locate(name, [adapters.WEIGHTS], folder.name)
        return adapters.read(folder, partial(_base_of_an_adapter, config=config))

    @cache
    def weights() -> Path:
        # From the config's own commit, though the branch may have moved since.
        found = folder if is_local else hub.locate(name, (hub.SHARDS, hub.INDEX), folder.name)
        if not hub.has_weights(found):
            raise InputError(f"{name} has no safetensors weights, and pickles are never read.")
        return found

    about = _about(folder)
    if is_local and (folder / "config.json").exists() and not hub.has_weights(folder):
        return _from_files(folder, about, config)
    return replace(_from_files(folder, about, config, weights), _origin=_origin_of(name, revision))


def _base_of_an_adapter(name: str, revision: str | None, config: Changes) -> Model:
    if (hub.locate(name, (*FILES, adapters.CONFIG), revision) / adapters.CONFIG).exists():
        raise InputError(f"its base, {name}, is an adapter too. Name a whole model there.")
    return from_pretrained(name, revision, config)


def _origin_of(name: str, revision: str | None) -> dict[str, str | None]:
    path = os.path.abspath(name) if os.path.isdir(name) else name
    return {"base_model_name_or_path": path, "revision": revision}


def _about(folder: Path) -> dict[str, Any]:
    about = hub.read_json(folder / ABOUT) if (folder / ABOUT).exists() else {}
    if about.get("format", ABOUT_FORMAT) != ABOUT_FORMAT:
        raise InputError(f"{folder / ABOUT} has format {about['format']}. {UPGRADE}")
    return about


def _from_files(
    folder: Path, about: dict[str, Any], changes: Changes, weights: Callable[[], Path] | None = None
) -> Model:
    config, files = hub.read_json(folder / "config.json"), hub.read_files(folder, FILES)
    if changes:
        given, config = config, derived.changed(config, changes)
        files["config.json"] = json.dumps(config, indent=2).encode()
    if "replaced" in about:
        config["model_type"] = str(config.get("model_type")).removeprefix(MODIFIED)
    with blame(folder / "config.json"):
        if families.has(config):
            model: Model = _built_in(config, about, weights)
        else:
            model = _through_transformers(config, files.get(hub.CONSTANTS), weights)
    if changes:
        model = replace(model, _changed="config")
        derived.check_inner(given, config, changes)
        known = {*given, *(given.get("text_config") or ()), *model._config_keys()}
        for key in (key for key in changes if key not in known):
            raise InputError(f'config: this model has no field "{key}".{suggest(key, known)}')
    return replace(model, _folder=folder, _files=model._files | files)


def _built_in(
    config: dict[str, Any], about: dict[str, Any], weights: Callable[[], Path] | None
) -> Model:
    model = from_config(config)
    assert isinstance(model, Transformer)
    model, family = model._with_lookaheads() if about.get("mtp") else model, model._family
    if "replaced" in about:  # until those layers are back, it can only be loaded and exported
        params = _described(about["shapes"], about["buffers"])
        model = replace(
            model, params=params, _still_to_replace=about["replaced"], _still_to_place=list(params)
        )
    if weights is None:
        return replace(model, _apart=partial(bool, about.get("experts_apart"))).with_mtp(0.0)
    shapes = {path: param.sizes for path, param in fp.leaves(model.params).items()}

    def opened() -> hub.Tensors:
        return hub.Tensors(weights(), family.fp8_block())

    @cache
    def apart() -> bool:
        own = (x for x in opened().files if not family.carries(x)) if family.fuses_experts else ()
        return any(".experts.0." in name for name in own)

    def read(leaves: dict[str, Sharded], mesh: Mesh) -> None:
        with mesh.agree():
            apart()  # now, so that an export needs the source no longer
            hub_names.read(tensors := opened(), family, shapes, leaves)
        copies.check_same([tensors.folder / x for x in hub.weight_files(tensors.folder)], mesh)

    def dtypes(mesh: Mesh) -> dict[str, torch.dtype]:
        with mesh.agree():
            return hub_names.read(opened(), family, shapes, {})

    carried = Carried(opened, family.carries, family.fp8_block())
    model = replace(
        model,
        _apart=apart,
        _carried=carried.without(family.looks_ahead) if about.get("mtp") else carried,
    )
    return model._with_stored(stored_in(model.params, read, dtypes)).with_mtp(0.0)


def _through_transformers(config: dict[str, Any], *rest: Any) -> Model:
    via_transformers.require(f'model_type "{config.get("model_type")}" is not built in, and')
    from fn_parallel.models.via_transformers import loading

    return loading.from_config(config, *rest)


def _from_checkpoint(folder: Path, changes: Changes) -> Model:
    checked: dict[Mesh, checkpoint.Reader] = {}  # by `dtypes`, for the `read` that follows

    def dtypes(mesh: Mesh) -> dict[str, torch.dtype]:
        checked[mesh] = checkpoint.opened(folder, mesh)
        return checked[mesh].dtypes("params.")

    def read(leaves: dict[str, Sharded], mesh: Mesh) -> None:
        reader = checked.pop(mesh, None) or checkpoint.opened(folder, mesh)
        reader.restore(fp.leaves({"params": leaves}))

    if not (files := folder / "model").is_dir():
        raise InputError(
            f"{folder} was saved by `fp.save`, with no model in it. Read it with `fp.load`, or "
            "export it with --model."
        )
    manifest = hub.read_json(folder / checkpoint.MANIFEST)
    for name in [
        *hub.read_files(files, (*FILES, ABOUT)),
        *(x.name for x in files.glob(hub.CARRIED)),
    ]:
        if f"model/{name}" not in manifest.get("sha256", ()):
            raise InputError(f"{files / name} was not saved with the checkpoint. Remove it.")
    about = _about(files)
    if about.get("own") and changes:
        raise InputError("config: a model of your own has none to change.")
    shapes = _saved_shapes(manifest, about)
    model = (
        _weights_alone(files, shapes, about)
        if about.get("own")
        else _from_files(files, about, changes)
    )
    block = hub.fp8_block(model._hf_config.get("quantization_config") or {})
    model = replace(model, _carried=in_checkpoint(files, block), _naming=_naming(about, model))
    model = model._with_stored(stored_in(model.params, read, dtypes))
    for path in sorted(shapes.keys() - fp.leaves(model.params).keys()):
        raise InputError(f'{folder} has "{path}", which has no place in a model of this config.')
    if "lora" not in about:
        return model
    model = replace(model, _origin=about.get("origin", _origin_in(folder)))
    model = replace(model, _changed=model._changed or about.get("changed"))
    model = low_rank.as_stored(model, **about["lora"]).with_mtp(0.0)
    return model._with_stored(stored_in(model.params, read, dtypes))


def _naming(about: dict[str, Any], model: Model) -> Callable[[], Any] | None:
    if "pieces" in about:
        return partial(Naming.stored, about["pieces"])
    if "peft" not in about:
        return None
    via_transformers.require("a module that peft has wrapped")
    from fn_parallel.models.via_transformers.merging import Merging

    return partial(Merging, model._hf_config, **about["peft"])


def _origin_in(folder: Path) -> dict[str, str | None]:
    """Of a checkpoint that has only its run's keys to tell."""
    name = settings.read(file)["model"] if (file := folder / "run.yaml").exists() else None
    return _origin_of(os.path.expanduser(name), None) if name and not name.endswith(".py") else {}


def _saved_shapes(manifest: dict[str, Any], about: dict[str, Any]) -> dict[str, list[int]]:
    """Of a checkpoint's weights, less any adapters."""
    return {
        path: shape
        for name, shape in manifest.get("shapes", {}).items()
        if (path := name.removeprefix("params.")) != name
        and not ("lora" in about and path.endswith(ENDS))
    }


def _weights_alone(files: Path, shapes: dict[str, list[int]], about: dict[str, Any]) -> Model:
    """A user's own model has no code in its checkpoint, and can only be loaded and exported."""
    config = hub.read_json(files / "config.json") if (files / "config.json").exists() else {}
    unmerged = "peft" not in about and any(".base_layer." in path for path in shapes)
    if config and (unmerged or about.get("wraps")):
        config["model_type"] = f"{MODIFIED}{config.get('model_type')}"  # or it would load as random
    params, contents = _described(shapes, about["buffers"]), hub.read_files(files, FILES)
    return Model(params=params, _hf_config=config, _folder=files, _files=contents)


def _described(shapes: dict[str, list[int]], buffers: list[str]) -> dict[str, fp.Param]:
    return {path: fp.Param(tuple(x), 0.0, buffer=path in buffers) for path, x in shapes.items()}
