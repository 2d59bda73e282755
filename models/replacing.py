"""Exchanging a decoder's layers."""

from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from itertools import product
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


def check_kept(source: Mapping[str, fp.Param], was: Decoder, now: Decoder) -> None:
    """Refuse a layer that nests the stored leaves of the old one, which would then start fresh."""
    before, after, layers = fp.leaves(was.params), fp.leaves(now.params), dict(walk(now))
    lost = [path for path, x in source.items() if x.stored and path in before and path not in after]
    # A norm's leaf has the layer's own path, so under any other kind of norm it would seem nested.
    gone = {p for p, old in walk(was) if all(x is not old for _, x in walk(layers.get(p, ())))}
    lost, fresh = [x for x in lost if x not in gone], [x for x in after if x not in source]
    for old, new in product(lost, fresh):
        if after[new].sizes == source[old].sizes and _is_nested(old.split("."), new.split(".")):
            raise InputError(
                f"replace: {old} has moved to {new}, and would lose its trained values. Add your "
                "leaves beside the old ones. To move leaves on purpose, replace the layer in "
                "`from_config(model.hf_config)`, and call `starting_from`."
            )


def _is_nested(old: list[str], new: list[str]) -> bool:
    """Whether the new path is the old one with some names put in at one place."""
    added = len(new) - len(old)
    return added > 0 and any(new[:i] + new[i + added :] == old for i in range(1, len(old) + 1))
