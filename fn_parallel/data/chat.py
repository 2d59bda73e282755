"""Chats as tokens, through the model's own template, and which of those the assistant wrote."""

import copy
import re
from datetime import datetime
from os.path import commonprefix
from typing import Any

import numpy as np
from tokenizers import Encoding

from fn_parallel.core.errors import InputError
from fn_parallel.core.settings import blame
from fn_parallel.data.tokenizer import Tokenizer
from fn_parallel.storage.hub import parse_json

ROLES = "system", "developer", "user", "assistant", "tool", "ipython"
TODAY = datetime(2025, 1, 1)  # some templates print the date, and rows must not depend on it
PROBE = "Qz7probe3Kx9vW"

Chat = list[dict[str, Any]]
Span = tuple[int, int]  # of characters


class Template:
    """A tokenizer's chat template, rendered by transformers in Jinja's sandbox."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        try:
            import jinja2  # noqa: F401
            from transformers.utils.chat_template_utils import render_jinja_template
        except ImportError:
            raise InputError('"messages" needs transformers: install fn-parallel[chat].') from None
        self.tokenizer, self.renderer = tokenizer, render_jinja_template
        added = tokenizer.backend.get_added_tokens_decoder()
        self.added = {i for i, token in added.items() if token.content.strip()}
        with blame(file := tokenizer.folder / "chat_template.jinja"):
            found: Any = file.read_text(encoding="utf-8-sig") if file.is_file() else None
        found = found or tokenizer.config().get("chat_template")
        named = found if isinstance(found, list) else [{"name": "default", "template": found}]
        self.sources = {x.get("name"): x.get("template") for x in named if isinstance(x, dict)}
        if not isinstance(self.sources.get("default"), str):
            raise InputError(
                f'"messages" needs a chat template, and {tokenizer.name} has none. '
                'Set "tokenizer" to a hub id or folder that has one.'
            )

    def encode(self, messages: Any, tools: Any) -> tuple[np.ndarray, np.ndarray]:
        """A chat's ids, and which are learnt. One with no turn of the assistant has no ids."""
        chat = _checked(messages)
        turns = [i for i, message in enumerate(chat) if message["role"] == "assistant"]
        if not turns:
            return np.zeros(0, np.int64), np.zeros(0, bool)
        tools = (parse_json(tools) if tools and isinstance(tools, str) else tools) or None
        if tools and not _objects(tools):
            raise InputError('"tools" must be a list of objects: the JSON schema of each tool.')
        source = self._source(tools)
        calls = any(message.get("tool_calls") for message in chat)
        for name, given in (("tools", tools), ("tool_calls", calls)):
            if given and name not in source:
                raise InputError(
                    f'the chat template would ignore "{name}". Use a template that knows them.'
                )
        text, spans = self._render(chat, tools, marked=_marks(source))
        if re.search("[\ud800-\udfff]", text):
            raise InputError("the chat holds half of a surrogate pair. Remove it.")
        tokens = self.tokenizer.backend.encode(text, add_special_tokens=False)
        if not _marks(source):
            spans = [self._turn(chat, tools, i, text, tokens) for i in turns]
        starts, ends = np.array(tokens.offsets).reshape(-1, 2).T
        learnt = np.zeros(len(starts), bool)
        for start, end in spans:
            learnt |= (ends > start) & (starts < end)
        return np.array(tokens.ids, np.int64), learnt

    def prompt(self, question: str) -> str:
        """The text up to where the assistant would answer."""
        return self._render([{"role": "user", "content": question}], None, prompt=True)[0]

    def _turn(self, chat: Chat, tools: Any, i: int, text: str, tokens: Encoding) -> Span:
        """From where the model would be prompted for turn i, through its end-of-turn token."""
        before = (chat, i - 1) if i else ([{"role": "system", "content": ""}, *chat], 0)
        _, turn = self._after(*before, tools, prompt=True)
        closing, rest = self._after(chat, i, tools, prompt=False)
        if not (text.endswith(turn) and turn.endswith(closing + rest)):
            raise _lost(i)
        end = len(text) - len(rest)
        start = end - len(closing)
        found = zip(tokens.ids, tokens.offsets, strict=True)
        marks = [stop for token, (_, stop) in found if token in self.added and start < stop <= end]
        if marks:  # a call's own tags come before the end of the turn
            end = marks[-1 if chat[i].get("tool_calls") else 0]
        elif closing.strip():
            end = start + len(closing.rstrip())
        return len(text) - len(turn), end

    def _after(self, chat: Chat, i: int, tools: Any, prompt: bool) -> tuple[str, str]:
        """What follows message i's own words: the part that would even if it were last; the rest.

        A shorter chat need not render as the start of a longer one: Qwen3 drops earlier reasoning,
        and Mistral moves the system prompt. So both are lined up at a probe put after those words.
        """
        message = copy.deepcopy(chat[i])
        if calls := message.get("tool_calls"):
            calls[-1].get("function", calls[-1])["name"] += PROBE
        else:
            message["content"] += PROBE
        short = self._render([*chat[:i], message], tools, prompt=prompt)[0]
        whole = self._render([*chat[:i], message, *chat[i + 1 :]], tools)[0]
        if PROBE not in short or PROBE not in whole:
            raise _lost(i)
        short, whole = short.rpartition(PROBE)[2], whole.rpartition(PROBE)[2]
        shared = commonprefix([short, whole])  # noqa: RUF071
        return shared, whole[len(shared) :]

    def _source(self, tools: Any) -> str:
        return str(self.sources.get("tool_use" if tools else "default") or self.sources["default"])

    def _render(
        self, chat: Chat, tools: Any, prompt: bool = False, marked: bool = False
    ) -> tuple[str, list[Span]]:
        variables: dict[str, Any] = self.tokenizer.special | {"strftime_now": TODAY.strftime}
        try:
            rendered: Any = self.renderer(
                [chat],
                tools=tools,
                chat_template=self._source(tools),
                add_generation_prompt=prompt,
                return_assistant_tokens_mask=marked,
                **variables,
            )
        except Exception as error:  # a template may fail in any way that an expression can
            raise InputError(f"the chat template failed on this record: {error}") from None
        return rendered[0][0], rendered[1][0] if marked else []


def _marks(source: str) -> bool:
    return bool(re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", source))


def _lost(i: int) -> InputError:
    return InputError(
        f"cannot find message {i + 1} in what the chat template gives. Put the assistant's turns "
        "between {% generation %} and {% endgeneration %} in a copy of the template."
    )


def _objects(values: Any) -> bool:
    return isinstance(values, list) and all(isinstance(value, dict) for value in values)


def _checked(messages: Any) -> Chat:
    """Templates drop what they do not expect, without a word."""
    if not _objects(messages):
        raise InputError('"messages" must be a list of objects with "role" and "content".')
    chat = []
    for number, given in enumerate(messages, 1):
        message = {key: value for key, value in given.items() if value not in (None, [])}
        with blame(f"message {number}"):
            if message.get("role") not in ROLES:
                raise InputError(f'"role" must be one of {", ".join(ROLES)}.')
            if "tool_calls" in message:
                calls = message["tool_calls"]
                functions = [x.get("function", x) for x in calls] if _objects(calls) else calls
                if not _objects(functions) or any(
                    type(x.get("name")) is not str for x in functions
                ):
                    raise InputError('"tool_calls" must be a list of functions with a "name".')
                message.setdefault("content", "")
            if not isinstance(message.get("content"), str):
                raise InputError('"content" must be a string.')
            if message.get("weight", 1) != 1:
                raise InputError('"weight" would be ignored: use "input_ids" and "labels".')
        chat.append(message)
    return chat
