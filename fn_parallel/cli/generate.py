"""The `generate` command."""

from collections.abc import Mapping
from typing import Any

import fn_parallel as fp
from fn_parallel import InputError
from fn_parallel.core import settings
from fn_parallel.data.chat import Template
from fn_parallel.data.tokenizer import Tokenizer
from fn_parallel.train import own_model, peers


def generate(
    name: str,
    prompt: str,
    chat: bool,
    precision: str | None,
    options: Mapping[str, Any],
    spec: fp.Spec,
    mesh: fp.Mesh,
) -> None:
    with mesh.agree():
        model = own_model.named(name, options["seed"])
        tokenizer = Tokenizer(model._folder)
        if prompt != prompt.encode(errors="replace").decode():
            raise InputError("--prompt is not UTF-8 text.")
        text = Template(tokenizer).prompt(prompt) if chat else prompt
        ids = tokenizer.backend.encode(text, add_special_tokens=not chat).ids
        stop = _ends(tokenizer)
    given = {"the prompt": ids, "the spec": settings.dump(spec), "precision": precision, **options}
    mesh.same(given, peers.ADVICE)
    params = model.load(spec, mesh, precision)
    (new,) = model.generate(params, [ids], spec, stop=stop, **options)
    if mesh.rank == 0:
        # Decoded with the prompt, since some tokenizers drop the space that a text starts with.
        decode = tokenizer.backend.decode
        whole = decode(ids + [token for token in new if token not in stop])
        print(whole[len(decode(ids)) :])


def _ends(tokenizer: Tokenizer) -> set[int]:
    """The tokens that the model's configs stop at, and the one that training ends a text with."""
    named = [tokenizer.backend.token_to_id(tokenizer.special.get("eos_token", ""))]
    for file in ("generation_config.json", "config.json"):
        found = tokenizer.config(file).get("eos_token_id")
        named += found if isinstance(found, list) else [found]
    return {token for token in named if isinstance(token, int)}
