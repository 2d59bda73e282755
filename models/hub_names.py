"""Leaves to and from the tensors of a Hugging Face folder."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor

from fn_parallel import InputError, Sharded
from fn_parallel.models.families.family import Family
from fn_parallel.storage import hub

FILE_BYTES = 2**32
EXPERT_MATRICES = ("gate", "up", "down")


class Stored(NamedTuple):
    """Where a leaf is in the files: as one of `parts` equal runs of a tensor's outputs."""

    name: str
    part: int = 0
    parts: int = 1
    transposed: bool = False

    @classmethod
    def of(cls, family: Family, path: str) -> "Stored":
        name, _, share = family.hub_name(path).partition(":")
        part, parts = map(int, (share or "0/1").split("/"))
        return cls(name.removesuffix(".T"), part, parts, name.endswith(".T"))

    def read(self, tensors: hub.Tensors, leaf: Sharded) -> None:
        shape, box, out = list(leaf.layout.shape), list(leaf.layout.box), leaf.local
        outputs = max(0, len(shape) - 2)
        skip = self.part * shape[outputs]
        box[outputs] = slice(skip + box[outputs].start, skip + box[outputs].stop)
        shape[outputs] *= self.parts
        if self.transposed:
            shape, box, out = shape[::-1], box[::-1], out.t()
        tensors.read(self.name, shape, tuple(box), out)


def read(folder: Path, family: Family, leaves: Mapping[str, Sharded]) -> None:
    """Fill this rank's parts. Every tensor in the files must be accounted for."""
    fp8 = family.quantization_config
    tensors = hub.Tensors(folder, fp8.weight_block_size if fp8 else None)
    # A model saved without its head has no prefix, and a state dict of transformers 5 calls every
    # family's MoE block "mlp".
    spellings = {family.prefix: "", ".block_sparse_moe.": ".mlp."}
    absent = [text for text in spellings if not any(text in name for name in tensors.files)]
    for path, leaf in leaves.items():
        stored = Stored.of(family, path)
        for text in absent:
            stored = stored._replace(name=stored.name.replace(text, spellings[text]))
        if stored.name.endswith(".experts"):
            _read_experts(tensors, stored.name, family, path.rpartition(".")[2], leaf)
        else:
            stored.read(tensors, leaf)
    if "lm_head.weight" in tensors.unread:
        embed = leaves["embed"]
        head = Sharded(torch.empty_like(embed.local), embed.layout)
        Stored("lm_head.weight").read(tensors, head)
        if not head.local.equal(embed.local):
            raise InputError(
                f"{folder}: config.json ties the head to the embedding, but lm_head.weight differs "
                'from it. Set "tie_word_embeddings" to false.'
            )
    if unused := sorted(name for name in tensors.unread if not family.leaves_out(name)):
        raise InputError(
            f'{folder}: config.json has no place for the tensor "{unused[0]}" '
            f"({len(unused)} such in all). Make the config and the weights agree."
        )


def _read_experts(
    tensors: hub.Tensors, name: str, family: Family, kind: str, leaf: Sharded
) -> None:
    (count, *matrix), (experts, rows, columns) = leaf.layout.shape, leaf.layout.box
    if f"{name}.gate_up_proj" not in tensors:
        suffix = family.expert_names[EXPERT_MATRICES.index(kind)]
        for expert in range(count):
            single = f"{name}.{expert}.{suffix}.weight"
            tensors.check(single, matrix)
            if experts.start <= expert < experts.stop:
                tensors.read(single, matrix, (rows, columns), leaf.local[expert - experts.start])
    elif kind == "down":
        Stored(f"{name}.down_proj").read(tensors, leaf)
    else:
        Stored(f"{name}.gate_up_proj", EXPERT_MATRICES.index(kind), 2).read(tensors, leaf)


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
    """Whole leaves as the hub's tensors."""
    waiting: dict[str, dict[int, Tensor]] = {}
    for path, x in leaves:
        name, part, parts, transposed = Stored.of(family, path)
        if name.endswith(".experts"):
            suffix = family.expert_names[EXPERT_MATRICES.index(path.rpartition(".")[2])]
            yield from ((f"{name}.{i}.{suffix}.weight", w.clone()) for i, w in enumerate(x))
            continue
        waiting.setdefault(name, {})[part] = x
        if len(waiting[name]) == parts:
            pieces = waiting.pop(name)
            x = torch.cat([pieces[i] for i in range(parts)]) if parts > 1 else x
            yield name, x.t() if transposed else x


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
