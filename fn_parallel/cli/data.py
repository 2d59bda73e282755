"""A run's `data` keys, and the rows that they give."""

from typing import Annotated

from msgspec import Meta

import fn_parallel as fp
from fn_parallel import models
from fn_parallel.core.settings import Settings, Text, Whole


class Data(Settings, frozen=True):
    path: Text | Annotated[list[Text], Meta(min_length=1)]
    seq_len: Annotated[int, Meta(ge=2)] = 1024
    pack: bool = True
    shuffle: bool = True
    eos: Whole | None = None


def load(keys: Data, model: models.Model, tokenizer: str | None, mesh: fp.Mesh) -> fp.data.Dataset:
    """The rows, on every rank. All ranks must call it."""
    with mesh.agree():
        return fp.data.read(
            keys.path,
            keys.seq_len,
            tokenizer=tokenizer or model._folder,
            vocab=model.hf_config["vocab_size"],
            pack=keys.pack,
            eos=keys.eos,
        )
