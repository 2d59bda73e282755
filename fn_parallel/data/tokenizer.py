"""Text to token ids, with a Hugging Face tokenizer."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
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
MAX_TEXT = 2**23  # bytes that are tokenised in one piece, at some 130 bytes of memory each


class Piece(NamedTuple):
    """Text, and whether it starts and ends its document."""

    text: str
    first: bool = True
    last: bool = True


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
        names = *hub.TOKENIZER_FILES, "config.json", "generation_config.json"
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

    def first_difference(self, other: "Tokenizer") -> str | None:
        """An id that is another word in the other, if both have words.

        Added tokens are left out, since the models of one family rename their spare ones.
        """
        both = self, other
        if not all(x.name and (x.folder / "tokenizer.json").is_file() for x in both):
            return None
        mine, theirs = ({i: word for word, i in x.backend.get_vocab().items()} for x in both)
        added = {i for x in both for i in x.backend.get_added_tokens_decoder()}
        for i in sorted((mine.keys() & theirs.keys()) - added):
            if mine[i] != theirs[i]:
                return f'id {i} is "{mine[i]}" in one and "{theirs[i]}" in the other'
        return None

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

    def pieces(self, blocks: Iterable[str]) -> Iterator[Piece]:
        """One document's text, cut once in each block where that leaves its tokens as they are."""
        held, length, first = list[str](), 0, True
        for text in blocks:
            if held and self.can_cut and (cut := CUT.search(text)):
                yield Piece("".join([*held, text[: cut.end()]]), first, last=False)
                held, length, first, text = [], 0, False, text[cut.end() :]
            held.append(text)
            if (length := length + len(text.encode(errors="replace"))) > MAX_TEXT:
                raise InputError(
                    f"over {MAX_TEXT:,} bytes with no place where this tokenizer lets them be "
                    "cut, which is the limit. Split the text."
                )
        yield Piece("".join(held), first)

    def document(self, piece: Piece) -> list[int]:
        """The text with the tokenizer's own special tokens, ending in one EOS, or a piece of it."""
        check_text(piece.text)
        (encoding,) = self.backend.encode_batch_fast([piece.text])
        ids = encoding.ids[_kept(encoding, piece.first, piece.last)]
        return [*ids, self.eos] if piece.last and ids[-1:] != [self.eos] else ids

    def completion(self, prompt: str, answer: str) -> tuple[np.ndarray, np.ndarray]:
        """Their ids as one document, and which have any of the answer or come after it."""
        check_text(prompt + answer)
        encoding = self.backend.encode(prompt + answer)
        ids = encoding.ids[(kept := _kept(encoding))]
        learnt = [end > len(prompt) for _, end in encoding.offsets[kept]]
        if ids[-1:] != [self.eos]:
            ids, learnt = [*ids, self.eos], [*learnt, True]
        learnt[-1] = True
        size = len(ids) if prompt or answer else 0
        return np.array(ids[:size], np.int64), np.maximum.accumulate(learnt)[:size]

    def prompt(self, text: str) -> list[int]:
        """The start of a document."""
        encoding = self.backend.encode(text)
        return encoding.ids[_kept(encoding, last=False)]


def check_text(text: str) -> None:
    if len(text.encode(errors="replace")) > MAX_TEXT:
        raise InputError(f"over {MAX_TEXT:,} bytes to tokenise at once, the limit. Split it.")
    if re.search("[\ud800-\udfff]", text):
        raise InputError("the text holds half of a surrogate pair. Remove it.")


def _kept(encoding: tokenizers.Encoding, first: bool = True, last: bool = True) -> slice:
    """Without the tokens that were put at an end, if that is no document's or has them already."""
    ids, sequences = encoding.ids, encoding.sequence_ids
    if 0 not in sequences:
        return slice(None)
    start, end = sequences.index(0), len(ids) - sequences[::-1].index(0)
    own, after = ids[start:end], ids[end:]
    begins = first and own[:start] != ids[:start]
    return slice(0 if begins else start, None if last and own[-len(after) :] != after else end)
