"""Which of a folder's tensors make each of a module's, by transformers' own tables."""

import re
from collections import defaultdict
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from fn_parallel import InputError
from fn_parallel.core.trees import block_of
from fn_parallel.models.pieces import Naming, Piece
from fn_parallel.storage import hub

Shapes = Mapping[str, tuple[int, ...]]
OLD_BUFFERS = "inv_freq", ".bias", ".masked_bias", ".causal_mask"  # that older files have


def usual(module: Any) -> Naming:
    """As `save_pretrained` names them. Any that would not be read back keep their paths."""
    paths, shapes = _leaves(module)
    tied = getattr(module, "all_tied_weights_keys", {})
    kept = {path: name for name, path in paths.items() if name == path}
    kept |= {path: name for name, path in reversed(paths.items()) if name not in tied}
    state = {name: x.to("meta") for name, x in module.state_dict().items() if name in kept.values()}
    saved = loading.revert_weight_conversion(module, state)
    naming, _ = _planned(module, {name: tuple(x.shape) for name, x in saved.items()})
    wrong = naming.misfits(shapes)
    return Naming([piece for piece in naming.pieces if piece.path not in wrong])


def of_files(module: Any, tensors: hub.Tensors) -> tuple[Naming, set[str]]:
    """And the tensors that the module has no place for, such as a tower's."""
    scales = {name + hub.SCALES for name in tensors.files} if tensors.block else set()
    found = {
        name: tuple(file.get_slice(name).get_shape())
        for name, file in tensors.files.items()
        if name not in scales and not name.endswith(hub.ACTIVATION_SCALE)
    }
    (naming, unplaced), (_, shapes) = _planned(module, found), _leaves(module)
    for path in sorted(naming.misfits(shapes)):
        has = [f'"{x.tensor}" is {list(x.shape)}' for x in naming.pieces if x.path == path]
        raise InputError(
            f"{tensors.folder}: config.json calls for {path} of shape {list(shapes[path])}, but "
            + (f"{has[0]}, one of {len(has)} for it." if has else "it is missing from the weights.")
        )
    lists = {re.sub(r"\d+\.$", "", block) for block in map(block_of, shapes) if block}
    ignored = getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ()
    for name, path in unplaced.items():
        is_bias = path.endswith(".bias") and path.removesuffix("bias") + "weight" in shapes
        is_known = path.endswith(OLD_BUFFERS) or any(re.search(x, path) for x in ignored)
        if is_bias or (path.startswith(tuple(lists)) and not (is_known or _predicts(module, path))):
            raise InputError(
                f'{tensors.folder}: config.json has no place for the tensor "{name}". Make the '
                "config and the weights agree."
            )
    return naming, {*unplaced, *(scales & {name + hub.SCALES for name in unplaced})}


def _predicts(module: Any, path: str) -> bool:
    """Whether it is of a layer of multi-token prediction, after the model's own."""
    config, layer = module.config.get_text_config(), re.search(r"layers\.(\d+)\.", path)
    more = (getattr(config, key, 0) for key in ("num_nextn_predict_layers", "num_mtp_layers"))
    beyond = int(layer[1]) - getattr(config, "num_hidden_layers", 0) if layer else -1
    return 0 <= beyond < next(filter(None, more), 0)


def _leaves(module: Any) -> tuple[dict[str, str], Shapes]:
    """The first name of each tensor that has several, and the shapes by those."""
    state, first = module.state_dict(keep_vars=True), dict[int, str]()
    paths = {name: first.setdefault(id(x), name) for name, x in state.items()}
    return paths, {path: tuple(state[path].shape) for path in first.values()}


def _planned(module: Any, tensors: Shapes) -> tuple[Naming, dict[str, str]]:
    """And what the tensors that have no place would be called in the module."""
    (paths, shapes), rules = _leaves(module), get_model_conversion_mapping(module)
    renamings = [x for x in rules if isinstance(x, loading.WeightRenaming)]
    converters = [x for x in rules if isinstance(x, loading.WeightConverter)]
    pieces, unplaced = [], {}
    groups: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in sorted(tensors, key=loading.dot_natural_key):
        scope = module.base_model_prefix, paths
        key, pattern = loading.rename_source_key(name, renamings, converters, *scope)
        if key not in paths and name in paths:
            key, pattern = name, None
        if key not in paths:
            unplaced[name] = key
        elif pattern is None:
            pieces.append(Piece(name, tensors[name], paths[key], (0,) * len(tensors[name])))
        else:
            groups[key][pattern].append(name)
    for key, sources in groups.items():
        rule = next(x for x in converters if sources.keys() <= set(x.source_patterns))
        runs = [sources[pattern] for pattern in rule.source_patterns if pattern in sources]
        pieces += _converted(rule, key, runs, tensors, paths, shapes)
    return Naming(pieces), unplaced


def _converted(
    rule: Any,
    key: str,
    runs: list[list[str]],
    tensors: Shapes,
    paths: Mapping[str, str],
    shapes: Shapes,
) -> list[Piece]:
    """`runs` has the tensors that each of the rule's patterns matched."""
    dims = {type(op).__name__: getattr(op, "dim", None) for op in rule.operations}
    rank = len(shapes[paths[key]])

    def at(offsets: Mapping[int, int]) -> tuple[int, ...]:
        return tuple(offsets.get(i, offsets.get(i - rank, 0)) for i in range(rank))

    if list(dims) == ["Chunk"]:
        keys = [key.replace(rule.target_patterns[0], x) for x in rule.target_patterns]
        dim, name = dims["Chunk"] or 0, runs[0][0]
        starts = accumulate((shapes[paths[x]][dim] for x in keys), initial=0)
        return [
            Piece(name, tensors[name], paths[x], at({dim: -s}))
            for x, s in zip(keys, starts, strict=False)
        ]
    stacks, dim = dims.get("MergeModulelist") == 0, dims.get("Concatenate") or 0
    if set(dims) - {"Concatenate", *["MergeModulelist"] * stacks}:
        raise InputError(
            f"{key} is made from its files by {' and '.join(dims)}, which we cannot undo."
        )
    pieces, start = [], 0
    runs = runs if stacks else [[name] for run in runs for name in run]
    for run in runs:
        for i, name in enumerate(run):
            if len(tensors[name]) + stacks == rank:
                pieces.append(
                    Piece(
                        name,
                        tensors[name],
                        paths[key],
                        at({dim: start} | {0: i} if stacks else {dim: start}),
                    )
                )
        start += ((1,) * rank + tensors[run[0]])[-rank:][dim]
    return pieces
