"""Chats as tokens, through the model's own template, and which of those the assistant wrote."""

import json
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from fn_parallel.core.errors import InputError
from fn_parallel.data.audit import audit, strings
from fn_parallel.data.messages import Chat
from fn_parallel.data.template import Template, any_of
from fn_parallel.data.tokenizer import Tokenizer, check_text

PRIVATE = 0x100000  # the first of the characters that Unicode leaves to programs


class Encoded(NamedTuple):
    ids: np.ndarray
    learnt: np.ndarray
    dropped: int  # turns whose reasoning the template leaves out by design


class Encoder:
    """A marker of turns that is typed in a message stays text.

    Such a one is rendered under an alias of the same length. Then markers and aliases trade places,
    and the text goes to a copy of the tokenizer that knows the markers by their aliases alone.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, self.template = tokenizer, Template(tokenizer)
        markers = self.template.markers
        self.aliases = {x: chr(PRIVATE + i) + x[1:] for i, x in enumerate(markers)}
        self.others = self.aliases | {alias: x for x, alias in self.aliases.items()}
        self.either = any_of(list(self.others))

    def encode(self, chat: Chat, is_named: bool = False) -> Encoded:
        """One with no turn to learn has no ids. One that `field` named may have idle variables."""
        if not chat.learnt:
            return Encoded(np.zeros(0, np.int64), np.zeros(0, bool), 0)
        check_text(json.dumps(chat, ensure_ascii=False, default=str))
        hidden = Chat(*strings(list(chat), self._traded, keys_too=True))
        template = self.template.given(hidden.variables, chat.tools, is_named)
        dropped = audit(template, hidden)
        text, spans = template.spans(hidden)
        ids, offsets = self._tokens(template, text, None if hidden == chat else chat)
        starts, ends = offsets.T
        firsts, lasts = np.array(spans, np.int64).reshape(-1, 2).T
        # A token is learnt if more spans start before its end than end by its start.
        opened: Any = np.sort(firsts).searchsorted(ends)
        return Encoded(ids, opened > np.sort(lasts).searchsorted(starts, "right"), dropped)

    def prompt(self, question: str) -> list[int]:
        """The ids up to where the assistant would answer."""
        text = self.template.prompt(hidden := self._traded(question))
        if hidden == question:
            return self.tokenizer.backend.encode(text, add_special_tokens=False).ids
        return self._with_typed_markers(text)[0].tolist()

    def _traded(self, text: str) -> str:
        return self.either.sub(lambda found: self.others[found[0]], text)

    def _tokens(
        self, template: Template, text: str, typed: Chat | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The ids and their offsets. `typed` is the chat as it was, if markers were typed in it."""
        check_text(text)
        if typed is None:
            tokens = self.tokenizer.backend.encode(text, add_special_tokens=False)
            return np.array(tokens.ids, np.int64), np.array(tokens.offsets).reshape(-1, 2)
        if len(template.spans(typed)[0]) != len(text):
            raise InputError("the chat template acts on a marker of turns in a message. Remove it.")
        return self._with_typed_markers(text)

    def _with_typed_markers(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        backend, true_ids = self._aliased
        tokens = backend.encode(self._traded(text), add_special_tokens=False)
        markers = set(map(self.tokenizer.backend.token_to_id, self.aliases))
        if any(x in markers and x not in true_ids for x in tokens.ids):
            raise InputError("this tokenizer cannot spell a marker of turns as text. Remove it.")
        ids = np.array([true_ids.get(x, x) for x in tokens.ids], np.int64)
        return ids, np.array(tokens.offsets).reshape(-1, 2)

    @cached_property
    def _aliased(self) -> tuple[tokenizers.Tokenizer, dict[int | None, int]]:
        """The copy, and the true ids of its added tokens, which it numbers in its own way."""
        about = json.loads(self.tokenizer.backend.to_str())
        for token in about["added_tokens"]:
            token["content"] = self.aliases.get(token["content"], token["content"])
        backend = tokenizers.Tokenizer.from_str(json.dumps(about))
        return backend, {backend.token_to_id(x["content"]): x["id"] for x in about["added_tokens"]}
