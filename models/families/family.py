"""What the families' Hugging Face configs and tensor names have in common."""

import re
from typing import Annotated, Any, ClassVar, Literal

import msgspec

from fn_parallel.core.settings import Amount
from fn_parallel.models.balancing import Routers
from fn_parallel.models.decoder import Decoder

Size = Annotated[int, msgspec.Meta(ge=1, le=2**24)]
Count = Annotated[int, msgspec.Meta(ge=1, le=2**12)]
Whole = Annotated[int, msgspec.Meta(ge=0, le=2**12)]


class Fp8(msgspec.Struct, frozen=True):
    """A `quantization_config` for matrices stored in fp8, with a scale for each block."""

    quant_method: Literal["fp8"]
    weight_block_size: tuple[Size, Size] = (128, 128)
    activation_scheme: Literal["dynamic"] = "dynamic"


class Family(msgspec.Struct, frozen=True, kw_only=True):
    """The fields of config.json that matter, with transformers' defaults but for the main sizes."""

    architecture: ClassVar[str | None] = None  # its class in transformers, unless named after ours
    # Other keys that transformers takes for a field, and prefers.
    aliases: ClassVar[dict[str, str]] = {}
    # Leaf paths to the hub's names, which but for the head's come after `prefix`. A name's ending
    # ":i/n" means the i-th of n equal runs of outputs, ":i+k/n" k of them from that one, and ".T"
    # that the files have the transpose.
    prefix: ClassVar[str] = "model."
    names: ClassVar[dict[str, str]]
    expert_names: ClassVar[tuple[str, str, str]] = ("gate_proj", "up_proj", "down_proj")

    vocab_size: Size
    initializer_range: Amount = 0.02
    tie_word_embeddings: bool = False
    quantization_config: Fp8 | None = None
    output_router_logits: bool | None = False
    router_aux_loss_coef: Amount | None = 0.001

    def decoder(self) -> Decoder:
        raise NotImplementedError

    def routers(self, layers: int) -> Routers:
        """For a model with so many MoE layers."""
        # transformers averages over the layers, and its shares of the choices add up to top_k.
        weight = (self.router_aux_loss_coef or 0.0) * bool(self.output_router_logits)
        return Routers(asked=weight * getattr(self, "num_experts_per_tok", 0) / layers)

    def hub_name(self, path: str) -> str:
        if path == "head":
            return "lm_head.weight"
        found = ((re.fullmatch(pattern, path), name) for pattern, name in self.names.items())
        return self.prefix + next(match.expand(name) for match, name in found if match)

    def leaves_out(self, tensor: str) -> bool:
        """Whether the files may have this tensor although no leaf does."""
        return tensor.endswith("inv_freq")

    def notes(self) -> list[str]:
        """What a user should know is not as the config says."""
        fp8 = "the fp8 weights are read into floats; training and exports are not quantised."
        return [fp8] if self.quantization_config else []

    def exported(self, config: dict[str, Any]) -> dict[str, Any]:
        """The config, made true of an export."""
        kept = {key: value for key, value in config.items() if key != "quantization_config"}
        return kept | {"architectures": [self.architecture or f"{type(self).__name__}ForCausalLM"]}
