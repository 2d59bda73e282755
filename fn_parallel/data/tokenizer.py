"""Text to token ids, with a Hugging Face tokenizer."""

import hashlib
import json
import re
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from fn_parallel.core.errors import InputError
from fn_parallel.storage import hub

# A tokenizer splits text into words with a pattern, and encodes each word alone. The patterns of
# GPT-2 (built into ByteLevel), Llama 3 and Qwen never look back, look ahead only after white space,
# and have no word that goes on past the end of a match of CUT. Nor does NFC join anything there.
CUT = re.compile(r"\w(?= )|[\u4e00-\u9fa5](?=[\u3002\uff0c])")
WORDS = [
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
    + digits
    + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits in (r"\p{N}{1,3}", r"\p{N}")
]


class Tokenizer:
    """The tokenizer of a hub id or folder. It is loaded on first use, since ids need none."""

    def __init__(self, name: str | Path | None) -> None:
        self.name = name

    @cached_property
    def folder(self) -> Path:
        if self.name is None:
            raise InputError("text needs a tokenizer. Give one, or token ids.")
        return hub.locate(self.name, hub.TOKENIZER_FILES + hub.MODEL_FILES)

    @cached_property
    def identity(self) -> list[Any]:
        """All that the tokens depend on."""
        names = *hub.TOKENIZER_FILES, "config.json"
        files = {} if self.name is None else hub.read_files(self.folder, names)
        digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
        return [tokenizers.__version__, digests]

    @cached_property
    def backend(self) -> tokenizers.Tokenizer:
        file = self.folder / "tokenizer.json"
        if not file.is_file():
            raise InputError(
                f"text needs a tokenizer, and {self.name} has no tokenizer.json. "
                'Set "tokenizer" to a hub id or folder that has one, or give token ids.'
            )
        try:
            backend = tokenizers.Tokenizer.from_str(file.read_text(encoding="utf-8-sig"))
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"{file}: not a tokenizer ({error}).") from None
        backend.no_truncation()
        backend.no_padding()
        return backend

    def config(self, name: str = "tokenizer_config.json") -> dict[str, Any]:
        return hub.read_json(self.folder / name) if (self.folder / name).is_file() else {}

    @cached_property
    def special(self) -> dict[str, str]:
        """The text of "eos_token" and its like."""
        configs = self.config("special_tokens_map.json"), self.config()
        named = [(k, v) for config in configs for k, v in config.items() if k.endswith("_token")]
        named = [(k, v.get("content") if isinstance(v, dict) else v) for k, v in named]
        return {name: token for name, token in named if isinstance(token, str)}

    @cached_property
    def eos(self) -> int:
        eos = self.backend.token_to_id(self.special.get("eos_token", ""))
        eos = self.config("config.json").get("eos_token_id") if eos is None else eos
        if not isinstance(eos, int):
            raise InputError(
                f'{self.name} names no EOS token: set "eos_token" in tokenizer_config.json.'
            )
        return eos

    @cached_property
    def size(self) -> int:
        """One more than its largest id, with the tokens that were added in any of its files."""
        ids = [*map(int, self.config().get("added_tokens_decoder") or ())]
        ids += self.config("added_tokens.json").values()
        if (self.folder / "tokenizer.json").is_file():
            ids += self.backend.get_vocab().values()
        return max([*ids, *self.config("vocab.json").values()], default=-1) + 1

    @cached_property
    def can_cut(self) -> bool:
        """Whether text that is cut after a match of CUT is sure to give the same tokens."""
        about = json.loads(self.backend.to_str())
        splitter = about["pre_tokenizer"] or {}
        match [x for x in splitter.get("pretokenizers", [splitter]) if x.get("type") != "Digits"]:
            case [{"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}]:
                known = True
            case [
                {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False},
                {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
            ]:
                known = pattern.get("Regex") in WORDS
            case _:
                known = False
        added = about["added_tokens"]  # these are found before the split into words
        reach = any(x["rstrip"] or x["single_word"] or CUT.search(x["content"]) for x in added)
        return known and not reach and about["normalizer"] in (None, {"type": "NFC"})

    def document(self, text: str, first: bool = True, last: bool = True) -> list[int]:
        """The text with the tokenizer's own special tokens, ending in one EOS, or a piece of it."""
        (encoding,) = self.backend.encode_batch_fast([text])
        ids = encoding.ids
        if not (first and last):
            own = [i for i, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
            ids = ids[0 if first else own[0] : None if last else own[-1] + 1]
        return [*ids, self.eos] if last and ids[-1:] != [self.eos] else ids
