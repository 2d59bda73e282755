"""That all a chat says reaches the rendered text, and all the assistant says reaches the targets.

Each piece is put between two tags of its own, and the chat is rendered once more.
"""

import re
from bisect import bisect_right
from collections.abc import Callable
from typing import Any, NamedTuple

from fn_parallel.core.errors import InputError
from fn_parallel.data.messages import Chat, Message
from fn_parallel.data.template import THINKING, Template, with_function

# Keys of a message that say something, by the words in their names; and those that only seem to.
REASONING = re.compile(r"(?i)think|thought|reason|analysis|plan")
SAID = re.compile(r"(?i)call|function|tool|content|text|value|document|refusal|answer|response")
PLAIN = re.compile(
    r"(?i)role|(.*_)?(ids?|name|type|lang|language|time|timestamp|model|hash)|.*_reason"
)
OPEN, CLOSE = "Qz7a{}x", "Qz7z{}x"
TAGS = re.compile(r"Qz7([az])(\d+)x")


class Piece(NamedTuple):
    message: int | None  # None for a tool of the record's
    name: str
    text: str
    is_reasoning: bool = False


def audit(template: Template, chat: Chat) -> int:
    """Returns how many turns lose their reasoning because later messages follow them."""
    pieces: dict[tuple[Any, ...], Piece] = {}
    numbers: dict[tuple[Any, ...], int] = {}

    def tag(piece: Piece) -> str:
        if not (words := piece.text.strip()):
            return piece.text
        # The same reasoning under two keys need appear but once.
        key = (piece.message, words) if piece.is_reasoning else (len(numbers),)
        number = numbers.setdefault(key, len(numbers))
        if key not in pieces or _reads(template.source(chat.tools), piece):
            pieces[key] = piece
        return piece.text.replace(words, OPEN.format(number) + words + CLOSE.format(number), 1)

    tools = [_tagged_tool(tool, tag) for tool in chat.tools or ()] or None
    messages = [_tagged(message, i, tag) for i, message in enumerate(chat.messages)]
    text = template.render(messages, tools)[0]
    places: dict[tuple[str, int], int] = {}
    for found in TAGS.finditer(text):
        places.setdefault((found[1], int(found[2])), found.start())
    shown, dropped, learnt = [], set(), set(chat.learnt)
    for number, piece in enumerate(pieces.values()):
        start, end = places.get(("a", number)), places.get(("z", number))
        if start is None or end is None:
            if not _is_dropped_by_design(piece, chat, template):
                raise InputError(f"{_named(piece)} would be ignored: {_advice(piece)}")
            dropped.add(piece.message)
        elif piece.message in learnt:
            if not _holds(text[start + len(OPEN.format(number)) : end], piece.text.strip()):
                raise InputError(f"the chat template leaves out a part of {_named(piece)}.")
            shown.append((piece, start, end))
    spans = sorted(template.spans(Chat(messages, tools, chat.learnt))[1])
    starts = [start for start, _ in spans]
    for piece, *ends in shown:
        if not all((i := bisect_right(starts, at)) and at < spans[i - 1][1] for at in ends):
            raise InputError(
                f"{_named(piece)} would not be learnt: the chat template has it outside the turn. "
                'Mend the template\'s {% generation %} marks, or give the turn a "weight" of 0.'
            )
    return len(dropped & learnt)


def strings(value: Any, change: Callable[[str], str], keys_too: bool = False) -> Any:
    """A JSON value with each string changed."""
    if isinstance(value, dict):
        return {
            change(k) if keys_too else k: strings(x, change, keys_too) for k, x in value.items()
        }
    if isinstance(value, list):
        return [strings(x, change, keys_too) for x in value]
    return change(value) if isinstance(value, str) else value


def _tagged(message: Message, i: int, tag: Callable[[Piece], str]) -> Message:
    def within(value: Any, name: str, is_reasoning: bool = False) -> Any:
        return strings(value, lambda text: tag(Piece(i, f'"{name}"', text, is_reasoning)))

    parts, at, content = [], 0, message["content"]
    is_silent = not (content.strip() or "tool_calls" in message)  # so any key may be what it says
    new = {
        key: within(value, key, bool(REASONING.search(key)))
        for key, value in message.items()
        if not (key in ("content", "tool_calls") or PLAIN.fullmatch(key) or value == content)
        and (is_silent or SAID.search(key) or REASONING.search(key))
    }
    marks = list(THINKING.finditer(content)) if message["role"] == "assistant" else []
    last = max((mark.start() for mark in marks if mark[1]), default=-1)
    for mark in marks:
        is_reasoning = at <= last and bool(at or mark[1])  # the prompt may have opened it
        name = "the reasoning" if is_reasoning else '"content"'
        parts += [tag(Piece(i, name, content[at : mark.start()], is_reasoning)), mark[0]]
        at = mark.end()
    new["content"] = "".join(parts) + within(content[at:], "content")
    for call in message.get("tool_calls", ()):
        function = call.get("function", call)
        changes = {"name": within(function["name"], "tool_calls")}
        for key in (key for key in ("arguments", "parameters") if function.get(key)):
            changes[key] = within(function[key], key)
            if changes[key] == function[key] and isinstance(function[key], dict):  # only numbers
                changes[key] = function[key] | {"a": within("a", key)}
        new.setdefault("tool_calls", []).append(with_function(call, **changes))
    return message | new


def _tagged_tool(tool: dict[str, Any], tag: Callable[[Piece], str]) -> dict[str, Any]:
    function = tool.get("function", tool)
    if not isinstance(function, dict):
        raise InputError('each "function" in "tools" must be an object.')
    words = {key: function[key] for key in ("name", "description") if key in function}
    tagged = strings(words or {"name": "a"}, lambda text: tag(Piece(None, '"tools"', text)))
    return with_function(tool, **tagged)


def _is_dropped_by_design(piece: Piece, chat: Chat, template: Template) -> bool:
    """Whether it is an earlier turn's reasoning, of a kind that the template knows."""
    if piece.message is None or piece.message + 1 == len(chat.messages):
        return False
    if _is_reasonings_key(piece):
        return _reads(template.source(chat.tools), piece)
    if piece.name == '"content"':  # gpt-oss takes a call's words for reasoning
        turn = chat.messages[piece.message] | {"content": OPEN.format(0)}
        alone = [{"role": "user", "content": "a"}, turn]
        return "tool_calls" in turn and OPEN.format(0) in template.render(alone, chat.tools)[0]
    return piece.is_reasoning


def _is_reasonings_key(piece: Piece) -> bool:
    return piece.is_reasoning and piece.name.startswith('"')


def _reads(source: str, piece: Piece) -> bool:
    """Whether a template looks at the piece's key."""
    name = re.escape(piece.name.strip('"'))
    return bool(re.search(rf"""\.{name}\b|["']{name}["']""", source))


def _holds(rendered: str, words: str) -> bool:
    """Whether every letter is there in order. A template may quote them, or tidy the spaces."""
    letters = iter(rendered)
    return rendered == words or all(x in letters for x in words if x.isalnum() and x.isascii())


def _named(piece: Piece) -> str:
    return piece.name if piece.message is None else f"{piece.name} of message {piece.message + 1}"


def _advice(piece: Piece) -> str:
    other = ", or give the reasoning under the key that it reads" * _is_reasonings_key(piece)
    return (
        f'the chat template leaves it out. Set "tokenizer" to one whose template keeps it{other}.'
    )
