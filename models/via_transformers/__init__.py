"""Any causal language model of transformers, run by its own code on our experts and attention.

Its modules import transformers, so only a model that takes this route imports them.
"""

from importlib import metadata

from fn_parallel import InputError

OLDEST = 5, 17  # whose registries and tables of names are as we use them


def require(what: str) -> None:
    version = next((x.version for x in metadata.distributions(name="transformers")), "0.0")
    if tuple(map(int, version.split(".")[:2])) < OLDEST:
        raise InputError(
            f"{what} needs transformers {OLDEST[0]}.{OLDEST[1]} or later: "
            "pip install 'fn-parallel[transformers]'."
        )
