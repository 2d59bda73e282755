"""Leaves to and from the tensors of a Hugging Face folder."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor

import fn_parallel as fp
from fn_parallel import InputError, Sharded
from fn_parallel.core.layout import Box
from fn_parallel.models.families.family import Family
from fn_parallel.storage import hub

FILE_BYTES = 2**32
EXPERT_MATRICES = ("gate", "up", "down")


class Place(NamedTuple):
    """Where a leaf is in the files: as `runs` of the `parts` equal runs of a tensor's outputs."""

    name: str
    part: int = 0
    parts: int = 1
    transposed: bool = False
    runs: int = 1

    @classmethod
    def of(cls, family: Family, path: str) -> "Place":
        name, _, share = family.hub_name(path).partition(":")
        own, parts = (share or "0/1").split("/")
        part, _, runs = own.partition("+")
        return cls(
            name.removesuffix(".T"), int(part), int(parts), name.endswith(".T"), int(runs or 1)
        )

    def read(self, tensors: hub.Tensors, part: "Part") -> None:
        shape, box, out = list(part.shape), list(part.box), part.out
        if self.parts > 1:
            outputs = max(0, len(shape) - 2)
            skip = self.part * (run := shape[outputs] // self.runs)
            box[outputs] = slice(skip + box[outputs].start, skip + box[outputs].stop)
            shape[outputs] = run * self.parts
        if self.transposed:
            shape, box, out = shape[::-1], box[::-1], out.t()
        tensors.read(self.name, shape, tuple(box), out)


class Part(NamedTuple):
    """What to read of a leaf, and where to."""

    shape: tuple[int, ...]
    box: Box
    out: Tensor

    @classmethod
    def of(cls, leaf: Sharded | None, shape: tuple[int, ...]) -> "Part":
        """For no leaf it is empty, and reading it only checks the tensor."""
        if leaf is None:
            return cls(shape, (slice(0, 0),) * len(shape), torch.empty(0))
        box = leaf.layout.box if leaf.layout.held else (slice(0, 0),) * len(shape)
        return cls(leaf.layout.shape, box, leaf.local)


def read(
    folder: Path,
    family: Family,
    shapes: Mapping[str, tuple[int, ...]],
    leaves: Mapping[str, Sharded],
) -> None:
    """Fill this rank's parts of some leaves. The files must have just the leaves of `shapes`."""
    fp8 = family.quantization_config
    tensors = hub.Tensors(folder, fp8.weight_block_size if fp8 else None)
    # A model saved without its head has no prefix, and a state dict of transformers 5 calls every
    # family's MoE block "mlp".
    spellings = {family.prefix: "", ".block_sparse_moe.": ".mlp."}
    absent = [text for text in spellings if not any(text in name for name in tensors.files)]
    for path, shape in shapes.items():
        leaf = Part.of(leaves.get(path), shape)
        if path in tensors:  # a replaced layer's own
            Place(path).read(tensors, leaf)
            continue
        place = Place.of(family, path)
        for text in absent:
            place = place._replace(name=place.name.replace(text, spellings[text]))
        if place.name.endswith(".experts"):
            _read_experts(tensors, place.name, family, path.rpartition(".")[2], leaf)
        else:
            place.read(tensors, leaf)
    if "lm_head.weight" in tensors.unread:
        embed = Part.of(leaves.get("embed"), shapes["embed"])
        head = embed._replace(out=torch.empty_like(embed.out))
        Place("lm_head.weight").read(tensors, head)
        if not head.out.equal(embed.out):
            raise InputError(
                f"{folder}: config.json ties the head to the embedding, but lm_head.weight differs "
                'from it. Set "tie_word_embeddings" to false.'
            )
    if unused := sorted(name for name in tensors.unread if not family.leaves_out(name)):
        raise InputError(
            f'{folder}: config.json has no place for the tensor "{unused[0]}" '
            f"({len(unused)} such in all). Make the config and the weights agree."
        )


def _read_experts(tensors: hub.Tensors, name: str, family: Family, kind: str, leaf: Part) -> None:
    (count, *matrix), (experts, rows, columns) = leaf.shape, leaf.box
    if f"{name}.gate_up_proj" not in tensors:
        suffix = family.expert_names[EXPERT_MATRICES.index(kind)]
        for expert in range(count):
            single = f"{name}.{expert}.{suffix}.weight"
            tensors.check(single, matrix)
            if experts.start <= expert < experts.stop:
                tensors.read(single, matrix, (rows, columns), leaf.out[expert - experts.start])
    elif kind == "down":
        Place(f"{name}.down_proj").read(tensors, leaf)
    else:
        Place(f"{name}.gate_up_proj", EXPERT_MATRICES.index(kind), 2).read(tensors, leaf)


def write(folder: Path, named: Iterable[tuple[str, Tensor]]) -> None:
    """Write tensors as safetensors, holding one file's worth at a time."""
    files: list[list[str]] = []
    total = 0
    for tensors in _in_files(named):
        save_file(tensors, folder / f"part-{len(files)}", metadata={"format": "pt"})
        (folder / f"part-{len(files)}").chmod(folder.stat().st_mode & 0o666)  # it is made private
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


def named(family: Family, leaves: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Whole leaves as the hub's tensors. One that the family does not have keeps its path."""
    usual = {path: param.sizes for path, param in fp.leaves(family.decoder().params).items()}
    waiting: dict[str, dict[int, tuple[str, Tensor]]] = {}
    found = Counter[str]()
    for path, x in leaves:
        if usual.get(path) != x.shape:
            yield path, x
            continue
        name, part, parts, transposed, runs = Place.of(family, path)
        if name.endswith(".experts"):
            suffix = family.expert_names[EXPERT_MATRICES.index(path.rpartition(".")[2])]
            yield from ((f"{name}.{i}.{suffix}.weight", w.clone()) for i, w in enumerate(x))
            continue
        waiting.setdefault(name, {})[part] = path, x
        found[name] += runs
        if found[name] == parts:
            pieces = waiting.pop(name)
            x = torch.cat([pieces[i][1] for i in sorted(pieces)]) if parts > 1 else x
            yield name, x.t() if transposed else x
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
