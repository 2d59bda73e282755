"""Which keys of a record are read, and that no other would have changed its tokens or targets."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any, Literal

from fn_parallel.core.errors import InputError
from fn_parallel.core.settings import blame
from fn_parallel.storage.hub import parse_json

# A record is read from the first of these that it has all the keys of.
SHAPES = (
    ("input_ids",),
    ("messages",),
    ("conversations",),
    ("prompt", "completion"),
    ("instruction", "output"),
    ("text",),
)
KEYS = tuple(shape[0] for shape in SHAPES)
MASKS = "completion_mask", "assistant_masks", "assistant_mask", "loss_mask"  # 1 marks a target
SYSTEM = "system", "system_prompt"
VARIABLES = "enable_thinking", "reasoning_effort"  # of a template, as are chat_template_kwargs
# Beside the keys that are read, these may only repeat some of their words.
WORDS = (
    *("messages", "text", "conversations", "completion", "input", "output", "history", *SYSTEM),
    *("reasoning", "reasoning_content", "thinking"),
)
QUESTIONS = "prompt", "instruction", "context"  # and so may these, beside a chat or a completion
ANSWERS = "completion", "output", "response", "answer", "chosen"  # none may be all that answers
NOT_RENDERED = (
    *("chat_template", "functions", "documents"),
    *("image", "images", "video", "videos", "audio", "audios"),
)
WEIGHTS = "weight", "loss_weight", "sample_weight", "loss_mask"
VERDICTS = "label", "kto_tag", "train"  # false marks an answer as not to be learnt
LENGTHS = "prompt_length", "prompt_len", "completion_length", "response_length"
KNOWN = {
    *(key for shape in SHAPES for key in shape),
    *("labels", "attention_mask", "tools", "chat_template_kwargs"),
    *(
        *MASKS,
        *VARIABLES,
        *WORDS,
        *QUESTIONS,
        *ANSWERS,
        *NOT_RENDERED,
        *WEIGHTS,
        *VERDICTS,
        *LENGTHS,
    ),
}
# A list under such a name has a value for each token, or says where documents begin.
BY_TOKEN = re.compile(
    r"(?i)(?!special_tokens)(.*(mask|weight|seq_?len).*|(.*_)?(label|target)(s|_ids)?|lengths"
    r"|(position|segment|document|doc|token_type|prompt|completion|response)_ids)"
)

Kind = Literal["ids", "text", "pair", "chat", "unanswered chat"]


def matters(name: str) -> bool:
    """Whether a key may be more than metadata."""
    return name.strip().lower() in KNOWN or bool(BY_TOKEN.fullmatch(name))


def key_to_read(names: Collection[str], field: str | None) -> str:
    shapes = [(field,)] if field else SHAPES
    for name in () if field else names:
        plain = name.strip().lower()
        if plain in (*KEYS, *WORDS, *MASKS, "labels", "tools") and plain not in names:
            raise InputError(f'"{name}" would be ignored. Name it "{plain}", or set "field".')
    for shape in (shape for shape in shapes if all(key in names for key in shape)):
        return shape[0]
    raise InputError(
        f"expected a value for {', or '.join(map(' and '.join, shapes))}, but the record has "
        f'{", ".join(names) or "nothing"}. Remove it, or name the key to read in "field".'
    )


def from_cells(cells: dict[str, str], field: str | None) -> dict[str, Any]:
    """The record that a spreadsheet's row stands for. An empty answer is a missing one."""

    def looks_like(pattern: str, name: str | None) -> bool:
        return bool(re.match(pattern, cells.get(name or "", "").strip(), re.DOTALL))

    chat, numbers = r"""\[\s*\{\s*["'](role|content|from)["']""", r"\[([-\d\s,.]|true|false)*\]$"
    lists = {"input_ids", "messages", "conversations", "chat_template_kwargs", "enable_thinking"}
    lists |= {"prompt", "completion"} if looks_like(chat, "prompt") else set()
    lists |= {x for x in ("chosen", "rejected") if looks_like(chat, x)}
    lists |= {field or ""} if looks_like(f"{chat}|{numbers}", field) and field != "text" else set()
    for name in cells:
        if name in ("history", "tools", *NOT_RENDERED) or BY_TOKEN.fullmatch(name):
            lists |= {name} if looks_like(numbers, name) else set()
    record: dict[str, Any] = {}
    for name, cell in cells.items():
        with blame(f'"{name}"'):
            if cell and name in lists:
                record[name] = parse_json(cell.lower() if name == "enable_thinking" else cell)
            elif cell or name in ("text", "prompt", "instruction", field):
                record[name] = cell
    return record


def check_rest(record: dict[str, Any], read: Collection[str], kind: Kind, is_named: bool) -> None:
    """Refuse a key that is neither `read` nor metadata.

    A key that `field` has named is meant alone, so other words may then be left out.
    """
    for name, value in record.items():
        is_empty = name in read or value in ("", [], {})
        if not is_empty and (advice := _advice(name, value, record, read, kind, is_named)):
            raise InputError(f'"{name}" would be ignored{advice}')


def _advice(
    name: str, value: Any, record: dict[str, Any], read: Collection[str], kind: Kind, is_named: bool
) -> str | None:
    is_chat, has_answer = "chat" in kind, kind not in ("ids", "text")
    if isinstance(value, list) and BY_TOKEN.fullmatch(name) and not _is_idle(name, value):
        matter = kind == "ids" or not (is_named or isinstance(value[0], str))
        return ': use "input_ids" and "labels".' if matter else None
    if kind == "ids" and name in LENGTHS and not {"labels", *MASKS} & set(record):
        return ': mark the targets with "completion_mask".'
    if is_chat and name in NOT_RENDERED:
        return ": a chat has only text and tools. Put it in a message, or remove it."
    if is_named and not is_chat:
        return None
    if name in WEIGHTS and _number(value) not in (None, 1):
        return ": all records count alike. Remove it."
    if name in VERDICTS and has_answer and _number(value) == 0:
        return ", and a bad answer learnt. Remove the record."
    if is_named or kind == "ids":
        return None
    is_lost = name == "tools" or (name in ANSWERS and kind == "unanswered chat")
    if not is_lost and (name in WORDS or (has_answer and name in QUESTIONS)):
        ours = [text for key in read for text in _words(record.get(key))]
        is_lost = not _repeats(list(_words(value)), ours, may_wrap=name == "text")
    return '. Remove it, or name the one key to read in "field".' if is_lost else None


def _number(value: Any) -> float | None:
    with suppress(ValueError, TypeError, OverflowError):
        return float({"true": 1, "false": 0}.get(str(value).strip().lower(), value))
    return None


def _is_idle(name: str, values: list[Any]) -> bool:
    if name == "position_ids":
        return values == list(range(len(values)))
    return len(values) == 1 if "len" in name else name.endswith("type_ids") and not any(values)


def _words(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value.strip()
    elif isinstance(value, list | dict):
        keys = "content", "value", "text", "reasoning_content", "reasoning", "thinking"
        for each in value if isinstance(value, list) else map(value.get, keys):
            yield from _words(each)


def _repeats(theirs: list[str], ours: list[str], may_wrap: bool) -> bool:
    """With `may_wrap`, they may also be our words with a template around them."""
    exact, joined, wrapped = set(ours), "\n".join(ours), "".join(theirs)
    if all(text in exact or text in joined for text in theirs):
        return True
    return may_wrap and all(text in wrapped for text in ours)
