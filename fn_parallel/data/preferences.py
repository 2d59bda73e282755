"""A record with a chosen and a rejected answer, as two records of the usual shapes."""

from typing import Any

from fn_parallel.core.batch import IGNORE
from fn_parallel.core.errors import InputError

SIDES = "chosen", "rejected"


def sides(record: dict[str, Any]) -> list[dict[str, Any]]:
    if not all(side in record for side in SIDES):
        raise InputError(
            f"expected values for prompt, chosen and rejected, but the record has "
            f"{', '.join(record) or 'nothing'}."
        )
    prompt, answers = record.get("prompt"), [record[side] for side in SIDES]
    rest = {key: x for key, x in record.items() if key not in ("prompt", *SIDES)}
    rest = {key: x for key, x in rest.items() if not (key == "messages" and x == answers[0])}
    for key in rest.keys() & {"input_ids", "labels", "messages", "conversations", "completion"}:
        raise InputError(f'"{key}" would be ignored beside chosen and rejected. Remove it.')
    if any(map(_is_chat, (prompt, *answers))):
        prompt, answers = _chat(prompt, answers)
    elif prompt is None:
        raise InputError('answers in text or in ids need a "prompt".')
    elif all(isinstance(x, list) for x in (prompt, *answers)):
        return [
            rest | {"input_ids": prompt + x, "labels": [IGNORE] * len(prompt) + x} for x in answers
        ]
    elif not all(isinstance(x, str) for x in (prompt, *answers)):
        raise InputError("prompt, chosen and rejected must be all text, all messages or all ids.")
    return [rest | {"prompt": prompt, "completion": answer} for answer in answers]


def _is_chat(x: Any) -> bool:
    return isinstance(x, list) and bool(x) and all(isinstance(turn, dict) for turn in x)


def _chat(prompt: Any, answers: list[Any]) -> tuple[list[Any], list[list[Any]]]:
    """Each answer may be a whole chat. The turns that they begin with alike are then the prompt."""
    asked = (
        prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}] * bool(prompt)
    )
    first, second = (x if _is_chat(x) else [{"role": "assistant", "content": x}] for x in answers)
    same = 0
    while same + 1 < min(len(first), len(second)) and first[same] == second[same]:
        same += 1
    if not same or first[0].get("role", first[0].get("from")) in ("assistant", "gpt"):
        if not asked:
            raise InputError(
                'chosen and rejected begin with different turns, so they need a "prompt".'
            )
        return asked, [first, second]
    if any(turn not in first[:same] for turn in asked):
        raise InputError('"prompt" would be ignored: chosen and rejected begin with another.')
    return first[:same], [first[same:], second[same:]]
