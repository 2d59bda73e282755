"""The `generate` command."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import fn_parallel as fp
from fn_parallel import InputError
from fn_parallel.core import settings
from fn_parallel.core.errors import printable
from fn_parallel.data.chat import Encoder
from fn_parallel.data.tokenizer import Tokenizer
from fn_parallel.models import companions
from fn_parallel.train import own_model, peers


def generate(
    name: str,
    revision: str | None,
    prompt: str,
    chat: bool,
    precision: str | None,
    options: Mapping[str, Any],
    spec: fp.Spec,
    mesh: fp.Mesh,
) -> None:
    with mesh.agree():
        model = own_model.named(name, options["seed"], revision)
        tokenizer = Tokenizer(model._folder)
        if prompt != prompt.encode(errors="replace").decode():
            raise InputError("--prompt is not UTF-8 text.")
        ids = (Encoder(tokenizer) if chat else tokenizer).prompt(prompt)
        stop = _ends(tokenizer)
    given = {"the prompt": ids, "the spec": settings.dump(spec), "precision": precision, **options}
    mesh.same(given, peers.ADVICE)
    params = model.load(spec, mesh, precision)
    (new,) = model.generate(params, [ids], spec, stop=stop, **options)
    if mesh.rank == 0:
        # Decoded with the prompt, since some tokenizers drop the space that a text starts with.
        decode = partial(tokenizer.backend.decode, skip_special_tokens=False)
        whole = decode(ids + [token for token in new if token not in stop])
        print(printable(whole[len(decode(ids)) :]))


def _ends(tokenizer: Tokenizer) -> set[int]:
    """The tokens that the model's config stops at, and those that training teaches it to."""
    configs = map(tokenizer.config, (companions.GENERATION, "config.json"))
    given = next(filter(None, (companions.listed(x.get("eos_token_id")) for x in configs)), [])
    return {*given, *companions.stops(tokenizer)}
