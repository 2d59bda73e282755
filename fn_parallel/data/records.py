"""The items of data files as records of token ids."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fn_parallel.core.batch import IGNORE
from fn_parallel.core.errors import InputError
from fn_parallel.core.settings import blame
from fn_parallel.data.chat import Template
from fn_parallel.data.sources import KEYS, Item, Piece
from fn_parallel.data.tokenizer import Tokenizer
from fn_parallel.storage.hub import parse_json


class Record(NamedTuple):
    """A document, or a part of one. Text has no labels: all of it is learnt."""

    ids: np.ndarray
    labels: np.ndarray | None = None
    last: bool = True


@dataclass(frozen=True)
class Reader:
    tokenizer: Tokenizer
    vocab: int | None  # ids must be below this

    def read(self, items: Sequence[Item], field: str | None) -> list[Record]:
        """A record for each item. One to be skipped has no ids."""
        records = []
        for place, content, _ in items:
            with blame(place):
                if isinstance(content, Piece):
                    records.append(self._text(content))
                else:
                    parsed = _parse(content) if isinstance(content, str) else content
                    records.append(self._record(parsed, field))
        return records

    def checked(self, ids: np.ndarray, what: str = "token id") -> np.ndarray:
        vocab = self.vocab or 2**31
        for value in (int(ids.min()), int(ids.max())) if len(ids) else ():
            if not 0 <= value < vocab:
                size = f" of {vocab} (0 to {vocab - 1})" if self.vocab else ""
                raise InputError(f"{what} {value} is outside the model's vocabulary{size}.")
        return ids.astype("<i4")

    @cached_property
    def _template(self) -> Template:
        return Template(self.tokenizer)

    def _record(self, record: Any, field: str | None) -> Record:
        if not isinstance(record, dict):
            raise InputError('expected an object with "text", "messages" or "input_ids".')
        wanted = [field] if field else KEYS
        if not (key := next((name for name in wanted if record.get(name) is not None), None)):
            names = [name for name, value in record.items() if value is not None]
            raise InputError(
                f"expected a value for {' or '.join(wanted)}, but the record has "
                f'{", ".join(names) or "nothing"}. Remove it, or name the key to read in "field".'
            )
        value, kind = record[key], key
        if key not in KEYS:
            chat = isinstance(value, list) and value and isinstance(value[0], dict)
            kind = "messages" if chat else "input_ids" if isinstance(value, list) else "text"
        # Other keys are metadata, but for those that look meant to change the loss.
        for name in ("label", "position_ids", *["labels"] * (kind != "input_ids")):
            if isinstance(record.get(name), list) and not field:
                raise InputError(f'"{name}" would be ignored: use "input_ids" and "labels".')
        if kind == "input_ids":
            return self._ids(record, key)
        if kind == "messages":
            if record.get("chat_template_kwargs"):
                raise InputError('"chat_template_kwargs" would be ignored: edit the template.')
            ids, learnt = self._template.encode(value, record.get("tools"))
            ids = self.checked(ids)
            return Record(ids, np.where(learnt, ids, IGNORE).astype("<i4"))
        if not isinstance(value, str):
            raise InputError(f'"{key}" must be a string.')
        if re.search("[\ud800-\udfff]", value):
            raise InputError("the text holds half of a surrogate pair. Remove it.")
        return self._text(Piece(value))

    def _text(self, piece: Piece) -> Record:
        ids = self.tokenizer.document(*piece) if piece.text else []
        return Record(self.checked(np.array(ids, np.int64)), last=piece.last)

    def _ids(self, record: dict[str, Any], key: str) -> Record:
        ids = labels = self.checked(_integers(record, key))
        if record.get("labels") is not None:
            labels = _integers(record, "labels")
            if len(labels) != len(ids):
                raise InputError(f"{len(labels)} labels for {len(ids)} {key}: they must line up.")
            self.checked(labels[labels != IGNORE], "label")
        if record.get("attention_mask") is not None:
            real = _integers(record, "attention_mask") != 0
            if len(real) != len(ids):
                raise InputError(f"attention_mask must line up with {key}.")
            ids, labels = ids[real], labels[real]
        return Record(ids, labels.astype("<i4"))


def _parse(line: str) -> Any:
    try:
        return parse_json(line)
    except InputError as error:
        raise InputError(f"{error} Each line must be one JSON object.") from None


def _integers(record: dict[str, Any], name: str) -> np.ndarray:
    values = record[name]
    if not isinstance(values, list) or not all(type(v) is int and abs(v) < 2**63 for v in values):
        raise InputError(f'"{name}" must be a list of whole numbers.')
    return np.array(values, dtype=np.int64)
