"""A model's first weights: read where a leaf is stored, and drawn where it is not."""

import re
from collections import Counter
from dataclasses import replace

import fn_parallel as fp
from fn_parallel import Layout, Mesh, Sharded
from fn_parallel.core.params import Dtypes, Reader, Stored, empty
from fn_parallel.core.trees import Tree, with_leaves


def values(params: Tree, layouts: dict[str, Layout], mesh: Mesh, seed: int) -> dict[str, Sharded]:
    """Of the leaves that have a layout here."""
    named = {path: x for path, x in fp.leaves(params).items() if path in layouts}
    found = drawn({path: x for path, x in named.items() if not x.stored}, layouts, seed)
    reads: dict[tuple[Reader, int], dict[str, Sharded]] = {}
    uses = Counter[Stored]()  # a `Param` that is in the tree twice is read twice
    for path, stored in ((path, x.stored) for path, x in named.items() if x.stored):
        uses[stored] += 1
        found[path] = empty(layouts[path])
        reads.setdefault((stored.read, uses[stored]), {})[stored.path] = found[path]
    for (read, _), blanks in reads.items():
        read(blanks, mesh)
    return found


def stored_in(params: Tree, read: Reader, dtypes: Dtypes) -> Tree:
    """The tree, with each leaf to be read from its own path."""
    named = fp.leaves(params).items()
    return with_leaves(params, {p: replace(x, stored=Stored(read, p, dtypes)) for p, x in named})


def drawn(params: dict[str, fp.Param], layouts: dict[str, Layout], seed: int) -> dict[str, Sharded]:
    return fp.initialize(params, layouts, fp.fold_in(fp.key(seed), "weights"))


def drawn_note(params: Tree) -> str | None:
    """If only some of the leaves are stored, the others."""
    named = fp.leaves(params)
    fresh = [re.sub(r"\.\d+\.", ".*.", path) for path, x in named.items() if not x.stored]
    if not 0 < len(fresh) < len(named):
        return None
    return f"leaves that the source lacks are drawn: {', '.join(dict.fromkeys(fresh))}."
