"""Exchanging a decoder's layers."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any

import fn_parallel as fp
from fn_parallel import InputError
from fn_parallel.core.errors import suggest
from fn_parallel.models.decoder import Decoder
from fn_parallel.models.layers import Layer
from fn_parallel.models.layers.layer import is_layer, parts, walk, with_parts


def replaced(
    decoder: Decoder, pattern: str, make: Callable[[Any], Layer]
) -> tuple[Decoder, list[str]]:
    """The new decoder, and the paths whose layers changed. Within a match nothing is matched."""
    paths, changed = [path for path, _ in walk(decoder)], []
    if not any(fnmatchcase(path, pattern) for path in paths):
        raise InputError(
            f'replace: "{pattern}" matches no layer. Layers have paths such as '
            f"{', '.join(paths[:5])}.{suggest(pattern, paths)}"
        )

    def visit(path: str, old: Any) -> Any:
        if not fnmatchcase(path, pattern):
            return with_parts(old, {n: visit(f"{path}.{n}", x) for n, x in parts(old).items()})
        if (new := make(old)) is not old:
            changed.append(path)
        found = fp.leaves(new.params).values() if is_layer(new) else [None]
        if not all(isinstance(leaf, fp.Param) for leaf in found):
            raise InputError(
                f"replace: the new {path} is no layer. It needs `params`, a tree with a `Param` at "
                "every leaf or {}, and a `__call__(p, x, at)`."
            )
        return new

    return with_parts(decoder, {n: visit(n, x) for n, x in parts(decoder).items()}), changed
