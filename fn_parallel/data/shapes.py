"""Which keys of a record are read, and that no other would have changed its tokens or targets."""

import re
from collections.abc import Collection, Iterator
from typing import Any

from fn_parallel.core.errors import InputError
from fn_parallel.storage.hub import parse_json

# A record is read from the first of these that it has all the keys of.
SHAPES = (
    ("input_ids",),
    ("messages",),
    ("text",),
    ("conversations",),
    ("prompt", "completion"),
    ("instruction", "output"),
)
KEYS = tuple(shape[0] for shape in SHAPES)
MASKS = "completion_mask", "assistant_masks", "assistant_mask", "loss_mask"  # 1 marks a target
SYSTEM = "system", "system_prompt"
# Beside the keys that are read, these may only repeat some of their words.
WORDS = (
    *("messages", "text", "conversations", "completion", "input", "output", "history", *SYSTEM),
    *("reasoning", "reasoning_content", "thinking"),
)
# Beside a chat, these would be for its template or for another kind of model.
NOT_RENDERED = (
    *("chat_template", "chat_template_kwargs", "enable_thinking", "reasoning_effort"),
    *("functions", "documents", "image", "images", "video", "videos", "audio", "audios"),
)
WEIGHTS = "weight", "loss_weight", "sample_weight"
VERDICTS = "label", "kto_tag"  # false marks an answer as a bad one
KNOWN = {
    *(key for shape in SHAPES for key in shape),
    *("labels", "attention_mask", "tools", "context"),
    *(*MASKS, *WORDS, *NOT_RENDERED, *WEIGHTS, *VERDICTS),
}
# A list under such a name has a value for each token, or says where documents begin.
BY_TOKEN = re.compile(
    r"(?!special_tokens)(.*(mask|weight|seq_?len).*|(.*_)?(label|target)(s|_ids)?"
    r"|(position|segment|document|doc|token_type)_ids)"
)


def matters(name: str) -> bool:
    """Whether a key may be more than metadata."""
    return name.strip().lower() in KNOWN or bool(BY_TOKEN.fullmatch(name))


def key_to_read(names: Collection[str], field: str | None) -> str:
    shapes = [(field,)] if field else SHAPES
    for name in () if field else names:
        if (plain := name.strip().lower()) in KNOWN and plain not in names:
            raise InputError(f'"{name}" would be ignored. Name it "{plain}", or set "field".')
    for shape in (shape for shape in shapes if all(key in names for key in shape)):
        return shape[0]
    raise InputError(
        f"expected a value for {', or '.join(map(' and '.join, shapes))}, but the record has "
        f'{", ".join(names) or "nothing"}. Remove it, or name the key to read in "field".'
    )


def from_cell(name: str, cell: str) -> Any:
    """The value that a spreadsheet's text stands for."""
    if name in ("input_ids", "messages", "conversations"):
        return parse_json(cell) if cell.strip() else None
    if name in (*WEIGHTS, *VERDICTS) and re.fullmatch(r"(?i)true|false|\d+(\.\d+)?", cell):
        return cell.lower() == "true" if cell.isalpha() else float(cell)
    is_list = name == "history" or name in NOT_RENDERED or BY_TOKEN.fullmatch(name)
    is_chat = name in ("prompt", "completion") and re.match(
        r"""\[\s*\{\s*["'](role|content)""", cell
    )
    if is_chat or (is_list and re.fullmatch(r"\[[-\d\s,.]*\]|\{\}", cell)):
        return parse_json(cell)
    return (
        cell if cell or name in ("text", "prompt", "completion", "instruction", "output") else None
    )


def check_rest(record: dict[str, Any], read: Collection[str], kind: str, is_named: bool) -> None:
    """Refuse a key that is neither `read` nor metadata. `kind` is "ids", "chat" or "text".

    A key that `field` has named is meant alone, so other words may then be left out.
    """
    rest = {name: x for name, x in record.items() if name not in read and x not in ("", [], {})}
    for name, value in rest.items():
        if isinstance(value, list) and BY_TOKEN.fullmatch(name) and not _is_idle(name, value):
            if kind == "ids" or not (is_named or isinstance(value[0], str)):
                raise InputError(f'"{name}" would be ignored: use "input_ids" and "labels".')
        elif (kind == "chat" and name in NOT_RENDERED) or (kind == "text" and name == "tools"):
            if kind == "chat" or not is_named:
                raise InputError(f'"{name}" would be ignored: put it in the text or the template.')
        elif is_named:
            continue
        elif name in WEIGHTS and isinstance(value, int | float) and value != 1:
            raise InputError(f'"{name}" would be ignored: all records count alike. Remove it.')
        elif name in VERDICTS and value in (False, 0) and (kind == "chat" or "prompt" in read):
            raise InputError(f'"{name}" marks a bad answer, which would be learnt. Remove it.')
        elif kind != "ids" and (name in WORDS or (name == "context" and "instruction" in read)):
            ours = [text for key in read for text in _words(record.get(key))]
            if not _repeats(list(_words(value)), ours, name == "text"):
                raise InputError(
                    f'"{name}" would be ignored, and it is not a copy of what is read. '
                    'Remove it, or name the one key to read in "field".'
                )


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
    exact, joined = set(ours), "\n".join(ours)
    if all(text in exact or text in joined for text in theirs):
        return True
    return may_wrap and all(text in "".join(theirs) for text in ours)
