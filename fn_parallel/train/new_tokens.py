"""Special tokens that a run adds to a model's tokenizer, with rows for them."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fn_parallel import InputError, models
from fn_parallel.data import cache
from fn_parallel.data.tokenizer import Tokenizer
from fn_parallel.models import companions
from fn_parallel.models.low_rank import Lora
from fn_parallel.storage import hub

CONFIG = "tokenizer_config.json"
FLAGS = dict.fromkeys(["lstrip", "normalized", "rstrip", "single_word"], False) | {"special": True}


def added(model: models.Model, tokens: Sequence[str], other: str | None) -> models.Model:
    """`other` is a tokenizer to take in place of the model's. Spare rows are used first."""
    if isinstance(model, Lora):
        raise InputError("the model has LoRA already. Export it merged, and add them to that.")
    tokenizer = Tokenizer(other or model._folder)
    backend, size, config = tokenizer.backend, tokenizer.size, tokenizer.config()
    for i, token in enumerate(tokens):
        if backend.token_to_id(token) is not None:
            raise InputError(f'the tokenizer has "{token}" already.')
        backend.add_special_tokens([token])
        if backend.token_to_id(token) != size + i:
            raise InputError(
                "the tokenizer's files disagree on its size. Save it with transformers."
            )
        if "added_tokens_decoder" in config:
            config["added_tokens_decoder"][str(size + i)] = {"content": token, **FLAGS}
    if size + len(tokens) > (model.vocab or 0):
        model = replace(model._with_vocab(size + len(tokens)), _changed="vocabulary's size")
    files = {name: x for name, x in model._files.items() if hub.is_of_the_model(name)}
    files |= hub.read_files(tokenizer.folder, hub.TOKENIZER_FILES)
    files |= {
        "tokenizer.json": backend.to_str().encode(),
        CONFIG: json.dumps(config, indent=2).encode(),
    }
    files |= companions.with_stops(tokenizer, files, is_new=bool(other))

    def write(folder: Path) -> cache.Facts:
        companions.write(folder, files)
        return {}

    key = {name: hashlib.sha256(x).hexdigest() for name, x in files.items()}
    return replace(model, _files=files, _folder=cache.entry("tokenizer", [key], write)[0])
