"""A model, an objective or an optimizer that a user's Python file defines."""

import ast
import importlib.util
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import nn

from fn_parallel import InputError, models
from fn_parallel.data import cache
from fn_parallel.models.modules.wrapper import Module

# safetensors reads through the last of these.
READERS = [(torch, "load"), (np, "load"), (torch.UntypedStorage, "from_file")]
# The modules that users' files have imported from their own folders. As `sys.modules` is, this is
# of the whole process.
_HELPERS: set[str] = set()


def forget_helpers() -> None:
    """Before another run in this process, whose modules of the same names may be others."""
    while _HELPERS:
        sys.modules.pop(_HELPERS.pop(), None)
    importlib.invalidate_caches()


def named(name: str, seed: int, revision: str | None = None, config: Any = None) -> models.Model:
    """The model of a Python file, or of anything that `from_pretrained` takes."""
    if not name.endswith(".py"):
        return models.from_pretrained(name, revision, config)
    if revision or config:
        raise InputError(
            f'{name} is a file. "revision" is only for a hub id, and "config" for that or a folder.'
        )
    return imported(Path(name).expanduser(), seed)


def imported(file: Path, seed: int) -> models.Model:
    torch.manual_seed(seed)  # so that every rank builds the same nn.Module
    load = nn.Module.load_state_dict  # a module keeps no sign that its weights were read
    with ExitStack() as stack:
        watch = mock.patch.object(nn.Module, load.__name__, autospec=True, side_effect=load)
        loading = stack.enter_context(watch)
        reading = [stack.enter_context(mock.patch.object(*x, wraps=getattr(*x))) for x in READERS]
        model = _set_by(file, "model")
    if not isinstance(model, models.Model | nn.Module):
        raise InputError(
            f'{file} must set "model" to an nn.Module, or to a model of fn_parallel.models.'
        )
    model = model if isinstance(model, models.Model) else models.from_module(model)
    if not isinstance(model, Module):
        return model
    if loading.called:
        return replace(model, _read=True)
    return replace(model, _maybe_read=True) if any(x.called for x in reading) else model


def function(file: str, name: str) -> Callable[..., Any]:
    if not callable(found := _set_by(Path(file).expanduser(), name)):
        raise InputError(f'{file} must set "{name}" to a function.')
    return found


def _set_by(file: Path, name: str) -> Any:
    """The file is imported as Python would run it, but under a name other than "__main__"."""
    found = importlib.util.spec_from_file_location(f"fn_parallel_{name}", file)
    if not (file.is_file() and found and found.loader):
        raise InputError(f"{file}: no such file.")
    sys.modules[found.name] = module = importlib.util.module_from_spec(found)
    try:
        with _helpers_from(file.resolve().parent):
            found.loader.exec_module(module)
    except SyntaxError as error:
        raise InputError(f"{error.filename}: line {error.lineno}: {error.msg}.") from None
    return getattr(module, name, None)


@contextmanager
def _helpers_from(folder: Path) -> Iterator[None]:
    sys.path[:] = [str(folder), *(x for x in sys.path if x != str(folder))]
    before = set(sys.modules)
    try:
        yield
    finally:
        for name in sys.modules.keys() - before:
            top, file = name.partition(".")[0], getattr(sys.modules[name], "__file__", None)
            places = folder / top, folder / f"{top}.py"
            if file and top not in before and any(map(Path(file).is_relative_to, places)):
                _HELPERS.add(name)


def digest(*files: Path) -> str:
    """Of the code in the files and all they import but installed packages, less comments."""
    installed = [Path(sysconfig.get_path(x)).resolve() for x in ("stdlib", "purelib", "platlib")]
    paths = [
        *(file.resolve().parent for file in files),
        *(Path(entry).resolve() for entry in sys.path),
    ]
    roots = [path for path in paths if not any(map(path.is_relative_to, installed))]
    waiting, code = [file.resolve() for file in files], dict[Path, str]()
    while waiting:
        if (source := waiting.pop()) in code or not source.is_file():
            continue
        try:
            tree = ast.parse(source.read_bytes())
        except SyntaxError:  # so the import is never reached
            continue
        code[source] = ast.unparse(tree)
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                found = (_files(node, root, source) for root in roots)
                waiting += next((some for some in found if any(map(Path.is_file, some))), [])
    return cache.digest(list(code.values()))


def _files(node: ast.Import | ast.ImportFrom, root: Path, source: Path) -> list[Path]:
    """Where the modules that a statement names would be, and the packages around them."""
    names = [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        names = [f"{node.module or ''}.{name}".lstrip(".") for name in names]
        root = source.parents[node.level - 1] if node.level else root
    parts = [name.split(".") for name in names if not name.startswith("fn_parallel")]
    places = [root.joinpath(*each[: i + 1]) for each in parts for i in range(len(each))]
    return [file for x in places for file in (x.with_suffix(".py"), x / "__init__.py")]
