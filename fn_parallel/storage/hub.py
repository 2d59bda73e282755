"""Hugging Face folders: finding one, and reading slices of its tensors."""

import glob
import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from functools import reduce
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from fn_parallel.core.errors import InputError
from fn_parallel.core.settings import blame

Cuts = tuple[slice | Tensor, ...]  # of a tensor: one dimension may have indices
TEMPLATES = "additional_chat_templates/*.jinja"
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model*",
    "tiktoken.model",
    "*.tiktoken",
    "tekken.json",
    "spiece.model",
    "sentencepiece.bpe.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "chat_template.jinja",
    TEMPLATES,
    "tokenization_*.py",  # which are only ever copied
)
# A module's integer buffers, as safetensors. An export takes them in.
CONSTANTS = "fn_parallel.constants"
PROCESSORS = "*processor_config.json", "chat_template.json"
MODEL_FILES = ("config.json", "generation_config.json", CONSTANTS, *PROCESSORS)
CARRIED = "fn_parallel.carried"  # in a checkpoint: the tensors that no leaf has, as safetensors
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
SHARDS = "model*.safetensors"
# Files of weights in any format, whole or in the midst of a download.
WEIGHTS = re.compile(
    r"\.safetensors|\.(bin|pt|pth|ckpt|distcp|gguf|h5|msgpack|npz|onnx)\b"
    r"|\.(part|incomplete|crdownload)\b",
    re.IGNORECASE,
)
LOG_IN = (
    " If it is gated or private, get access on its page, then run `hf auth login` or set HF_TOKEN."
)
FLOATS = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}
DATA = ".txt", ".jsonl", ".csv", ".tsv", ".parquet", ".arrow", ".npy", ".idx"
FP8 = ("F8_E4M3", "F8_E5M2")
SCALES = "_scale_inv"  # ends the name of an fp8 matrix's scales
ACTIVATION_SCALE = "activation_scale"  # for inference in fp8 alone
FP4 = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0  # E2M1, less the sign
FP4_BLOCK = 32  # of MXFP4's values, which share a power of two


def locate(name: str | Path, files: Sequence[str], revision: str | None = None) -> Path:
    """A local folder as it is, or a hub repository with these files downloaded."""
    name = os.path.expanduser(name)
    if Path(name).is_dir():
        if revision:
            raise InputError(f'{name} is a folder, and "revision" is only for a hub id.')
        return Path(name)
    if Path(name).exists() or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", str(name)):
        raise InputError(f"{name}: not a folder. Give a folder, or a hub id such as owner/name.")
    try:
        download = huggingface_hub.snapshot_download
        return Path(download(str(name), revision=revision, allow_patterns=list(files)))
    except Exception as error:  # which may be its HTTP library's own
        raise InputError(
            f"{name}: no such folder, nor could the hub supply it. {reason(error)}"
        ) from None


def reason(error: BaseException) -> str:
    """All that the hub said, on one line, and how to log in if that might help."""
    errors = [error]
    while errors[-1].__cause__:
        errors.append(errors[-1].__cause__)
    said = ""
    for text in (" ".join(str(x).split()) for x in errors):
        said += f" {text}" * (text not in said)
    statuses = {getattr(getattr(x, "response", None), "status_code", None) for x in errors}
    is_closed = statuses & {401, 403, 404} or re.search("gated|private|accessed", said)
    return said.strip() + LOG_IN * bool(is_closed)


def is_of_the_model(file: str) -> bool:
    """As opposed to its tokenizer."""
    return any(fnmatchcase(file, pattern) for pattern in MODEL_FILES)


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file."""
    with blame(path):
        value = parse_json(path.read_text(encoding="utf-8-sig"))
        if not isinstance(value, dict):
            raise InputError("expected a JSON object.")
    return value


def parse_json(text: str) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, value in pairs:
            if found.setdefault(name, value) is not value:
                raise InputError(f'the key "{name}" is repeated; each key may appear once.')
        return found

    try:
        return json.loads(text, object_pairs_hook=unique)
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(f"not valid JSON: {error}.") from None


def read_files(folder: Path, names: Sequence[str]) -> dict[str, bytes]:
    """The files that have these names, which may be patterns."""
    with blame(folder):
        found = (x for name in names for x in sorted(glob.glob(name, root_dir=folder)))
        return {name: (folder / name).read_bytes() for name in found if (folder / name).is_file()}


def write_tensors(tensors: dict[str, Tensor], file: Path) -> None:
    save_file(tensors, file, metadata={"format": "pt"})
    file.chmod(file.parent.stat().st_mode & 0o666)  # it is made private


def has_weights(folder: Path) -> bool:
    """False for a folder that describes a model to start fresh."""
    if (folder / SINGLE).exists() or (folder / INDEX).exists():
        return True
    # A subfolder with a config of its own is another model, such as an export.
    others = {config.parent for config in folder.glob("*/config.json") if config.exists()}
    below = [x for x in sorted(folder.glob("[!.]*/*")) if x.parent not in others]
    below = [x for x in below if x.suffix != ".bin" or "model" in x.name]  # the others are tokens
    downloads = folder.glob(".cache/huggingface/**/*.incomplete")
    for file in [*sorted(folder.iterdir()), *below, *downloads]:
        is_data = file.suffix in DATA or file.with_suffix(".idx").exists()
        if WEIGHTS.search(file.name) and not is_data:
            raise InputError(
                f"{folder} has {file.relative_to(folder)} but no {SINGLE} or {INDEX}. "
                "Finish any download, or put the config beside the weights. Only "
                "safetensors are read, never pickles: save the model again with transformers' "
                "save_pretrained. For fresh weights, give a folder without such files."
            )
    if folder.resolve().match("models--*/snapshots/*"):
        raise InputError(
            f"{folder} is a download without its weights. Give the hub id, or for fresh weights "
            "a copy of the folder."
        )
    return False


def weight_files(folder: Path) -> list[str]:
    if (folder / SINGLE).exists():
        return [SINGLE]
    weight_map = read_json(folder / INDEX).get("weight_map")
    if not isinstance(weight_map, dict):
        raise InputError(f'{folder / INDEX}: expected a "weight_map" of tensors to files.')
    return sorted({Path(str(name)).name for name in weight_map.values()})


class Tensors:
    """The tensors of a folder's safetensors files. Only the slices asked for are read.

    With a `block`, a matrix may be in fp8, beside a scale for each block of that shape. A stack of
    matrices may be in MXFP4, as NAME_blocks and NAME_scales.
    """

    def __init__(
        self, folder: Path, block: tuple[int, int] | None = None, files: Sequence[str] = ()
    ) -> None:
        self.folder, self.block = folder, block
        self.files: dict[str, Any] = {}
        self._met: set[torch.dtype] = set()
        for name in files or weight_files(folder):
            with blame(folder / name):
                try:
                    file = safe_open(folder / name, framework="pt")
                except SafetensorError as error:
                    raise InputError(f"damaged or cut short ({error}).") from None
            self.files |= dict.fromkeys(file.keys(), file)
        # transformers saves empty matrices for a width of 0.
        self.unread = {n for n, f in self.files.items() if all(f.get_slice(n).get_shape())}

    def __contains__(self, name: str) -> bool:
        return name in self.files

    def raw(self, name: str) -> Tensor:
        """It is mapped, so only what is copied from it is read."""
        return self.files[name].get_tensor(name)

    def check(self, name: str, shape: Sequence[int]) -> bool:
        """The tensor must be there with this shape. True if it has scales."""
        if name not in self.files:
            raise InputError(f'{self.folder}: the tensor "{name}" is missing from the weights.')
        tensor = self.files[name].get_slice(name)
        scaled = self.block and len(shape) > 1 and tensor.get_dtype() in FP8
        if tensor.get_shape() != list(shape) or not (scaled or tensor.get_dtype() in FLOATS):
            raise InputError(
                f'{self.folder}: "{name}" is {tensor.get_dtype()} {tensor.get_shape()}, '
                f"but config.json calls for floats of shape {list(shape)}."
                + " Weights in fp8 need its quantization_config."
                * (tensor.get_dtype() in FP8 and not self.block)
            )
        if scaled:
            steps = _steps(shape, self.block or ())
            blocks = [-(-size // step) for size, step in zip(shape, steps, strict=True)]
            is_one = (
                name + SCALES in self and self.raw(name + SCALES).numel() == math.prod(blocks) == 1
            )
            self.check(name + SCALES, self.raw(name + SCALES).shape if is_one else blocks)
        self.unread.discard(name)
        self._met.add(FLOATS.get(tensor.get_dtype(), torch.float32))
        return bool(scaled)

    def dtype_of_latest(self) -> torch.dtype:
        """The type that holds all that was checked or read since the last call."""
        met, self._met = self._met, set()
        return reduce(torch.promote_types, met or {torch.float32})

    def read(self, name: str, shape: Sequence[int], box: Cuts, out: Tensor) -> None:
        if name not in self and f"{name}_blocks" in self and len(shape) == 3:
            return self._read_mxfp4(name, shape, box, out)
        scaled = self.check(name, shape)
        if not out.numel():
            return
        x = self.raw(name)
        out.copy_(x.view(torch.uint8)[box].view(x.dtype) if scaled else x[box])
        if scaled:  # in the master's dtype, so the product is rounded no further
            out.mul_(scales_at(self.raw(name + SCALES).to(out), box, self.block or ()))

    def _read_mxfp4(self, name: str, shape: Sequence[int], box: Cuts, out_EIO: Tensor) -> None:
        """The files have a matrix's outputs first, and in each byte the low value first."""
        count, inputs, outputs = shape
        blocks = [count, outputs, inputs / FP4_BLOCK]
        for end, wanted in ("_blocks", [*blocks, FP4_BLOCK // 2]), ("_scales", blocks):
            x = self.raw(name + end) if name + end in self else torch.empty(0)
            if x.dtype != torch.uint8 or list(x.shape) != wanted:
                raise InputError(
                    f'{self.folder}: "{name}{end}" is missing, or is not MXFP4 for {list(shape)}.'
                )
            self.unread.discard(name + end)
        self._met.add(torch.bfloat16)
        values = out_EIO.new_tensor([*FP4, *(-x for x in FP4)])
        experts = torch.arange(count)[box[0]].tolist() if out_EIO.numel() else []
        for expert, out_IO in zip(experts, out_EIO, strict=False):
            packed, powers = (
                self.raw(name + end)[expert][box[2]].to(values.device, torch.int32)
                for end in ("_blocks", "_scales")
            )
            found = values[torch.stack([packed % 16, packed // 16], 3).flatten(2)]
            out_IO.copy_((found * (powers.to(found) - 127).exp2()[..., None]).flatten(1).mT[box[1]])


def fp8_block(quantization: Mapping[str, Any]) -> tuple[int, int] | None:
    """What shares a scale, by a config's `quantization_config`. A null size is the whole matrix."""
    if quantization.get("quant_method") != "fp8":
        return None
    return quantization.get("weight_block_size", (128, 128)) or (2**31, 2**31)


def scales_at(scales: Tensor, box: Cuts, block: Sequence[int]) -> Tensor:
    """The scale of each element in a box of an fp8 matrix."""
    scales = scales.view([1] * len(box)) if scales.numel() == 1 else scales
    for dim, (cut, step) in enumerate(zip(box, _steps(box, block), strict=True)):
        index = torch.arange(cut.start, cut.stop) if isinstance(cut, slice) else cut
        scales = scales.index_select(dim, (index // step).to(scales.device))
    return scales


def _steps(shape: Sequence[Any], block: Sequence[int]) -> tuple[int, ...]:
    return (1,) * (len(shape) - 2) + tuple(block)
