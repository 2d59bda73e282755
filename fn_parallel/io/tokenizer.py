"""Text to token ids, with a Hugging Face tokenizer."""

from functools import cached_property
from pathlib import Path

import tokenizers

from fn_parallel.core.errors import InputError
from fn_parallel.io import hub


class Tokenizer:
    """The tokenizer of a hub id or folder. It is loaded on first use, since ids need none."""

    def __init__(self, name: str | Path) -> None:
        self.name = name

    @cached_property
    def folder(self) -> Path:
        return hub.locate(self.name, hub.TOKENIZER_FILES + hub.MODEL_FILES)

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

    @cached_property
    def eos(self) -> int:
        for name in ("tokenizer_config.json", "special_tokens_map.json", "config.json"):
            config = hub.read_json(self.folder / name) if (self.folder / name).is_file() else {}
            token = config.get("eos_token")
            token = token.get("content") if isinstance(token, dict) else token
            eos = self.backend.token_to_id(token) if token else config.get("eos_token_id")
            if isinstance(eos, int):
                return eos
        raise InputError(
            f'{self.name} names no EOS token: set "eos_token" in tokenizer_config.json.'
        )

    def document(self, text: str) -> list[int]:
        """The text with the tokenizer's own special tokens, ending in one EOS."""
        ids = self.backend.encode_batch_fast([text])[0].ids
        return ids if ids[-1:] == [self.eos] else [*ids, self.eos]
