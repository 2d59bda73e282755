"""What the families' Hugging Face configs and tensor names have in common."""

import re
from typing import Annotated, Any, ClassVar, Literal

import msgspec

from fn_parallel.core.settings import Amount
from fn_parallel.models.balancing import Routers
from fn_parallel.models.decoder import Decoder
from fn_parallel.models.families.towers import HEADS, PREFIXES, TOWERS
from fn_parallel.models.layers import Layer
from fn_parallel.models.places import Place
from fn_parallel.storage import hub

Size = Annotated[int, msgspec.Meta(ge=1, le=2**24)]
Count = Annotated[int, msgspec.Meta(ge=1, le=2**12)]
Whole = Annotated[int, msgspec.Meta(ge=0, le=2**12)]


class Fp8(msgspec.Struct, frozen=True):
    """A `quantization_config` for matrices in fp8, each with one scale or one for each block."""

    quant_method: Literal["fp8"]
    weight_block_size: tuple[Size, Size] | None = (128, 128)
    activation_scheme: Literal["dynamic", "static"] = "dynamic"


class Mxfp4(msgspec.Struct, frozen=True):
    """A `quantization_config` for experts stored in 4 bits, with a power of two for each 32."""

    quant_method: Literal["mxfp4"]


class Family(msgspec.Struct, frozen=True, kw_only=True):
    """The fields of config.json that matter, with transformers' defaults but for the main sizes."""

    architecture: ClassVar[str | None] = None  # its class in transformers, unless named after ours
    # Other keys that transformers takes for a field, and prefers.
    aliases: ClassVar[dict[str, str]] = {}
    # Leaf paths to the hub's names, which but for the head's come after `prefix`. A name's ending
    # ":i/n" means the i-th of n equal runs of outputs, and ".T" that the files have the transpose.
    prefix: ClassVar[str] = "model."
    names: ClassVar[dict[str, str]]
    expert_names: ClassVar[tuple[str, str, str]] = ("gate_proj", "up_proj", "down_proj")
    fuses_experts: ClassVar[bool] = False  # whether its makers' files have them stacked

    beside: str | None = None  # the model_type of a model with towers, of which this is the text's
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

    def lookaheads(self) -> tuple[Layer, ...]:
        """Its layers of multi-token prediction."""
        return ()

    def place(self, path: str) -> Place:
        if path == "head":
            return Place(TOWERS[self.beside].head if self.beside else HEADS[0])
        found = ((re.fullmatch(pattern, path), name) for pattern, name in self.names.items())
        return Place.parse(self.text_prefix() + next(x.expand(name) for x, name in found if x))

    def text_prefix(self) -> str:
        return TOWERS[self.beside].prefix if self.beside else self.prefix

    def module_prefix(self) -> str:
        """As `text_prefix`, in the model that transformers builds for text."""
        return TOWERS[self.beside].module_prefix if self.beside else self.prefix

    def fp8_block(self) -> tuple[int, int] | None:
        given = self.quantization_config
        return hub.fp8_block(msgspec.structs.asdict(given)) if given else None

    def in_a_tower(self, tensor: str) -> bool:
        return bool(self.beside) and not tensor.startswith((*PREFIXES, *HEADS))

    def looks_ahead(self, tensor: str) -> bool:
        """Whether a tensor is of multi-token prediction."""
        return False

    def carries(self, tensor: str) -> bool:
        """Whether exports have this tensor as the source does."""
        return self.in_a_tower(tensor) or self.looks_ahead(tensor)

    def copies(self) -> dict[str, str]:
        """The tensors of multi-token prediction that repeat a leaf, and those leaves."""
        return {}

    def leaves_out(self, tensor: str) -> bool:
        """Whether the files may have this tensor although no leaf does."""
        return tensor.endswith(("inv_freq", hub.ACTIVATION_SCALE))

    def notes(self) -> list[str]:
        """What a user should know is not as the config says."""
        kind = self.quantization_config and self.quantization_config.quant_method
        note = f"the {kind} weights are read into floats; training and exports are not quantised."
        return [note] if kind else []

    def exported(self, config: dict[str, Any]) -> dict[str, Any]:
        """The config, made true of an export."""
        kept = {key: value for key, value in config.items() if key != "quantization_config"}
        return kept | {"architectures": [self.architecture or f"{type(self).__name__}ForCausalLM"]}

    def without_mtp(self, config: dict[str, Any]) -> dict[str, Any]:
        """The config, for files that have no layers of multi-token prediction."""
        return config
