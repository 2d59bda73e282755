"""Leaves to and from the tensors of a Hugging Face folder."""

import json
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

import fn_parallel as fp
from fn_parallel import InputError, Sharded
from fn_parallel.models.families.family import Family
from fn_parallel.models.families.towers import HEADS, PREFIXES
from fn_parallel.models.places import Part, Place
from fn_parallel.storage import hub

FILE_BYTES = 2**32
EXPERT_MATRICES = ("gate", "up", "down")


def read(
    tensors: hub.Tensors,
    family: Family,
    shapes: Mapping[str, tuple[int, ...]],
    leaves: Mapping[str, Sharded],
) -> dict[str, torch.dtype]:
    """Fill this rank's parts of some leaves. The files must have just the leaves of `shapes`.

    It returns the type that each of those is stored in.
    """
    spelled, dtypes = _spelling(family, tensors), {}
    for path, shape in shapes.items():
        leaf = Part.of(leaves.get(path), shape)
        if path in tensors:  # a replaced layer's own
            Place(path).read(tensors, leaf)
        elif (name := spelled((place := family.place(path)).name)).endswith(".experts"):
            _read_experts(tensors, name, family, path.rpartition(".")[2], leaf)
        else:
            place._replace(name=name).read(tensors, leaf)
        dtypes[path] = tensors.dtype_of_latest()
    if "embed" not in shapes:
        return dtypes
    if (name := spelled(family.place("head").name)) in tensors.unread:
        embed = Part.of(leaves.get("embed"), shapes["embed"])
        head = embed._replace(out=torch.empty_like(embed.out))
        Place(name).read(tensors, head)
        if not head.out.equal(embed.out):
            raise InputError(
                f"{tensors.folder}: config.json ties the head to the embedding, but {name} differs "
                'from it. Set "tie_word_embeddings" to false.'
            )
    refuse_unplaced(
        tensors, [x for x in tensors.unread if not (family.leaves_out(x) or family.carries(x))]
    )
    return dtypes


def refuse_unplaced(tensors: hub.Tensors, names: Collection[str]) -> None:
    if names:
        raise InputError(
            f'{tensors.folder}: config.json has no place for the tensor "{min(names)}" '
            f"({len(names)} such in all). Make the config and the weights agree."
        )


def _spelling(family: Family, tensors: hub.Tensors) -> Callable[[str], str]:
    """From the names that an export would have, to these files'.

    A model that was saved without its head has no prefix, and one beside a tower has either of
    two. A state dict of transformers 5 calls every family's MoE block "mlp".
    """
    own, head = family.text_prefix(), family.place("head").name
    embed = family.place("embed").name.removeprefix(own)
    prefix = next((x for x in (own, *PREFIXES, "") if x + embed in tensors), own)
    found_head = next((x for x in (head, *HEADS) if x in tensors), head)
    has_blocks = any(".block_sparse_moe." in name for name in tensors.files)

    def spelled(name: str) -> str:
        if name == head:
            return found_head
        name = prefix + name.removeprefix(own) if name.startswith(own) else name
        return name if has_blocks else name.replace(".block_sparse_moe.", ".mlp.")

    return spelled


def _read_experts(tensors: hub.Tensors, name: str, family: Family, kind: str, leaf: Part) -> None:
    (count, *matrix), (experts, rows, columns) = leaf.shape, leaf.box
    if f"{name}.gate_up_proj" not in tensors:
        suffix = family.expert_names[EXPERT_MATRICES.index(kind)]
        for expert in range(count):
            single = f"{name}.{expert}.{suffix}.weight"
            tensors.check(single, matrix)
            if experts.start <= expert < experts.stop:
                tensors.read(single, matrix, (rows, columns), leaf.out[expert - experts.start])
    else:
        fused(name, kind).read(tensors, leaf)


def fused(experts: str, kind: str) -> Place:
    """Where a matrix of the experts is, if they are stacked as in transformers' modules."""
    if kind == "down":
        return Place(f"{experts}.down_proj")
    return Place(f"{experts}.gate_up_proj", EXPERT_MATRICES.index(kind), 2)


def write(folder: Path, named: Iterable[tuple[str, Tensor]]) -> None:
    """Write tensors as safetensors, holding one file's worth at a time."""
    files: list[list[str]] = []
    total = 0
    for tensors in _in_files(named):
        hub.write_tensors(tensors, folder / f"part-{len(files)}")
        files.append(list(tensors))
        total += sum(x.nbytes for x in tensors.values())
    weight_map: dict[str, str] = {}
    for i, names in enumerate(files):
        file = f"model-{i + 1:05}-of-{len(files):05}.safetensors" if files[1:] else hub.SINGLE
        (folder / f"part-{i}").rename(folder / file)
        weight_map |= dict.fromkeys(names, file)
    if files[1:]:
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / hub.INDEX).write_text(json.dumps(index, indent=2))


def named(
    family: Family, leaves: Iterable[tuple[str, Tensor]], copies: Mapping[str, str], stacked: bool
) -> Iterator[tuple[str, Tensor]]:
    """Whole leaves as the hub's tensors. One that the family does not have keeps its path."""
    decoder = replace(family.decoder(), mtp=family.lookaheads())
    usual = {path: param.sizes for path, param in fp.leaves(decoder.params).items()}
    waiting: dict[str, dict[int, tuple[str, Tensor]]] = {}
    found = Counter[str]()
    for path, x in leaves:
        yield from ((name, x.clone()) for name, of in copies.items() if of == path)
        if usual.get(path) != x.shape:
            yield path, x
            continue
        place, kind = family.place(path), path.rpartition(".")[2]
        if place.name.endswith(".experts"):
            if not stacked or path.startswith("mtp."):
                suffix = family.expert_names[EXPERT_MATRICES.index(kind)]
                yield from (
                    (f"{place.name}.{i}.{suffix}.weight", w.clone()) for i, w in enumerate(x)
                )
                continue
            place = fused(place.name, kind)
        waiting.setdefault(place.name, {})[place.part] = path, x
        found[place.name] += place.runs
        if found[place.name] == place.parts:
            pieces = waiting.pop(place.name)
            yield place.name, place.joined([pieces[i][1] for i in sorted(pieces)])
    yield from (piece for pieces in waiting.values() for piece in pieces.values())


def _in_files(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    file: dict[str, Tensor] = {}
    size = 0
    for name, x in tensors:
        if file and size + x.nbytes > FILE_BYTES:
            yield file
            file.clear()
            size = 0
        file[name], size = x.contiguous(), size + x.nbytes
    yield file
