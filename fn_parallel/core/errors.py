"""Errors that are told in one message."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """The user's input was refused. The message names the cause and what would work."""


class Failure(RuntimeError):
    """The work failed, on every rank at once, for a cause that needs no traceback."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence to end a message with, if one of the choices is close to the word."""
    close = get_close_matches(word, list(choices), n=1, cutoff=0.5)
    return f' Did you mean "{close[0]}"?' if close else ""
