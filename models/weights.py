"""Leaves to and from the tensors of a Hugging Face folder."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from fn_parallel import InputError, Sharded
from fn_parallel.io import hub
from fn_parallel.models.family import Family

FILE_BYTES = 2**32
EXPERT_MATRICES = ("gate", "up", "down")
# Leaf paths to the hub's names; `{moe}` is the family's name for an MoE block.
NAMES = {
    r"embed": r"model.embed_tokens.weight",
    r"norm": r"model.norm.weight",
    r"head": r"lm_head.weight",
    r"(.*)\.attn_norm": r"model.\1.input_layernorm.weight",
    r"(.*)\.mlp_norm": r"model.\1.post_attention_layernorm.weight",
    r"(.*)\.attn\.(\w_norm)": r"model.\1.self_attn.\2.weight",
    r"(.*)\.attn\.(\w)_bias": r"model.\1.self_attn.\2_proj.bias",
    r"(.*)\.attn\.(\w)": r"model.\1.self_attn.\2_proj.weight",
    r"(.*)\.mlp\.(\w+)_bias": r"model.\1.mlp.\2_proj.bias",
    r"(.*)\.mlp\.(\w+)": r"model.\1.mlp.\2_proj.weight",
    r"(.*)\.moe\.router": r"model.\1.{moe}.gate.weight",
    r"(.*)\.moe\.experts\.\w+": r"model.\1.{moe}.experts",
}


def hub_name(path: str, moe: str) -> str:
    found = ((re.fullmatch(pattern, path), name) for pattern, name in NAMES.items())
    return next(match.expand(name) for match, name in found if match).format(moe=moe)


def read(folder: Path, family: Family, leaves: Mapping[str, Sharded]) -> None:
    """Fill this rank's parts. Every tensor in the files must be accounted for."""
    tensors = hub.Tensors(folder)
    # A state dict of transformers 5 calls every family's MoE block "mlp".
    moe = family.moe_name if any(family.moe_name in name for name in tensors.files) else "mlp"
    for path, leaf in leaves.items():
        name, layout = hub_name(path, moe), leaf.layout
        if name.endswith(".experts"):
            _read_experts(tensors, name, family, path.rpartition(".")[2], leaf)
        else:
            tensors.read(name, layout.shape, layout.box, leaf.local)
    if "lm_head.weight" in tensors.unread:
        embed = leaves["embed"]
        head = torch.empty_like(embed.local)
        tensors.read("lm_head.weight", embed.layout.shape, embed.layout.box, head)
        if not head.equal(embed.local):
            raise InputError(
                f"{folder}: config.json ties the head to the embedding, but lm_head.weight differs "
                'from it. Set "tie_word_embeddings" to false.'
            )
    if unused := sorted(name for name in tensors.unread if not name.endswith("inv_freq")):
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
        tensors.read(f"{name}.down_proj", leaf.layout.shape, leaf.layout.box, leaf.local)
    else:
        skip = matrix[0] if kind == "up" else 0
        box = experts, slice(skip + rows.start, skip + rows.stop), columns
        tensors.read(f"{name}.gate_up_proj", (count, 2 * matrix[0], matrix[1]), box, leaf.local)


def write(folder: Path, family: Family, leaves: Iterable[tuple[str, Tensor]]) -> None:
    """Write whole leaves under the hub's names, holding one file's worth at a time."""
    files: list[list[str]] = []
    total = 0
    for tensors in _in_files(_named(family, leaves)):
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


def _named(family: Family, leaves: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    for path, x in leaves:
        name = hub_name(path, family.moe_name)
        if name.endswith(".experts"):
            suffix = family.expert_names[EXPERT_MATRICES.index(path.rpartition(".")[2])]
            yield from ((f"{name}.{i}.{suffix}.weight", w.clone()) for i, w in enumerate(x))
        else:
            yield name, x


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
