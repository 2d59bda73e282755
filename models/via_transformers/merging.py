"""The export of a module that peft has wrapped: merged by peft, or as its adapter."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor

from fn_parallel import InputError
from fn_parallel.models.via_transformers import building, names

PREFIX = "base_model.model."


@dataclass(frozen=True)
class Merging:
    """As a `Naming`. It builds the module again from the configs, and so holds all its weights."""

    config: dict[str, Any]
    adapters: dict[str, Any]  # peft's configs, by name
    prefix: str  # that the leaves' paths lack

    @classmethod
    def of(cls, module: Any, config: dict[str, Any], has_prefix: bool) -> "Merging":
        given = {name: x.to_dict() for name, x in module.peft_config.items()}
        return cls(
            config, json.loads(json.dumps(given, default=sorted)), "" if has_prefix else PREFIX
        )

    def about(self) -> dict[str, Any]:
        return {"peft": {"adapters": self.adapters, "prefix": self.prefix}}

    def named(self, wholes: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        if not hasattr(wrapped := self._wrapped(wholes), "merge_and_unload"):
            raise InputError("peft cannot merge this kind of adapter. Export it with --adapter.")
        naming = names.usual(self._base())
        wanted, state = {x.path for x in naming.pieces}, wrapped.merge_and_unload().state_dict()
        tied = self._base().all_tied_weights_keys
        for name, source in tied.items():
            if not state[name].equal(state[source]):
                raise InputError(
                    f"the adapter unties {name} from {source}. Export it with --adapter."
                )
        yield from naming.named((n, x) for n, x in state.items() if n in wanted or n not in tied)

    def write_adapter(self, wholes: Iterable[tuple[str, Tensor]], folder: Path) -> None:
        self._wrapped(wholes).save_pretrained(folder, save_embedding_layers=False)

    def _base(self) -> Any:
        architecture = getattr(transformers, self.config.get("architectures", [""])[0], None)
        return building.skeleton(self.config, architecture)[0]

    def _wrapped(self, wholes: Iterable[tuple[str, Tensor]]) -> Any:
        import peft

        if len(self.adapters) != 1:
            raise InputError("peft has several adapters on this module, and an export takes one.")
        ((name, given),) = self.adapters.items()
        config = peft.get_peft_config(given)
        if hasattr(config, "init_lora_weights"):  # others would read the weights that are to come
            config.init_lora_weights = True
        config.base_model_name_or_path = None
        wrapped = peft.get_peft_model(self._base(), config, name)
        wrapped.peft_config[name] = peft.get_peft_config(given)  # for `save_pretrained`
        state = {self.prefix + path: x for path, x in wholes}
        first: dict[int, str] = {}
        for path, x in wrapped.state_dict(keep_vars=True).items():
            if (source := first.setdefault(id(x), path)) in state:
                state[path] = state[source]
        for path in sorted(state.keys() ^ wrapped.state_dict().keys()):
            raise InputError(
                f"the module is not as its configs describe it: they differ in {path}."
            )
        wrapped.load_state_dict(state, assign=True)
        return wrapped
