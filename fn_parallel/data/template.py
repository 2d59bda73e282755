"""A tokenizer's chat template, and where the assistant's turns are in the text that it gives.

A shorter chat need not render as the start of a longer one: Qwen3 drops earlier reasoning, and
Mistral moves the system prompt. So renderings are lined up at probes, put after a message's words.
"""

import copy
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from glob import glob
from os.path import commonprefix
from pathlib import Path
from typing import Any

import numpy as np

from fn_parallel.core.errors import InputError
from fn_parallel.core.settings import blame
from fn_parallel.data.messages import Chat, Message
from fn_parallel.data.sources import required
from fn_parallel.data.tokenizer import Tokenizer
from fn_parallel.storage.hub import TEMPLATES

TODAY = datetime(2025, 1, 1)  # some templates print the date, and rows must not depend on it
PROBE = "Qz7end{}Kx9"
PROBES = re.compile(PROBE.format(r"(\d+)"))
THINKING = re.compile(
    r"(?i)[<\[\u25c1](/?)(?:\w+:)?(?:think|thinking|thought|reasoning)[>\]\u25b7]"
)

ASK: Message = {"role": "user", "content": "a"}
SAY: Message = {"role": "assistant", "content": "b"}
THINKS = dict.fromkeys(["thinking", "reasoning", "reasoning_content"], "Qz7why")
CALL = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
CALLS: Message = {"role": "assistant", "content": "", "tool_calls": [CALL]}
RESULT: Message = {"role": "tool", "content": "c", "name": "f", "tool_call_id": CALL["id"]}

Span = tuple[int, int]  # of characters


class Template:
    """It is rendered by transformers, in Jinja's sandbox."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, self.sources = tokenizer, sources_of(tokenizer)
        if "default" not in self.sources:
            raise InputError(
                f"a chat needs a chat template, and {tokenizer.name} has none. "
                'Set "tokenizer" to a hub id or folder that has one, or "field" to a key with text.'
            )
        required("jinja2", "chat")
        self.library = required("transformers.utils.chat_template_utils", "chat")
        self.variables: dict[str, Any] = tokenizer.special | {"strftime_now": TODAY.strftime}
        added = tokenizer.backend.get_added_tokens_decoder().values()
        self.special = {token.content for token in added if token.special}
        self.added = any_of([token.content for token in added if token.content.strip()])

    def given(self, variables: dict[str, Any] | None, tools: Any, may_idle: bool) -> "Template":
        """The template with a record's own variables."""
        for name in variables if variables and not may_idle else ():
            if not re.search(rf"(?<![\w.]){re.escape(name)}\b", self.source(tools)):
                raise InputError(
                    f'"{name}" would be ignored: the chat template has no such variable. Remove '
                    'it, or name the one key to read in "field".'
                )
        other = copy.copy(self)
        other.variables = self.variables | (variables or {})
        return other

    def prompt(self, question: str) -> str:
        """The text up to where the assistant would answer."""
        return self.render([{"role": "user", "content": question}], None, prompt=True)[0]

    def spans(self, chat: Chat) -> tuple[str, list[Span]]:
        """The text, and the parts of it that the learnt turns are."""
        messages, tools, learnt, _ = chat
        is_marked = re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", self.source(tools))
        text, marked = self.render(messages, tools, marked=bool(is_marked))
        if is_marked and len(learnt) == sum(x["role"] == "assistant" for x in messages):
            return text, marked
        if is_marked:
            ends = self._ends(chat, text, learnt).values()
            return text, [(a, b) for a, b in marked if any(a <= end <= b for end in ends)]
        ends_by_message = self._ends(chat, text, sorted({*learnt, *(i - 1 for i in learnt)} - {-1}))
        spans = [self._turn(chat, i, text, ends_by_message) for i in learnt]
        return self._with_handovers(chat, text, spans) if any(self._handovers) else (text, spans)

    @cached_property
    def _handovers(self) -> list[str]:
        """The markers that open the turn after an answer, and after a call.

        Only if a turn has no end of its own, as in GLM's, and the model's config stops at them.
        """
        configs = map(self.tokenizer.config, ("generation_config.json", "config.json"))
        stops = np.hstack([config.get("eos_token_id", []) for config in configs]).tolist()
        found = ["", ""]
        for i, (turn, following) in enumerate([(SAY, ASK), (CALLS, RESULT)]):
            with suppress(InputError, IndexError):
                own = self._following([ASK, turn], None, prompt=False)
                rest = PROBES.split(self.render([ASK, _probed(turn, 0), following], None)[0])[2]
                mark = self.added.match(rest, len(own.rstrip()))
                if mark and self.tokenizer.backend.token_to_id(mark[0]) in stops:
                    is_open = found[0] if i else not own.strip()
                    found[i] = mark[0] if is_open else ""
        return found

    def _with_handovers(self, chat: Chat, text: str, spans: list[Span]) -> tuple[str, list[Span]]:
        """Learn those markers, or the model would never stop. A last turn gets one."""
        if spans and chat.learnt[-1] + 1 == len(chat.messages):
            text += self._handovers["tool_calls" in chat.messages[-1]]
        marks = (any_of([*filter(None, self._handovers)]).match(text, end) for _, end in spans)
        return text, [(a, x.end() if x else b) for (a, b), x in zip(spans, marks, strict=True)]

    @cached_property
    def ends(self) -> list[str]:
        """The tokens that an answer, and a call of a tool, end with."""
        found = []
        with suppress(InputError):
            found += self.added.findall(self._following([ASK, SAY], None, prompt=False))[:1]
            # An earlier turn may have another, which in gpt-oss's also ends the reasoning.
            text = self.render([ASK, _probed(SAY, 0), ASK, _probed(SAY | THINKS, 1)], None)[0]
            parts = PROBES.split(text)
            within = parts[2].partition(THINKS["thinking"])[2] if parts[3:] else ""
            earlier = self.added.findall(parts[2])[:1] if parts[3:] and found else []
            found += [x for x in earlier if x not in within]
        with suppress(InputError):
            marks = self.added.findall(self._following([ASK, CALLS], None, prompt=False))
            found += self.special.intersection(marks[-1:])
        return list(dict.fromkeys(found))

    @cached_property
    def markers(self) -> list[str]:
        """The tokens that stand between turns. Tags of reasoning and of calls stand within one."""
        found = [*self.ends, *(self.tokenizer.special.get(x) for x in ("bos_token", "eos_token"))]
        for start in ([], [ASK | {"role": "system"}], [ASK | {"role": "developer"}]):
            with suppress(InputError):
                text = self.render([*start, ASK, SAY, ASK], None, prompt=True)[0]
                found += [x for x in self.added.findall(text) if not x.isalnum()]
        with suppress(InputError):
            text, spans = self.spans(Chat([ASK, CALLS, RESULT, SAY], None, [1]))
            end = spans[0][1] if spans else len(text)
            found += self.special.intersection(self.added.findall(text, end))
        tokens = {x for x in found if x and self.added.fullmatch(x)}
        return sorted(x for x in tokens if not THINKING.fullmatch(x))

    def source(self, tools: Any) -> str:
        return self.sources.get("tool_use" if tools else "default") or self.sources["default"]

    def render(
        self, messages: list[Message], tools: Any, prompt: bool = False, marked: bool = False
    ) -> tuple[str, list[Span]]:
        def attempt(messages: list[Message]) -> tuple[str, list[Span]]:
            texts, spans = self.library.render_jinja_template(
                [messages],
                tools=tools,
                chat_template=self.source(tools),
                add_generation_prompt=prompt,
                return_assistant_tokens_mask=marked,
                **self.variables,
            )
            return texts[0], spans[0] if marked else []

        try:
            try:
                return attempt(messages)
            except TypeError:  # as from DeepSeek's, which adds a call's arguments to a string
                return attempt([_with_arguments_as_text(message) for message in messages])
        except Exception as error:  # a template may fail in any way that an expression can
            raise InputError(f"the chat template failed on this record: {error}") from None

    def _ends(self, chat: Chat, text: str, places: Sequence[int]) -> dict[int, int]:
        """Where in the text some messages' own words end. One rendering mostly finds them all."""
        probed = list(chat.messages)
        for i in places:
            probed[i] = _probed(probed[i], i)
        parts = PROBES.split(self.render(probed, chat.tools)[0])
        ends, at = dict[int, int](), len(text) - sum(map(len, parts[::2]))
        for part, i in zip(parts[::2], map(int, parts[1::2]), strict=False):
            ends.setdefault(i, at := at + len(part))
        # A probe may change what comes before it, as where a message is blank.
        is_exact = "".join(parts[::2]) == text
        if len(places) > 1 and not is_exact:
            half = len(places) // 2
            return self._ends(chat, text, places[:half]) | self._ends(chat, text, places[half:])
        for i in places:
            if i not in ends or not (is_exact or text.endswith("".join(parts[2::2]))):
                raise _lost(i)
        return ends

    def _turn(self, chat: Chat, i: int, text: str, ends: Mapping[int, int]) -> Span:
        """From where the model would be prompted for turn i, through its end-of-turn token."""

        def shared(messages: list[Message], after: str, at: int, prompt: bool) -> str:
            own = self._following(messages, chat.tools, prompt)
            return commonprefix([own, after[at : at + len(own)]])  # noqa: RUF071

        with blame(f"message {i + 1}"):
            if i:
                start = ends[i - 1]
                start += len(shared(_context(chat.messages, i - 1), text, start, True))
            else:  # with no message before it to find, one is made up
                before = [{"role": "system", "content": ""}]
                whole = self.render([_probed(before[0], 0), *chat.messages], chat.tools)[0]
                after = PROBES.split(whole)[-1]
                turn = after[len(shared(before, after, 0, True)) :]
                start = len(text) - len(turn) if text.endswith(turn) else len(text)
            closing = shared(_context(chat.messages, i), text, ends[i], False)
        if start > ends[i]:
            raise _lost(i)
        if marks := [mark.end() for mark in self.added.finditer(closing)]:
            # A call's own tags come before the end of the turn.
            return start, ends[i] + marks[-1 if chat.messages[i].get("tool_calls") else 0]
        return start, ends[i] + len(closing.rstrip() or closing)

    def _following(self, messages: list[Message], tools: Any, prompt: bool) -> str:
        """What comes after the last message's own words."""
        text = self.render([*messages[:-1], _probed(messages[-1], 0)], tools, prompt)[0]
        if not (parts := PROBES.split(text))[1:]:
            raise InputError("the chat template leaves it out.")
        return "".join(parts[2::2])


def sources_of(tokenizer: Tokenizer) -> dict[str, str]:
    """Its templates by name. As in transformers, files take the place of those in the config."""
    files = {Path(x).stem: tokenizer.folder / x for x in glob(TEMPLATES, root_dir=tokenizer.folder)}
    files["default"] = tokenizer.folder / "chat_template.jinja"
    found: Any = {}
    for name, file in files.items():
        with blame(file):
            found |= {name: file.read_text(encoding="utf-8-sig")} if file.is_file() else {}
    if not found.get("default"):
        given = tokenizer.config().get("chat_template")
        named = given if isinstance(given, list) else [{"name": "default", "template": given}]
        found = {x.get("name"): x.get("template") for x in named if isinstance(x, dict)} | found
    return {name: text for name, text in found.items() if text and isinstance(text, str)}


def any_of(texts: Sequence[str]) -> re.Pattern[str]:
    """A pattern that takes the longest."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def with_function(call: dict[str, Any], **changes: Any) -> dict[str, Any]:
    return call | ({"function": call["function"] | changes} if "function" in call else changes)


def _probed(message: Message, number: int) -> Message:
    probe = PROBE.format(number)
    if calls := message.get("tool_calls"):
        name = calls[-1].get("function", calls[-1])["name"]
        return message | {"tool_calls": [*calls[:-1], with_function(calls[-1], name=name + probe)]}
    words = message["content"].rstrip()  # so that a template which trims it still can
    return message | {"content": words + probe + message["content"][len(words) :]}


def _context(messages: list[Message], i: int) -> list[Message]:
    """The shortest sound chat that ends in message i, so that a turn's cost does not grow."""
    first = i
    while first and messages[first]["role"] in ("tool", "ipython"):
        first -= 1
    opening = [x for x in messages[: min(2, first)] if x["role"] in ("system", "developer")]
    asks = messages[first]["role"] == "assistant" and first > len(opening)
    return [*opening, *[ASK] * asks, *messages[first : i + 1]]


def _with_arguments_as_text(message: Message) -> Message:
    def text(call: dict[str, Any]) -> str:
        return json.dumps(call.get("function", call).get("arguments", {}), ensure_ascii=False)

    calls = [with_function(call, arguments=text(call)) for call in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message


def _lost(i: int) -> InputError:
    return InputError(
        f"cannot find message {i + 1} in what the chat template gives. Put the assistant's turns "
        "between {% generation %} and {% endgeneration %} in a copy of the template."
    )
