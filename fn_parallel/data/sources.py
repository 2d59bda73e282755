"""From what a user names to the files that are read: a file, a glob, a folder or a hub dataset."""

import functools
import glob
import importlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from fn_parallel.core.errors import InputError
from fn_parallel.core.settings import Positive, Settings, Text, blame
from fn_parallel.data import cache
from fn_parallel.storage import hub

TEXTS = ".txt", ".jsonl", ".ndjson", ".json", ".csv", ".tsv"
TABLES, ARRAYS, PACKINGS = (".parquet", ".arrow"), (".npy", ".idx"), (".gz", ".zst")
SUFFIXES = *TEXTS, *TABLES, *ARRAYS
HUB = "hf://datasets/"
# The files beside a dataset's own that only describe it, or that `datasets` has made from it.
ABOUT = re.compile(
    r"(readme|licen[cs]e|notice|requirements)([-_.].*)?\.txt|(dataset_(infos?|dict)|state)\.json"
    r"|cache-[0-9a-f]{16}.*\.arrow"
)
HELD_OUT = re.compile(r"(?<![a-z])(test|val|valid|validation|dev|eval|h[eo]ld.?out)(set)?(?![a-z])")


class Source(Settings, frozen=True, omit_defaults=True):
    """Some data, its share of the rows, and the key that its records are read from."""

    path: Text
    weight: Positive | None = None
    field: Text | None = None
    split: Text | None = None  # of a hub dataset, as is `name`
    name: Text | None = None


class File(NamedTuple):
    path: Path
    suffix: str
    packing: str  # the suffix of its compression, if any
    field: str | None

    @property
    def parts(self) -> list[Path]:
        """Megatron's index comes with its tokens."""
        return [self.path, self.path.with_suffix(".bin")] if self.suffix == ".idx" else [self.path]


def files(source: Source) -> list[File]:
    if source.path.startswith(HUB):
        with blame(source.path):
            paths = _from_hub(source.path.removeprefix(HUB), source.name, source.split or "train")
        return [File(path, ".arrow", "", source.field) for path in paths]
    for key in (key for key in ("split", "name") if getattr(source, key)):
        raise InputError(f'{source.path}: "{key}" is only for a path that starts with {HUB}.')
    named = _named(source.path)
    found = []
    for path in named:
        if path.suffix == ".bin" and (index := path.with_suffix(".idx")).exists():
            found += [] if index in named else [_file(index, source.field)]
        else:
            found.append(_file(path, source.field))
    return found


def required(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        needed = module.partition(".")[0]
        raise InputError(f"it needs {needed}: pip install 'fn-parallel[{extra}]'") from None


def _file(path: Path, field: str | None) -> File:
    packing = path.suffix.lower() if path.suffix.lower() in PACKINGS else ""
    file = File(path, (Path(path.stem) if packing else path).suffix.lower(), packing, field)
    with blame(path):
        if file.suffix not in (TEXTS if packing else SUFFIXES):
            raise InputError(
                f"data files must end in one of {', '.join(SUFFIXES)}. "
                f"Those up to {TEXTS[-1]} may be compressed, as {' or '.join(PACKINGS)}."
            )
        if not path.is_file():
            raise InputError("a pipe or a broken link. Give a regular file.")
        if not file.parts[-1].is_file():
            raise InputError(f"its tokens must be beside it, in {file.parts[-1].name}.")
        if field and file.suffix in (".txt", *ARRAYS):
            raise InputError('it has no records, so "field" would be ignored. Remove the key.')
    return file


def _named(text: str) -> dict[Path, None]:
    """The files in order of their names."""
    path = Path(os.path.expanduser(text))
    if os.path.isdir(path):
        with blame(text):
            return dict.fromkeys(_in_folder(path))
    matches = _matches(Path(path.anchor), path.parts[bool(path.anchor) :])
    found = [x for x in matches if not x.is_dir()]
    if not found and os.path.exists(prefixed := f"{path}.idx"):  # as Megatron names its data
        found = [Path(prefixed)]
    if not found:
        raise InputError(
            f'{text}: no such file. Give a file, a folder, a glob such as "data/*.txt", or '
            f"{HUB}OWNER/NAME."
        )
    return dict.fromkeys(sorted(found, key=str))


def _matches(folder: Path, parts: tuple[str, ...]) -> Iterator[Path]:
    """As `glob`, but a name that exists is no pattern."""
    if not parts:
        yield folder
        return
    exists = os.path.lexists(folder / parts[0])
    names = [parts[0]] if exists else glob.glob(parts[0], root_dir=folder, recursive=True)
    for name in ["", *names] if parts[0] == "**" else names:
        yield from _matches(folder / name, parts[1:])


def _in_folder(folder: Path) -> list[Path]:
    """A name with a data file's suffix within it, such as a.jsonl.xz, is kept, to be refused."""
    below = sorted(map(Path, glob.glob("**", root_dir=folder, recursive=True)), key=str)
    names = [x for x in below if {s.lower() for s in x.suffixes} & {*SUFFIXES, *PACKINGS}]
    names = [x for x in names if not (ABOUT.fullmatch(x.name.lower()) or (folder / x).is_dir())]
    if not names:
        raise InputError(f"the folder has no file that ends in one of {', '.join(SUFFIXES)}.")
    splits = {not HELD_OUT.search(str(x).lower()): x for x in names}
    if len(splits) > 1:
        raise InputError(
            f"the folder has held-out data, {splits[False]}, beside {splits[True]}. "
            "Give a glob of the files that you mean."
        )
    return [folder / name for name in names]


@functools.cache
def _from_hub(place: str, name: str | None, split: str) -> list[Path]:
    """The Arrow files that `datasets` keeps of it. It runs no code of the repository's."""
    parts = re.fullmatch(r"([\w.-]+/[\w.-]+)(?:@([^/]+))?(?:/(.*))?", place)
    if not parts:
        raise InputError(f"a hub dataset is {HUB}OWNER/NAME, or NAME@REVISION.")
    datasets = required("datasets", "datasets")
    try:
        dataset = datasets.load_dataset(
            parts[1], name, split=split, revision=parts[2], data_files=parts[3] or None
        )
    except Exception as error:  # its readers raise what they like
        raise InputError(hub.reason(error)) from None
    if dataset.cache_files and re.fullmatch(r"\w+", split):
        return [Path(file["filename"]) for file in dataset.cache_files]

    def write(folder: Path) -> cache.Facts:
        batches = dataset.with_format("arrow").iter(1024)
        writer = required("pyarrow", "parquet").ipc.new_stream
        with writer(folder / "slice.arrow", dataset.data.schema) as stream:
            for batch in batches:
                stream.write(batch)
        return {}

    # A slice, such as train[:1%], is only a view of those files.
    key = [place, name, split, dataset.cache_files, len(dataset)]
    return [cache.entry("slice", key, write)[0] / "slice.arrow"]
