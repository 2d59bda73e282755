"""Trying new layers as a spec splits them, beside their result on one device."""

from contextlib import suppress
from dataclasses import replace

import torch

import fn_parallel as fp
from fn_parallel import InputError, Layout, Mesh, Sharded, Spec
from fn_parallel.core.trees import Tree, with_leaves
from fn_parallel.models import probe
from fn_parallel.models.decoder import Decoder
from fn_parallel.models.layer_trial import LENGTH
from fn_parallel.models.layers.layer import call
from fn_parallel.models.lone_block import LoneBlock, changed_blocks

ROUNDING = 1e-2  # of what a block adds to a token, with room for TF32
NEAR_TIES = 0.1  # the share of tokens that rounding may send to other experts


def check(decoder: Decoder, changed: list[str], layouts: Tree, spec: Spec, mesh: Mesh) -> None:
    """Refuse a block that lacks a collective. All ranks must call it."""
    tried = set()
    for name, block in changed_blocks(decoder, changed).items():
        top, _, number = name.partition(".")
        own = list(fp.leaves(layouts[top][int(number)] if number else layouts[top]).values())
        splits = tuple(axes for x in own for axes in x.split)
        is_split = any(axes.size > 1 for axes in (*splits, spec._sequence(mesh).axes))
        if is_split and (block.kind, splits) not in tried:
            tried.add((block.kind, splits))
            with torch.no_grad():
                if all(mesh.exchange(_runs_in_float32(block, mesh.device))):
                    _compare(block, own, spec, mesh)


def _runs_in_float32(block: LoneBlock, device: torch.device) -> bool:
    """On a GPU it may call a kernel for 16 bits. This has no collective to leave a rank in."""
    alone, zero = Mesh(probe.MESH.shape, device=device), torch.zeros((), device=device)
    layouts = fp.leaves(probe.SPEC.resolve(block.described, alone))
    zeros = {path: Sharded(zero.expand(x.shape), x) for path, x in layouts.items()}
    p, at = with_leaves(block.described, zeros), block.context([[0]], mesh=alone)
    with suppress(Exception):
        call(block.name, block.layer, p["layer"], block.inputs(1)[0].to(device), at)
        return True
    return False


def _compare(block: LoneBlock, layouts: list[Layout], spec: Spec, mesh: Mesh) -> None:
    """Each rank that splits the rows has the same one, and every stage runs the block."""
    x_TD = block.inputs(LENGTH)[0]
    expected_TD, _ = block(x_TD, block.context([range(LENGTH)]))
    slices = {}
    for (path, whole), layout in zip(fp.leaves(block.weights).items(), layouts, strict=True):
        sliced = replace(layout.gathered, pipeline=None, chunks=(0,), offload="none")
        slices[path] = Sharded(whole.local[sliced.box].to(mesh.device).contiguous(), sliced)
    at = block.context([range(LENGTH)] * spec.row_axes(mesh).size, None, spec, mesh)
    real_T, columns_T = at.real.cpu(), at.columns_S.cpu().clamp(max=LENGTH - 1)
    x_TD, expected_TD = x_TD[columns_T], expected_TD[columns_T]
    p = with_leaves(block.weights, slices)
    y_TD = call(block.name, block.layer, p, x_TD.to(mesh.device), at)[0].cpu()
    wrong_T = (y_TD - expected_TD).norm(dim=1) > ROUNDING * (expected_TD - x_TD).norm(dim=1)
    counts = mesh.exchange([int((wrong_T & real_T).sum()), int(real_T.sum())])
    wrong, tokens = map(sum, zip(*counts, strict=True))
    if wrong > NEAR_TIES * tokens:
        raise InputError(
            f"{spec.source}: {block.name} gives other numbers than on one device. A new layer that "
            "gets a slice of its weights must call the collectives itself: see docs/layers.md."
        )
