"""The `train` command as it was typed, to be shown again with some keys changed."""

import json
import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Command:
    words: Sequence[str] = ()  # the run file and its overrides
    spec: Path | None = None
    is_demo: bool = False

    def changed(self, keys: Mapping[str, Any]) -> str:
        """A line of its own, quoted for a shell."""
        replaced = {*keys, "epochs"} if "steps" in keys else keys
        kept = [word for word in self.words if word.partition("=")[0] not in replaced]
        new = [f"{key}={_as_yaml(value)}" for key, value in keys.items()]
        spec = ["--spec", str(self.spec)] if self.spec else []
        launcher = " (with the same torchrun)" * ("TORCHELASTIC_RUN_ID" in os.environ)
        return f"{launcher}:\n  {shlex.join(['fn-parallel', 'train', *kept, *new, *spec])}"


def unused(out: Path, ending: str) -> Path:
    """A name beside `out` that nothing has."""
    out = out if out.name not in ("", "..") else out.resolve()
    names = (f"{out.name}-{ending}{f'-{n}' * (n > 1)}" for n in count(1))
    return next(path for path in map(out.with_name, names) if not os.path.lexists(path))


def _as_yaml(value: Any) -> str:
    if not isinstance(value, Path):
        return json.dumps(value)
    text = str(value)
    as_typed = text.isprintable() and text[0] not in "[{'\"" and text.lower() not in ("null", "~")
    return text if as_typed else json.dumps(text, ensure_ascii=False)
