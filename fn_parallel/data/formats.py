"""The files that hold text or records, read in small items."""

import csv
import gzip
import io
import json
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TextIO

from fn_parallel.core.errors import InputError
from fn_parallel.core.settings import blame
from fn_parallel.data import shapes
from fn_parallel.data.sources import TABLES, File, required
from fn_parallel.data.tokenizer import Piece, Tokenizer

MAX_RECORD = 2**25  # characters
# A compressed file may hold so many times its own size, or so many bytes if that is more.
MAX_RATIO, ALWAYS_ALLOWED = 200, 2**28
PIECE = 2**16  # characters that are read at a time
ROWS = 16  # of a table, at a time
TOO_LONG = f"a record has over {MAX_RECORD:,} characters, the limit. Split it."


class Item(NamedTuple):
    place: str  # for messages
    content: Piece | str | dict[str, Any]  # text, a record as JSON, or a record
    size: int  # in bytes, roughly


def contents_size(file: File) -> int:
    """Its bytes once unpacked. Finding that is quick beside tokenising, and so is a refusal."""
    with blame(file.path), _reading():
        total = size = file.path.stat().st_size
        if file.packing or file.suffix in TABLES:
            total = 0
            for part in _sizes(file):
                _check_ratio(total := total + part, size)
        return total


def items(file: File, tokenizer: Tokenizer) -> Iterator[Item]:
    with blame(file.path), _reading():
        if file.suffix in TABLES:
            yield from _rows(file)
            return
        with io.TextIOWrapper(_unpacked(file), "utf-8-sig") as text:
            if file.suffix == ".txt":
                pieces = tokenizer.pieces(iter(lambda: text.read(PIECE), ""))
                yield from (Item(str(file.path), x, len(x.text.encode())) for x in pieces)
                return
            readers = {".jsonl": _json_lines, ".ndjson": _json_lines, ".json": _json_values}
            is_json = file.suffix in readers
            for line, record, size in readers[file.suffix](text) if is_json else _cells(text, file):
                yield Item(f"{file.path}: line {line}", record, size)


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (EOFError, zlib.error) as error:
        raise InputError(f"damaged or cut short ({error}).") from None


def _unpacked(file: File) -> Any:
    if file.packing == ".zst":
        return required("pyarrow", "parquet").input_stream(str(file.path), "zstd")
    return gzip.open(file.path) if file.packing else file.path.open("rb")


def _sizes(file: File) -> Iterator[int]:
    if file.packing:
        with _unpacked(file) as stream:
            yield from map(len, iter(lambda: stream.read(2**20), b""))
    else:
        yield from (batch.nbytes for batch in _batches(file))


def _check_ratio(unpacked: int, size: int) -> None:
    if unpacked > max(ALWAYS_ALLOWED, MAX_RATIO * size):
        raise InputError(
            f"it unpacks to over {ALWAYS_ALLOWED // 2**20} MiB and over {MAX_RATIO} times its own "
            "size, the limit. If that is meant, give it as a .jsonl that is not compressed."
        )


def _lines(text: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD + 1), ""), 1):
        if len(line) > MAX_RECORD:
            raise InputError(f"line {number}: {TOO_LONG}")
        yield line


def _json_lines(text: TextIO) -> Iterator[tuple[int, Any, int]]:
    for number, line in enumerate(_lines(text), 1):
        # Files that were joined have a byte order mark at the start of each.
        if record := line.removeprefix("\ufeff").strip():
            yield number, record, len(line.encode())


def _json_values(text: TextIO) -> Iterator[tuple[int, Any, int]]:
    """The items of an array, or objects one after another, with only one in memory at a time."""
    decode, blank = json.JSONDecoder().raw_decode, re.compile(r"[\s\ufeff]*")
    held, at, line, expected, in_array = "", 0, 1, "[{", False

    def read_on() -> bool:
        nonlocal held, at
        more = text.read(max(PIECE, min(len(held) - at, MAX_RECORD + 1 - len(held) + at)))
        held, at = held[at:] + more, 0
        return bool(more)

    while at < len(held) or read_on():
        end = blank.match(held, at).end()  # type: ignore[union-attr]
        if end > at:
            line, at = line + held.count("\n", at, end), end
        elif (sign := held[at]) not in expected:
            wanted = " or ".join(expected) if expected else "the end of the file"
            raise InputError(f"line {line}: expected {wanted}. Each record must be a JSON object.")
        elif sign != "{":
            at, expected = at + 1, {"[": "]{", ",": "{", "]": ""}[sign]
            in_array = sign != "]"
        else:
            try:
                end = decode(held, at)[1]
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or error.pos > len(held) - 16
                wrong = line + held.count("\n", at, error.pos)
                if is_cut and len(held) - at > MAX_RECORD:
                    raise InputError(f"line {line}: {TOO_LONG}") from None
                if is_cut and read_on():
                    continue
                raise InputError(f"line {wrong}: not valid JSON: {error.msg}.") from None
            except (ValueError, RecursionError) as error:
                raise InputError(f"line {line}: not valid JSON: {error}.") from None
            yield line, held[at:end], end - at
            line, at = line + held.count("\n", at, end), end
            expected = ",]" if in_array else "{"
    if in_array:
        raise InputError(f"line {line}: the file ends before its array does. It is cut short.")


def _cells(text: TextIO, file: File) -> Iterator[tuple[int, Any, int]]:
    """Every cell is text, but for those of keys that hold lists, which are JSON."""
    csv.field_size_limit(MAX_RECORD)
    delimiter, between = (",", "commas") if file.suffix == ".csv" else ("\t", "tabs")
    reader, names, line = csv.reader(_lines(text), delimiter=delimiter, strict=True), list[str](), 1
    try:
        for cells in reader:
            if not any(map(str.strip, cells)):
                pass
            elif not names:
                names = [cell.strip() for cell in cells]
                with blame(f"line {line} must name the columns, with {between} between them"):
                    _columns(names, file.field)
            else:
                with blame(f"line {line}"):
                    record = _record(names, cells, file.field)
                yield line, record, sum(map(len, cells))
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"line {line}: {error}. Put {between} between cells. Put quotes around a cell that "
            "has a quote, and double that one."
        ) from None


def _record(names: list[str], cells: list[str], field: str | None) -> dict[str, Any]:
    if len(cells) < len(names) or any(cells[len(names) :]):
        raise InputError(
            f"{len(cells)} cells for {len(names)} columns. Put quotes around any that has a "
            "delimiter or a line end."
        )
    # pandas leaves the first column without a name, for its index.
    if any(cell and not name for name, cell in zip(names[1:], cells[1:], strict=False)):
        raise InputError("a cell is in a column with no name. Name it, or quote the cell before.")
    return shapes.from_cells(dict(zip(names, cells, strict=False)), field)


def _columns(names: Iterable[str], field: str | None) -> list[str]:
    """Those that are more than metadata."""
    counts = Counter(filter(None, names))
    for name in (name for name, count in counts.items() if count > 1):
        raise InputError(f'the column "{name}" is repeated; each may appear once.')
    shapes.key_to_read(list(counts), field)
    return [name for name in counts if name == field or shapes.matters(name)]


def _batches(file: File) -> Iterator[Any]:
    arrow, parquet = (required(name, "parquet") for name in ("pyarrow", "pyarrow.parquet"))
    try:
        if file.suffix == ".arrow":
            with arrow.memory_map(str(file.path)) as source:
                if source.read_at(6, 0) == b"ARROW1":
                    reader = arrow.ipc.open_file(source)
                    batches = map(reader.get_batch, range(reader.num_record_batches))
                else:
                    batches = reader = arrow.ipc.open_stream(source.get_stream(0, source.size()))
                columns = _columns(reader.schema.names, file.field)
                for batch in (batch.select(columns) for batch in batches):
                    yield from (batch.slice(i, ROWS) for i in range(0, len(batch), ROWS))
            return
        # With a buffer and no read-ahead, memory does not grow with the size of a row group.
        with parquet.ParquetFile(file.path, buffer_size=2**20, pre_buffer=False) as table:
            columns, size = _columns(table.schema_arrow.names, file.field), file.path.stat().st_size
            rows = _rows_at_a_time(table.metadata, columns, size)
            yield from table.iter_batches(rows, columns=columns, use_threads=False)
    except arrow.ArrowMemoryError:
        raise
    except arrow.ArrowException as error:
        raise InputError(f"not a readable {file.suffix[1:].title()} file ({error}).") from None


def _rows_at_a_time(about: Any, columns: list[str], size: int) -> int:
    """It refuses what the sizes give away. Any value may repeat a long one of a dictionary."""
    groups = [about.row_group(i) for i in range(about.num_row_groups)]
    _check_ratio(pages := sum(group.total_byte_size for group in groups), size)
    for chunk in (group.column(i) for group in groups for i in range(group.num_columns)):
        is_text = chunk.physical_type == "BYTE_ARRAY" and chunk.path_in_schema.startswith(
            (*columns,)
        )
        unpacked = chunk.total_uncompressed_size
        is_odd = unpacked > max(2**20, MAX_RATIO * chunk.total_compressed_size)
        if is_text and is_odd and chunk.has_dictionary_page and "." in chunk.path_in_schema:
            _check_ratio(unpacked * chunk.num_values, size)
    return 1 if pages > ROWS * size else ROWS


def _rows(file: File) -> Iterator[Item]:
    number = 0
    for batch in _batches(file):
        is_large = (size := batch.nbytes) > MAX_RECORD
        for part in [batch.slice(i, 1) for i in range(len(batch))] if is_large else [batch]:
            if is_large and (size := part.nbytes) > MAX_RECORD:
                raise InputError(f"row {number + 1}: {TOO_LONG}")
            for row in part.to_pylist(maps_as_pydicts="strict"):
                number += 1
                yield Item(f"{file.path}: row {number}", _without_nulls(row), size // len(part))


def _without_nulls(value: Any) -> Any:
    """A table gives each mapping in a column the keys of all the others, set to null."""
    if isinstance(value, dict):
        return {key: _without_nulls(x) for key, x in value.items() if x is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return [_without_nulls(x) for x in value]
    return value
