"""Reading and writing the YAML files that users type."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args, get_origin

import msgspec
from msgspec import Meta
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.constructor import DuplicateKeyError

from fn_parallel.core.errors import InputError, suggest

MAX_BYTES = 2**20
UPGRADE = "Upgrade fn-parallel."
# The first line of the run.yaml and spec.yaml in a run's out. Format 1 ends before the version.
FORMAT = 2
HEADER = f"# Resolved by fn-parallel. Format version {FORMAT}.\n"
T = TypeVar("T")

Count = Annotated[int, Meta(ge=1, le=2**40)]
Whole = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Amount = Annotated[float, Meta(ge=0, le=1e30)]
Positive = Annotated[float, Meta(gt=0, le=1e30)]
Fraction = Annotated[float, Meta(ge=0, lt=1)]
Text = Annotated[str, Meta(min_length=1)]


class Settings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A validated mapping in a settings file."""


@contextmanager
def blame(source: object) -> Iterator[None]:
    """Put a file's name before any refusal, and refuse a file that cannot be read."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{source}: not UTF-8 text ({error.reason}). Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"{source}: {error.strerror or error}.") from None


def read(path: str | Path) -> dict[Any, Any]:
    """The mapping in a YAML file."""
    with open(path, "rb") as file:
        text = file.read(MAX_BYTES + 1)
    if len(text) > MAX_BYTES:
        raise InputError("larger than 1 MiB, the limit for a settings file.")
    if (found := _format(text) or FORMAT) > FORMAT:
        raise InputError(f"it has format {found}, and this release reads up to {FORMAT}. {UPGRADE}")
    data = parse(text)
    if not isinstance(data, dict | None):
        raise InputError("expected lines of `key: value`.")
    return data or {}


def format_of(path: Path) -> int | None:
    """The format of a file that a run wrote, or None for a user's own."""
    with path.open("rb") as file:
        return _format(file.readline(MAX_BYTES))


def _format(text: bytes) -> int | None:
    line = text.removeprefix(codecs.BOM_UTF8)
    found = re.match(rb"# Resolved by fn-parallel\.(?: Format version (\d{1,9}))?", line)
    return int(found[1] or 1) if found else None


def parse(text: str | bytes) -> Any:
    """YAML 1.2, in which `1e-4` is a number and `no` is a word."""
    try:
        return YAML(typ="safe", pure=True).load(text)
    except (YAMLError, ValueError, TypeError, RecursionError) as error:
        mark, cause = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        cause = cause or str(error).partition("\n")[0]
        if isinstance(error, DuplicateKeyError):
            cause = cause.partition(" with value")[0] + "; each key may appear once"
        if "undefined alias" in cause or "constructor for the tag" in cause:
            cause += "; put quotes around a value that starts with * or !"
        line = f"line {mark.line + 1}: " if mark else ""
        raise InputError(f"{line}not valid YAML: {cause}.") from None


def dump(settings: Settings) -> str:
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.representer.sort_base_mapping_type_on_output = False  # axes and rules have an order
    yaml.dump(msgspec.to_builtins(settings), text)
    return text.getvalue()


def convert(data: Any, kind: type[T]) -> T:
    """Validate plain data as a `Struct`."""
    try:
        return msgspec.convert(data, kind)
    except msgspec.ValidationError as error:
        cause, _, place = str(error).replace("`", '"').partition(" - at ")
        if place.startswith('"key" in '):
            cause, place = "a name must be text, so put quotes around it", place[9:]
        where = place.strip('"').removeprefix("$").lstrip(".").replace("[...]", ".*")
        cause = cause[0].lower() + cause[1:].replace('"object', '"mapping').replace(
            '"array', '"list'
        )
        field = _field(kind, where)
        if unknown := re.fullmatch('object contains unknown field "(.*)"', cause):
            known = field.__struct_fields__
            raise InputError(
                f'unknown key "{where}{"." * bool(where)}{unknown[1]}". '
                f"The keys here are {', '.join(known)}.{suggest(unknown[1], known)}"
            ) from None
        cause = cause.replace("object missing required field", "missing key")
        if cause.startswith("invalid enum value"):
            cause = f"{cause.replace(' enum', '')}; choose from {_choices(field)}"
        raise InputError(
            f"{where}{': ' * bool(where)}{cause}{'.' * (cause[-1] not in '.?')}"
        ) from None


def _field(kind: Any, where: str) -> Any:
    """The type at a dotted place in a Struct; "*" steps into a mapping's values."""
    for name in filter(None, re.sub(r"\[\d+\]", "", where).split(".")):
        if name == "*":
            kind = get_args(kind)[-1]
        elif hasattr(kind, "__struct_fields__"):
            kind = next((f.type for f in msgspec.structs.fields(kind) if f.name == name), None)
            kind = _struct_in(kind) or kind
    return kind


def _struct_in(kind: Any) -> Any:
    """The Struct that a type is, may be, or is a list of."""
    if hasattr(kind, "__struct_fields__"):
        return kind
    return (
        None
        if get_origin(kind) is dict
        else next(filter(None, map(_struct_in, get_args(kind))), None)
    )


def _choices(kind: Any) -> str:
    options = [x for x in get_args(kind) if not isinstance(x, Meta) and x is not type(None)]
    named = {int: "a whole number", float: "a number"}
    return ", ".join(map(_choices, options)) or named.get(kind, str(kind))
