"""Reading and writing the YAML files that users type."""

import codecs
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args, get_origin

import msgspec
from msgspec import Meta, inspect
from ruamel.yaml import YAML, MappingNode, ScalarNode, SequenceNode, YAMLError
from ruamel.yaml.constructor import DuplicateKeyError

from fn_parallel.core.errors import InputError, suggest

MAX_BYTES = 2**20
UPGRADE = "Upgrade fn-parallel."
# The first line of the run.yaml and spec.yaml in a run's out. Format 1 ends before the version.
FORMAT = 2
HEADER = f"# Resolved by fn-parallel. Format version {FORMAT}.\n"
T = TypeVar("T")
TAG = "tag:yaml.org,2002:"
# For what YAML may take a bare word to be, the types that want it so.
TAKERS: dict[str, set[type]] = {
    "int": {inspect.IntType, inspect.FloatType},
    "float": {inspect.FloatType},
    "bool": {inspect.BoolType},
    "timestamp": set(),
}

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


def read(path: str | Path, kind: Any = Any) -> dict[Any, Any]:
    """The mapping in a YAML file, for a `Struct` of that kind."""
    with open(path, "rb") as file:
        text = file.read(MAX_BYTES + 1)
    if len(text) > MAX_BYTES:
        raise InputError("larger than 1 MiB, the limit for a settings file.")
    if (found := _format(text) or FORMAT) > FORMAT:
        raise InputError(f"it has format {found}, and this release reads up to {FORMAT}. {UPGRADE}")
    data = parse(text, _options(inspect.type_info(kind)))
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


def parse_value(text: str, kind: Any, path: Sequence[str]) -> Any:
    """The value of `key=text` on a command line. To a key that takes text, `#` and `:` are text."""
    options = _options(inspect.type_info(kind))
    for name in path:
        options = _inside(options, name)
    ends, admitted = text.strip()[:1] + text.strip()[-1:], {type(x) for x in options}
    is_nested = ends in ("[]", "{}") and admitted & {inspect.ListType, inspect.StructType}
    if is_nested or inspect.StrType not in admitted:
        return parse(text, options)
    with suppress(InputError):
        value = parse(text, options)
        is_null = value is None and text.lower() in ("null", "~", "")
        if is_null or ends in ('""', "''") or (isinstance(value, int | float) and "#" not in text):
            return value
    return text


def parse(text: str | bytes, options: Sequence[inspect.Type] = ()) -> Any:
    """YAML 1.2, in which `1e-4` is a number and `no` is a word, for a value of some types."""
    try:
        yaml = YAML(typ="safe", pure=True)
        node = yaml.compose(text)
        return node and yaml.constructor.construct_document(_keeping_text(node, options))
    except (YAMLError, ValueError, TypeError, RecursionError) as error:
        mark, cause = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        cause = cause or str(error).partition("\n")[0]
        if isinstance(error, DuplicateKeyError):
            cause = cause.partition(" with value")[0] + "; each key may appear once"
        if "undefined alias" in cause or "constructor for the tag" in cause:
            cause += "; put quotes around a value that starts with * or !"
        line = f"line {mark.line + 1}: " if mark else ""
        raise InputError(f"{line}not valid YAML: {cause}.") from None


def _keeping_text(node: Any, options: Sequence[inspect.Type]) -> Any:
    """The node, with `2026-12-26` or `007` as it was typed wherever only text would do."""
    if isinstance(node, ScalarNode):
        admitted, takers = {type(x) for x in options}, TAKERS.get(str(node.tag)[len(TAG) :])
        if inspect.StrType in admitted and takers is not None and not admitted & takers:
            return ScalarNode(TAG + "str", node.value)
    elif options and isinstance(node, SequenceNode):
        node.value = [_keeping_text(x, _inside(options, None)) for x in node.value]
    elif options and isinstance(node, MappingNode):
        node.value = [(k, _keeping_text(x, _inside(options, k.value))) for k, x in node.value]
    return node


def _options(info: inspect.Type) -> list[inspect.Type]:
    return list(info.types) if isinstance(info, inspect.UnionType) else [info]


def _inside(options: Sequence[inspect.Type], name: Any) -> list[inspect.Type]:
    """The types of a Struct's field, or with no name those of a list's items."""
    found = [x.item_type for x in options if isinstance(x, inspect.ListType) and name is None]
    structs = (x for x in options if isinstance(x, inspect.StructType))
    found += [field.type for x in structs for field in x.fields if field.name == name]
    return [option for x in found for option in _options(x)]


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
        found = re.fullmatch(r"(.*?)(?: - at (`(?:key` in `)?\$[^`]*`))?", str(error), re.DOTALL)
        assert found
        said, place = found[1], (found[2] or "").replace("`", '"')
        cause = said.replace("`", '"')
        if place.startswith('"key" in '):
            cause, place = "a name must be text, so put quotes around it", place[9:]
        where = place.strip('"').removeprefix("$").lstrip(".").replace("[...]", ".*")
        if cause.startswith("Expected"):  # no word of the user's is in it
            cause = re.sub(r"\barray\b", "list", re.sub(r"\bobject\b", "mapping", cause))
        cause = cause[0].lower() + cause[1:]
        field = _field(kind, where)
        if unknown := re.fullmatch("Object contains unknown field `(.*)`", said, re.DOTALL):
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
    named = {bool: "true, false", int: "a whole number", float: "a number"}
    return ", ".join(map(_choices, options)) or named.get(kind, str(kind))
