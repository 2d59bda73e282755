"""The built-in demo: a small MoE learns the bytes of Python's own help text."""

import json
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import tokenizers
from tokenizers.pre_tokenizers import ByteLevel

from fn_parallel import InputError
from fn_parallel.storage import durable

EOS = "<|endoftext|>"
CONFIG = {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "vocab_size": 257,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "norm_topk_prob": True,
    "eos_token_id": 256,
}


def run(out: str = "runs/demo") -> dict[str, Any]:
    """The demo's run keys. Its model and text are files in `out`, like any user's."""
    folder = Path(out) / "demo"
    return {
        "model": str(folder),
        "data": {"path": str(folder / "topics.txt"), "seq_len": 128},
        "steps": 200,
        "batch": 16,
        "optimizer": {"lr": 1e-2, "warmup": 10, "schedule": "cosine"},
        "out": out,
    }


def write(folder: Path) -> dict[str, Any]:
    """Returns the model's config."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in _files().items():
        if not (folder / name).exists():
            durable.write(folder / name, [text.encode()])
    return CONFIG


def check_unedited(folder: Path) -> None:
    for name, text in _files().items():
        if (folder / name).exists() and (folder / name).read_bytes() != text.encode():
            raise InputError(f'the demo would overwrite your {name}. Choose another "out".')


def _files() -> dict[str, str]:
    vocabulary = {byte: i for i, byte in enumerate(sorted(ByteLevel.alphabet()))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens([EOS])
    about = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": EOS}
    return {
        "config.json": json.dumps(CONFIG, indent=2),
        "topics.txt": "\n".join(topics.values()),
        "tokenizer.json": tokenizer.to_str(pretty=True),
        "tokenizer_config.json": json.dumps(about, indent=2),
    }
