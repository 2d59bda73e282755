"""Whether every rank was given the same job. Under torchrun, each machine has its own command."""

import json
from collections.abc import Sequence

import msgspec

import fn_parallel as fp
from fn_parallel import models
from fn_parallel.data import cache
from fn_parallel.train import own_model, resume
from fn_parallel.train.run_file import Run, by_key

ADVICE = "Give every machine the same command and files."
# Files are compared by their contents, and the first machine to run out of time stops all.
OWN = "model", "tokenizer", "data.path", "eval.path", "time_limit"


def check_same(run: Run, model: models.Model, specs: Sequence[fp.Spec], mesh: fp.Mesh) -> None:
    """Of a resolved run. The weights and the data are compared as they are read."""
    found = {key: value for key, value in by_key(run).items() if key not in OWN}
    for key in fp.Spec.__struct_fields__:
        values = [msgspec.to_builtins(getattr(spec, key)) for spec in specs]
        found[f"the spec's {key}"] = ", ".join(map(json.dumps, values))
    found |= {f"the model's {k}": json.dumps(x) for k, x in resume.described(model).items()}
    found["the model's origin"] = "read" if model._read else "fresh"
    shapes = {path: repr(leaf.dims) for path, leaf in fp.leaves(model.params).items()}
    found["the digest of the model's shapes"] = cache.digest(shapes)[:12]
    if run.code:
        found["the digest of the model's code"] = own_model.digest(*run.code)[:12]
    mesh.same(found, ADVICE)
