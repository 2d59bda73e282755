"""The items of data files as records of token ids."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fn_parallel.core.batch import IGNORE
from fn_parallel.core.errors import InputError
from fn_parallel.core.settings import blame
from fn_parallel.data import preferences, shapes
from fn_parallel.data.chat import Encoder
from fn_parallel.data.formats import PIECE, Item
from fn_parallel.data.messages import chat_of
from fn_parallel.data.tokenizer import Piece, Tokenizer
from fn_parallel.storage.hub import parse_json


class Record(NamedTuple):
    """A document, or a part of one. Text has no labels: all of it is learnt."""

    ids: np.ndarray
    labels: np.ndarray | None = None
    last: bool = True
    dropped: int = 0  # turns whose reasoning the template leaves out by design


@dataclass(frozen=True)
class Reader:
    tokenizer: Tokenizer
    vocab: int | None  # ids must be below this
    pairs: bool = False  # whether each record is a chosen answer and a rejected one

    def read(self, items: Sequence[Item], field: str | None) -> list[Record]:
        """The items' records, a long text's in several parts. One to be skipped has no ids."""
        records = []
        for place, content, _ in items:
            with blame(place):
                try:
                    if self.pairs:
                        records += self._pair(content, field)
                    elif isinstance(content, Piece):
                        records.append(self._text(content))
                    else:
                        records += self._record(_parsed(content), field)
                except RecursionError:
                    raise InputError("the record is nested too deeply.") from None
        return records

    def checked(self, ids: np.ndarray, what: str = "token id") -> np.ndarray:
        vocab = self.vocab or 2**31
        for value in (int(ids.min()), int(ids.max())) if len(ids) else ():
            if not 0 <= value < vocab:
                size = f" of {vocab} (0 to {vocab - 1})" if self.vocab else ""
                raise InputError(f"{what} {value} is outside the model's vocabulary{size}.")
        return ids.astype("<i4")

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self.tokenizer)

    def _record(self, record: dict[str, Any], field: str | None) -> Iterator[Record]:
        value = record[key := shapes.key_to_read(record, field)]
        if field == "prompt":
            record.pop("completion", None)
        is_list, is_pair = isinstance(value, list), key == "prompt" and not field
        if field:
            is_chat = is_list and (key == "messages" or (value and isinstance(value[0], dict)))
        else:
            is_plain = is_pair and type(value) is type(record["completion"]) is str
            is_chat = key not in ("input_ids", "text") and not is_plain
        if is_chat:
            chat, read = chat_of(record, key)
            is_answered = [x["role"] for x in chat.messages[-1:]] == ["assistant"]
            shapes.check_rest(
                record, read, "chat" if is_answered else "unanswered chat", bool(field)
            )
            ids, learnt, dropped = self._encoder.encode(chat, bool(field))
            yield self._labelled(ids, learnt)._replace(dropped=dropped)
        elif key == "input_ids" or (field and is_list):
            read = [key, "labels", "attention_mask", *shapes.MASKS]
            shapes.check_rest(record, read, "ids", bool(field))
            yield self._ids(record, key)
        elif is_pair:
            shapes.check_rest(record, [key, "completion"], "pair", False)
            yield self._labelled(*self.tokenizer.completion(value, record["completion"]))
        elif isinstance(value, str):
            shapes.check_rest(record, [key], "text", bool(field))
            blocks = (value[i : i + PIECE] for i in range(0, len(value), PIECE))
            yield from map(self._text, self.tokenizer.pieces(blocks))
        else:
            raise InputError(f'"{key}" must be a string.')

    def _pair(self, content: Any, field: str | None) -> list[Record]:
        if field or isinstance(content, Piece):
            raise InputError('pairs are records with prompt, chosen and rejected, and no "field".')
        found = [
            x for side in preferences.sides(_parsed(content)) for x in self._record(side, None)
        ]
        for name, (_, labels, *_) in zip(preferences.SIDES, found, strict=True):
            if labels is None or not (labels[1:] != IGNORE).any():
                raise InputError(f'"{name}" has no token to learn.')
        return found

    def _text(self, piece: Piece) -> Record:
        ids = self.tokenizer.document(piece) if piece.text or not piece.first else []
        return Record(self.checked(np.array(ids, np.int64)), last=piece.last)

    def _labelled(self, ids: np.ndarray, learnt: np.ndarray) -> Record:
        ids = self.checked(ids)
        return Record(ids, np.where(learnt, ids, IGNORE).astype("<i4"))

    def _ids(self, record: dict[str, Any], key: str) -> Record:
        ids = labels = self.checked(_integers(record, key))

        def lined_up(name: str) -> np.ndarray:
            if len(found := _integers(record, name)) != len(ids):
                raise InputError(f"{len(found)} {name} for {len(ids)} {key}: they must line up.")
            if name in shapes.MASKS and not np.isin(found, (0, 1)).all():
                raise InputError(f'"{name}" must have only 0 and 1.')
            return found

        if "labels" in record:
            labels = lined_up("labels")
            self.checked(labels[labels != IGNORE], "label")
        for name in (name for name in shapes.MASKS if name in record):
            labels = np.where(lined_up(name), labels, IGNORE)
        if "attention_mask" in record:
            if (mask := lined_up("attention_mask")).max(initial=0) > 1:
                raise InputError('"attention_mask" numbers several documents. Give each a record.')
            ids, labels = ids[mask != 0], labels[mask != 0]
        return Record(ids, labels.astype("<i4"))


def _parsed(content: str | dict[str, Any]) -> dict[str, Any]:
    """Null counts as absent."""
    try:
        record = parse_json(content) if isinstance(content, str) else content
        if not isinstance(record, dict):
            raise InputError("not an object.")
    except InputError as error:
        raise InputError(f"{error} Each record must be one JSON object.") from None
    return {name: value for name, value in record.items() if value is not None}


def _integers(record: dict[str, Any], name: str) -> np.ndarray:
    def is_whole(x: Any) -> bool:
        return (type(x) is int and abs(x) < 2**63) or ("mask" in name and x in (0, 1))

    if not isinstance(values := record[name], list) or not all(map(is_whole, values)):
        raise InputError(f'"{name}" must be a list of whole numbers.')
    return np.array(values, dtype=np.int64)
