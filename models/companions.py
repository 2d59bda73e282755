"""The small files beside an export's weights, made true of the model as it was trained."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from fn_parallel import InputError
from fn_parallel.core.settings import blame
from fn_parallel.data.template import Template
from fn_parallel.data.tokenizer import Tokenizer
from fn_parallel.storage import hub

GENERATION = "generation_config.json"
IDS = "bos_token_id", "eos_token_id", "pad_token_id"


def write(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    files = {**files, **with_stops(Tokenizer(folder), files)}
    for name in {GENERATION, "config.json", "tokenizer_config.json"} & set(files):
        with suppress(InputError):  # it goes on as it came
            config = given = _parsed(files, name)
            config = _without_absent_code(config, files) if "auto_map" in config else config
            if name == "config.json":
                config = _with_ids_of(config, _parsed(files, GENERATION))
            (folder / name).write_bytes(files[name] if config == given else _json(config))


def stops(tokenizer: Tokenizer) -> list[int]:
    """The ids that training ends a text with, and a turn of the assistant."""
    if not (tokenizer.folder / "tokenizer.json").is_file():
        return []
    ends = [tokenizer.special.get("eos_token", "")]
    with suppress(InputError):  # with no template, or nothing to render it, no chat was learnt
        ends += Template(tokenizer).ends
    return [x for x in map(tokenizer.backend.token_to_id, ends) if x is not None]


def with_stops(
    tokenizer: Tokenizer, files: Mapping[str, bytes], is_new: bool = False
) -> dict[str, bytes]:
    """The generation config, if it must change to have those.

    `is_new` says that the ids in the model's files are another tokenizer's.
    """
    try:
        taught, given = stops(tokenizer), _parsed(files, "config.json")
        config = {key: given[key] for key in IDS if given.get(key) is not None}
        config = _parsed(files, GENERATION) if GENERATION in files else config
    except InputError:  # a run on token ids needs no sound tokenizer
        return {}
    if not (taught and given):
        return {}
    new = dict(config)
    for key in (key for key in IDS if is_new and key in new):
        new[key] = tokenizer.backend.token_to_id(tokenizer.special.get(key[:-3], ""))
    if (ends := list(dict.fromkeys((old := listed(new.get("eos_token_id"))) + taught))) != old:
        new["eos_token_id"] = ends if ends[1:] else ends[0]
    return {} if new == config else {GENERATION: _json(new)}


def listed(ids: Any) -> list[int]:
    return [x for x in (ids if isinstance(ids, list) else [ids]) if isinstance(x, int)]


def _parsed(files: Mapping[str, bytes], name: str) -> dict[str, Any]:
    with blame(name):
        found = hub.parse_json(files.get(name, b"{}").decode("utf-8-sig"))
        if not isinstance(found, dict):
            raise InputError("expected a JSON object.")
    return found


def _with_ids_of(config: dict[str, Any], generation: dict[str, Any]) -> dict[str, Any]:
    """For engines that read the config alone, if its EOS is of a tokenizer that was replaced."""
    own, true = (listed(x.get("eos_token_id")) for x in (config, generation))
    if not (own and true) or set(own) & set(true):
        return config
    return config | {"eos_token_id": true[0], "bos_token_id": generation.get("bos_token_id")}


def _without_absent_code(config: dict[str, Any], files: Mapping[str, bytes]) -> dict[str, Any]:
    """A tokenizer's own code is kept only if there is no tokenizer.json, which training used."""
    names = json.dumps(config["auto_map"])
    code = [name.removesuffix("py") for name in files if name.endswith(".py")]
    if "tokenizer.json" not in files and any(f'"{module}' in names for module in code):
        return config
    config = {key: value for key, value in config.items() if key != "auto_map"}
    if "tokenizer.json" in files and f".{config.get('tokenizer_class')}" in names:
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    return config


def _json(config: Mapping[str, Any]) -> bytes:
    return json.dumps(config, indent=2, ensure_ascii=False).encode()
