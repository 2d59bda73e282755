"""Errors that are told in one message."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

# What a terminal would obey and not show, but for tabs and new lines; and what UTF-8 cannot hold.
CONTROLS = re.compile("[\0-\b\v-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class InputError(ValueError):
    """The user's input was refused. The message names the cause and what would work."""

    def __str__(self) -> str:
        return printable(super().__str__())


class Failure(RuntimeError):
    """The work failed, on every rank at once, for a cause that needs no traceback."""


def printable(text: str) -> str:
    """The text with its control characters spelt as JSON spells them."""
    return CONTROLS.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence to end a message with, if one of the choices is close to the word."""
    close = get_close_matches(word, list(choices), n=1, cutoff=0.5)
    return f' Did you mean "{close[0]}"?' if close else ""
