"""The ways in which people write a chat, as the messages that a template takes."""

import re
from typing import Any, NamedTuple

from fn_parallel.core.errors import InputError
from fn_parallel.core.settings import blame
from fn_parallel.data.shapes import SYSTEM, VARIABLES
from fn_parallel.storage.hub import parse_json

ROLES = "system", "developer", "user", "assistant", "tool", "ipython"
SPEAKERS = dict(zip(ROLES, ROLES, strict=True)) | {
    **dict.fromkeys(
        ["gpt", "chatgpt", "model", "bot", "bing", "bard", "function_call"], "assistant"
    ),
    **dict.fromkeys(["observation", "function_response"], "tool"),
    "human": "user",
}
# With such a key at 0 or false, a turn is read and not learnt.
SWITCH = re.compile(r"(?i)(loss_)?weight|(step_)?loss_mask|loss|train(ing|able)?|learn")
MEDIA = "image", "images", "image_url", "video", "audio", "attachments"
AMBIGUOUS = "mask", "masked", "train_detail"  # on a turn of the assistant

Message = dict[str, Any]


class Chat(NamedTuple):
    messages: list[Message]
    tools: list[dict[str, Any]] | None
    learnt: list[int]  # the places of the turns to learn
    variables: dict[str, Any] | None = None  # for the template


def chat_of(record: dict[str, Any], key: str) -> tuple[Chat, list[str]]:
    """The chat that starts at a key, and all the keys that went into it."""
    read, first = [key, "tools", "chat_template_kwargs", *VARIABLES], 0
    if key == "instruction":
        read += ["input", "output"]
        for name in (key, "input", "output"):
            if not isinstance(record.get(name, ""), str):
                raise InputError(f'"{name}" must be a string.')
        question = "\n\n".join(filter(None, [record[key], record.get("input")]))
        given = _turns(question, "user", key) + _turns(record["output"], "assistant", "output")
    elif key == "prompt" and "completion" in record:
        read.append("completion")
        first = len(given := _turns(record[key], "user", key))
        given = given + _turns(record["completion"], "assistant", "completion")
    else:
        given = _turns(record[key], None, key)
    messages, learnt = [], []
    for i, each in enumerate(given):
        with blame(f"message {i + 1}"):
            messages.append(message := _message(each))
            if _is_learnt(message) and i >= first:
                learnt.append(i)
    system = next((name for name in SYSTEM if record.get(name)), None)
    if system and messages and messages[0]["role"] not in ROLES[:2]:
        with blame(f'"{system}"'):
            messages.insert(0, _message({"role": "system", "content": record[system]}))
        read, learnt = [*read, system], [i + 1 for i in learnt]
    return Chat(messages, _tools(record.get("tools")), learnt, _variables(record)), read


def _turns(value: Any, role: str | None, key: str) -> list[Message]:
    if role and isinstance(value, str):
        return [{"role": role, "content": value}]
    if not _objects(value):
        raise InputError(f'"{key}" must be a list of objects with "role" and "content".')
    return value


def _message(given: Message) -> Message:
    """Templates drop what they do not expect, without a word."""
    message = {key: value for key, value in given.items() if value not in (None, [])}
    if "from" in message and not {"role", "content"} & set(message):
        speaker, value = str(message.pop("from")).lower(), message.pop("value", None)
        if speaker not in SPEAKERS:
            raise InputError(f'"from" must be one of {", ".join(SPEAKERS)}.')
        said = {"tool_calls" if speaker == "function_call" else "content": value}
        message |= {"role": SPEAKERS[speaker]} | ({} if value is None else said)
    if message.get("role") not in ROLES:
        raise InputError(f'"role" must be one of {", ".join(ROLES)}.')
    if calls := message.pop("tool_calls", None):
        message = {"content": ""} | message | {"tool_calls": _calls(calls)}
    if isinstance(message.get("content"), list):
        message["content"] = "".join(map(_text, message["content"]))
    elif given.get("content") == []:
        message["content"] = ""
    if not isinstance(message.get("content"), str):
        raise InputError('"content" must be a string, or a list of text parts.')
    for key in filter(message.get, MEDIA + AMBIGUOUS * (message["role"] == "assistant")):
        raise InputError(f'"{key}" would be ignored. A turn has text, and a "weight" of 0 or 1.')
    return message


def _text(part: Any) -> str:
    if isinstance(part, str):
        return part
    keys = {k: x for k, x in part.items() if x is not None} if isinstance(part, dict) else {}
    if (kind := keys.pop("type", "text")) not in ("text", "input_text", "output_text"):
        raise InputError(f'"content" has a part of type "{kind}", and only text can be learnt.')
    if not isinstance(text := keys.pop("text", None), str):
        raise InputError('each part of "content" must have its "text".')
    for key in (key for key in keys if key in MEDIA + AMBIGUOUS or SWITCH.fullmatch(key)):
        raise InputError(f'"{key}" would be ignored in a part of "content".')
    return text


def _is_learnt(message: Message) -> bool:
    is_answer = is_on = message["role"] == "assistant"
    for key in filter(SWITCH.fullmatch, message):
        if message[key] not in (0, 1) or (message[key] and not is_answer and key != "weight"):
            raise InputError(
                f'"{key}" would be ignored. It may be 0, or 1 on a turn of the assistant. '
                'For more, use "input_ids" and "labels".'
            )
        is_on = is_on and bool(message[key])
    return is_on


def _calls(given: Any) -> list[dict[str, Any]]:
    """Each with its arguments as an object."""
    with blame('"tool_calls" must be a list of functions with a "name"'):
        calls = parse_json(given) if isinstance(given, str) else given
        calls = [calls] if isinstance(calls, dict) else calls
        functions = [x.get("function", x) for x in calls] if _objects(calls) else calls
        if not _objects(functions) or any(type(x.get("name")) is not str for x in functions):
            raise InputError("it is not.")
    found = []
    for call, function in zip(calls, functions, strict=True):
        if isinstance(text := function.get("arguments"), str):
            with blame('"arguments"'):
                function = function | {"arguments": parse_json(text) if text.strip() else {}}
        found.append(call | {"function": function} if "function" in call else function)
    return found


def _tools(given: Any) -> list[dict[str, Any]] | None:
    with blame('"tools"'):
        tools = parse_json(given) if given and isinstance(given, str) else given
        if tools and not _objects(tools):
            raise InputError("it must be a list of objects: the JSON schema of each tool.")
    return tools or None


def _variables(record: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(given := record.get("chat_template_kwargs") or {}, dict):
        raise InputError('"chat_template_kwargs" must be an object.')
    given = {name: record.get(name) for name in VARIABLES} | given
    return {name: value for name, value in given.items() if value not in (None, "", [])}


def _objects(values: Any) -> bool:
    return isinstance(values, list) and all(isinstance(value, dict) for value in values)
